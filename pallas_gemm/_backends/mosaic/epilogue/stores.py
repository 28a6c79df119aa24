"""The ways from a finished fragment to an output.

A store touches only its tile's own rows and columns, since other CTAs write those around them.
"""

import dataclasses
from typing import Protocol

import jax.numpy as jnp

from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.direct_store import Window
from pallas_gemm._backends.mosaic.ops.row_reduction import RowReduction
from pallas_gemm._backends.mosaic.ops.staging import Staging
from pallas_gemm._backends.mosaic.pipeline.ring import wrap
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._backends.operands import QUANTIZED_RESULT
from pallas_gemm._core import Output, Ref, Scalar, quotient


class Store(Protocol):
    @property
    def output(self) -> Output: ...

    @property
    def layout(self) -> fragments.Layout: ...

    @property
    def rows(self) -> int:
        """The most rows that a fragment may have."""

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        """Stores the `position`-th fragment of this warpgroup."""


@dataclasses.dataclass(frozen=True)
class StagedStore(Staging):
    """It takes its buffers in turn."""

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        """With several buffers one barrier serves twice: after it, this one is filled, and the next is free."""
        count = self.buffers.shape[1]
        slot = wrap(position, count)
        if count == 1:
            self.wait_for_buffers(pending=0)
        self.stage(fragment, slot)
        self.publish()
        self.wait_for_buffers(pending=max(count - 2, 0))
        self.send(window, slot)


@dataclasses.dataclass(frozen=True)
class PacedStore(Staging):
    """It has a buffer for each fragment of a tile, which `write` only fills. Another warp sends them."""

    is_sent_by_a_warp = True

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        self.stage(fragment, position)


@dataclasses.dataclass(frozen=True)
class ProgramStore:
    """It is for program `part` of its store's output, and takes turn `turn` among those that share the buffers."""

    store: Store
    part: int
    turn: int
    turns: int

    @property
    def output(self) -> Output:
        return dataclasses.replace(self.store.output, programs=(self.store.output.programs[self.part],))

    @property
    def layout(self) -> fragments.Layout:
        return self.store.layout

    @property
    def rows(self) -> int:
        return self.store.rows

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        left = self.part * self.store.output.n // len(self.store.output.programs)
        window = window._replace(column=window.column + left, start=window.start + left, end=window.end + left)
        self.store.write(fragment, window, position * self.turns + self.turn)


@dataclasses.dataclass(frozen=True)
class _ReducingStore:
    output: Output
    layout: fragments.Layout
    rows: int
    reduction: RowReduction
    out: Ref  # It takes one float32 for each row of a run of columns.

    def _masked(self, fragment: Fragment, window: Window, run: int) -> Fragment:
        """Columns past the result's end hold whatever the program made of them."""
        if self.output.n % run == 0:
            return fragment
        columns = fragments.indices(self.layout, self.rows, 0, window.column)[:, : fragment.shape[1]]
        return jnp.where(columns < window.end, fragment, 0)


@dataclasses.dataclass(frozen=True)
class SummedStore(_ReducingStore):
    """`out` is `[batch, fragments along a row, m]`."""

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        sums = self.reduction.sums(self._masked(fragment, window, self.layout.columns), position)
        start = window.batch, quotient(window.column, self.layout.columns), window.row
        self.reduction.store(sums, self.out, start, 2, jnp.where(window.column < window.end, window.rows, 0))


@dataclasses.dataclass(frozen=True)
class QuantizedStore(_ReducingStore):
    """`out` is the scales. A block is one fragment, or one from each warpgroup, of which the first stores the scale."""

    values: Store

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        block = QUANTIZED_RESULT.k_unit
        quotients, scales = self.reduction.quantized(self._masked(fragment, window, block), self.output.dtype, position)
        starts_a_block = (window.column < window.end) & (window.column & (block - 1) == 0)
        start = window.batch, window.row, quotient(window.column, block)
        self.reduction.store(scales, self.out, start, 1, jnp.where(starts_a_block, window.rows, 0))
        self.values.write(quotients, window, position)
