"""From a tile's accumulators to its outputs: scales for all of K, bias, gating, each output's program, and `fill`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.epilogue.stores import Store
from pallas_gemm._backends.mosaic.ops import fragments, pointwise
from pallas_gemm._backends.mosaic.ops.direct_store import Window
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._backends.operands import gate_and_up_are_interleaved, scale_of_sums
from pallas_gemm._core import Arrays, Problem, Ref, Scalar, Tile, ceil_div

type Reader = Callable[[int, int, int], Fragment]  # It gives the sums of (MMA tile, top, rows).


def swapped_layout(problem: Problem, refs: Arrays) -> fragments.Layout:
    """The layout after gating, where `w` was operand A."""
    return fragments.DEINTERLEAVED if gate_and_up_are_interleaved(problem, refs.w) else fragments.SWAPPED


class ColumnInputs(NamedTuple):
    """What all rows of a strip share. Scales and biases come for gate and up, or not at all."""

    scales: list[Fragment]
    biases: list[Fragment]
    operands: dict[int, Fragment]


@dataclasses.dataclass(frozen=True)
class TileEpilogue:
    """One consumer's part of a tile: `strips` strips as wide as a fragment, from `tile.column`."""

    problem: Problem
    refs: Arrays
    stores: Sequence[Store]  # There is one for each program, and all take the same fragments.
    tile: Tile
    strips: int
    remainder: float = 1.0  # The decoder left out this factor.
    loaded: Callable[[int, int], dict[int, Fragment]] = lambda strip, top: {}  # It gives the operands that TMA loads.

    @property
    def _layout(self) -> fragments.Layout:
        return self.stores[0].layout

    @property
    def _rows(self) -> int:
        return self.stores[0].rows

    def _column(self, strip: Scalar) -> Scalar:
        return self.tile.column + strip * self._layout.columns

    def _window(self, strip: Scalar, top: Scalar) -> Window:
        tile = self.tile
        rows = jnp.minimum(tile.rows - top, self._rows)
        return Window(tile.batch, tile.row + top, rows, self._column(strip), tile.column_start, tile.column_end)

    def _place_of(self, number: Scalar) -> tuple[jax.Array, jax.Array]:
        """The strip and the top of a fragment."""
        down = lax.div(number, jnp.int32(self.strips))
        return number - down * self.strips, down * self._rows

    def window_of(self, number: Scalar) -> Window:
        return self._window(*self._place_of(number))

    def _by_weight(self, refs: Sequence[Ref], strip: int, top: int = 0, transposed: bool = False) -> list[Fragment]:
        """Loads side arrays that have an entry for each column of `w`, for gate and up apart."""
        load = functools.partial(fragments.load, self._layout, self._rows, transposed=transposed)
        expert, column, gating = self.tile.expert, self._column(strip), self.problem.gating
        if len(refs) != 1 or gating is None:
            return [load(ref, (expert, self.tile.row + top, column)) for ref in refs]
        step, up = (2, 1) if gating == "interleaved" else (1, self.problem.out_n)
        return [load(refs[0], (expert, 0, column * step + offset), column_step=step) for offset in (0, up)]

    def _operand(self, position: int, strip: int, top: int) -> Fragment:
        kind, tile = self.problem.operand_kinds[position], self.tile
        if kind in ("row", "column"):
            axis, first = (1, tile.row + top) if kind == "row" else (0, self._column(strip))
            return fragments.indices(self._layout, self._rows, axis, first)
        start = tile.expert if kind == "per_expert" else tile.batch, tile.row + top, self._column(strip)
        return fragments.load(self._layout, self._rows, self.refs.operands[position], start)

    def load_ahead(self) -> list[ColumnInputs]:
        """It has an entry for each strip. The products hide these loads, where there are registers for them."""
        shared = [at for at, ref in enumerate(self.refs.operands) if ref is not None and ref.shape[1] == 1]
        weights = () if self.problem.sums_across_blocks else self.refs.w  # Their decoder then takes every scale.
        scales = [ref for w in weights if (ref := scale_of_sums(w)) is not None]
        return [
            ColumnInputs(
                [scale * self.remainder for scale in self._by_weight(scales, strip, transposed=True)],
                self._by_weight(self.refs.bias, strip),
                {position: self._operand(position, strip, 0) for position in shared},
            )
            for strip in range(self.strips)
        ]

    def fragment_count(self) -> jax.Array:
        return ceil_div(self.tile.rows, self._rows) * self.strips

    def _sums(self, read: Reader, strip: int, top: int, rows: int, ahead: ColumnInputs) -> list[Fragment]:
        """Gate and up, or the one sum, with their scales and biases."""
        parts, (scales, biases, _), tile = 2 if self.problem.gating else 1, ahead, self.tile
        if top and any(ref.shape[1] > 1 for ref in self.refs.bias):  # It is so in a transposed problem.
            biases = self._by_weight(self.refs.bias, strip, top)
        sums = [read(strip * parts + part, top, rows) for part in range(parts)]
        if gate_and_up_are_interleaved(self.problem, self.refs.w):
            sums = list(fragments.deinterleave(self._layout, *sums))
        if scales:
            sums = [each * scale[:, :rows] for each, scale in zip(sums, scales, strict=True)]
        elif self.remainder != 1:
            sums = [each * self.remainder for each in sums]
        if (ref := scale_of_sums(self.refs.x)) is not None:
            start = tile.plane, tile.batch * self.problem.m + tile.row + top, 0
            of_rows = fragments.load(self._layout, self._rows, ref, start)
            sums = [each * of_rows[:, :rows] for each in sums]
        return [each + bias[:, :rows] for each, bias in zip(sums, biases, strict=True)] if biases else sums

    def write(
        self,
        read: Reader,
        height: int,
        ahead: list[ColumnInputs],
        position: Scalar,
        is_mine: Callable[[int], Scalar] = lambda fragment: True,
    ) -> None:
        """Finishes the fragments that `is_mine` picks by their number, from sums that are `height` rows tall.

        With gating, MMA tiles come in pairs: gate then up, or two of interleaved columns.
        """

        def write_fragment(number: int, strip: int, top: int, of_rows: dict[int, Fragment]) -> None:
            rows, held = min(self._rows, height - top), ahead[strip].operands | of_rows | self.loaded(strip, top)
            inputs = self._sums(read, strip, top, rows, ahead[strip]) + [
                (held[at] if at in held else self._operand(at, strip, top))[:, :rows]
                for at in range(len(self.refs.operands))
            ]
            # All come before any store, since what they share would take more registers than their results.
            results = [pointwise.evaluate(store.output.programs[0], inputs) for store in self.stores]
            for store, result in zip(self.stores, results, strict=True):
                store.write(result, self._window(strip, top), position + number)

        def write_rows(top: int) -> None:
            by_row = (
                at for at, ref in enumerate(self.refs.operands) if ref is not None and ref.shape[2] == 1 < ref.shape[1]
            )
            of_rows = {at: self._operand(at, 0, top) for at in by_row}
            for strip in range(self.strips):
                number = top // self._rows * self.strips + strip
                pl.when(is_mine(number))(functools.partial(write_fragment, number, strip, top, of_rows))

        for top in range(0, height, self._rows):
            pl.when(top < self.tile.rows)(functools.partial(write_rows, top))

    def write_fill(self, position: Scalar) -> None:
        @pl.loop(0, self.fragment_count())
        def _(index: jax.Array) -> None:
            strip, top = self._place_of(index)
            start, transposed = (0, self.tile.row + top, self._column(strip)), self.problem.transpose_out
            fill = fragments.load(self._layout, self._rows, self.refs.fill, start, transposed=transposed)
            for store in self.stores:
                store.write(fill, self._window(strip, top), position + index)
