"""Finds each backend's fastest config for one product, or for the gradient of its weights."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_gemm import _dispatch
from pallas_gemm._api.explain import launches_in
from pallas_gemm._core import Device
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import Inputs
from pallas_gemm.cli._measure import with_progress
from pallas_gemm.configs import Config

_WORTH_SEARCHING = 1.5  # A backend whose default is this much slower than the best will not win.
_NOISE = 1.01  # A config must beat its backend's default by this to replace it.


@dataclasses.dataclass
class Search:
    inputs: Inputs
    answer: jax.Array
    transpose_rhs: bool
    device: Device
    faults: dict[Config, str] = dataclasses.field(default_factory=dict)  # Of candidates that were not timed.
    _calls: dict[Config, Callable[[], Any]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def problem(self) -> Any:
        [launch] = launches_in(jax.make_jaxpr(self._product(None))(self.inputs).jaxpr)
        return launch.problem

    @property
    def untuned(self) -> Config:
        return _dispatch.untuned(self.problem, self.device).config

    @functools.cached_property
    def defaults(self) -> list[Config]:
        names = _dispatch.tunable_backends(self.problem, self.device)
        return [_dispatch.load_backend(name).default_config(self.problem, self.device) for name in names]

    def _candidates(self, backend: str) -> Sequence[Config]:
        return _dispatch.load_backend(backend).candidate_configs(self.problem, self.device)

    def _product(self, config: Config | None) -> Callable[[Inputs], jax.Array]:
        return functools.partial(_cases.ours, transpose_rhs=self.transpose_rhs, config=config)

    def _error(self, result: jax.Array) -> float:
        return _cases.error(result, self.answer)

    def run(self, most: int) -> dict[Config, float]:
        """The times of the defaults, and of up to `most` other configs for each backend, that give the right result."""
        times, configs = self._times(self.defaults), []
        for default, time in times.items():
            configs.append(default)
            if time <= _WORTH_SEARCHING * min(times.values()):
                configs += [config for config in self._candidates(default.backend) if config != default][:most]
        return self._times(configs)

    def winners(self, times: dict[Config, float]) -> dict[Config, float]:
        best: dict[str, Config] = {}
        for config in sorted(times, key=lambda config: times[config] * (1 if config in self.defaults else _NOISE)):
            best.setdefault(config.backend, config)
        return {config: times[config] for config in best.values()}

    def _times(self, configs: Sequence[Config]) -> dict[Config, float]:
        new = [config for config in configs if config not in self._calls]
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            compiling = {config: threads.submit(self._compiled, config) for config in new}
            for config in with_progress(new, lambda config: f"{self.problem} on {config.backend or 'its default'}"):
                self._check(config, compiling[config].result)
        calls = {config: self._calls[config] for config in configs if config in self._calls}
        return _timing.microseconds(calls) if calls else {}

    def _compiled(self, config: Config) -> Any:
        return jax.jit(self._product(config)).lower(self.inputs).compile()

    def _check(self, config: Config, compiled: Callable[[], Any]) -> None:
        try:
            error = self._error(compiled()(self.inputs))
        except jax.errors.JaxRuntimeError as failure:
            if "RESOURCE_EXHAUSTED" not in str(failure):
                raise
            self.faults[config] = "it needs more memory than there is"
            return
        if error <= _cases.ERROR_LIMIT:
            self._calls[config] = lambda: compiled()(self.inputs).block_until_ready()
        else:
            self.faults[config] = f"its result is wrong, with an error of {error:.1e}"
