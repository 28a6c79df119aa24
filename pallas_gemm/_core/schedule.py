"""Turns groups into tiles, inside a kernel.

Tiles start at their group's first row, and a group is cut into tiles of nearly equal height, so no
padding is needed and little is computed in vain. Rows that only take `fill` are tiles too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core.grouping import SKIPPED, Groups
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.spans import Edge, Window, in_window
from pallas_gemm._core.types import Ref, Scalar

LANES = 32
_MANY_HEIGHTS = 8

type _Search = tuple[_Turn, jax.Array, Edge]


class Lanes(Window, Protocol):
    """Integers with one value in each of 32 lanes, to look at 32 groups at once."""

    def prefetch(self, ref: Ref) -> None: ...
    def maximum(self, values: jax.Array) -> jax.Array: ...
    def count(self, mask: jax.Array) -> jax.Array: ...


class Tile(NamedTuple):
    """One CTA's share of the result, and of K."""

    batch: Scalar
    expert: Scalar  # It is SKIPPED if the rows only take `fill`.
    row: Scalar  # It counts within the batch entry.
    rows: Scalar  # It is 0 where the CTA only keeps its partner company.
    plane: Scalar
    column: Scalar  # It may lie before `column_start` by less than the alignment.
    column_start: Scalar  # The CTA writes only the result's columns from `column_start` to `column_end`.
    column_end: Scalar
    first_step: Scalar = 0
    steps: Scalar = 0

    def step(self, index: Scalar) -> Scalar:
        """The tile's step `index`, counted within all of K."""
        return index if isinstance(self.first_step, int) and not self.first_step else index + self.first_step


def ceil_div(count: Any, size: Any) -> Any:
    if isinstance(count, int) and isinstance(size, int):
        return -(-count // size)
    return quotient(count + (size - 1), size)


def round_up(count: Any, step: int) -> Any:
    return ceil_div(count, step) * step


def quotient(count: Scalar, size: Scalar) -> jax.Array:
    """Divides numbers that are never negative, which spares the fix-ups of `//`."""
    return lax.div(jnp.uint32(count), jnp.uint32(size)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """Clusters of `cluster_m` by `cluster_n` CTAs are dealt tiles in turn."""

    problem: Problem
    tile_m: int
    tile_n: int  # In columns of the result.
    row_step: int
    column_alignment: int  # A plane's first tile starts at a multiple of this.
    cluster_m: int = 1
    cluster_n: int = 1
    panel_m: int
    sort_groups: bool = False
    fills: bool

    @functools.cached_property
    def _planes(self) -> list[tuple[int, int, int, int, int]]:
        """For each plane: its number, first tile's column, first column, end, and count of tiles."""
        table = []
        for plane, start, end in self.problem.planes:
            origin = start - start % self.column_alignment
            table.append((plane, origin, start, end, ceil_div(end - origin, self.tile_n * self.cluster_n)))
        return table

    @property
    def column_tiles(self) -> int:
        return sum(tiles for *_, tiles in self._planes)

    @property
    def most_tiles(self) -> int:
        """A bound on the clusters' tiles, exact without groups."""
        problem = self.problem
        row_tiles = ceil_div(problem.m, self.tile_m * self.cluster_m)
        if problem.groups is not None:
            row_tiles = min(problem.m, row_tiles + problem.groups + 1)
        return problem.batch * row_tiles * self.column_tiles

    @functools.cached_property
    def heights(self) -> list[int]:
        """Every height that a tile can have, in rising order."""
        if self.problem.groups is not None:
            tallest = min(self.tile_m, round_up(self.problem.m, self.row_step))
            steps = range(self.row_step, tallest, self.row_step)
            # Each is a mainloop to compile. Only a short group gets a low one, and then its weights take the time.
            thinned = (height for height in steps if 3 * height > 2 * tallest or height % (2 * self.row_step) == 0)
            heights = [*(thinned if len(steps) >= _MANY_HEIGHTS else steps), tallest]
            low = sum(2 * height < tallest for height in heights)
            are_rare = self.problem.m >= self.problem.groups * tallest * self.cluster_m
            return heights[max(low - 1, 0) :] if are_rare else heights
        row_tiles, height = self._cut(self.problem.m)
        starts = (tile * height for tile in range(max(row_tiles - 1, 0) * self.cluster_m, row_tiles * self.cluster_m))
        last_rows = (min(max(self.problem.m - start, 1), height) for start in starts)
        return sorted({height, *(min(round_up(rows, self.row_step), height) for rows in last_rows)})

    def height_index(self, tile: Tile) -> jax.Array:
        """The position in `heights` of the lowest one that holds the tile's rows."""
        return sum((jnp.int32(tile.rows > height) for height in self.heights[:-1]), jnp.int32(0))

    def _cut(self, rows: Any) -> tuple[Any, Any]:
        """How many clusters' tiles lie along `rows`, and how tall a CTA's tile is."""
        minimum, maximum = (min, max) if isinstance(rows, int) else (jnp.minimum, jnp.maximum)
        row_tiles = ceil_div(rows, self.tile_m * self.cluster_m)
        even_share = ceil_div(rows, maximum(row_tiles, 1) * self.cluster_m)
        return row_tiles, minimum(round_up(even_share, self.row_step), self.tile_m)

    def _ranks(self, rank: Scalar) -> tuple[Scalar, Scalar]:
        """A CTA's place in its cluster, along M and along N."""
        if 1 in (self.cluster_m, self.cluster_n):
            return (rank if self.cluster_m > 1 else 0), (rank if self.cluster_n > 1 else 0)
        return rank & 1, rank >> 1

    def tile_in(self, index: Scalar, rank: Scalar, span: "Span", batch: Scalar) -> Tile:
        """Tile `index` of a span of rows. Tiles go down each panel's columns, and panels alternate direction."""
        panel = quotient(index, self.panel_m * self.column_tiles)
        index -= panel * (self.panel_m * self.column_tiles)
        panel_height = jnp.minimum(span.row_tiles - panel * self.panel_m, self.panel_m)
        if isinstance(span.row_tiles, int):  # Dividing by two constants is quicker than by one variable.
            last_height = span.row_tiles % self.panel_m or self.panel_m
            across = jnp.where(panel_height < self.panel_m, quotient(index, last_height), quotient(index, self.panel_m))
        else:
            across = quotient(index, panel_height)
        down = panel * self.panel_m + index - across * panel_height
        across = jnp.where((panel & 1) == 1, self.column_tiles - 1 - across, across)
        rank_m, rank_n = self._ranks(rank)
        above = (down * self.cluster_m + rank_m) * span.height
        where: Any = None
        earlier = 0
        for plane, origin, start, end, tiles in self._planes:
            block = (across - earlier) * self.cluster_n + rank_n
            here = [jnp.int32(value) for value in (plane, origin + block * self.tile_n, start, end)]
            if where is not None:
                here = [jnp.where(across >= earlier, *pair) for pair in zip(here, where, strict=True)]
            where, earlier = here, earlier + tiles
        rows = jnp.minimum(jnp.maximum(span.rows - above, 0), span.height)
        return Tile(jnp.int32(batch), jnp.int32(span.expert), span.start + above, rows, *where)

    def walk[C](
        self,
        visit: Callable[[Tile, C], C],
        carry: C,
        *,
        cluster: Scalar,
        clusters: int,
        rank: Scalar,
        groups: Groups | None,
        lanes: Lanes,
    ) -> C:
        """Folds `visit` over the tiles of CTA `rank` of one cluster. `groups` holds refs."""

        def take_turns(turn: "_Turn", total: Scalar, tile_at: Callable[[Scalar], Tile]) -> "_Turn":
            # The deal reverses in each round, so that whoever got the tallest tile next gets the shortest.
            def take(turn: _Turn) -> _Turn:
                index, stride = turn.tile + turn.stride, 2 * clusters - turn.stride
                return _Turn(index, stride, visit(tile_at(turn.tile), turn.carry))

            turn = lax.while_loop(lambda turn: turn.tile < total, take, turn)
            return turn._replace(tile=turn.tile - total)

        turn = _Turn(cluster, 2 * (clusters - cluster) - 1, carry)
        if groups is not None:
            return self._walk_groups(take_turns, turn, rank, groups, lanes).carry
        return take_turns(turn, self.most_tiles, functools.partial(self.dense_tile, rank=rank)).carry

    def dense_tile(self, index: Scalar, rank: Scalar) -> Tile:
        row_tiles, height = self._cut(self.problem.m)
        batch = quotient(index, row_tiles * self.column_tiles) if self.problem.batch > 1 else 0
        span = Span(0, self.problem.m, batch if self.problem.experts > 1 else 0, row_tiles, height)
        return self.tile_in(index - batch * (row_tiles * self.column_tiles), rank, span, batch)

    def _walk_groups(self, take_turns: Any, turn: "_Turn", rank: Scalar, groups: Groups, lanes: Lanes) -> "_Turn":
        assert self.problem.groups is not None
        windows = ceil_div(self.problem.groups + 2, LANES)
        for ref in (groups.sizes, groups.offsets, groups.expert_ids):
            if ref is not None and windows > 1:
                lanes.prefetch(ref)

        def sweep(state: tuple[_Turn, jax.Array]) -> tuple[_Turn, jax.Array]:
            """Takes the spans of one rating, and finds the next lower rating."""
            turn, wanted = state

            def take_window(window: Scalar, state: _Search) -> _Search:
                turn, lower, edge = state
                starts, rows, experts, edge = in_window(self.problem, groups, lanes, window, edge, self.fills)
                row_tiles, heights = self._cut(rows)
                spans, tiles = (starts, rows, experts, row_tiles, heights), row_tiles * self.column_tiles
                if self.sort_groups:
                    rating = jnp.where(experts == SKIPPED, 1, heights)
                    lower = jnp.maximum(lower, lanes.maximum(jnp.where((rating < wanted) & (tiles > 0), rating, 0)))
                    tiles = jnp.where(rating == wanted, tiles, 0)
                through = lanes.running_sum(tiles)

                def tile_at(index: Scalar) -> Tile:
                    lane = lanes.count(through <= index)
                    span = Span(*(lanes.pick(field, lane) for field in spans))
                    return self.tile_in(index - lanes.pick(through - tiles, lane), rank, span, batch=0)

                return take_turns(turn, lanes.pick(through, LANES - 1), tile_at), lower, edge

            zero = jnp.int32(0)
            return lax.fori_loop(0, windows, take_window, (turn, zero, (zero, zero)))[:2]

        state = turn, jnp.int32(self.heights[-1])
        return (lax.while_loop(lambda state: state[1] > 0, sweep, state) if self.sort_groups else sweep(state))[0]


class Span(NamedTuple):
    """Consecutive rows that share an expert."""

    start: Scalar
    rows: Scalar
    expert: Scalar
    row_tiles: Scalar
    height: Scalar


class _Turn(NamedTuple):
    tile: Scalar  # The cluster's next tile, counted from the first that is still ahead.
    stride: Scalar
    carry: Any
