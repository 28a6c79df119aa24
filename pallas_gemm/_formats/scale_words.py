"""One-byte scales in the order that Blackwell's block-scaled products load them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import layout

from pallas_gemm._formats import E4M3, FORMATS
from pallas_gemm._formats.qarray import PreparedScales, QArray, prepared_scales, with_leaves

SCALES_IN_A_WORD = 4
_NAN = 0x7F


def scale_words(q: QArray) -> jax.Array:
    """Scales `[..., R, S]` as int32 `[..., R, ceil(S / 4)]`. Prepared words serve unless K has been cut inside one."""
    (*lead, count), format, prepared = q.scales.shape, FORMATS[q.format], prepared_scales(q)
    shape, span = (*lead, -(-count // SCALES_IN_A_WORD)), SCALES_IN_A_WORD * format.k_unit
    if prepared and prepared.words.shape == shape and (prepared.k == q.shape[-1] or q.shape[-1] % span == 0):
        return prepared.words
    bits = q.scales.view(jnp.uint8)
    if format.scale_dtype == E4M3:  # The tensor core ignores a scale's sign, so a negative one must show.
        bits = jnp.where(bits > 0x80, _NAN, bits & 0x7F).astype(jnp.uint8)
    bits = jnp.pad(bits, [(0, 0)] * len(lead) + [(0, -count % SCALES_IN_A_WORD)])
    return lax.bitcast_convert_type(bits.reshape(*shape, SCALES_IN_A_WORD), jnp.int32)


def with_words(q: QArray) -> QArray:
    """Adds the words, laid out with R as the minor axis, so that transposing them later moves nothing.

    Their shape still follows that of the scales, so they stay right if they are sliced or copied to another layout.
    """
    scales, format = q.scales, FORMATS[q.format]
    if format.scale_dtype is None or not scales.size or isinstance(scales, jax.core.Tracer):
        return q
    in_shard = scales.sharding.shard_shape(scales.shape)[-1]
    if in_shard != scales.shape[-1] and in_shard % SCALES_IN_A_WORD:
        return q
    by_columns = layout.Layout((*range(q.ndim - 2), q.ndim - 1, q.ndim - 2))
    words = jax.jit(scale_words, out_shardings=layout.Format(by_columns, scales.sharding))(q)
    return with_leaves(q, scales=PreparedScales(scales, words, q.shape[-1]))
