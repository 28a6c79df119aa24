"""The rows of each expert, as tables that XLA makes before the kernel starts."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from pallas_gemm._core.grouping import Groups
from pallas_gemm._core.schedule import ceil_div
from pallas_gemm._core.spans import by_expert

DEPTH = 64  # Rows in a stage. Each span starts a new stage.
SLICE = 16  # Rows in an instruction.
SLICES = DEPTH // SLICE


class Spans(NamedTuple):
    """Runs of rows, expert by expert. An expert without rows has one empty span, whose stage is all zeros."""

    ends: Any
    rows: Any
    first: Any  # Each expert's first span, or None if expert `e` has span `e`.
    slices: Any  # Each expert's depth. Only its last stage counts as less than a whole one.

    @classmethod
    def of(cls, groups: Groups, m: int, experts: int) -> Self:
        ends, rows, bounds = by_expert(groups, m, experts)
        if bounds is None:
            return cls(ends, rows, None, jnp.maximum(ceil_div(rows, SLICE), 1))
        slices_before = jnp.pad(jnp.cumsum(ceil_div(rows, DEPTH) * SLICES, dtype=jnp.int32), (1, 0))
        last, has_rows = bounds[1:] - 1, jnp.diff(bounds) > 0
        slices = slices_before[last] - slices_before[bounds[:-1]] + ceil_div(rows[last], SLICE)
        first = jnp.where(has_rows, bounds[:-1], len(rows))
        return cls(jnp.pad(ends, (0, 1)), jnp.pad(rows, (0, 1)), first, jnp.where(has_rows, slices, 1))
