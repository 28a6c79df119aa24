"""Finds the one tile of a block. The order of tiles is the shared schedule's, but no block is persistent."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.triton.arithmetic import running_max
from pallas_gemm._backends.triton.memory import Run, load
from pallas_gemm._core.grouping import SKIPPED, Groups, size_cap
from pallas_gemm._core.schedule import Schedule, Span, Tile, ceil_div, quotient

_WIDEST_WINDOW = 1024  # Groups that a block looks at in one step.
_CHIPLET_RUN = 32  # Neighbouring tiles that go to one chiplet.


def spread_over_chiplets(block: Any, blocks: int, chiplets: int) -> Any:
    """The hardware deals blocks to chiplets in turn, and each has its own L2 cache. This gives each a run of tiles."""
    period = chiplets * _CHIPLET_RUN
    if chiplets == 1 or blocks < period:
        return block
    place = lax.rem(block, period)
    moved = block - place + lax.rem(place, chiplets) * _CHIPLET_RUN + quotient(place, chiplets)
    return jnp.where(block < blocks - blocks % period, moved, block)


def find_tile(schedule: Schedule, index: Any, groups: Groups | None) -> Tile:
    """Tile `index`, which has no rows if the groups make fewer tiles. `groups` holds refs."""
    problem = schedule.problem
    if groups is None:
        row_tiles = ceil_div(problem.m, schedule.tile_m)
        batch = quotient(index, row_tiles * schedule.column_tiles)
        span = Span(0, problem.m, batch if problem.experts > 1 else 0, row_tiles, schedule.tile_m)
        return schedule.tile_in(index - batch * (row_tiles * schedule.column_tiles), 0, span, batch)
    start, rows, expert, above = _find_span(schedule, quotient(index, schedule.column_tiles), groups)
    span = Span(start, rows, expert, jnp.maximum(ceil_div(rows, schedule.tile_m), 1), schedule.tile_m)
    return schedule.tile_in(jnp.where(rows > 0, index - above * schedule.column_tiles, 0), 0, span, 0)


def _find_span(schedule: Schedule, row_tile: Any, groups: Groups) -> tuple[Any, Any, Any, Any]:
    """The first row, rows and expert of the span that holds a row of tiles, and the rows of tiles above the span.

    Span 0 lies before the groups, span g + 1 is group g, and the last is the rest. This is `_groups.resolve`.
    """
    problem = schedule.problem
    count, m = problem.groups, problem.m
    assert count is not None
    width = min(max(1 << (count + 1).bit_length(), 32), _WIDEST_WINDOW)

    def search(window: Any, state: Any) -> Any:
        total, edge, above, found = state
        spans = Run(window * width, width)
        group = spans.start - 1 + lax.iota(jnp.int32, width)

        def entries(ref: Any, lag: int) -> Any:
            return load(ref, Run(spans.start - lag, width, end=len(ref), first=0))

        if groups.offsets is None:
            sizes = jnp.minimum(entries(groups.sizes, 1), size_cap(m))
            ends = total + jnp.cumsum(sizes)
            starts, total = ends - sizes, total + sizes.sum()
        else:
            starts, ends = entries(groups.offsets, 1), entries(groups.offsets, 0)
        starts = jnp.minimum(jnp.maximum(running_max(starts), edge), m)
        ends = jnp.where(group == count, m, jnp.minimum(jnp.maximum(ends, starts), m))
        experts = group if groups.expert_ids is None else entries(groups.expert_ids, 1)
        live = (group >= 0) & (group < count) & (experts >= 0) & (experts < problem.experts)
        if groups.num_active is not None:
            live &= group < load(groups.num_active, 0)
        rows = jnp.where(group <= count if schedule.fills else live, ends - starts, 0)
        tiles = ceil_div(rows, schedule.tile_m)
        through = above + jnp.cumsum(tiles)
        here = (through - tiles <= row_tile) & (row_tile < through)
        fields = starts, rows, jnp.where(live, experts, SKIPPED), through - tiles
        found = tuple(old + jnp.where(here, field, 0).sum() for old, field in zip(found, fields, strict=True))
        return total, ends.max(), through.max(), found

    zero, windows = jnp.int32(0), ceil_div(count + 2, width)
    state = zero, zero, zero, (zero,) * 4
    return (search(0, state) if windows == 1 else lax.fori_loop(0, windows, search, state))[-1]
