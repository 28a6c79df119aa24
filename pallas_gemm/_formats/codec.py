"""The arithmetic of quantizing and dequantizing, in jax.numpy.

e8m0 is coded by integer arithmetic: not every device can cast it, and its 2^-127 is a subnormal float32, which XLA's
CPU backend reads as zero.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._formats import E4M3, E8M0, FORMATS, Format, Rounding
from pallas_gemm._formats.encodings import FP8, INT4_ZERO
from pallas_gemm._formats.qarray import QArray

SMALLEST_E4M3 = 2.0**-9
_E8M0_NAN = 255
_BIAS = 127  # Of the exponents of float32 and e8m0.
_MANTISSA_BITS = 23
_MANTISSA = 2**_MANTISSA_BITS - 1
SMALLEST_NORMAL = 2.0**-126
_kept = lax.optimization_barrier  # Without it, XLA drops a cast that another undoes.


def as_plain(operand: Any, dtype: np.dtype) -> jax.Array:
    return decode(operand, dtype) if isinstance(operand, QArray) else operand.astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def encode(
    array: jax.Array, global_scale: jax.Array | None, format: Format, rounding: Rounding, k_axes: tuple[str, ...] = ()
) -> QArray:
    """If `array` is a shard, `k_axes` are the mesh axes that hold the rest of its rows."""
    shape = array.shape
    blocks = _to_blocks(array, format).astype(jnp.float32)
    amax = _amax(blocks, (-1,), () if format.block_k else k_axes)
    if format.block_rows > 1:  # For both axes at once, XLA would first transpose the array.
        amax = _amax(amax, (-3,))
    if format.has_global_scale:
        if global_scale is None:
            of_rows = _divide(_amax(amax[..., 0], (-1,), k_axes), FP8.largest * format.encoding.largest)
            global_scale = jnp.maximum(of_rows, SMALLEST_NORMAL)
        global_scale = jnp.broadcast_to(global_scale, (*shape[:-1], 1))
        # Dividing keeps the order, so the maxima need not wait for the quotients, and those are never stored.
        blocks, amax = (_saturating_quotient(each, global_scale[..., None]) for each in (blocks, amax))
    if format.scale_dtype is None:
        scales = float_scale(amax, format, rounding)
        scaled = _divide(blocks, scales)
    elif format.scale_dtype == E8M0:
        exponent = scale_exponent(amax, format, rounding)
        scales = lax.bitcast_convert_type(jnp.where(jnp.isfinite(amax), exponent, _E8M0_NAN).astype(jnp.uint8), E8M0)
        scaled = blocks * _power_of_two(2 * _BIAS - exponent)
    else:
        scales = _kept(FP8.encode(jnp.maximum(float_scale(amax, format, rounding), SMALLEST_E4M3)))
        scaled = _divide(blocks, scales.astype(jnp.float32))
    values = _packed(_from_blocks(format.encoding.encode(scaled), shape, format), format)
    return QArray(values, scales.squeeze(_inner_axes(format)), format.name, global_scale)


def rounded_to_fp8(array: jax.Array, axis: int, format: Format) -> tuple[jax.Array, jax.Array]:
    """The values and scales of `encode`, for blocks along `axis`. As float32, XLA need not store the values."""
    array = array.astype(jnp.float32)
    scales = float_scale(_amax(array, (axis,)), format, format.default_rounding)
    scaled = jnp.clip(_divide(array, scales), -FP8.largest, FP8.largest)
    is_subnormal = jnp.abs(scaled) < 8 * SMALLEST_E4M3
    subnormal = jnp.round(scaled / SMALLEST_E4M3) * SMALLEST_E4M3
    return jnp.where(is_subnormal, subnormal, lax.reduce_precision(scaled, exponent_bits=8, mantissa_bits=3)), scales


def from_scales_of_rows(array: jax.Array, scales: jax.Array, format: Format) -> QArray:
    """`encode` for FP8 with float scales, given those of `format.by_row`. Division must round correctly."""
    *leading, rows, k = array.shape
    if format.block_rows > 1:
        padded = jnp.pad(scales, [(0, 0)] * len(leading) + [(0, -rows % format.block_rows), (0, 0)])
        scales = _amax(_split_axis(padded, len(leading), format.block_rows), (-2,)).squeeze(-2)
    of_rows, array = jnp.repeat(scales, format.block_rows, -2)[..., :rows, :], array.astype(jnp.float32)
    divisor = jnp.repeat(of_rows, format.block_k or k, -1)[..., :k]
    divisor = jnp.where(jnp.isnan(array), array, divisor)  # See `_divide`.
    return QArray(_kept(FP8.encode(array / divisor)), scales, format.name)


@functools.partial(jax.jit, static_argnums=1)
def decode(q: QArray, dtype: np.dtype) -> jax.Array:
    format = FORMATS[q.format]
    q = lax.stop_gradient(q)
    blocks = _to_blocks(format.encoding.decode(_unpacked(q.values, format)), format)
    if q.zeros is not None:
        blocks += INT4_ZERO - q.zeros[..., None].astype(jnp.float32)
    if format.scale_dtype is None:
        blocks *= jnp.expand_dims(q.scales.astype(jnp.float32), _inner_axes(format))
    elif format.scale_dtype == E8M0:
        blocks = times_e8m0(blocks, jnp.expand_dims(q.scales.view(jnp.uint8), _inner_axes(format)))
    else:
        blocks *= jnp.expand_dims(q.scales.view(E4M3).astype(jnp.float32), _inner_axes(format))
    result = _from_blocks(blocks, q.shape, format)
    return (result if q.global_scale is None else result * q.global_scale).astype(dtype)


def _inner_axes(format: Format) -> tuple[int, ...]:
    """The axes of `_to_blocks` that run within a block."""
    return (-1,) if format.block_rows == 1 else (-3, -1)


def _to_blocks(array: jax.Array, format: Format) -> jax.Array:
    """`[..., R, K / block_k, block_k]`, with R split likewise if blocks span rows. Zeros fill partial blocks."""
    if format.block_k is None:
        return array[..., None, :]
    *leading, rows, k = array.shape
    missing = (-rows % format.block_rows, -k % format.block_k)
    if any(missing):
        array = jnp.pad(array, [(0, 0)] * len(leading) + [(0, count) for count in missing])
    if format.block_rows > 1:
        array = _split_axis(array, len(leading), format.block_rows)
    return _split_axis(array, array.ndim - 1, format.block_k)


def _from_blocks(blocks: jax.Array, shape: tuple[int, ...], format: Format) -> jax.Array:
    if format.block_k is None:
        return blocks.squeeze(-2)
    *leading, rows, k = shape
    padded = _merge_axes(blocks, blocks.ndim - 2)
    if format.block_rows > 1:
        padded = _merge_axes(padded, len(leading))
    return padded[..., :rows, :k]


def _split_axis(array: jax.Array, axis: int, inner: int) -> jax.Array:
    shape, spec = list(array.shape), list(jax.typeof(array).sharding.spec)
    shape[axis : axis + 1] = shape[axis] // inner, inner
    spec.insert(axis + 1, None)
    return _reshape(array, shape, spec)


def _merge_axes(array: jax.Array, outer_axis: int) -> jax.Array:
    shape, spec = list(array.shape), list(jax.typeof(array).sharding.spec)
    shape[outer_axis : outer_axis + 2] = [shape[outer_axis] * shape[outer_axis + 1]]
    del spec[outer_axis + 1]
    return _reshape(array, shape, spec)


def _reshape(array: jax.Array, shape: list[int], spec: list[Any]) -> jax.Array:
    """Spells out where explicit mesh axes go, which JAX infers for few reshapes."""
    sharding = jax.typeof(array).sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return lax.reshape(array, shape, out_sharding=sharding)


def _amax(array: jax.Array, axes: tuple[int, ...], mesh_axes: tuple[str, ...] = ()) -> jax.Array:
    """Compares bits, in which NaN ranks highest. A float maximum loses NaN on some CPU paths."""
    magnitudes = lax.bitcast_convert_type(array, jnp.int32) & (2**31 - 1)
    largest = jnp.max(magnitudes, axis=axes, keepdims=True, initial=0)
    return lax.bitcast_convert_type(lax.pmax(largest, mesh_axes) if mesh_axes else largest, jnp.float32)


def _divide(numerator: jax.Array, denominator: Any) -> jax.Array:
    """Rounds correctly. XLA divides approximately on a GPU, or multiplies by a reciprocal, and both move ties."""
    denominator = jnp.where(jnp.isnan(numerator), numerator, denominator)  # Hides a constant or a broadcast.
    return corrected_quotient(numerator, denominator, numerator / denominator)


def corrected_quotient(numerator: jax.Array, denominator: jax.Array, estimate: jax.Array) -> jax.Array:
    """Adds what the remainder gives. Halves of 12 bits multiply exactly, so the remainder is exact too."""

    def halves(value: jax.Array) -> tuple[jax.Array, jax.Array]:
        high = lax.bitcast_convert_type(lax.bitcast_convert_type(value, jnp.int32) & -(2**12), jnp.float32)
        return high, value - high

    remainder = numerator
    for left, right in itertools.product(halves(estimate), halves(denominator)):
        remainder -= left * right
    corrected = estimate + remainder / denominator
    is_safe = jnp.isfinite(corrected) & (jnp.minimum(jnp.abs(numerator), jnp.abs(estimate)) > 2.0**-64)
    return jnp.where(is_safe, corrected, estimate)


def _saturating_quotient(array: jax.Array, scale: jax.Array) -> jax.Array:
    largest = jnp.finfo(jnp.float32).max  # A tiny scale must saturate finite numbers, not make them infinite.
    return jnp.where(jnp.isfinite(array), jnp.clip(_divide(array, scale), -largest, largest), jnp.nan)


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(biased_exponent << _MANTISSA_BITS, jnp.float32)


def scale_exponent(amax: jax.Array, format: Format, rounding: Rounding) -> jax.Array:
    """The biased exponent of a scale that is a power of two, as int32."""
    bits = lax.bitcast_convert_type(amax, jnp.int32)
    exponent = (bits >> _MANTISSA_BITS) - math.floor(math.log2(format.encoding.largest))
    if rounding == "up":
        largest = int(np.float32(format.encoding.largest).view(np.int32))
        exponent += jnp.int32((bits & _MANTISSA) > (largest & _MANTISSA))
    return jnp.maximum(exponent, 0)


def float_scale(amax: jax.Array, format: Format, rounding: Rounding) -> jax.Array:
    """A float32 scale that is safe to divide by, or NaN if `amax` is not finite."""
    if rounding == "exact":
        scale = _divide(amax, format.encoding.largest)
    else:
        scale = _power_of_two(scale_exponent(amax, format, rounding))
    return jnp.where(jnp.isfinite(amax), jnp.maximum(scale, SMALLEST_NORMAL), jnp.nan)


def times_e8m0(values: jax.Array, scale_bits: jax.Array) -> jax.Array:
    exponent = scale_bits.astype(jnp.int32)
    scale = jnp.where(exponent == _E8M0_NAN, jnp.nan, _power_of_two(jnp.maximum(exponent, 1)))
    return jnp.where(exponent == 0, values * 0.5, values) * scale


def _packed(codes: jax.Array, format: Format) -> jax.Array:
    if format.values_per_byte == 1:
        return _kept(codes)
    pairs = _split_axis(codes, codes.ndim - 1, 2)
    return pairs[..., 0] | (pairs[..., 1] << 4)


def _unpacked(packed: jax.Array, format: Format) -> jax.Array:
    if format.values_per_byte == 1:
        return packed
    pairs = (packed[..., None] >> np.array([0, 4], np.uint8).reshape((1,) * packed.ndim + (2,))) & 15
    return _merge_axes(pairs, packed.ndim - 1)
