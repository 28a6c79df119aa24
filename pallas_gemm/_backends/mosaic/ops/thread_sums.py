"""Adds up sums of which every thread of a CTA has a part, as after dot products on CUDA cores."""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting, with_ints
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Fragment, Lowered, Register
from pallas_gemm._core import LANES, Ref


def scratch(sums: int, warpgroups: int) -> Ref:
    """It has a place for each warp's part of each sum."""
    return shared_memory((sums * warpgroups * 4,), jnp.float32)


def add_up(
    sums: Accumulators, places: Ref, width: int, then: Callable[[Callable[[int, int, int], Fragment]], None]
) -> None:
    """`sums` has an MMA tile for each column, with a register for each row, and a fragment takes `width` columns.

    The first warp, which holds those columns, calls `then` with what reads the fragments.
    """
    if interpreting():
        then(sums.read)
        return
    warps, rows = places.shape[0] // len(sums.numbers), sums.tile_registers

    def add_lanes(places: Int) -> Lowered:
        thread = ptx.thread_in_cta()
        for number, total in enumerate(ptx.read_accumulators(sums.numbers)):
            for distance in (16, 8, 4, 2, 1):
                total = arith.addf(total, ptx.shfl("bfly", total, distance))
            ptx.st_shared(places + (thread // LANES + number * warps) * 4, total, when=thread % LANES < 1)
        ptx.bar_sync()
        return (thread // LANES).as_scalar()

    def add_warps(part: int, places: Int) -> Lowered:
        """Columns and rows that the tile lacks repeat its last."""
        column, row = fragments.SWAPPED.origin()
        column = column.at_most(width - 1) + part * width % sums.mma_tiles

        def total(down: int) -> Register:
            first = places + (column * rows + (row + down).at_most(rows - 1)) * (4 * warps)
            return ptx.add_floats(
                [*itertools.chain(*(ptx.ld_shared_floats(first + 4 * at) for at in range(0, warps, 4)))]
            )

        totals = [total(down) for down in range(min(rows, 2))]
        return fragments.from_registers(totals * (4 // len(totals)))

    def read(part: int, top: int, height: int) -> Fragment:
        return with_ints(lambda places: add_warps(part, places), places, results=fragments.shape_of(height))

    pl.when(with_ints(add_lanes, places, results=INT, writes=[places]) == 0)(lambda: then(read))
