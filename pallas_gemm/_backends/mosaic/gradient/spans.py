"""The rows of each expert, as tables that XLA makes before the kernel starts."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax

from pallas_gemm._core import grouping
from pallas_gemm._core.grouping import SKIPPED, Groups
from pallas_gemm._core.schedule import ceil_div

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
        offsets, ids = grouping.resolve(groups, m, experts)
        ends, rows = offsets[1:], jnp.where(ids == SKIPPED, 0, jnp.diff(offsets))
        if groups.expert_ids is None:
            ends, rows = (jnp.pad(each[:experts], (0, max(experts - len(each), 0))) for each in (ends, rows))
            ends = jnp.where(rows > 0, ends, 0)  # XLA would fuse a bare slice with the kernel's call.
            return cls(ends, rows, None, jnp.maximum(ceil_div(rows, SLICE), 1))
        ids, ends, rows = lax.sort((jnp.where(rows > 0, ids, experts), ends, rows), is_stable=True)
        bounds = jnp.searchsorted(ids, jnp.arange(experts + 1, dtype=jnp.int32), method="scan_unrolled")
        slices_before = jnp.pad(jnp.cumsum(ceil_div(rows, DEPTH) * SLICES, dtype=jnp.int32), (1, 0))
        last, has_rows = bounds[1:] - 1, jnp.diff(bounds) > 0
        slices = slices_before[last] - slices_before[bounds[:-1]] + ceil_div(rows[last], SLICE)
        first = jnp.where(has_rows, bounds[:-1], len(ids)).astype(jnp.int32)
        return cls(jnp.pad(ends, (0, 1)), jnp.pad(rows, (0, 1)), first, jnp.where(has_rows, slices, 1))
