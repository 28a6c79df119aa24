"""Quantizes to "fp8_1x128" in one pass over memory. XLA reads the array twice: for the scales, then the values.

It is all PTX, with nothing shared between warps, so it has no twin for the interpreter.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.auxiliary import launch_ptx, runs
from pallas_gemm._backends.mosaic.auxiliary.runs import RUN
from pallas_gemm._backends.mosaic.ops import rounding, vectors
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering
from pallas_gemm._core import ceil_div
from pallas_gemm._formats import E4M3, FORMATS

FORMAT = FORMATS["fp8_1x128"]
_LANES = FORMAT.k_unit // RUN  # Threads that share a block.
_TURNS = 2  # Blocks that a thread loads before it works on them.
_BLOCKS = 128 // _LANES * _TURNS  # Of a warpgroup.


def takes(array: Any) -> bool:
    return array.shape[-1] % RUN == 0 and 0 < math.prod(FORMAT.scales_shape(array.shape)) < 2**30


def run(array: jax.Array) -> list[jax.Array]:
    """The values and the scales of a bfloat16, float16 or float32 array."""
    scales_shape = FORMAT.scales_shape(array.shape)
    k, in_row, blocks = array.shape[-1], scales_shape[-1], math.prod(scales_shape)

    def emit(_: Lowering, source: MemRef, values: MemRef, scales: MemRef, group: Lowered) -> None:
        thread, loaded = ptx.steady_thread_in_warpgroup(), []
        for first in range(0, _BLOCKS, 128 // _LANES):
            # Threads past the end repeat the work of the last ones, which changes no maximum.
            block = (Int.of(group) * _BLOCKS + first + thread // _LANES).at_most(blocks - 1)
            column = (block % in_row * FORMAT.k_unit + thread % _LANES * RUN).at_most(k - RUN)
            element = (block // in_row).widened() * k + column.widened()
            loaded.append((block, element, vectors.load_words(source, element, RUN, array.dtype)))
        for block, element, words in loaded:
            numbers = vectors.widened(words, array.dtype)
            scale = rounding.float_scale(rounding.amax(numbers, _LANES), FORMAT.encoding.largest)
            ptx.st_global(ptx.global_address(scales, block.widened()), Int.bits_of(scale).value, thread % _LANES < 1)
            runs.store(values, element, numbers, scale)

    out = [jax.ShapeDtypeStruct(array.shape, E4M3), jax.ShapeDtypeStruct(scales_shape, jnp.float32)]
    return launch_ptx(emit, "quantize", [array], out, [], ceil_div(blocks, _BLOCKS), 1)
