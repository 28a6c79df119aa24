"""A weight gradient that picks its factors' rows from their sources, without a copy."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from pallas_gemm._backends.gradient import Plan
from pallas_gemm._core import Device
from pallas_gemm._core.weight_gradient import Gathered
from pallas_gemm._dispatch import Choice
from pallas_gemm._dispatch.gradient import choose_gathering
from pallas_gemm._primitives.operation import Launch
from pallas_gemm._primitives.shortcut import take_shortcut
from pallas_gemm._primitives.weight_gradient import Factors, OuterSum


@dataclasses.dataclass(frozen=True)
class _Shortcut:
    plan: Plan
    choice: Choice = dataclasses.field(compare=False)

    @property
    def device(self) -> Device:
        return self.plan.device

    def launches(self) -> list[Launch]:
        return [Launch(self.plan.shown, self.choice)]

    def as_dot(self, arrays: Any) -> None:
        """A checkpoint's policy is asked only about the forward pass."""

    def run(self, arrays: Any) -> jax.Array:
        return self.plan.run(*arrays)


def gathered_or(
    operation: OuterSum,
    factors: Factors,
    rows: tuple[jax.Array | None, jax.Array | None],
    general: Callable[[], jax.Array],
) -> jax.Array:
    """`factors` has no leading axes. One with int32 `rows` is a source, of which row `i` is `source[clip(rows[i])]`.

    `general()` is the same `[experts, p, q]` through a copy, and serves where the backend cannot gather.
    """
    left, right, groups = factors
    pairs = list(zip((left, right), rows, strict=True))
    if groups is None or 0 in (len(left), len(right)):
        return general()
    copies = [jax.ShapeDtypeStruct((len(each if at is None else at), each.shape[1]), each.dtype) for each, at in pairs]
    problem = operation.problem(copies[0], copies[1], groups, operation.experts, is_dense=False)
    problem = dataclasses.replace(problem, gathers=(rows[0] is not None, rows[1] is not None))
    if 0 in (problem.m, problem.groups, problem.out.size):
        return general()
    if not (chosen := choose_gathering(problem, operation.device, operation.backend, operation.gradient_config)):
        return general()
    sources = (each if at is None else Gathered(each, at) for each, at in pairs)
    return take_shortcut(_Shortcut(chosen[1], chosen[0]), (*sources, groups), general)
