"""Gathers rows by cp.async into the swizzled boxes that TMA would have filled. One warp does it, or a few share it.

A lane holds the indices of some rows in registers, and hands them to the lanes that copy those rows.
"""

from collections.abc import Sequence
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
from pallas_gemm._core import LANES, Ref, Scalar

_ABSENT = -1

type Held = list[jax.Array]  # A lane's indices. The interpreter has one vector, of all the lines'.


class Share(NamedTuple):
    """`warps` warps take turns at runs of `run` lines, of which there are `lines` in all."""

    lines: int
    run: int = LANES
    warp: int = 0
    warps: int = 1

    @property
    def tops(self) -> range:
        """The first line of each of this warp's runs."""
        return range(self.warp * self.run, self.lines, self.warps * self.run)

    def hold(self, indices: Ref, first: Scalar, end: Scalar, source_rows: int, start: Scalar = 0) -> Held:
        """Line `i` from `start` to `end` is row `indices[first + i]`, clipped to the source. The rest are absent."""
        if interpreting():
            line = lax.iota(jnp.int32, self.lines)
            rows = jnp.clip(indices[...][jnp.clip(first + line, 0, len(indices) - 1)], 0, source_rows - 1)
            return [jnp.where((line >= start) & (line < end), rows, _ABSENT)]
        skips = range(0, len(self.tops) * self.run, LANES)

        def emit(_: Lowering, memory: MemRef, first: Lowered, start: Lowered, end: Lowered) -> list[Lowered]:
            lane = ptx.thread_in_warpgroup() % LANES
            own = (lane // self.run * self.warps + self.warp) * self.run + lane % self.run
            held = []
            for line in (own + skip * self.warps for skip in skips):
                place = (Int.of(first) + line).at_least(0).at_most(len(indices) - 1)
                row = Int(ptx.ld_global(ptx.global_address(memory, place.widened()), 32))
                row, absent = row.at_least(0).at_most(source_rows - 1), Int.of(_ABSENT)
                is_present = (line >= Int.of(start)) & (line < Int.of(end))
                held.append(Int(is_present.choose(row.value, absent.value)).as_scalar())
            return held

        return native(emit, indices, *map(jnp.int32, (first, start, end)), results=[INT] * len(skips))


def prefetch(indices: Ref, first: Scalar) -> None:
    """Brings 256 indices from `first` on into the L1 cache, so that `hold` need not wait for memory."""

    def emit(_: Lowering, memory: MemRef, first: Lowered) -> None:
        place = (Int.of(first) + ptx.steady_thread_in_warpgroup() % LANES * 8).at_most(len(indices) - 1)
        ptx.prefetch_l1(ptx.global_address(memory, place.widened()))

    if not interpreting():
        native(emit, indices, jnp.int32(first))


def row_of(held: Sequence[Lowered], line: int, down: Int) -> Int:
    """While a kernel is lowered: the index of this warp's line `line + down`, or a negative one if that is absent."""
    return Int(ptx.shfl("idx", Int.of(held[line // LANES]).value, down + line % LANES))


def lines_at_once(target: tma.Rows) -> int:
    """One instruction of a warp copies so many."""
    return LANES * ALIGNMENT_BYTES // (target.elements * target.dtype.itemsize)


def copy(
    source: Ref,
    plane: Scalar,
    share: Share,
    held: Held,
    target: Ref,
    boxes: Sequence[tuple[Scalar, Scalar]],
    clears: bool = False,
) -> None:
    """Starts this warp's copies from `source [rows, planes, columns]`, with zeros past the last column.

    A box is its first column, and its first row in `target`, a multiple of 8. Absent lines become zeros if it
    `clears` them, and otherwise may hold anything.
    """
    (_, planes, width), elements, itemsize = source.shape, target.shape[1], source.dtype.itemsize
    if interpreting():
        for column, top in boxes if share.warp == 0 else ():
            columns = column + lax.iota(jnp.int32, elements)
            values = source[...][held[0][:, None], plane, jnp.minimum(columns, width - 1)]
            exists = (columns < width) & ((held[0][:, None] >= 0) | (not clears))
            target[pl.ds(top, share.lines)] = jnp.where(exists, values, jnp.zeros((), source.dtype))
        return
    row_bytes = elements * itemsize

    def emit(
        _: Lowering, source: MemRef, plane: Lowered, held: list[Lowered], target: MemRef, boxes: list[list[Lowered]]
    ) -> None:
        lane, units = ptx.steady_thread_in_warpgroup() % LANES, row_bytes // ALIGNMENT_BYTES
        down, byte, places = lane // units, lane % units * ALIGNMENT_BYTES, []
        for column, top in boxes:
            own = Int.of(column) + byte // itemsize
            first = ptx.global_address(source, Int.of(plane).widened() * width + own.widened())
            places.append((first, own < width, Int.of(target) + Int.of(top) * row_bytes))
        for turn, line in enumerate(share.tops):
            row = row_of(held, turn * share.run, down)
            offset = tma.swizzled(down + line % 8, byte, row_bytes) + line // 8 * 8 * row_bytes
            for first, exists, box in places:
                address = first + row.widened() * (planes * width * itemsize)
                ptx.cp_async_16(box + offset, address, *((exists & (row >= 0), None) if clears else (exists, row >= 0)))

    starts = [[*map(jnp.int32, box)] for box in boxes]
    native(emit, source, jnp.int32(plane), held, target, starts, writes=[target])
