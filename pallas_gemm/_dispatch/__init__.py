"""Chooses a backend and a config for a problem on a device, with the reasons against the others."""

import dataclasses
import importlib
from collections.abc import Container, Sequence
from typing import Any, cast

from pallas_gemm._backends import Backend, SlotsBackend, UnsupportedError
from pallas_gemm._core import Device, Problem, Slots
from pallas_gemm._dispatch import jax_changes, tuning_cache
from pallas_gemm.configs import Config

# Fastest first. They are imported on demand, because importing Pallas is slow.
_MODULES = {
    "ffi": "pallas_gemm._backends.ffi",
    "skinny": "pallas_gemm._backends.mosaic.skinny.backend",
    "hopper": "pallas_gemm._backends.mosaic.sm90.backend",
    "blackwell": "pallas_gemm._backends.mosaic.sm100.backend",
    "hip": "pallas_gemm._backends.hip",
    "gluon": "pallas_gemm._backends.gluon",
    "triton": "pallas_gemm._backends.triton",
    "xla": "pallas_gemm._backends.xla",
}
BACKENDS = tuple(_MODULES)
_MOST_COLUMNS_TO_GATHER = 512  # Measured on Hopper, as are the next.
_ROWS_THAT_HIDE_A_GATHER, _MOST_COLUMNS_TO_HIDE = 8192, 1536  # In a forward product of 16-bit weights.


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    config: Any  # None for a weight gradient.
    rejected: dict[str, str]


def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name]))


def requested_backend(backend: Any, config: Any) -> str | None:
    """The backend that the two arguments name together, if any."""
    if backend is not None and (not isinstance(backend, str) or backend not in _MODULES):
        raise ValueError(f"backend: got {backend!r}, expected None or one of {', '.join(map(repr, _MODULES))}")
    if config is None:
        return backend
    if not isinstance(config, Config) or type(config) is Config:
        raise TypeError(f"config: got {config!r}, expected None or a backend's config from pallas_gemm.configs")
    if config.backend and backend not in (None, config.backend):  # A `GradientConfig` may name none.
        raise ValueError(f"config: got {type(config).__name__}, expected a config for backend {backend!r}")
    return config.backend or backend


def choose(problem: Problem, device: Device, backend: str | None, config: Config | None) -> Choice:
    return (config is None and _tuned(problem, device, backend)) or untuned(problem, device, backend, config)


def _unable_backends(problem: Problem, device: Device) -> dict[str, str]:
    return {name: reason for name in _MODULES if (reason := load_backend(name).why_not(problem, device)) is not None}


def _backends_except(unable: Container[str]) -> list[str]:
    return [name for name in _MODULES if name not in unable]


def tunable_backends(problem: Problem, device: Device) -> list[str]:
    def is_tunable(name: str) -> bool:
        backend = load_backend(name)
        is_wanted = not hasattr(backend, "build") or backend.is_worth_tuning(problem, device)
        return is_wanted and not _why_unready(name, device)

    return list(filter(is_tunable, _backends_except(_unable_backends(problem, device))))


def _why_unready(name: str, device: Device, is_named: bool = False) -> str | None:
    """Importing and building take seconds, so this is asked last, of a backend that would otherwise run."""
    backend, why_changed = load_backend(name), jax_changes.why_broken if is_named else jax_changes.why_set_aside
    return backend.build(device) if hasattr(backend, "build") else why_changed(name, device)


def untuned(problem: Problem, device: Device, backend: str | None = None, config: Config | None = None) -> Choice:
    rejected = _unable_backends(problem, device)
    if backend is not None and (reason := rejected.get(backend) or _why_unready(backend, device, is_named=True)):
        raise UnsupportedError(f"backend {backend!r} cannot run {problem}: {reason}")
    for name in [backend] if backend else _backends_except(rejected):
        candidate = load_backend(name)
        if backend is None and (reason := candidate.why_slow(problem, device) or _why_unready(name, device)):
            rejected[name] = reason
            continue
        its_config = config or candidate.default_config(problem, device)
        if not (fault := candidate.config_fault(problem, its_config, device)):
            return Choice(name, its_config, rejected)
        rejected[name] = f"its default config cannot work here ({fault})"
    raise ValueError(fault)  # Only for a named backend, because "xla" takes everything.


def _tuned(problem: Problem, device: Device, backend: str | None) -> Choice | None:
    configs = tuning_cache.fastest_first(problem, device)
    unable = _unable_backends(problem, device) if configs else {}
    for config in configs:
        if config.backend in unable or backend not in (None, config.backend):
            continue
        if _why_unready(config.backend, device, is_named=backend is not None):
            continue
        if fault := load_backend(config.backend).config_fault(problem, config, device):
            tuning_cache.warn(f"has a config for {problem} that cannot work ({fault})")
            continue
        slower = () if backend else _backends_except(unable)
        reasons = unable | dict.fromkeys(slower, f"tuning found {config.backend!r} faster")
        return Choice(config.backend, config, {name: why for name, why in reasons.items() if name != config.backend})
    return None


def may_extend(device: Device, backend: str | None) -> bool:
    """Spares most calls the tracing that it takes to ask `choose_extended`."""
    if backend is None:
        return device.arch == "sm_90" or device.has_tensor_memory
    return hasattr(load_backend(backend), "run_extended")


def choose_extended(
    problem: Problem, plain: Problem, device: Device, backend: str | None, config: Config | None
) -> Choice | None:
    """The backend of `plain`, which is the product without the extensions, if it can also run `problem`."""
    choice = choose(plain, device, backend, config)
    candidate = load_backend(choice.backend)
    if not hasattr(candidate, "run_extended") or candidate.why_not_extended(problem, device):
        return None
    its_config = config or candidate.default_config(problem, device)
    fault = candidate.config_fault(problem, its_config, device)
    return None if fault else dataclasses.replace(choice, config=its_config)


def wants_to_gather(columns: int, backend: str | None, recipe: str | None, plain_forward_rows: int = 0) -> bool:
    """Each tile of columns gathers the rows anew, and a copy is made once. But a recipe would quantize that copy."""
    is_hidden = plain_forward_rows >= _ROWS_THAT_HIDE_A_GATHER
    return bool(backend or recipe) or columns <= (_MOST_COLUMNS_TO_HIDE if is_hidden else _MOST_COLUMNS_TO_GATHER)


def load_slots_backend() -> SlotsBackend:
    return cast(SlotsBackend, importlib.import_module("pallas_gemm._backends.mosaic.skinny.slots.backend"))


def why_sort(products: Sequence[Slots], device: Device) -> str | None:
    """Why these products need their rows sorted. Asking the backend imports Mosaic, so a change in JAX comes first."""
    set_aside = device.capability >= 90 and jax_changes.why_set_aside("skinny", device)
    return set_aside or load_slots_backend().why_sort(products, device)


def choose_for_slots(slots: Slots, device: Device) -> Choice:
    """Only the skinny kernel reads its experts' ids itself."""
    return Choice("skinny", load_slots_backend().default_config(slots, device), {})
