"""The steps along K that a tile takes. Split-K and the weight gradient differ from a plain product only here."""

from collections.abc import Callable
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.mosaic.ops.lanes import current_lanes
from pallas_gemm._backends.mosaic.ops.launch import cta_rank, plain_loop
from pallas_gemm._core import Groups, Ref, Scalar, Tile, ceil_div
from pallas_gemm._core.spans import by_expert
from pallas_gemm._core.weight_gradient import BLOCK_ROWS

DEPTH = 64  # Rows in a stage. Each span starts a new stage.
SLICE = 16  # Rows in an instruction.
SLICES = DEPTH // SLICE


class EqualSteps(NamedTuple):
    """Each of the `split_k` CTAs of a tile takes `steps` steps. Those past the end of K multiply zeros."""

    steps: int
    split_k: int = 1

    def of(self, tile: Tile) -> Tile:
        return tile._replace(first_step=cta_rank() * self.steps if self.split_k > 1 else 0, steps=self.steps)

    def steps_before(self, tiles: jax.Array, counted: jax.Array) -> jax.Array:
        """Those of the earlier tiles. A product frees the register that counts them."""
        return tiles * self.steps

    def walk[C](self, tile: Tile, visit: Callable[[jax.Array, Scalar, C], C], carry: C) -> C:
        """Folds `visit(index, the step within all of K, carry)` over the tile's steps."""
        return plain_loop(tile.steps, lambda index, carry: visit(index, tile.step(index), carry), carry)


class Spans(NamedTuple):
    """Runs of rows, expert by expert. An expert without rows has one empty span, whose stage is all zeros."""

    ends: jax.Array
    rows: jax.Array
    first: jax.Array | None  # Each expert's first span, or None if expert `e` has span `e`.
    slices: jax.Array  # Each expert's depth. Only its last stage counts as less than a whole one.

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


def _entry(table: jax.Array, index: Scalar) -> jax.Array:
    """Inside the kernel, where the table is a ref."""
    return current_lanes().load(cast(Ref, table), jnp.asarray(index))


class Cursor(NamedTuple):
    span: Scalar
    end: Scalar
    remaining: Scalar  # So many rows lie before the span's end.


class ExpertRows(NamedTuple):
    """A tile's K is its expert's rows, and its first step is the first of their spans."""

    spans: Spans

    def slices(self, tile: Tile) -> jax.Array:
        return _entry(self.spans.slices, tile.expert)

    def of(self, tile: Tile) -> Tile:
        first = tile.expert if self.spans.first is None else _entry(self.spans.first, tile.expert)
        return tile._replace(first_step=first, steps=ceil_div(self.slices(tile), SLICES))

    def steps_before(self, tiles: jax.Array, counted: jax.Array) -> jax.Array:
        return counted

    def _cursor(self, span: Scalar) -> Cursor:
        span = jnp.minimum(span, len(self.spans.rows) - 1)
        return Cursor(span, _entry(self.spans.ends, span), _entry(self.spans.rows, span))

    def walk[C](self, tile: Tile, visit: Callable[[jax.Array, Cursor, C], C], carry: C) -> C:
        def step(index: jax.Array, state: tuple[Cursor, C]) -> tuple[Cursor, C]:
            cursor, carry = state[0], visit(index, *state)
            onward = cursor._replace(remaining=cursor.remaining - DEPTH)
            return lax.cond(onward.remaining > 0, lambda: onward, lambda: self._cursor(cursor.span + 1)), carry

        return plain_loop(tile.steps, step, (self._cursor(tile.first_step), carry))[1]


class BlockRanges(NamedTuple):
    """Each expert's blocks of FP8 factors. An expert without rows has the last block, which is all zeros."""

    first: jax.Array
    counts: jax.Array

    @classmethod
    def of(cls, groups: Groups, m: int, experts: int) -> Self:
        """An expert has at most one group with rows, which are whole blocks."""
        ends, rows, bounds = by_expert(groups, m, experts)
        if bounds is not None:
            ends, rows = ends[bounds[:-1]], jnp.where(jnp.diff(bounds) > 0, rows[bounds[:-1]], 0)
        return cls(jnp.where(rows > 0, ends - rows, m - 1) // BLOCK_ROWS, jnp.maximum(rows // BLOCK_ROWS, 1))


class ExpertBlocks(NamedTuple):
    """A tile's steps are its expert's blocks."""

    ranges: BlockRanges

    def of(self, tile: Tile) -> Tile:
        first, count = (_entry(table, tile.expert) for table in self.ranges)
        return tile._replace(first_step=first, steps=count)

    def steps_before(self, tiles: jax.Array, counted: jax.Array) -> jax.Array:
        return counted

    def walk[C](self, tile: Tile, visit: Callable[[jax.Array, Scalar, C], C], carry: C) -> C:
        return plain_loop(tile.steps, lambda index, carry: visit(index, tile.step(index), carry), carry)


type KRanges = EqualSteps | ExpertRows | ExpertBlocks
