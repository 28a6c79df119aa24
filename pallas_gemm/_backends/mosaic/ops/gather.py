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
from pallas_gemm._core import LANES, Ref, Scalar

_ABSENT = -1

type Held = list[jax.Array]  # A lane's indices. The interpreter has one vector, of all the lines'.


class Share(NamedTuple):
    """`warps` warps take turns at runs of `run` lines, of which there are `lines` in all.

    One instruction copies a run. The neighbouring lanes that copy a line hold its indices for as many turns.
    """

    lines: int
    run: int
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
        lanes = LANES // self.run
        skips = range(0, len(self.tops) * self.run, LANES)

        def emit(_: Lowering, memory: MemRef, first: Lowered, start: Lowered, end: Lowered) -> list[Lowered]:
            lane = ptx.thread_in_warpgroup() % LANES
            own = (lane % lanes * self.warps + self.warp) * self.run + lane // lanes
            held = []
            for line in (own + skip * self.warps for skip in skips):
                place = (Int.of(first) + line).at_least(0).at_most(len(indices) - 1)
                row = Int(ptx.ld_global(ptx.global_address(memory, place.widened()), 32))
                row, absent = row.at_least(0).at_most(source_rows - 1), Int.of(_ABSENT)
                is_present = (line >= Int.of(start)) & (line < Int.of(end))
                held.append(Int(is_present.choose(row.value, absent.value)).as_scalar())
            return held

        return native(emit, indices, *map(jnp.int32, (first, start, end)), results=[INT] * len(skips))

    def rows(self, held: Sequence[Lowered]) -> Iterator[tuple[int, Int]]:
        """While a kernel is lowered: each of `tops`, with the index of this lane's line, negative if that is absent."""
        lanes = LANES // self.run
        for indices, tops in zip(held, itertools.batched(self.tops, lanes), strict=True):
            yield from [(top, ptx.shfl_within(lanes, Int.of(indices), at)) for at, top in enumerate(tops)]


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
    row_bytes, within_eight = elements * itemsize, sorted({line % 8 for line in share.tops})

    def emit(
        _: Lowering, source: MemRef, plane: Lowered, held: list[Lowered], target: MemRef, boxes: list[list[Lowered]]
    ) -> None:
        lane, units = ptx.steady_thread_in_warpgroup() % LANES, row_bytes // ALIGNMENT_BYTES
        down, byte, places = lane // units, lane % units * ALIGNMENT_BYTES, []
        for column, top in boxes:
            own = Int.of(column) + byte // itemsize
            first = ptx.global_address(source, Int.of(plane).widened() * width + own.widened())
            box = Int.of(target) + Int.of(top) * row_bytes
            # Hidden from LLVM, which would otherwise keep a register for the address of each run.
            starts = {at: ptx.opaque_copy(box + tma.swizzled(down + at, byte, row_bytes)) for at in within_eight}
            places.append((first, own < width, starts))
        for line, row in share.rows(held):
            for first, exists, starts in places:
                address = first + row.widened() * (planes * width * itemsize)
                place = starts[line % 8] + line // 8 * 8 * row_bytes
                ptx.cp_async_16(place, address, *((exists & (row >= 0), None) if clears else (exists, row >= 0)))

    corners = [[*map(jnp.int32, box)] for box in boxes]
    native(emit, source, jnp.int32(plane), held, target, corners, writes=[target])
