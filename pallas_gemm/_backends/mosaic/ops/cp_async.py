"""Loads by cp.async, 16 bytes a thread, into tiles that ldmatrix reads without bank conflicts.

Unlike TMA they need no descriptor, whose fetch would add a trip to memory before the first byte moves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import sync
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Barriers, Lowered, MemRef
from pallas_gemm._backends.operands import ALIGNMENT_BYTES
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar

_THREADS = 128


def unit_offset(row: Int, unit: Int, units_in_row: int) -> Int:
    """Where a tile keeps a 16-byte unit. The same unit of 8 consecutive rows falls in 8 different banks."""
    linear = row * units_in_row + unit
    return (linear ^ (linear // max(units_in_row, 8) % min(units_in_row, 8))) * ALIGNMENT_BYTES


class Copy(NamedTuple):
    """From `source[lead, row:, column:]`, enough to fill `target[slot]`. Zeros stand in past an axis's end."""

    source: Ref
    lead: Scalar
    row: Scalar
    column: Scalar
    target: Ref  # [tiles, rows, columns], with a power of two of 16-byte units in a row.
    slot: Scalar
    inside: bool  # No part of it can lie past an axis's end.
    unit_offset: Callable[[Int, Int, int], Int] = unit_offset


def load(copies: Sequence[Copy], barriers: Barriers, index: Scalar) -> None:
    """Starts the copies, from a whole warpgroup. `barriers[index]` completes when all have landed."""
    if interpreting():
        for copy in copies:
            _, rows, columns = copy.target.shape
            window = copy.source.at[copy.lead, pl.ds(copy.row, rows), pl.ds(copy.column, columns)]
            plgpu.copy_gmem_to_smem(window, copy.target.at[copy.slot], barriers.at[index])
        return

    def emit(_: Lowering, barriers: mgpu.BarrierRef, index: Lowered, places: list[tuple[MemRef, ...]]) -> None:
        for copy, (source, target, *start) in zip(copies, places, strict=True):
            _emit_copy(copy, source, Int.of(target), *map(Int.of, start))
        ptx.cp_async_mbarrier_arrive_noinc(sync.barrier_address(barriers, index))

    places = [(c.source, c.target, *map(jnp.int32, (c.slot, c.lead, c.row, c.column))) for c in copies]
    native(emit, barriers, index, places, writes=[barriers, *(copy.target for copy in copies)])


def _emit_copy(copy: Copy, source: MemRef, target: Int, index: Int, lead: Int, row: Int, column: Int) -> None:
    _, height, width = copy.source.shape
    _, rows, columns = copy.target.shape
    itemsize = copy.source.dtype.itemsize
    unit_elements = ALIGNMENT_BYTES // itemsize
    units = columns // unit_elements
    thread = ptx.steady_thread_in_warpgroup()
    own_row, own_unit = thread // units, thread % units
    row, column = row + own_row, column + own_unit * unit_elements
    first = ptx.global_address(source, (lead.widened() * height + row.widened()) * width + column.widened())
    tile = target + index * (rows * columns * itemsize)
    for done in range(0, rows * units, _THREADS):
        down, across = divmod(done, units)
        exists = None if copy.inside else (row < height - down) & (column < width - across * unit_elements)
        ptx.cp_async_16(
            tile + copy.unit_offset(own_row + down, own_unit + across, units),
            first + (down * width * itemsize + across * ALIGNMENT_BYTES),
            exists,
            when=thread < rows * units - done if done + _THREADS > rows * units else None,
        )
