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
from numpy.typing import ArrayLike

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.pairings import BYTES, DOUBLED, FOUR_APART, NIBBLES, Pair, Pairing
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Register
from pallas_gemm._core import Ref
from pallas_gemm._formats import E8M0, FORMATS
from pallas_gemm._formats.encodings import INT4_ZERO
from pallas_gemm._formats.qarray import QArray

type Factors = tuple[Int, ...]  # They are what a decoder needs of one block's scale and zero point.


class Decoder(NamedTuple):
    decode: Callable[[Pair, Factors], Int]
    factors: Callable[[Register | None, Int | None], Factors]  # It takes a float32 scale and a zero point, if any.
    pairing: Pairing = BYTES
    remainder: float = 1.0  # `decode` leaves out this factor, for the sums to get.
    shortcut: "tuple[float, Decoder] | None" = None  # This one is quicker, for scales up to a limit.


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


def _e2m1(dtype: np.dtype, scale_dtype: np.dtype | None, has_zeros: bool, any_order: bool) -> Decoder:
    """It is exact in bfloat16 for every scale. With E8M0 scales, float16 has no range to spare for a remainder."""
    if any_order and dtype == jnp.bfloat16:
        return _e2m1_in_any_order(scale_dtype)
    kind, remainder = ptx.type_name(dtype), ptx.FLOAT4_DIVISOR
    keeps_range = kind == "f16" and scale_dtype == E8M0

    def decode(pair: Pair, scale: Factors) -> Int:
        values = ptx.look_up_float4_pair(pair.bits, pair.shift > 0, *scale)
        rest = (Int.bits_of(ptx.constant(ir.F32Type.get(), remainder)),) if keeps_range else ()
        return values if kind == "bf16" else _rescaled(ptx.widen_bfloat16_pair(values), rest, kind)

    def factors(scale: Register | None, _: Int | None) -> Factors:
        assert scale is not None
        return (_twice("bf16", scale),)

    return Decoder(decode, factors, NIBBLES, remainder=1 if keeps_range else remainder)


def _e2m1_in_any_order(scale_dtype: np.dtype | None) -> Decoder:
    """Moving e2m1's bits into a bfloat16 gives 2^-126 times its value, subnormals included."""

    def with_split(factor: float, lifted: float) -> Decoder:
        """A scale with room to spare makes up for some of that (`lifted`). The rest takes a `factor` of its own."""

        def decode(pair: Pair, scale: Factors) -> Int:
            factors = scale if factor == 1 else (_twice("bf16", ptx.constant(ir.F32Type.get(), factor)), *scale)
            return ptx.widen_float4_pair(pair.bits, pair.shift, factors)

        def factors(scale: Register | None, _: Int | None) -> Factors:
            assert scale is not None
            return (_twice("bf16", arith.mulf(scale, ptx.constant(scale.type, lifted))),)

        return Decoder(decode, factors, FOUR_APART, remainder=2.0**126 / factor / lifted)

    if scale_dtype != E8M0:
        return with_split(1.0, 2.0**118)
    return with_split(2.0**126, 1.0)._replace(shortcut=(2.0, with_split(1.0, 2.0**126)))


def _int4(dtype: np.dtype, scale_dtype: np.dtype | None, has_zeros: bool, any_order: bool) -> Decoder:
    """A code in a float's last 8 bits counts units of its last place. One exact fma makes that code less zero point.

    A scale of the operand's own type then rounds the product once, and so does a float16 as two bfloat16s.
    Any other takes the longer way through float32.
    """
    kind, is_wide = ptx.type_name(dtype), scale_dtype not in (None, dtype, jnp.float16)
    # float16 counts from 1024. bfloat16 counts from 0, in a unit so small that the sums must make up for some of it.
    base, start, unit, remainder = (0x64006400, 1024, 1.0, 1.0) if kind == "f16" else (0, 0, 2.0**-133, 2.0**8)

    # For each kind of pair: the bit of its byte at which each of the two nibbles starts.
    kinds = [(0, 0), (4, 4)] if any_order else [(0, 4)]
    units = [np.array([1 / (unit * remainder * 2**shift) for shift in shifts]) for shifts in kinds]

    def packed(values: ArrayLike) -> Int:
        return Int.of(int(np.full(2, values, dtype).view(np.int32)[0]))

    def factors(scale: Register | None, zero: Int | None) -> Factors:
        """An offset for each kind of pair, and then the scale."""
        offsets = [packed(-start * each - INT4_ZERO / remainder) for each in units]
        if zero is not None:
            negated = ptx.fma_pair(kind, zero * 0x10001 | base, packed(-units[0][0]), packed(start))
            offsets = [
                ptx.fma_pair(kind, packed(-start), packed(each), negated) if start else negated for each in units
            ]
        if scale is None or is_wide:
            return *offsets, *([] if scale is None else [Int.bits_of(scale)])
        high = _twice(kind, scale)
        if scale_dtype == dtype:
            return *offsets, high
        return *offsets, high, _twice(kind, arith.subf(scale, ptx.widen_bfloat16_pair(high)[1]))

    def widen(pair: Pair, factors: Factors, offsets: Factors, scale: Factors = ()) -> Int:
        at, bits = pair.shift // 4 % 2, pair.bits // 2 ** (pair.shift & 8)
        mask = 0xF << kinds[at][0] | 0xF0000 << kinds[at][1]
        offset = offsets[at] if any_order else ptx.in_register(offsets[at])
        return ptx.widen_int4_pair(kind, bits, mask, base, factors[at], offset, scale)

    def decode(pair: Pair, factors: Factors) -> Int:
        scale = factors[len(kinds) :]
        values = widen(pair, tuple(map(packed, units)), factors, () if is_wide else scale)
        if not is_wide:
            return values
        return _rescaled((ptx.widen_bfloat16_pair if kind == "bf16" else ptx.cvt_f16_pair)(values), scale, kind)

    def scaled_factors(scale: Register | None, _: Int | None) -> Factors:
        """Eight times a scale is exact, so a small one can go into the fma."""
        assert scale is not None
        numbers = *units, np.array(-INT4_ZERO / remainder)
        return tuple(ptx.fma_pair(kind, _twice(kind, scale), packed(each), packed(-0.0)) for each in numbers)

    decoder = Decoder(decode, factors, FOUR_APART if any_order else DOUBLED, remainder)
    quicker = decoder._replace(decode=lambda pair, scaled: widen(pair, scaled, scaled[-1:] * 2), factors=scaled_factors)
    has_shortcut = kind == "bf16" and scale_dtype == dtype and not has_zeros
    return decoder._replace(shortcut=(4.0, quicker)) if has_shortcut else decoder


_BY_ENCODING: dict[str, Callable[[np.dtype, np.dtype | None, bool, bool], Decoder]] = {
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

    return decoder._replace(decode=decode, remainder=1, shortcut=None)


def decoder_for(w: QArray | Ref, dtype: np.dtype, any_order: bool = False) -> Decoder:
    """`any_order` of k serves if x follows it. A scale for all of K is not the decoder's: it applies to the sums."""
    if not isinstance(w, QArray):
        return _BY_ENCODING[ptx.type_name(w.dtype)](dtype, None, False, any_order)
    format = FORMATS[w.format]
    scale_dtype = (format.scale_dtype or w.scales.dtype) if format.block_k else None
    return _BY_ENCODING[format.encoding.name](dtype, scale_dtype, w.zeros is not None, any_order)
