"""Quantizes in registers, with the results that `codec.encode` gives for a format's default rounding.

It is all PTX, and has no twin for the interpreter.
"""

import itertools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import math as mlir_math

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import LANES, Ref, Scalar, ceil_div
from pallas_gemm._formats import E8M0, Format
from pallas_gemm._formats.codec import SMALLEST_E4M3, SMALLEST_NORMAL
from pallas_gemm._formats.encodings import FP4, FP8, Encoding

_UNIT = 8  # A thread rounds so many elements at once.
_EXPONENT, _MANTISSA = 0x7F800000, 0x007FFFFF
_SHIFT_OUT = 1.5 * 2**23  # A sum with this has no bits below 1.


def _float(value: float) -> Register:
    return ptx.constant(ir.F32Type.get(), value)


def floats(word: Int, dtype: np.dtype) -> list[Register]:
    if dtype == jnp.float32:
        return [word.as_float()]
    return ptx.cvt_f16_pair(word) if dtype == jnp.float16 else ptx.widen_bfloat16_pair(word)


def amax(numbers: Sequence[Register], lanes: int) -> Register:
    """The largest magnitude that so many neighbouring lanes have, or NaN."""
    largest = mlir_math.absf(numbers[0])
    for number in numbers[1:]:
        largest = ptx.float_instruction("max.NaN", largest, mlir_math.absf(number))
    for step in range(lanes.bit_length() - 1):
        largest = ptx.float_instruction("max.NaN", largest, ptx.shfl("bfly", largest, 1 << step))
    return largest


def float_scale(amax: Register, largest: float) -> Register:
    """As `codec.float_scale`."""
    scale = ptx.float_instruction("div.rn", amax, _float(largest))
    scale = ptx.float_instruction("max.NaN", scale, _float(SMALLEST_NORMAL))
    return ptx.float_instruction("fma.rn", scale, _float(0.0), scale)  # Infinity becomes NaN.


def divided(numbers: Sequence[Register], scale: Register) -> list[Register]:
    """A product with the reciprocal, corrected by its remainder, rounds as a division does and costs far less."""
    reciprocal, quotients = ptx.float_instruction("rcp.rn", scale), []
    for number in numbers:
        estimate = ptx.float_instruction("mul.rn", number, reciprocal)
        excess = ptx.float_instruction("fma.rn", estimate, scale, arith.negf(number))
        quotients.append(ptx.float_instruction("fma.rn", excess, arith.negf(reciprocal), estimate))
    return quotients


def _power_of_two_scale(amax: Register, largest: float) -> Register:
    """The least that holds `amax`, as `codec.scale_exponent` rounds up."""
    bits = int(np.float32(largest).view(np.int32))
    exponent = (Int.bits_of(amax) - (bits - 127 * 2**23) + _MANTISSA).at_least(0) & _EXPONENT
    return ptx.float_instruction("fma.rn", amax, _float(0.0), exponent.at_least(2**22).as_float())  # Or NaN.


def _nearest(numbers: Sequence[Register], encoding: Encoding) -> list[Register]:
    """Ties go to even, and large numbers saturate."""
    if encoding is FP8:
        words = map(ptx.cvt_to_e4m3, itertools.batched(numbers, 4))
        pairs = (ptx.cvt_float8_pair("e4m3", word, high) for word in words for high in (False, True))
        return [number for pair in pairs for number in ptx.cvt_f16_pair(pair)]

    def nearest(number: Register) -> Register:
        number = ptx.float_instruction("min", number, _float(encoding.largest))
        number, shift = ptx.float_instruction("max", number, _float(-encoding.largest)), _float(_SHIFT_OUT)
        if encoding is FP4:  # Its values are half a binade's start apart, and no closer than 0.5.
            binade = (Int.bits_of(number) & _EXPONENT).at_least(127 * 2**23).as_float()
            shift = ptx.float_instruction("mul.rn", binade, _float(_SHIFT_OUT / 2))
        return ptx.float_instruction("sub.rn", ptx.float_instruction("add.rn", number, shift), shift)

    return list(map(nearest, numbers))


def _quantized(numbers: list[Register], format: Format, amax_of_row: Register) -> tuple[list[Register], list[Register]]:
    """The values of a thread's unit, whose neighbours hold the rest of its block, and the scales that they take."""
    largest, global_scales = format.encoding.largest, []
    if format.has_global_scale:
        global_scales.append(float_scale(amax_of_row, FP8.largest * largest))
        numbers = divided(numbers, global_scales[0])
    of_block = amax(numbers, format.block_k // _UNIT) if format.block_k else amax_of_row
    scale = (_power_of_two_scale if format.scale_dtype == E8M0 else float_scale)(of_block, largest)
    if format.scale_dtype == FP8.dtype:
        scale = _nearest([ptx.float_instruction("max.NaN", scale, _float(SMALLEST_E4M3))] * 4, FP8)[0]
    return _nearest(divided(numbers, scale), format.encoding), [scale, *global_scales]


def _packed(numbers: Sequence[Register], factors: Sequence[Register], kind: str) -> list[Int]:
    """Their products with the factors, as pairs of 16 bits."""
    for factor in factors:
        numbers = [ptx.float_instruction("mul.rn", number, factor) for number in numbers]
    return [Int(ptx.cvt_pair(kind, *pair)) for pair in itertools.batched(numbers, 2)]


def _units(
    x: Ref, memory: MemRef, row: Int, format: Format | None, threads: int, depth: int
) -> Iterator[tuple[Int, list[Register], list[Register]]]:
    """Deals `depth` elements of a row to the threads, as (first k, values, scales). Zeros stand in past its end."""
    k, thread = x.shape[-1], ptx.thread_in_cta()

    def load(own: Int, count: int) -> list[tuple[Int, list[Register]]]:
        starts = [(own + turn * count) * _UNIT for turn in range(ceil_div(depth, count * _UNIT))]
        loaded = [
            ptx.ld_global_v4(ptx.global_address(memory, row.widened() * k + at.widened()), at < k) for at in starts
        ]
        widened = [[number for word in words for number in floats(word, x.dtype)] for words in loaded]
        return list(zip(starts, widened, strict=True))

    of_row = _float(0.0)
    if format and (format.has_global_scale or not format.block_k):  # Each warp reads it all, which spares a barrier.
        of_row = amax([number for _, numbers in load(thread % LANES, LANES) for number in numbers], LANES)
    for start, numbers in load(thread, threads):
        yield start, *(_quantized(numbers, format, of_row) if format else (numbers, []))


def in_float16(
    x: Ref, memory: MemRef, row: Int, format: Format | None, depth: int
) -> Iterator[tuple[Int, list[Int], Register]]:
    """A warpgroup's units of a row, rounded to `format`: (first k, pairs of float16, the scale of 128 elements)."""
    for start, numbers, scales in _units(x, memory, row, format, 128, depth):
        if format and (format.block_k or 128) % 128 == 0:
            yield start, _packed(numbers, [], "f16"), scales[0]
            continue
        if format:
            words = _packed(numbers, scales, ptx.type_name(x.dtype))
            numbers = [number for word in words for number in floats(word, x.dtype)]
        # The largest moves to 2^14, which keeps every bit of a bfloat16 that is up to 2^31 times smaller.
        exponent = (Int.bits_of(amax(numbers, 128 // _UNIT)) & _EXPONENT).at_least(15 * 2**23) - 14 * 2**23
        yield start, _packed(numbers, [(Int.of(254 * 2**23) - exponent).as_float()], "f16"), exponent.as_float()


def round_row(source: Ref, target: Ref, row: Scalar, format: Format, warpgroups: int) -> None:
    """`target[row]` gets the 16-bit values that `source[row]` has in `format`. Every thread of the CTA takes part.

    The CTA may read them at once. Other CTAs that need the row write the same bits, so it does not wait for those.
    """
    k = source.shape[-1]

    def emit(_: Lowering, memory: MemRef, target: MemRef, row: Lowered) -> None:
        for start, numbers, scales in _units(source, memory, Int.of(row), format, 128 * warpgroups, k):
            address = ptx.global_address(target, Int.of(row).widened() * k + start.widened())
            ptx.st_global_v4(address, _packed(numbers, scales, ptx.type_name(source.dtype)), start < k)
        ptx.bar_sync()

    native(emit, source, target, jnp.int32(row), writes=[target])
