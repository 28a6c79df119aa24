"""Checks and times one case."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import tqdm

import pallas_gemm as pg
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import Case, Inputs

OURS = "pallas_gemm"


class Contestant(NamedTuple):
    call: Callable[[], Any]  # Returns when the device is done.
    to_jax: Callable[[Any], jax.Array] = lambda result: result


type Entrant = Callable[[Inputs], Contestant | None]  # None if it cannot run these inputs.


@dataclasses.dataclass(frozen=True)
class Measurement:
    case: Case
    backend: str
    errors: dict[str, float]
    microseconds: dict[str, float]

    @property
    def is_right(self) -> bool:
        return self.errors[OURS] <= _cases.ERROR_LIMIT

    @property
    def tflops(self) -> float:
        return self.case.flops / self.microseconds[OURS] / 1e6

    def speedup_over(self, peer: str) -> float | None:
        """Returns None if the peer did not run, or gave a wrong result."""
        if peer not in self.errors or self.errors[peer] > _cases.ERROR_LIMIT:
            return None
        return self.microseconds[peer] / self.microseconds[OURS]


def jitted(function: Callable[[Inputs], jax.Array], inputs: Inputs) -> Contestant:
    compiled = jax.jit(function)
    return Contestant(lambda: compiled(inputs).block_until_ready())


def xla(inputs: Inputs) -> Contestant | None:
    contestant = jitted(_cases.with_xla, _cases.for_xla(inputs))
    try:
        contestant.call()
    except jax.errors.JaxRuntimeError as error:  # ragged_dot needs memory for E times M rows.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    return contestant


def measure(case: Case, peers: Mapping[str, Entrant], check_peers: bool = True) -> Measurement:
    inputs = _cases.make_inputs(case)
    entrants = {OURS: jitted(_cases.ours, inputs), **{name: enter(inputs) for name, enter in peers.items()}}
    contestants = {name: contestant for name, contestant in entrants.items() if contestant is not None}
    answer = _cases.float32_answer(inputs)
    checked = contestants if check_peers else {OURS: contestants[OURS]}
    errors = {name: _cases.error(each.to_jax(each.call()), answer) for name, each in checked.items()}
    times = _timing.microseconds({name: each.call for name, each in contestants.items()})
    return Measurement(case, pg.explain(_cases.ours, inputs)[0].backend, errors, times)


def with_progress[T](items: Sequence[T], label: Callable[[T], str] = str) -> Iterator[T]:
    """Draws a bar on standard error."""
    with tqdm.tqdm(items, leave=False, mininterval=0) as bar:
        for item in bar:
            bar.set_description(label(item))
            yield item
