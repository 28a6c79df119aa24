"""Quantizes on a CPU, a strip of rows at a time. There, XLA would keep several float32 copies of what it divides."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._formats import E4M3, E8M0, Format, Rounding, codec
from pallas_gemm._formats.qarray import QArray

_STRIPS = 128  # A strip's copies take up to 16 times its own bytes.
_FEW_ELEMENTS = 2**16


def encode_in_strips(
    array: jax.Array, global_scale: jax.Array | None, format: Format, rounding: Rounding, k_axes: tuple[str, ...]
) -> QArray:
    """As `codec.encode`, for an array that is on one device."""
    if array.size <= _FEW_ELEMENTS or format.scale_dtype == E8M0:  # Powers of two need no division.
        return codec.encode(array, global_scale, format, rounding, k_axes)
    encode = functools.partial(codec.encode, format=format.by_row, rounding=rounding, k_axes=k_axes)
    lead, rows = array.shape[:-1], array.reshape(-1, array.shape[-1])
    inputs = rows, None if global_scale is None else jnp.broadcast_to(global_scale, (*lead, 1)).reshape(-1, 1)
    height = -(-len(rows) // _STRIPS)

    def add_strip(index: jax.Array, result: QArray) -> QArray:
        """The last strip may overlap the one before, since slices and updates are clamped alike."""
        strip = encode(*jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, index * height, height), inputs))
        return jax.tree.map(
            lambda a, b: lax.dynamic_update_slice_in_dim(a, b.view(a.dtype), index * height, 0), result, strip
        )

    # The loop carries float8 as bytes, or XLA would convert the whole array for each update.
    types = jax.eval_shape(encode, *inputs)
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, jnp.uint8 if a.dtype == E4M3 else a.dtype), types)
    q = lax.fori_loop(0, -(-len(rows) // height), add_strip, zeros)
    q = jax.tree.map(lambda a, like: a.view(like.dtype).reshape(*lead, a.shape[-1]), q, types)
    # Viewing all the values as float8 again would copy them, so those formats take only their scales from the loop.
    return q if format.values_dtype != E4M3 else codec.from_scales_of_rows(array, q.scales, format)
