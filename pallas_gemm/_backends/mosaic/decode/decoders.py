"""Turns stored weights into wgmma's 16-bit operand, in registers. A format costs one function here.

It turns the bits of two values into one register of `kind`, "bf16" or "f16": exactly, or rounded once.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Register


class Pair(NamedTuple):
    """Two values among other bits, from bit `shift` on: neighbouring bytes, or nibbles 16 bits apart."""

    bits: Int
    shift: int = 0


class Decoder(NamedTuple):
    decode: Callable[[Pair, Int | None, str], Int]  # Takes a pair, its multiplier and the kind.
    multiplier: Callable[[Register], Int] = Int.bits_of  # A scale, in the form that `decode` takes.
    remainder: float = 1.0  # A factor that `decode` leaves out, for the sums to get.
    shortcut: "tuple[float, Decoder] | None" = None  # A quicker one, for scales up to a limit.


def _float8(encoding: str) -> Decoder:
    def decode(pair: Pair, scale: Int | None, kind: str) -> Int:
        halves = ptx.cvt_float8_pair(encoding, pair.bits, high=pair.shift > 0)
        if scale is None and kind == "f16":
            return halves
        values = ptx.cvt_f16_pair(halves)
        if scale is not None:
            values = [arith.mulf(value, scale.as_float()) for value in values]
        return Int(ptx.cvt_pair(kind, *values))

    return Decoder(decode)


def _e2m1(factor: float, lifted: float) -> Decoder:
    """Moving e2m1's bits into a bfloat16 gives 2^-126 times its value, subnormals included.

    A scale with room to spare makes up for some of that (`lifted`). Otherwise it takes a `factor` of its own.
    """

    def decode(pair: Pair, scale: Int | None, kind: str) -> Int:
        assert scale is not None
        factors = [scale] if factor == 1 else [_twice(ptx.constant(ir.F32Type.get(), factor)), scale]
        values = ptx.widen_float4_pair(pair.bits, pair.shift, factors)
        if kind == "bf16":
            return values
        return Int(ptx.cvt_pair(kind, *ptx.widen_bfloat16_pair(values)))

    def multiplier(scale: Register) -> Int:
        return _twice(arith.mulf(scale, ptx.constant(scale.type, lifted)))

    return Decoder(decode, multiplier, remainder=2.0**126 / factor / lifted)


def _twice(value: Register) -> Int:
    return Int(ptx.cvt_pair("bf16", value, value))


# By the name of a format, or of a plain type.
DECODERS = {
    "float8_e4m3fn": _float8("e4m3"),
    "float8_e5m2": _float8("e5m2"),
    "fp8_1x128": _float8("e4m3"),
    "fp8_128x128": _float8("e4m3"),
    "mxfp8": _float8("e4m3"),
    "mxfp4": _e2m1(factor=2.0**126, lifted=1.0)._replace(shortcut=(2.0, _e2m1(factor=1.0, lifted=2.0**126))),
    "nvfp4": _e2m1(factor=1.0, lifted=2.0**118),
}
