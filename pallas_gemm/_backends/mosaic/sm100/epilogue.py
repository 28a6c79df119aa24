"""Takes a tile's accumulators from TMEM to the outputs, one fragment at a time."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.epilogue import TileEpilogue
from pallas_gemm._backends.mosaic.epilogue.stores import Store
from pallas_gemm._backends.mosaic.ops.tcgen05 import accumulators
from pallas_gemm._backends.mosaic.sm100.tiling import GATED_RUN, Tiling
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._backends.operands import gate_and_up_are_interleaved
from pallas_gemm._core import Arrays, Ref, Scalar, Tile, ceil_div, quotient


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Fragments are numbered along the rows of a CTA's part of a tile, and `warpgroups` take them in turn."""

    tiling: Tiling
    refs: Arrays
    own: Tile
    accumulators: Ref
    stores: list[Store]
    warpgroup: Scalar
    stored: Scalar  # It counts this warpgroup's fragments of earlier tiles.
    warpgroups: int
    remainder: float
    loaded: Callable[[Scalar], dict[int, Fragment]]  # It gives the operands that TMA loads, by a fragment's number.

    @property
    def _across(self) -> int:
        return self.tiling.own_shape[1] // self.tiling.layout.columns

    @property
    def most_fragments(self) -> int:
        return self.tiling.own_shape[0] // self.tiling.fragment_rows * self._across

    @property
    def turns(self) -> jax.Array:
        """This warpgroup has so many fragments with rows."""
        count = ceil_div(self.own.rows, self.tiling.fragment_rows) * self._across
        return quotient(count + (self.warpgroups - 1) - self.warpgroup, self.warpgroups)

    def corner(self, turn: Scalar) -> tuple[Scalar, Scalar]:
        """Returns a fragment's first row and column within `own`."""
        number = turn * self.warpgroups + self.warpgroup
        is_known = isinstance(turn, int) and self._across % self.warpgroups == 0
        down = turn * self.warpgroups // self._across if is_known else quotient(number, self._across)
        return down * self.tiling.fragment_rows, (number - down * self._across) * self.tiling.layout.columns

    def read(self, slot: Scalar, turn: Scalar, part: int) -> Fragment:
        tiling, layout, (top, left) = self.tiling, self.tiling.layout, self.corner(turn)
        if layout.swap_ab:
            column = (quotient(left, layout.columns) * tiling.parts + part) * tiling.width + top
        else:
            run = layout.columns if gate_and_up_are_interleaved(tiling.problem, self.refs.w) else GATED_RUN
            column = quotient(top, tiling.fragment_rows) * tiling.width + left
            column += (quotient(left, run) + part) * run if tiling.problem.gating else 0
        first = slot * tiling.accumulator_columns
        return accumulators.load(layout, tiling.fragment_rows, self.accumulators, first + column)

    def _of_fragment(self, turn: Scalar) -> TileEpilogue:
        own, (top, left) = self.own, self.corner(turn)
        rows = jnp.minimum(own.rows - top, self.tiling.fragment_rows)
        tile = own._replace(row=own.row + top, rows=rows, column=own.column + left)

        def loaded(strip: int, top: int) -> dict[int, Fragment]:
            return self.loaded(turn * self.warpgroups + self.warpgroup)

        return TileEpilogue(self.tiling.problem, self.refs, self.stores, tile, 1, self.remainder, loaded)

    def write(self, turn: Scalar, read: Callable[[int], Fragment]) -> None:
        """`read(part)` gives the fragment's sums."""
        shared = self._of_fragment(turn)
        shared.write(lambda part, *_: read(part), self.tiling.fragment_rows, shared.load_ahead(), self.stored + turn)

    def write_fill(self) -> None:
        pl.loop(0, self.turns)(lambda turn: self._of_fragment(turn).write_fill(self.stored + turn))
