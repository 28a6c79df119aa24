"""The operands of the tensor cores: where they lie in shared memory, and what numbers their bits stand for."""

import functools

import jax.numpy as jnp
import numpy as np

from tests.emulator.machine import FIRST_SHARED, require, swizzled

_PATTERN_BYTES = 1024


def field(descriptor, first, bits):
    return descriptor >> first & 2**bits - 1


@functools.lru_cache(2**10)
def _layout(start, leading, stride, swizzle, lines, size, row_bytes, transposed):
    """The index of each element, by the canonical layouts [9.7.16.3.3], and the bytes that they span."""
    line, k = np.ix_(np.arange(lines), np.arange(row_bytes // size))
    if transposed:
        along, down = (leading, stride) if swizzle > 16 else (stride, leading)
        offsets = line * size // swizzle * along + line * size % swizzle + k // 8 * down + k % 8 * swizzle
    else:
        within = k * size if swizzle > 16 else k * size // 16 * leading + k * size % 16
        offsets = line // 8 * stride + line % 8 * swizzle + within
    offsets = swizzled(start + offsets, swizzle)
    return offsets // size, int(offsets.max()) + size


def in_shared(block, descriptor, swizzle, lines, size, row_bytes=32, transposed=False):
    """`[lines, row_bytes // size]`, as unsigned integers of `size` bytes. SM90 and SM100 share these three fields."""
    start, leading, stride = (field(descriptor, first, 14) * 16 for first in (0, 16, 32))
    require(start % (8 * swizzle) < swizzle, "a matrix starts inside its swizzle's pattern")
    require(size < 4 or not transposed, "transposed TensorFloat-32 needs another swizzle")
    indices, span = _layout(start % _PATTERN_BYTES, leading, stride, swizzle, lines, size, row_bytes, bool(transposed))
    base = start - start % _PATTERN_BYTES
    require(FIRST_SHARED <= base <= len(block.shared) - span, "a matrix lies outside shared memory")
    return block.in_async_proxy(base, base + span).view(f"u{size}").take(indices)


@functools.cache
def _table(dtype):
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float64)


def numbers(raw, dtype):
    """The elements of rows of bits, as float64. Of a float32 the tensor cores see only 10 bits of the fraction."""
    dtype = np.dtype(dtype)
    raw = np.ascontiguousarray(raw).view(f"u{dtype.itemsize}")
    if dtype == np.float32:
        return (raw & 0xFFFFE000).view(dtype).astype(np.float64)
    if dtype == jnp.float4_e2m1fn:
        raw = np.stack([raw & 15, raw >> 4], axis=-1).reshape(len(raw), -1)
    return _table(dtype).take(raw)
