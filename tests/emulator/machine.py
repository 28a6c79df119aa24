"""The memories of a GPU, its barriers, and its TMA unit."""

import collections
import dataclasses
import math

import numpy as np

POISON = 0xFF  # NaN in every float type.
RANK_SHIFT = 24  # A shared address names its block in its high bits.
FIRST_SHARED = 1024


class KernelFault(Exception):
    """The kernel did something that the manual forbids, or that would hang."""


def require(condition, message):
    if not condition:
        raise KernelFault(message)


def swizzled(addresses, swizzle):
    """Units of 16 bytes are permuted by the address's bits from 7 on [5.5.7]."""
    return addresses ^ (addresses >> 7 & (swizzle or 16) // 16 - 1) << 4


class GlobalMemory:
    def __init__(self, arrays):
        self.buffers = [np.array(array).reshape(-1).view(np.uint8) for array in arrays]

    @staticmethod
    def pointer(index):
        return (index + 1) << 40

    def locate(self, addresses, size):
        """The buffer, and the indices of `size` bytes from each address."""
        index, offsets = (int(addresses[0]) >> 40) - 1, addresses - (int(addresses[0]) >> 40 << 40)
        buffer = self.buffers[index]
        require(((offsets >= 0) & (offsets + size <= len(buffer))).all(), f"an access outside argument {index}")
        require(not (offsets % size).any(), f"a misaligned access to argument {index}")
        return buffer, offsets[:, None] + np.arange(size)


@dataclasses.dataclass
class Barrier:
    """A phase ends when no arrival and no byte is outstanding [9.7.13.15]."""

    count: int
    pending: int
    bytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, bytes=0):
        self.pending -= arrivals
        self.bytes += bytes
        require(self.pending >= 0, "a barrier got more arrivals than its count")
        if self.pending == self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count


class Block:
    def __init__(self, cluster, rank, shared_bytes):
        self.cluster, self.rank = cluster, rank
        self._shared = np.full(FIRST_SHARED + shared_bytes, POISON, np.uint8)
        self.barriers, self.meetings = {}, collections.defaultdict(list)
        self.tensor_memory = None
        self.live_warps = 0

    @property
    def shared(self):
        require(self.live_warps, "a block's shared memory is used after it has exited")
        return self._shared

    def barrier(self, address):
        require(self.live_warps, "a barrier is used after its block has exited")
        return self.barriers[address % 2**RANK_SHIFT]

    def owner(self, address):
        require(address >> RANK_SHIFT & 0xFF < len(self.cluster), "no block has this rank")
        return self.cluster[address >> RANK_SHIFT & 0xFF]

    def named_by(self, mask):
        require(0 < mask < 2 ** len(self.cluster), f"mask {mask:b} names no blocks of this cluster")
        return [block for block in self.cluster if mask >> block.rank & 1]


@dataclasses.dataclass(frozen=True)
class TensorMap:
    argument: int
    itemsize: int
    offset: int  # This and the strides are in elements.
    shape: tuple
    strides: tuple
    box: tuple
    swizzle: int | None

    def __post_init__(self):
        row_bytes = self.box[-1] * self.itemsize
        require(max(self.box) <= 256 and row_bytes % 16 == 0, f"TMA has no box of {self.box}")
        require(self.swizzle in (None, row_bytes), f"rows of {row_bytes} bytes do not fill a swizzle of {self.swizzle}")
        distances = self.offset, *self.strides[:-1]
        require(not any(each * self.itemsize % 16 for each in distances), f"TMA cannot stride {self.strides}")

    def places(self, memory, start, address):
        """The buffer, the box's bytes in it, the same in shared memory, and which lie inside the tensor [5.5.3]."""
        require(address % 128 == 0 and start[-1] * self.itemsize % 16 == 0, "a box is misaligned")
        axes = np.ix_(*(first + np.arange(size) for first, size in zip(start, self.box, strict=True)))
        inside = math.prod((axis >= 0) & (axis < size) for axis, size in zip(axes, self.shape, strict=True))
        elements = self.offset + sum(axis * stride for axis, stride in zip(axes, self.strides, strict=True))
        in_global = (elements[..., None] * self.itemsize + np.arange(self.itemsize)).reshape(-1)
        inside, buffer = inside.reshape(-1).repeat(self.itemsize).astype(bool), memory.buffers[self.argument]
        in_global = in_global[inside]
        require(((in_global >= 0) & (in_global < len(buffer))).all(), "a tensor map reaches outside its argument")
        return buffer, in_global, swizzled(address % 2**RANK_SHIFT + np.arange(len(inside)), self.swizzle), inside

    def load(self, memory, start, block, address, barrier):
        require(self.offset >= 0, "a load's tensor starts before its argument, which can fault on an H200")
        buffer, in_global, in_shared, inside = self.places(memory, start, address)
        block.shared[in_shared] = 0
        block.shared[in_shared[inside]] = buffer[in_global]
        block.barrier(barrier).update(bytes=-len(inside))

    def store(self, memory, start, block, address):
        require(min(start) >= 0, "a stored box starts before the tensor")
        buffer, in_global, in_shared, inside = self.places(memory, start, address)
        buffer[in_global] = block.shared[in_shared[inside]]
