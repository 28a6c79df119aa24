"""Puts a view on devices, one shard at a time."""

import math

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from pallas_gemm._checkpoint.views import Advance, Box, View, whole

_ALIGNMENT = 64  # The CPU backend adopts a buffer so aligned, and copies any other.


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def local_shards(shape: tuple[int, ...], sharding: Sharding | None) -> dict[Box, list[jax.Device | None]]:
    """Each distinct shard of this process, with the devices that hold it."""
    if sharding is None:
        return {whole(shape): [None]}
    shards: dict[Box, list[jax.Device | None]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        box = tuple(range(size)[span] for span, size in zip(index or (), shape, strict=True))
        shards.setdefault(box, []).append(device)
    return shards


def local_bytes(view: View, sharding: Sharding | None) -> int:
    return view.dtype.itemsize * sum(math.prod(map(len, box)) for box in local_shards(view.shape, sharding))


def place(view: View, sharding: Sharding | None, advance: Advance) -> jax.Array:
    arrays, dtype = [], jax.dtypes.canonicalize_dtype(view.dtype)
    for box, devices in local_shards(view.shape, sharding).items():
        shard = _aligned_empty(tuple(map(len, box)), view.dtype)
        view.read(box, shard, advance)
        if dtype != view.dtype and dtype.kind in "iu" and not np.array_equal(shard.astype(dtype), shard):
            raise ValueError(f"the tensor has integers that {dtype} cannot hold. Load it under jax.enable_x64(True)")
        # Waiting lets this shard leave host memory before the next is read.
        arrays += jax.block_until_ready([jax.device_put(shard, device, may_alias=True) for device in devices])
        del shard
    if sharding is None:
        return arrays[0]
    return jax.make_array_from_single_device_arrays(view.shape, sharding, arrays, dtype=dtype)


def without_last_axis(sharding: Sharding | None, ndim: int) -> Sharding | None:
    """Adapts a sharding to an array `[..., R, 1]`, which every shard of K needs whole."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) == ndim:
        return sharding.update(spec=PartitionSpec(*sharding.spec[:-1], None))
    return sharding
