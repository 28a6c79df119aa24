"""How one number is stored, with the reference encoder and decoder of each encoding in jax.numpy."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

INT4_ZERO = 8  # The code of 0, unless an array has zero points of its own.


class Encoding(NamedTuple):
    name: str
    bits: int  # Codes of 4 bits lie two to a byte, with the even k in the low nibble.
    dtype: np.dtype  # As stored.
    largest: float
    encode: Callable[[jax.Array], jax.Array]  # From float32 to unpacked codes. It rounds to even, and saturates.
    decode: Callable[[jax.Array], jax.Array]


def _encode_e4m3(scaled: jax.Array) -> jax.Array:
    return jnp.clip(scaled, -448.0, 448.0).astype(jnp.float8_e4m3fn)  # The cast gives NaN for what it cannot hold.


def _encode_e2m1(scaled: jax.Array) -> jax.Array:
    """Not every device can cast to e2m1. The low three bits count the midpoints passed."""
    magnitude = jnp.abs(scaled)
    codes = jnp.signbit(scaled).astype(jnp.uint8) << 3
    for code, (below, above) in enumerate(itertools.pairwise((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))):
        midpoint = (below + above) / 2
        codes += jnp.uint8(magnitude >= midpoint if code % 2 else magnitude > midpoint)
    return codes


def _decode_e2m1(codes: jax.Array) -> jax.Array:
    low_bits = (codes & 7).astype(jnp.int32)
    normal = lax.bitcast_convert_type((low_bits << 22) + (126 << 23), jnp.float32)  # The two biases differ by 126.
    magnitude = jnp.where(low_bits < 2, 0.5 * low_bits.astype(jnp.float32), normal)
    return jnp.where(codes >= 8, -magnitude, magnitude)


def _nearest(scaled: jax.Array, largest: int) -> jax.Array:
    return jnp.round(jnp.clip(scaled, -largest, largest)).astype(jnp.int8)


def _encode_int4(scaled: jax.Array) -> jax.Array:
    return (_nearest(scaled, 7) + INT4_ZERO).astype(jnp.uint8)


FP8 = Encoding("e4m3", 8, np.dtype(jnp.float8_e4m3fn), 448.0, _encode_e4m3, jnp.float32)
FP4 = Encoding("e2m1", 4, np.dtype(np.uint8), 6.0, _encode_e2m1, _decode_e2m1)
INT8 = Encoding("int8", 8, np.dtype(np.int8), 127.0, lambda scaled: _nearest(scaled, 127), jnp.float32)
INT4 = Encoding("int4", 4, np.dtype(np.uint8), 7.0, _encode_int4, lambda codes: jnp.float32(codes) - INT4_ZERO)
