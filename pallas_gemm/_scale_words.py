"""One-byte scales in the order that Blackwell's block-scaled products load them."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._formats import E4M3, FORMATS

_NAN = 0x7F


def scale_words(scales: jax.Array, format: str) -> jax.Array:
    """From `[..., R, S]` to int32 `[..., ceil(S / 4), R]`, with R padded to a multiple of 4."""
    bits = scales.view(jnp.uint8)
    if FORMATS[format].scale_dtype == E4M3:  # The tensor core ignores a scale's sign, so a negative one must show.
        bits = jnp.where(bits > 0x80, _NAN, bits & 0x7F).astype(jnp.uint8)
    bits = jnp.pad(bits, [(0, 0)] * (bits.ndim - 2) + [(0, -size % 4) for size in bits.shape[-2:]])
    return lax.bitcast_convert_type(bits.reshape(*bits.shape[:-1], -1, 4), jnp.int32).mT
