"""From a tile's accumulators to the result: bias, gating, the epilogue's program, and `fill`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.epilogue.store import Store, Window
from pallas_gemm._backends.mosaic.ops import fragments, pointwise
from pallas_gemm._backends.operands import gate_and_up_are_interleaved
from pallas_gemm._core.problem import Arrays, Problem
from pallas_gemm._core.schedule import Tile, ceil_div


def layout_for(problem: Problem, arrays: Arrays) -> fragments.Layout:
    return fragments.DEINTERLEAVED if gate_and_up_are_interleaved(problem, arrays.w) else fragments.PLAIN


@dataclasses.dataclass(frozen=True)
class TileEpilogue:
    """One consumer's part of a tile: `strips` strips as wide as a fragment, from `tile.column`."""

    refs: Arrays
    store: Store
    tile: Tile
    strips: int

    @property
    def problem(self) -> Problem:
        return self.store.problem

    def _column(self, strip: Any) -> Any:
        return self.tile.column + strip * self.store.layout.columns

    def _window(self, strip: Any, top: Any) -> Window:
        tile = self.tile
        rows = jnp.minimum(tile.rows - top, self.store.rows)
        return Window(tile.batch, tile.row + top, rows, self._column(strip), tile.column_start, tile.column_end)

    def _place_of(self, number: Any) -> tuple[Any, Any]:
        """The strip and the top of a fragment."""
        down = lax.div(number, jnp.int32(self.strips))
        return number - down * self.strips, down * self.store.rows

    def window_of(self, number: Any) -> Window:
        return self._window(*self._place_of(number))

    def _load(self, ref: Any, start: Any, **options: Any) -> jax.Array:
        return fragments.load(self.store.layout, self.store.rows, ref, start, **options)

    @property
    def _bias_is_by_row(self) -> bool:
        """As it is when the operands have changed places."""
        return any(ref.shape[1] > 1 for ref in self.refs.bias)

    def _biases(self, strip: int, top: int = 0) -> list[jax.Array]:
        refs, column = self.refs.bias, self._column(strip)
        if len(refs) != 1 or self.problem.gating is None:
            return [self._load(ref, (self.tile.expert, self.tile.row + top, column)) for ref in refs]
        step, up = (2, 1) if self.problem.gating == "interleaved" else (1, self.problem.out_n)
        starts = [(self.tile.expert, 0, column * step + offset) for offset in (0, up)]
        return [self._load(refs[0], start, column_step=step) for start in starts]

    def _operand(self, position: int, strip: int, top: int) -> jax.Array:
        kind, tile = self.problem.operand_kinds[position], self.tile
        if kind in ("row", "column"):
            axis, first = (1, tile.row + top) if kind == "row" else (0, self._column(strip))
            return fragments.indices(self.store.layout, self.store.rows, axis, first)
        lead = tile.expert if kind == "per_expert" else tile.batch
        return self._load(self.refs.operands[position], (lead, tile.row + top, self._column(strip)))

    def load_ahead(self) -> list[tuple[list[jax.Array], dict[int, jax.Array]]]:
        """For each strip, the biases and the operands that all rows share. The products hide these loads."""
        shared = [at for at, ref in enumerate(self.refs.operands) if ref is not None and ref.shape[1] == 1]
        return [
            (self._biases(strip), {position: self._operand(position, strip, 0) for position in shared})
            for strip in range(self.strips)
        ]

    def fragment_count(self) -> Any:
        return ceil_div(self.tile.rows, self.store.rows) * self.strips

    def write(
        self,
        read: Callable[[int, int, int], jax.Array],
        height: int,
        ahead: Any,
        position: Any,
        is_mine: Callable[[int], Any] = lambda fragment: True,
    ) -> None:
        """Finishes the fragments that `is_mine` picks by their number.

        `read(block, top, rows)` gives accumulators, `height` rows at most. With gating, blocks come in pairs:
        gate then up, or two of interleaved columns.
        """
        each = 2 if self.problem.gating else 1

        def write_fragment(number: int, strip: int, top: int) -> None:
            rows, (biases, shared) = min(self.store.rows, height - top), ahead[strip]
            if top and self._bias_is_by_row:
                biases = self._biases(strip, top)
            values: Any = [read(strip * each + part, top, rows) for part in range(each)]
            if gate_and_up_are_interleaved(self.problem, self.refs.w):
                values = fragments.deinterleave(self.store.layout, *values)
            if biases:
                values = [value + bias[:, :rows] for value, bias in zip(values, biases, strict=True)]
            operands = [
                (shared[at] if at in shared else self._operand(at, strip, top))[:, :rows]
                for at in range(len(self.refs.operands))
            ]
            result = pointwise.evaluate(self.problem.program, [*values, *operands])
            self.store.write(result, self._window(strip, top), position + number)

        def write_rows(top: int) -> None:
            for strip in range(self.strips):
                number = top // self.store.rows * self.strips + strip
                pl.when(is_mine(number))(functools.partial(write_fragment, number, strip, top))

        for top in range(0, height, self.store.rows):
            pl.when(top < self.tile.rows)(functools.partial(write_rows, top))

    def write_fill(self, position: Any) -> None:
        @pl.loop(0, self.fragment_count())
        def _(index: Any) -> None:
            strip, top = self._place_of(index)
            start = 0, self.tile.row + top, self._column(strip)
            fill = self._load(self.refs.fill, start, transposed=self.problem.transpose_out)
            self.store.write(fill, self._window(strip, top), position + index)
