"""Turns stored bits into types that the hardware has. They work on whole words, which takes fewer instructions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.triton.plan import FNUZ
from pallas_gemm._formats import E4M3

E2M1_UNIT = 2.0**14  # What e2m1's bits lose when they are read as the top of a float16.


def _interleaved(parts: Sequence[jax.Array]) -> jax.Array:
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
    return lax.bitcast_convert_type(_interleaved([(codes >> 8 * byte).astype(jnp.uint8) for byte in range(size)]), FNUZ)


def fp8_as_float16(codes: jax.Array, dtype: np.dtype, *, by_instruction: bool) -> jax.Array:
    if by_instruction:
        return lax.bitcast_convert_type(codes, dtype).astype(jnp.float16)
    codes = codes.astype(jnp.uint16)
    if dtype != E4M3:
        return lax.bitcast_convert_type(codes << 8, jnp.float16)
    values = lax.bitcast_convert_type(((codes + (codes & 0x80)) << 7), jnp.float16) * 2.0**8
    return jnp.where((codes & 0x7F) == 0x7F, jnp.nan, values)


def e2m1_as_float32(words: jax.Array) -> jax.Array:
    """The eight numbers of each word, over `E2M1_UNIT`."""

    def pair(nibble: int) -> jax.Array:
        """This nibble and the fourth after it, as two float16."""
        top = words << (12 - 4 * nibble)
        return (top & np.uint32(0x80008000)) | ((top >> 3) & 0x0E000E00)

    pairs = list(map(pair, range(4)))
    halves = [(each >> shift).astype(jnp.uint16) for shift in (0, 16) for each in pairs]
    return _interleaved([lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) for half in halves])


def cut_to_bfloat16(values: jax.Array) -> jax.Array:
    """For float32 that needs no rounding, for which gfx942 has no instruction."""
    bits = lax.bitcast_convert_type(values, jnp.uint32) >> 16
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
