"""Gathers rows by cp.async into the swizzled boxes that TMA would have filled. One warp does it, or a few share it.

A lane holds the indices of some rows in registers, and hands them to the lanes that copy those rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._backends.operands import ALIGNMENT_BYTES
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import LANES, Ref, Scalar, ceil_div, round_up

_ABSENT = -1
_BAND = 16  # Lines. They are shared out among warps, and skipped if absent, so many at a time.
_LINES_FOR_TMA = 36  # The first warp also starts TMA, which takes as long as copying so many.
_MOST_KEPT = 24  # A helper warp has registers for so many indices.

type Held = list[jax.Array]  # A lane's indices. The interpreter has one vector, of all the lines'.


class Share(NamedTuple):
    """One of `warps` warps has some of the `lines` lines. One instruction copies a `run` of them."""

    lines: int
    run: int
    warp: int = 0
    warps: int = 1
    lasts: bool = False  # Whether its indices serve many steps.

    @property
    def tops(self) -> range:
        """The first line of each of this warp's runs. The first warp has the last and the fewest."""
        without_first = ceil_div(self.lines, max(self.warps - 1, 1))
        each = round_up(min(ceil_div(self.lines + _LINES_FOR_TMA, self.warps), without_first), _BAND)
        start = (self.warp - 1) % self.warps * each
        return range(start, min(start + each, self.lines), self.run)

    @property
    def _keeps_its_own(self) -> bool:
        """Otherwise the neighbouring lanes that copy a line hold its indices in turn, and shuffle them at each step."""
        return self.lasts and len(self.tops) <= _MOST_KEPT

    def hold(self, indices: Ref, first: Scalar, end: Scalar, source_rows: int, start: Scalar = 0) -> Held:
        """Line `i` from `start` to `end` is row `indices[first + i]`, clipped to the source. The rest are absent."""
        if interpreting():
            line = lax.iota(jnp.int32, self.lines)
            rows = jnp.clip(indices[...][jnp.clip(first + line, 0, len(indices) - 1)], 0, source_rows - 1)
            return [jnp.where((line >= start) & (line < end), rows, _ABSENT)]
        lanes = LANES // self.run

        def emit(_: Lowering, memory: MemRef, first: Lowered, start: Lowered, end: Lowered) -> list[Lowered]:
            lane, held = ptx.thread_in_warpgroup() % LANES, []
            for line in (lane % lanes * self.run + lane // lanes + top for top in self.tops[::lanes]):
                place = (Int.of(first) + line).at_least(0).at_most(len(indices) - 1)
                row = Int(ptx.ld_global(ptx.global_address(memory, place.widened()), 32))
                row, absent = row.at_least(0).at_most(source_rows - 1), Int.of(_ABSENT)
                is_present = (line >= Int.of(start)) & (line < Int.of(end))
                held.append(Int(is_present.choose(row.value, absent.value)).as_scalar())
            return [row.at_least(0).as_scalar() for row in self._shuffled(held)] if self._keeps_its_own else held

        count = len(self.tops if self._keeps_its_own else self.tops[::lanes])
        return native(emit, indices, *map(jnp.int32, (first, start, end)), results=[INT] * count) if count else []

    def _shuffled(self, held: Sequence[Lowered]) -> Iterator[Int]:
        lanes = LANES // self.run
        for indices, tops in zip(held, itertools.batched(self.tops, lanes), strict=True):
            yield from [ptx.shfl_within(lanes, Int.of(indices), at) for at in range(len(tops))]

    def rows(self, held: Sequence[Lowered], end: Int | None = None) -> Iterator[tuple[int, Int, Int]]:
        """While a kernel is lowered: each of `tops`, the index of this lane's line, and whether to copy that.

        Beside running products an instruction takes several cycles. So kept indices are only checked by the band.
        """
        if self._keeps_its_own:
            assert end is not None
            return (
                (top, Int.of(row), end >= top // _BAND * _BAND + 1) for top, row in zip(self.tops, held, strict=True)
            )
        return ((top, row, row >= 0) for top, row in zip(self.tops, self._shuffled(held), strict=True))


def prefetch(by_row: Ref, first: Scalar) -> None:
    """Brings 256 indices or other numbers from `first` on into the L1 cache, so that no load waits for memory."""

    def emit(_: Lowering, memory: MemRef, first: Lowered) -> None:
        place = (Int.of(first) + ptx.steady_thread_in_warpgroup() % LANES * 8).at_most(by_row.size - 1)
        ptx.prefetch_l1(ptx.global_address(memory, place.widened()))

    if not interpreting():
        native(emit, by_row, jnp.int32(first))


def lines_at_once(target: tma.Rows) -> int:
    """One instruction of a warp copies so many."""
    return LANES * ALIGNMENT_BYTES // (target.elements * target.dtype.itemsize)


class Boxes(NamedTuple):
    """So many boxes, side by side from `column` of the source, and `apart` rows from one another from row `top`."""

    column: Scalar
    top: Scalar  # It is a multiple of 8.
    number: int
    apart: int


def copy(source: Ref, plane: Scalar, share: Share, held: Held, target: Ref, boxes: Boxes, end: Scalar | None) -> None:
    """Starts this warp's copies from `source [rows, planes, columns]`.

    With the `end` of the lines, the sum runs along the columns: those past the last become zeros, and absent lines may
    hold anything. Without it the sum runs along the lines, and it is the other way round.
    """
    (_, planes, width), elements, itemsize = source.shape, target.shape[1], source.dtype.itemsize
    if interpreting():
        for box in range(boxes.number if share.warp == 0 else 0):
            columns = boxes.column + box * elements + lax.iota(jnp.int32, elements)
            values = source[...][held[0][:, None], plane, jnp.minimum(columns, width - 1)]
            exists = held[0][:, None] >= 0 if end is None else columns < width
            target[pl.ds(boxes.top + box * boxes.apart, share.lines)] = jnp.where(
                exists, values, jnp.zeros((), source.dtype)
            )
        return
    row_bytes, within_eight = elements * itemsize, sorted({line % 8 for line in share.tops})

    def emit(_: Lowering, source: MemRef, held: list[Lowered], target: MemRef, scalars: list[Lowered]) -> None:
        plane, column, top, last = map(Int.of, scalars)
        lane, units = ptx.steady_thread_in_warpgroup() % LANES, row_bytes // ALIGNMENT_BYTES
        down, byte = lane // units, lane % units * ALIGNMENT_BYTES
        column += byte // itemsize
        first = ptx.global_address(source, plane.widened() * width + column.widened())
        has_columns = [column < width - box * elements for box in range(boxes.number)]
        # Hidden from LLVM, which would otherwise keep a register for the address of each run.
        corner = Int.of(target) + top * row_bytes
        starts = {at: ptx.opaque_copy(corner + tma.swizzled(down + at, byte, row_bytes)) for at in within_eight}
        for line, row, has_row in share.rows(held, last):
            address = first + row.widened() * (planes * width * itemsize)
            for box, has_column in enumerate(has_columns):
                place = starts[line % 8] + (line // 8 * 8 + box * boxes.apart) * row_bytes
                masks = (has_row, has_column) if end is None else (has_column, has_row)
                ptx.cp_async_16(place, address + box * row_bytes, *masks)

    scalars = [*map(jnp.int32, (plane, boxes.column, boxes.top, 0 if end is None else end))]
    if share.tops:
        native(emit, source, held, target, scalars, writes=[target])
