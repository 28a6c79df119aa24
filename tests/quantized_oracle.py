"""What quantized bytes mean, in NumPy and float64. Only the `QArray` container comes from the package."""

import jax.numpy as jnp
import numpy as np

from pallas_gemm import QArray

ALL_OF_K = 2**30
BLOCKS = {
    **{"fp8_1x128": (1, 128), "fp8_128x128": (128, 128), "mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)},
    **{"int8_1x128": (1, 128), "int4_1x32": (1, 32), "int4_1x64": (1, 64), "int4_1x128": (1, 128)},
    **dict.fromkeys(["fp8_1xK", "int8_1xK", "int4_1xK"], (1, ALL_OF_K)),
}
FORMATS = tuple(BLOCKS)
WITH_ZEROS = tuple(f"{format}+zeros" for format in FORMATS if format.startswith("int4"))
KINDS = (*FORMATS, *WITH_ZEROS)  # What `random_qarray` makes.


def format_of(kind):
    return kind.removesuffix("+zeros")


def fitting_k(k, *kinds):
    """The first K from `k` on that all of these can have. A kind may also be a plain type."""
    for format in (format_of(kind) for kind in kinds if kind in KINDS and not kind.startswith("fp8")):
        k += -k % {"int8_1xK": 1, "int4_1xK": 2}.get(format, BLOCKS[format][1])
    return k


def _minifloat_table(exponent_bits, mantissa_bits):
    """The number of each code of a signed float without infinities."""
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    magnitudes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes])


E2M1 = _minifloat_table(2, 1)
E4M3 = _minifloat_table(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)


def bits(array):
    return np.asarray(array).view(np.uint8)


def decoded_values(q):
    stored = bits(q.values)
    if q.format.startswith("int8"):
        return stored.view(np.int8).astype(np.float64)
    if "fp8" in q.format:
        return E4M3[stored]
    table = E2M1 if q.format.endswith("fp4") else np.arange(16)
    values = np.empty((*stored.shape[:-1], 2 * stored.shape[-1]))
    values[..., 0::2], values[..., 1::2] = table[stored % 16], table[stored // 16]
    if q.format.startswith("int4"):
        values -= 8 if q.zeros is None else spread(np.asarray(q.zeros), values.shape, q.format)
    return values


def decoded_scales(q):
    if q.format.startswith(("fp8", "int")):
        return np.asarray(q.scales).astype(np.float64)
    return (E4M3 if q.format == "nvfp4" else E8M0)[bits(q.scales)]


def spread(per_block, shape, format):
    """Gives each element of an array of `shape` its block's entry."""
    block_rows, block_k = BLOCKS[format]
    return per_block[..., np.arange(shape[-2])[:, None] // block_rows, np.arange(shape[-1]) // block_k]


def dequantized(q):
    values = decoded_values(q)
    result = values * spread(decoded_scales(q), values.shape, q.format)
    return result if q.global_scale is None else result * np.asarray(q.global_scale, np.float64)


def random_qarray(rng, shape, kind):
    """NumPy leaves with every finite code. Scales vary 16-fold or more, and no number passes 8 in magnitude."""
    (*leading, rows, k), format = shape, format_of(kind)
    block_rows, block_k = BLOCKS[format]
    scales_shape = (*leading, -(-rows // block_rows), 1 if block_k == ALL_OF_K else -(-k // block_k))
    if format.startswith("int8"):
        values, largest_exponent = rng.integers(-128, 128, shape, np.int8), -4
    elif format.startswith("int4"):
        values, largest_exponent = rng.integers(0, 256, (*leading, rows, k // 2), np.uint8), -1
    elif format.endswith("fp4"):
        values, largest_exponent = rng.integers(0, 256, (*leading, rows, k // 2), np.uint8), 0
    else:
        codes = rng.integers(0, 0x7F, shape, np.uint8) | (rng.integers(0, 2, shape, np.uint8) << 7)
        values, largest_exponent = codes.view(jnp.float8_e4m3fn), -6
    if format.startswith(("fp8", "int")):
        scales = 2.0 ** rng.uniform(largest_exponent - 4, largest_exponent, scales_shape)
        zeros = rng.integers(0, 17, scales_shape, np.uint8) if kind in WITH_ZEROS else None
        return QArray(values, scales.astype(np.float32), format, zeros=zeros)
    if format.startswith("mx"):
        scales = (127 + largest_exponent - rng.integers(0, 5, scales_shape)).astype(np.uint8)
        return QArray(values, scales.view(jnp.float8_e8m0fnu), format)
    scales = rng.integers(0x60, 0x7F, scales_shape, np.uint8).view(jnp.float8_e4m3fn)
    return QArray(values, scales, format, (rng.uniform(0.5, 1.25, (*leading, rows, 1)) / 448).astype(np.float32))
