"""Quantizes in registers, with the results that `codec.encode` gives for a format's default rounding.

It is all PTX, and has no twin for the interpreter.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import math as mlir_math

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core.schedule import LANES, ceil_div
from pallas_gemm._core.types import Ref, Scalar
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


def _round_trip(numbers: list[Register], format: Format, amax_of_row: Register | None) -> list[Register]:
    """Quantizes and dequantizes a thread's unit, whose neighbours hold the rest of its block."""
    largest, factors = format.encoding.largest, []
    if format.has_global_scale:
        factors.append(float_scale(amax_of_row, FP8.largest * largest))
        numbers = divided(numbers, factors[0])
    of_block = amax(numbers, format.block_k // _UNIT) if format.block_k else amax_of_row
    scale = (_power_of_two_scale if format.scale_dtype == E8M0 else float_scale)(of_block, largest)
    if format.scale_dtype == FP8.dtype:
        scale = _nearest([ptx.float_instruction("max.NaN", scale, _float(SMALLEST_E4M3))] * 4, FP8)[0]
    numbers = _nearest(divided(numbers, scale), format.encoding)
    for factor in (scale, *factors):
        numbers = [ptx.float_instruction("mul.rn", number, factor) for number in numbers]
    return numbers


def round_row(source: Ref, target: Ref, row: Scalar, format: Format, warpgroups: int) -> None:
    """`target[row]` gets the 16-bit values that `source[row]` has in `format`. Every thread of the CTA takes part.

    The CTA may read them at once. Other CTAs that need the row write the same bits, so it does not wait for those.
    """
    k, dtype, threads = source.shape[-1], source.dtype, 128 * warpgroups

    def emit(_: Lowering, source: MemRef, target: MemRef, row: Lowered) -> None:
        first, thread = Int.of(row).widened() * k, ptx.thread_in_cta()

        def units(own: Int, count: int) -> list[tuple[Int, list[Register]]]:
            """The row, dealt to `count` threads. Zeros stand in past its end."""
            columns = [(own + turn * count) * _UNIT for turn in range(ceil_div(k, count * _UNIT))]
            loaded = [ptx.ld_global_v4(ptx.global_address(source, first + at.widened()), at < k) for at in columns]
            widened = [[number for word in words for number in floats(word, dtype)] for words in loaded]
            return list(zip(columns, widened, strict=True))

        of_row = None
        if format.has_global_scale or not format.block_k:  # Each warp reads it all, which spares a barrier.
            of_row = amax([number for _, numbers in units(thread % LANES, LANES) for number in numbers], LANES)
        for column, numbers in units(thread, threads):
            pairs = itertools.batched(_round_trip(numbers, format, of_row), 2)
            words = [Int(ptx.cvt_pair(ptx.type_name(dtype), *pair)) for pair in pairs]
            ptx.st_global_v4(ptx.global_address(target, first + column.widened()), words, column < k)
        ptx.bar_sync()

    native(emit, source, target, jnp.int32(row), writes=[target])
