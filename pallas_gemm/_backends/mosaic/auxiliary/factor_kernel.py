"""Gathers, quantizes and transposes a weight gradient's factor in one pass over memory. XLA takes three.

It is all PTX, and has no twin for the interpreter.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.auxiliary import launch_ptx, runs
from pallas_gemm._backends.mosaic.auxiliary.runs import RUN
from pallas_gemm._backends.mosaic.ops import rounding
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._backends.operands import ALIGNMENT_BYTES, FLOATS
from pallas_gemm._compat.mosaic_lowering import Lowering
from pallas_gemm._core import Device, ceil_div
from pallas_gemm._core.factor_blocks import Blocks
from pallas_gemm._core.weight_gradient import BLOCK_ROWS, FACTOR_FORMAT
from pallas_gemm._formats.qarray import QArray

_UNITS = 16  # A warpgroup has so many units of 16 bytes of each row.


def quantized(blocks: Blocks, factor: Any, device: Device) -> QArray:
    """The same as `blocks.quantized(factor)`."""
    source, rows = blocks.in_source(factor)
    (count, _), width, own = rows.shape, source.shape[1], ALIGNMENT_BYTES // source.dtype.itemsize
    if device.simulated or source.dtype not in FLOATS or width % own:
        return blocks.quantized(factor)
    across = ceil_div(width, _UNITS * own)

    def emit(_: Lowering, memory: MemRef, table: MemRef, values: MemRef, scales: MemRef, cta: Lowered) -> None:
        (top, unit), block = runs.place_for_columns(ptx.steady_thread_in_warpgroup()), (Int.of(cta) // across).widened()
        # Threads past the end repeat the work of the last ones.
        column = ((Int.of(cta) % across * _UNITS + unit) * own).at_most(width - own).widened()
        indices = ptx.global_address(table, block * BLOCK_ROWS + top.widened())
        own_rows = [row for at in range(0, 4 * RUN, 16) for row in ptx.ld_global_v4(indices + at)]
        addresses = (ptx.global_address(memory, row.widened() * width + column) for row in own_rows)
        loaded = [ptx.ld_global_v4(address, row >= 0) for address, row in zip(addresses, own_rows, strict=True)]
        first = block * width + column
        own_scales: list[Int] = []
        for numbers in runs.down(loaded, source.dtype):
            amax = rounding.amax(numbers, lanes=1)
            for distance in (4, 8, 16):
                amax = ptx.float_instruction("max.NaN", amax, ptx.shfl("bfly", amax, distance))
            scale = rounding.float_scale(amax, FACTOR_FORMAT.encoding.largest)
            runs.store(values, (first + len(own_scales)) * BLOCK_ROWS + top.widened(), numbers, scale)
            own_scales.append(Int.bits_of(scale))
        for at in range(0, own, 4):
            ptx.st_global_v4(ptx.global_address(scales, first + at), own_scales[at : at + 4], top < 1)

    out = [
        jax.ShapeDtypeStruct((count, width, BLOCK_ROWS), FACTOR_FORMAT.values_dtype),
        jax.ShapeDtypeStruct((count, width, 1), jnp.float32),
    ]
    values, scales = launch_ptx(emit, "quantize_factor", [source, rows], out, [], count * across, 1)
    return QArray(values, scales, FACTOR_FORMAT.name)
