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
from pallas_gemm._core.types import Ref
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


def _through_float16(widen: Callable[[Pair], Int], kind: str, scale_dtype: np.dtype | None) -> Decoder:
    """For bytes, whose values all fit a float16."""

    def decode(pair: Pair, factors: Factors) -> Int:
        halves = widen(pair)
        return halves if kind == "f16" and not factors else _rescaled(ptx.cvt_f16_pair(halves), factors, kind)

    return Decoder(decode, lambda scale, _: () if scale is None else (Int.bits_of(scale),))


def _float8(encoding: str) -> Callable[[Pair], Int]:
    return lambda pair: ptx.cvt_float8_pair(encoding, pair.bits, high=pair.shift > 0)


def _e2m1(kind: str, scale_dtype: np.dtype | None) -> Decoder:
    """Moving e2m1's bits into a bfloat16 gives 2^-126 times its value, subnormals included."""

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


def _int4(kind: str, scale_dtype: np.dtype | None) -> Decoder:
    """A code in the last bits of 128 (or of 1024, in float16) adds to it. The zero point comes off exactly.

    A scale of the operand's own type then rounds the product once, and so does a float16 as two bfloat16s.
    Any other takes the longer way through float32.
    """
    base = 0x43004300 if kind == "bf16" else 0x64006400
    is_wide = scale_dtype == jnp.float32 or (scale_dtype == jnp.bfloat16 and kind == "f16")

    def factors(scale: Register | None, zero: Int | None) -> Factors:
        offset = Int.of(INT4_ZERO * 0x10001 + base) if zero is None else zero * 0x10001 + base
        if scale is None or is_wide:
            return offset, *([] if scale is None else [Int.bits_of(scale)])
        high = _twice(kind, scale)
        if ptx.type_name(np.dtype(scale_dtype)) == kind:
            return offset, high
        return offset, high, _twice(kind, arith.subf(scale, ptx.widen_bfloat16_pair(high)[1]))

    def decode(pair: Pair, factors: Factors) -> Int:
        (offset, *scale), bits = factors, pair.bits // 2**pair.shift
        values = ptx.widen_int4_pair(kind, bits, base, offset, () if is_wide else scale)
        if not is_wide:
            return values
        return _rescaled((ptx.widen_bfloat16_pair if kind == "bf16" else ptx.cvt_f16_pair)(values), factors[1:], kind)

    return Decoder(decode, factors)


_BY_ENCODING: dict[str, Callable[[str, np.dtype | None], Decoder]] = {
    "e4m3": functools.partial(_through_float16, _float8("e4m3")),
    "e5m2": functools.partial(_through_float16, _float8("e5m2")),
    "int8": functools.partial(_through_float16, lambda pair: ptx.widen_int8_pair(pair.bits, high=pair.shift > 0)),
    "e2m1": _e2m1,
    "int4": _int4,
}


def decoder_for(w: QArray | Ref, dtype: np.dtype) -> Decoder:
    """A scale for all of K is not the decoder's: it applies to the sums."""
    if not isinstance(w, QArray):
        return _BY_ENCODING[ptx.type_name(w.dtype)](ptx.type_name(dtype), None)
    format = FORMATS[w.format]
    scale_dtype = (format.scale_dtype or w.scales.dtype) if format.block_k else None
    return _BY_ENCODING[format.encoding.name](ptx.type_name(dtype), scale_dtype)
