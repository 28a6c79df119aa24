"""Turns stored weights into a tensor core's 16-bit operand, in registers. An encoding costs one function here.

A decoder turns the bits of two values into one register of bfloat16 or float16: exactly, or rounded once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Register
from pallas_gemm._core import Ref
from pallas_gemm._formats import E8M0, FORMATS
from pallas_gemm._formats.encodings import INT4_ZERO
from pallas_gemm._formats.qarray import QArray

type Factors = tuple[Int, ...]  # They are what a decoder needs of one block's scale and zero point.


class Pair(NamedTuple):
    """Two values among other bits, from bit `shift` on: neighbouring bytes, or nibbles 16 bits apart."""

    bits: Int
    shift: int = 0


class Decoder(NamedTuple):
    decode: Callable[[Pair, Factors], Int]
    factors: Callable[[Register | None, Int | None], Factors]  # It takes a float32 scale and a zero point, if any.
    remainder: float = 1.0  # `decode` leaves out this factor, for the sums to get.
    shortcut: "tuple[float, Decoder] | None" = None  # This one is quicker, for scales up to a limit.


def pairs_in(word: Int, bits: int) -> list[Pair]:
    """In the order cheapest to decode, where the two values of a pair of nibbles are 4 apart."""
    if bits == 8:
        return [Pair(word, 0), Pair(word, 16)]
    return [Pair(each, shift) for each in (word, word // 256) for shift in (0, 4)]


def neighbours(address: Int, bits: int) -> Pair:
    """Loads two neighbouring values from shared memory."""
    loaded = ptx.ld_shared_unsigned(address, 2 * bits)
    return Pair(loaded if bits == 8 else ptx.mul_lo(loaded, 0x1001))


def paired_alike(words: list[Int], bits: int) -> list[Register]:
    """Eight 16-bit values of x, as `pairs_in` pairs the weights."""
    if bits == 4:
        words = [half for at in (0, 1) for half in ptx.prmt_zip(words[at], words[at + 2])]
    return [word.value for word in words]


def _twice(kind: str, value: Register) -> Int:
    return Int(ptx.cvt_pair(kind, value, value))


def _rescaled(values: list[Register], factors: Factors, kind: str) -> Int:
    """Two float32, times the float32 scale if there is one."""
    return Int(ptx.cvt_pair(kind, *(functools.reduce(arith.mulf, map(Int.as_float, factors), each) for each in values)))


def _through_float16(widen: Callable[[Pair], Int], dtype: np.dtype, *_: object) -> Decoder:
    """For bytes, whose values all fit a float16."""
    kind = ptx.type_name(dtype)

    def decode(pair: Pair, factors: Factors) -> Int:
        halves = widen(pair)
        return halves if kind == "f16" and not factors else _rescaled(ptx.cvt_f16_pair(halves), factors, kind)

    return Decoder(decode, lambda scale, _: () if scale is None else (Int.bits_of(scale),))


def _float8(encoding: str) -> Callable[[Pair], Int]:
    return lambda pair: ptx.cvt_float8_pair(encoding, pair.bits, high=pair.shift > 0)


def _e2m1(dtype: np.dtype, scale_dtype: np.dtype | None, has_zeros: bool) -> Decoder:
    """Moving e2m1's bits into a bfloat16 gives 2^-126 times its value, subnormals included."""
    kind = ptx.type_name(dtype)

    def with_split(factor: float, lifted: float) -> Decoder:
        """A scale with room to spare makes up for some of that (`lifted`). The rest takes a `factor` of its own."""

        def decode(pair: Pair, scale: Factors) -> Int:
            factors = scale if factor == 1 else (_twice("bf16", ptx.constant(ir.F32Type.get(), factor)), *scale)
            values = ptx.widen_float4_pair(pair.bits, pair.shift, factors)
            return values if kind == "bf16" else _rescaled(ptx.widen_bfloat16_pair(values), (), kind)

        def factors(scale: Register | None, _: Int | None) -> Factors:
            assert scale is not None
            return (_twice("bf16", arith.mulf(scale, ptx.constant(scale.type, lifted))),)

        return Decoder(decode, factors, remainder=2.0**126 / factor / lifted)

    if scale_dtype != E8M0:
        return with_split(1.0, 2.0**118)
    return with_split(2.0**126, 1.0)._replace(shortcut=(2.0, with_split(1.0, 2.0**126)))


def _int4(dtype: np.dtype, scale_dtype: np.dtype | None, has_zeros: bool) -> Decoder:
    """A code in a float's last 8 bits counts units of its last place. One exact fma makes that code less zero point.

    A scale of the operand's own type then rounds the product once, and so does a float16 as two bfloat16s.
    Any other takes the longer way through float32.
    """
    kind, is_wide = ptx.type_name(dtype), scale_dtype not in (None, dtype, jnp.float16)
    # float16 counts from 1024. bfloat16 counts from 0, in a unit so small that the sums must make up for some of it.
    base, start, unit, remainder = (0x64006400, 1024, 1.0, 1.0) if kind == "f16" else (0, 0, 2.0**-133, 2.0**8)

    def twice(value: float) -> Int:
        return Int.of(int(np.full(2, value, dtype).view(np.int32)[0]))

    def factor(shift: int) -> float:
        return 1 / (unit * remainder * 2**shift)

    def factors(scale: Register | None, zero: Int | None) -> Factors:
        """The offsets for the low and the high nibble of a byte, and then the scale."""
        offsets = [twice(-start * factor(shift) - INT4_ZERO / remainder) for shift in (0, 4)]
        if zero is not None:
            negated = ptx.fma_pair(kind, zero * 0x10001 | base, twice(-factor(0)), twice(start))
            offsets = [
                ptx.fma_pair(kind, twice(-start), twice(factor(at)), negated) if start else negated for at in (0, 4)
            ]
        if scale is None or is_wide:
            return *offsets, *([] if scale is None else [Int.bits_of(scale)])
        high = _twice(kind, scale)
        if scale_dtype == dtype:
            return *offsets, high
        return *offsets, high, _twice(kind, arith.subf(scale, ptx.widen_bfloat16_pair(high)[1]))

    def widen(pair: Pair, factor: Int, offset: Int, scale: Factors = ()) -> Int:
        return ptx.widen_int4_pair(kind, pair.bits, 0x000F000F << pair.shift, base, factor, offset, scale)

    def decode(pair: Pair, factors: Factors) -> Int:
        values = widen(pair, twice(factor(pair.shift)), factors[pair.shift // 4], () if is_wide else factors[2:])
        if not is_wide:
            return values
        return _rescaled((ptx.widen_bfloat16_pair if kind == "bf16" else ptx.cvt_f16_pair)(values), factors[2:], kind)

    def scaled_factors(scale: Register | None, _: Int | None) -> Factors:
        """Eight times a scale is exact, so a small one can go into the fma."""
        assert scale is not None
        numbers = factor(0), factor(4), -INT4_ZERO / remainder
        return tuple(ptx.fma_pair(kind, _twice(kind, scale), twice(number), twice(-0.0)) for number in numbers)

    quicker = Decoder(lambda pair, scaled: widen(pair, scaled[pair.shift // 4], scaled[2]), scaled_factors, remainder)
    has_shortcut = kind == "bf16" and scale_dtype == dtype and not has_zeros
    return Decoder(decode, factors, remainder, (4.0, quicker) if has_shortcut else None)


_BY_ENCODING: dict[str, Callable[[np.dtype, np.dtype | None, bool], Decoder]] = {
    "e4m3": functools.partial(_through_float16, _float8("e4m3")),
    "e5m2": functools.partial(_through_float16, _float8("e5m2")),
    "int8": functools.partial(_through_float16, lambda pair: ptx.widen_int8_pair(pair.bits, high=pair.shift > 0)),
    "e2m1": _e2m1,
    "int4": _int4,
}


def with_line_scale(decoder: Decoder, dtype: np.dtype) -> Decoder:
    """It takes one more factor, a float32 that holds the remainder too. `decoder` must be exact."""
    kind = ptx.type_name(dtype)

    def decode(pair: Pair, factors: Factors) -> Int:
        widen = ptx.widen_bfloat16_pair if kind == "bf16" else ptx.cvt_f16_pair
        return _rescaled(widen(decoder.decode(pair, factors[:-1])), factors[-1:], kind)

    return Decoder(decode, decoder.factors)


def decoder_for(w: QArray | Ref, dtype: np.dtype) -> Decoder:
    """A scale for all of K is not the decoder's: it applies to the sums."""
    if not isinstance(w, QArray):
        return _BY_ENCODING[ptx.type_name(w.dtype)](dtype, None, False)
    format = FORMATS[w.format]
    scale_dtype = (format.scale_dtype or w.scales.dtype) if format.block_k else None
    return _BY_ENCODING[format.encoding.name](dtype, scale_dtype, w.zeros is not None)
