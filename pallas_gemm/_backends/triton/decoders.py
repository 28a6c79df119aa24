"""Turns stored bits into types that the hardware has. They work on whole words, which takes fewer instructions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.triton.chips import has_standard_fp8
from pallas_gemm._core import Device
from pallas_gemm._formats import E4M3, FNUZ
from pallas_gemm._formats.encodings import INT4_ZERO

_TWO_TO_THE_23 = 0x4B000000  # As float32. An integer in its low bits adds to it, which is cheaper than a conversion.


class Decoder(NamedTuple):
    """A stored number is `(widen(codes, device) - offset) * unit`. The scale takes `unit`, and zero points `offset`."""

    widen: Callable[[jax.Array, Device], jax.Array]
    offset: float = 0
    unit: float = 1


def interleaved(parts: Sequence[jax.Array]) -> jax.Array:
    """`[rows, columns * len(parts)]`. Triton joins only two tiles at a time."""

    def joined(parts: Sequence[jax.Array]) -> jax.Array:
        return parts[0] if len(parts) == 1 else jnp.stack([joined(parts[0::2]), joined(parts[1::2])], axis=-1)

    return joined(parts).reshape(len(parts[0]), -1)


def as_fnuz(codes: jax.Array) -> jax.Array:
    """Half of each e4m3fn number, in the FP8 of gfx942. There 0x80 is NaN, not -0, and 0x7F is a number.

    The codes are bytes, or words of four.
    """
    size = codes.dtype.itemsize
    ones, sevens, signs = (codes.dtype.type(int.from_bytes([byte] * size)) for byte in (0x01, 0x7F, 0x80))
    magnitudes = codes & sevens
    is_nan = ((magnitudes + ones) >> 7) & ones
    signs_of_nonzeros = (magnitudes + sevens) & codes & signs
    codes = (magnitudes + is_nan) | signs_of_nonzeros
    return lax.bitcast_convert_type(interleaved([(codes >> 8 * byte).astype(jnp.uint8) for byte in range(size)]), FNUZ)


def e2m1_as_e4m3(words: jax.Array) -> jax.Array:
    """The e4m3 code of a 64th of each number."""
    codes = [((each & 0x07070707) << 2) | ((each & 0x08080808) << 4) for each in (words, words >> 4)]
    return interleaved([(each >> shift).astype(jnp.uint8) for shift in range(0, 32, 8) for each in codes])


def fp8_as_float16(codes: jax.Array, dtype: np.dtype, device: Device) -> jax.Array:
    if has_standard_fp8(device) and dtype != FNUZ:
        return lax.bitcast_convert_type(codes, dtype).astype(jnp.float16)
    codes = codes.astype(jnp.uint16)
    if dtype not in (E4M3, FNUZ):
        return lax.bitcast_convert_type(codes << 8, jnp.float16)
    values = lax.bitcast_convert_type(((codes + (codes & 0x80)) << 7), jnp.float16) * 2.0 ** (8 - (dtype == FNUZ))
    return jnp.where(codes == 0x80 if dtype == FNUZ else (codes & 0x7F) == 0x7F, jnp.nan, values)


def _widen_e2m1(words: jax.Array, _: Device) -> jax.Array:
    """Reads each code as the top of a float16."""

    def pair(nibble: int) -> jax.Array:
        """This nibble and the fourth after it, as two float16."""
        top = words << (12 - 4 * nibble)
        return (top & np.uint32(0x80008000)) | ((top >> 3) & 0x0E000E00)

    pairs = list(map(pair, range(4)))
    halves = [(each >> shift).astype(jnp.uint16) for shift in (0, 16) for each in pairs]
    return interleaved([lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) for half in halves])


def _widen_int8(codes: jax.Array, _: Device) -> jax.Array:
    return lax.bitcast_convert_type(codes.astype(jnp.uint32) ^ (_TWO_TO_THE_23 | 0x80), jnp.float32)


def _widen_int4(codes: jax.Array, _: Device) -> jax.Array:
    """The codes are bytes, or words of eight."""
    fields = [(codes.astype(jnp.uint32) >> shift) & 15 for shift in range(0, 8 * codes.dtype.itemsize, 4)]
    return interleaved([lax.bitcast_convert_type(field | _TWO_TO_THE_23, jnp.float32) for field in fields])


DECODERS = {
    "e4m3": Decoder(lambda codes, device: fp8_as_float16(codes, E4M3, device)),
    "e2m1": Decoder(_widen_e2m1, unit=2.0**14),
    "int8": Decoder(_widen_int8, offset=2.0**23 + 128),
    "int4": Decoder(_widen_int4, offset=2.0**23 + INT4_ZERO),
}


def packed_integers(words: jax.Array, bits: int, dtype: np.dtype) -> tuple[jax.Array, float]:
    """Words of INT8 or INT4 as 16-bit floats, and the offset that those have. Each instruction makes two of them.

    An integer in the low bits of `2**mantissa bits` adds to it. bfloat16 has room for 7, so INT8's sign goes apart.
    """
    origin = dtype.type(2.0 ** jnp.finfo(dtype).nmant)

    def fields(mask: int) -> jax.Array:
        twice = np.uint32(0x10001)
        pairs = [((words >> shift) & (mask * twice)) | (origin.view(np.uint16) * twice) for shift in range(0, 16, bits)]
        halves = [(each >> shift).astype(jnp.uint16) for shift in (0, 16) for each in pairs]
        return interleaved([lax.bitcast_convert_type(half, dtype) for half in halves])

    return (fields(0x7F) - fields(0x80), 0) if bits == 8 else (fields(0x0F), float(origin) + INT4_ZERO)


def cut_to_bfloat16(values: jax.Array) -> jax.Array:
    """Narrows float32 that needs no rounding. gfx942 has no instruction that rounds."""
    bits = lax.bitcast_convert_type(values, jnp.uint32) >> 16
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
