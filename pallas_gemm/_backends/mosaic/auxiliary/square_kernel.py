"""Quantizes to "fp8_128x128" in one pass over memory, and can transpose on the way.

A CTA holds one block in its registers. It is all PTX, and has no twin for the interpreter.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.auxiliary import launch_ptx, runs
from pallas_gemm._backends.mosaic.auxiliary.runs import RUN
from pallas_gemm._backends.mosaic.ops import rounding, vectors
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering
from pallas_gemm._core import LANES, ceil_div
from pallas_gemm._formats import E4M3, FORMATS

FORMAT = FORMATS["fp8_128x128"]
_SIDE = FORMAT.block_rows
_WORDS = 64  # Of a thread.

type _Share = tuple[list[list[Int]], Iterable[tuple[Int, Sequence[Register]]]]  # Words, and runs with their places.


class _Block(NamedTuple):
    """Threads past an edge of the matrix repeat the work of the last ones, which changes no maximum."""

    array: Any
    source: MemRef
    start: Int  # The first element of its matrix.
    top: Int
    left: Int

    def straight(self, thread: Int) -> _Share:
        (*_, r, k), dtype, lanes = self.array.shape, self.array.dtype, _SIDE // RUN
        column, tops = (self.left + thread % lanes * RUN).at_most(k - RUN), range(0, _SIDE, _threads(dtype) // lanes)
        rows = [(self.top + top + thread // lanes).at_most(r - 1) for top in tops]
        elements = [self.start + row.widened() * k + column.widened() for row in rows]
        loaded = [vectors.load_words(self.source, element, RUN, dtype) for element in elements]
        return loaded, zip(elements, (vectors.widened(words, dtype) for words in loaded), strict=True)

    def transposed(self, thread: Int) -> _Share:
        (*_, r, k), dtype, (top, unit) = self.array.shape, self.array.dtype, runs.place_for_columns(thread)
        own = 16 // dtype.itemsize
        row, column = (self.top + top).at_most(r - RUN), (self.left + unit * own).at_most(k - own)
        corner = self.start + row.widened() * k + column.widened()
        loaded = [vectors.load_words(self.source, corner + down * k, own, dtype) for down in range(RUN)]
        first = self.start + column.widened() * r + row.widened()
        return loaded, zip((first + across * r for across in range(own)), runs.down(loaded, dtype), strict=True)


def _threads(dtype: np.dtype) -> int:
    return _SIDE * _SIDE * dtype.itemsize // (4 * _WORDS)


def _amax_of_cta(words: Sequence[Int], dtype: np.dtype, of_warps: Int) -> Register:
    """It compares bits, so that no word is widened yet, which would double the registers. NaN ranks highest."""

    def largest(mask: int) -> Int:
        return functools.reduce(Int.at_least, (word & mask for word in words))

    word = largest(0x7FFFFFFF) if dtype.itemsize == 4 else largest(0x7FFF0000) | largest(0x7FFF)
    thread, amax = ptx.thread_in_cta(), rounding.amax(rounding.floats(word, dtype), LANES)
    ptx.st_shared(of_warps + thread // LANES * 4, Int.bits_of(amax).value, thread % LANES < 1)
    ptx.bar_sync()
    quads = range(0, _threads(dtype) // LANES, 4)
    return rounding.amax([each for first in quads for each in ptx.ld_shared_floats(of_warps + 4 * first)], lanes=1)


def takes(array: Any, transposed: bool = False) -> bool:
    *_, r, k = array.shape
    return k % RUN == 0 and not (transposed and r % RUN) and 0 < math.prod(FORMAT.scales_shape(array.shape)) < 2**30


def run(array: jax.Array, transposed: bool = False) -> list[jax.Array]:
    """The values and the scales of a bfloat16, float16 or float32 array, or of its transpose."""
    (*lead, r, k), threads = array.shape, _threads(array.dtype)
    tall, wide = ceil_div(r, _SIDE), ceil_div(k, _SIDE)

    def emit(_: Lowering, source: MemRef, values: MemRef, scales: MemRef, of_warps: MemRef, cta: Lowered) -> None:
        thread, index = ptx.thread_in_cta(), Int.of(cta)
        matrix, down, across = index // (tall * wide), index // wide % tall, index % wide
        block = _Block(array, source, matrix.widened() * (r * k), down * _SIDE, across * _SIDE)
        loaded, own_runs = block.transposed(thread) if transposed else block.straight(thread)
        amax = _amax_of_cta([word for words in loaded for word in words], array.dtype, Int.of(of_warps))
        scale = rounding.float_scale(amax, FORMAT.encoding.largest)
        place = (matrix * wide + across) * tall + down if transposed else index
        ptx.st_global(ptx.global_address(scales, place.widened()), Int.bits_of(scale).value, thread < 1)
        for element, numbers in own_runs:
            # With one reciprocal for all runs, ptxas interleaves them and takes 255 registers.
            runs.store(values, element, numbers, ptx.opaque_copy(Int.bits_of(scale)).as_float())

    shape = (*lead, k, r) if transposed else array.shape
    out = [jax.ShapeDtypeStruct(shape, E4M3), jax.ShapeDtypeStruct(FORMAT.scales_shape(shape), jnp.float32)]
    scratch = [shared_memory((threads // LANES,), jnp.int32)]
    return launch_ptx(emit, "quantize_square", [array], out, scratch, math.prod(lead) * tall * wide, threads // 128)
