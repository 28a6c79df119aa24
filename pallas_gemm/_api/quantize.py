"""The public conversions between plain and quantized arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._core import checks
from pallas_gemm._core.device import current_device
from pallas_gemm._formats import E8M0, FLOAT_SCALES, Format, Rounding, codec, format_named, qarray
from pallas_gemm._formats.qarray import QArray
from pallas_gemm._formats.scale_words import with_words
from pallas_gemm._primitives.quantize import Plain, Quantize, quantized_leaves


def quantize(array: Any, format: str, *, scale_rounding: str | None = None, global_scale: Any = None) -> QArray:
    """Quantizes `array` `[..., R, K]` in blocks along K. Values round to nearest even, and saturate.

    Args:
      array: floating-point numbers. A block that holds a NaN or an infinity becomes all NaN.
      format: one of those of `QArray`. Integers are symmetric, from -127 to 127 or from -7 to 7, and have no `zeros`.
      scale_rounding: what becomes of a block's `amax / largest value`. "up" (the default of the MX formats)
        raises it to a power of two, "exact" (the default of the others) keeps it, and "floor" takes the
        power of two that the OCP specification prescribes, which may clip the largest values.
      global_scale: for "nvfp4", positive numbers that broadcast to `[..., R, 1]`. Defaults to each row's
        `amax / (448 * 6)`.
    """
    described = format_named("format", format)
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError(f"array: got {type(array).__name__}, expected an array")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"array: got dtype {array.dtype}, expected floating-point numbers")
    if array.ndim < 2:
        raise ValueError(f"array: got shape {array.shape}, expected at least two axes, [..., R, K]")
    qarray.check_whole_blocks("array", array.shape, described)
    rounding = _checked_rounding(scale_rounding, described)
    if global_scale is not None:
        global_scale = _checked_global_scale(global_scale, array.shape, described)
        global_scale = global_scale[(None,) * (array.ndim - global_scale.ndim)]
    operation = Quantize(device=current_device(), format=described, rounding=rounding)
    values, scales, *global_scales = quantized_leaves(operation, Plain(array, global_scale))
    return QArray(values, scales, format, *global_scales)


def dequantize(q: QArray, dtype: Any = jnp.float32) -> jax.Array:
    """The numbers that `q` stands for, computed in float32 and rounded to `dtype`."""
    qarray.check("q", q)
    return codec.decode(q, checks.one_of_dtypes("dtype", dtype, FLOAT_SCALES, "float32, bfloat16 or float16"))


def prepare(q: QArray) -> QArray:
    """Lays `q` out for the present GPU, which changes only speed. Call it after any slicing and sharding.

    NumPy leaves move to the device. On Blackwell, one-byte scales also get a second copy in the order that the
    tensor core wants, which a block-scaled product otherwise makes on every call.
    """
    qarray.check("q", q)
    q = jax.tree.map(jnp.asarray, q)
    return with_words(q) if current_device().has_tensor_memory else q


def _checked_rounding(requested: Any, format: Format) -> Rounding:
    if requested is None:
        return format.default_rounding
    allowed = ("up", "floor") if format.scale_dtype == E8M0 else ("exact", "up", "floor")
    if requested not in allowed:
        raise ValueError(
            f"scale_rounding: got {requested!r}, expected {' or '.join(map(repr, allowed))} for {format.name!r}"
        )
    return requested


def _checked_global_scale(scale: Any, shape: tuple[int, ...], format: Format) -> Any:
    if isinstance(scale, int | float | np.generic):
        scale = np.asarray(scale)
    if isinstance(scale, jax.Array | np.ndarray):
        scale = scale.astype(np.float32)
    qarray.check_side("global_scale", scale, shape, format)
    if not isinstance(scale, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            if not ((scale >= codec.SMALLEST_NORMAL) & (scale < np.inf)).all():
                raise ValueError(f"global_scale: got {scale}, expected finite numbers of at least 2^-126")
    return scale
