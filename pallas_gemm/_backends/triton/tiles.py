"""Finds the one tile of a block. The order of tiles is the shared schedule's, but no block is persistent."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.triton.arithmetic import previous, scan
from pallas_gemm._backends.triton.memory import gather
from pallas_gemm._core import Groups, Scalar, Schedule, Tile, ceil_div, quotient
from pallas_gemm._core.schedule import Span
from pallas_gemm._core.spans import Edge, in_window

_WIDEST_WINDOW = 1024  # Groups that a block looks at in one step.
_CHIPLET_RUN = 32  # Neighbouring tiles that go to one chiplet.

type _Search = tuple[Edge, jax.Array, list[jax.Array]]


def spread_over_chiplets(block: Scalar, blocks: int, chiplets: int) -> Scalar:
    """The hardware deals blocks to chiplets in turn, and each has its own L2 cache. This gives each a run of tiles."""
    period = chiplets * _CHIPLET_RUN
    if chiplets == 1 or blocks < period:
        return block
    place = lax.rem(block, period)
    moved = block - place + lax.rem(place, chiplets) * _CHIPLET_RUN + quotient(place, chiplets)
    return jnp.where(block < blocks - blocks % period, moved, block)


def find_tile(schedule: Schedule, index: Scalar, groups: Groups | None) -> Tile:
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


def _find_span(schedule: Schedule, row_tile: Scalar, groups: Groups) -> list[jax.Array]:
    """Returns the first row, rows and expert of the span that holds a row of tiles, and the rows of tiles above it."""
    count = schedule.problem.groups
    assert count is not None
    lanes = _Window(min(max(1 << (count + 1).bit_length(), 32), _WIDEST_WINDOW))

    def search(window: Scalar, state: _Search) -> _Search:
        edge, above, found = state
        starts, rows, experts, edge = in_window(schedule.problem, groups, lanes, window, edge, schedule.fills)
        tiles = ceil_div(rows, schedule.tile_m)
        through = above + jnp.cumsum(tiles)
        here = (through - tiles <= row_tile) & (row_tile < through)
        fields = starts, rows, experts, through - tiles
        found = [old + jnp.where(here, field, 0).sum() for old, field in zip(found, fields, strict=True)]
        return edge, through.max(), found

    zero, windows = jnp.int32(0), ceil_div(count + 2, lanes.width)
    state = (zero, zero), zero, [zero] * 4
    return (search(0, state) if windows == 1 else lax.fori_loop(0, windows, search, state))[-1]


@dataclasses.dataclass(frozen=True)
class _Window:
    """A `spans.Window` that is a tensor of the whole block."""

    width: int
    load = staticmethod(gather)
    running_sum = staticmethod(jnp.cumsum)
    running_max = staticmethod(functools.partial(scan, jnp.maximum))
    previous = staticmethod(previous)

    def index(self) -> jax.Array:
        return lax.iota(jnp.int32, self.width)

    def pick(self, values: jax.Array, lane: Scalar) -> jax.Array:
        return jnp.where(self.index() == lane, values, 0).sum()
