"""The memories of a GPU, and its barriers."""

import dataclasses

import numpy as np

POISON = 0xFF  # NaN in every float type.
RANK_SHIFT = 24  # A shared address names its block in its high bits.
FIRST_SHARED = 1024
_ARGUMENT_SHIFT = 40  # And a global address names its argument.


class KernelFault(Exception):
    """The kernel did something that the manual forbids, or that would hang."""


class Unmodelled(Exception):
    """The kernel did something that the emulator has not been taught."""


def require(condition, message):
    if not condition:
        raise KernelFault(message)


def spoiled(first, last):
    """Of two readings of integers, with POISON where they differ."""
    return np.where(first == last, first, ~(first & 0))


def swizzled(addresses, swizzle):
    """Units of 16 bytes are permuted by the address's bits from 7 on [5.5.7]. A swizzle of 16 is none."""
    return addresses ^ (addresses >> 7 & swizzle // 16 - 1) << 4


class _Memory:
    """Accesses take an address for each lane, and have `size` bytes each, to which they must be aligned."""

    def read(self, addresses, size):
        result = np.empty(len(addresses), f"V{size}")
        for lanes, units, indices in self._places(addresses, size):
            result[lanes] = units[indices]
        return result.view(np.uint8).reshape(-1, size)

    def write(self, addresses, data):
        size = data.nbytes // len(addresses)
        data = np.ascontiguousarray(data).reshape(-1).view(f"V{size}")
        for lanes, units, indices in self._places(addresses, size):
            require(units.flags.writeable, "a store into an input")
            units[indices] = data[lanes]
            self._wrote(addresses[lanes], indices, size)

    def _wrote(self, addresses, indices, size):
        pass

    def _places(self, addresses, size):
        listed = addresses.tolist()
        first, last = min(listed), max(listed)
        region = first >> self.shift
        if region != last >> self.shift:
            regions = addresses >> self.shift
            masks = [regions == each for each in np.unique(regions)]
            return [(mask, *self._places(addresses[mask], size)[0][1:]) for mask in masks]
        buffer, base = self.region(region), region << self.shift
        require(first - base >= self.first and last - base + size <= len(buffer), f"an access outside {self.name}")
        require(not np.bitwise_or.reduce(addresses) % size, f"a misaligned access to {self.name}")
        return [(..., buffer[: len(buffer) // size * size].view(f"V{size}"), (addresses - base) // size)]


class GlobalMemory(_Memory):
    name, shift, first = "a kernel's argument", _ARGUMENT_SHIFT, 0

    def __init__(self, inputs, out_types):
        inputs = [_packed(np.ascontiguousarray(array).reshape(-1)) for array in inputs]
        for buffer in inputs:
            buffer.flags.writeable = False
        self.outputs = [np.full(out.size * out.dtype.itemsize, POISON, np.uint8) for out in out_types]
        self._buffers = [*inputs, *self.outputs]

    @staticmethod
    def pointer(index):
        return (index + 1) << _ARGUMENT_SHIFT

    def region(self, number):
        require(0 < number <= len(self._buffers), f"an access outside {self.name}")
        return self._buffers[number - 1]

    @staticmethod
    def offset(address):
        """From the start of the nearest argument, so it may be negative."""
        return address - (round(address / 2**_ARGUMENT_SHIFT) << _ARGUMENT_SHIFT)

    def around(self, address):
        """The nearest argument, and the address's offset in it."""
        offset = self.offset(address)
        return self.region(address - offset >> _ARGUMENT_SHIFT), offset


def _packed(array):
    """NumPy gives a 4-bit value a byte of its own."""
    raw = array.view(np.uint8)
    return raw[::2] | raw[1::2] << 4 if array.dtype.name.startswith(("float4", "int4", "uint4")) else raw


@dataclasses.dataclass
class Barrier:
    """A phase ends when no arrival and no byte is outstanding [9.7.13.15]."""

    count: int
    bytes: int = 0
    phase: int = 0
    waiters: list = dataclasses.field(default_factory=list)  # Each is called once, when the phase ends.

    def __post_init__(self):
        self.pending = self.count

    def update(self, arrivals=0, bytes=0):
        self.pending -= arrivals
        self.bytes += bytes
        require(self.pending >= 0, "a barrier got more arrivals than its count")
        if self.pending == self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count
            while self.waiters:
                self.waiters.pop()()


class Cluster(_Memory):
    """Its memory is the shared memory of all its blocks."""

    name, shift, first = "shared memory", RANK_SHIFT, FIRST_SHARED

    def __init__(self, index, spec):
        self.index, self.blocks = index, [Block(self, rank, spec) for rank in range(spec.cluster_size)]
        self.meeting = Barrier(spec.cluster_size * spec.threads // 32)

    def block(self, rank):
        require(0 <= rank < len(self.blocks), "no block has this rank")
        return self.blocks[rank]

    def region(self, rank):
        return self.block(rank).shared

    def _wrote(self, addresses, indices, size):
        self.block(int(addresses[0]) >> RANK_SHIFT).mark_unfenced(indices, size)

    def barrier(self, address):
        return self.block(address >> RANK_SHIFT).barrier(address)

    def named_by(self, mask):
        require(0 < mask < 2 ** len(self.blocks), f"mask {mask:b} names no blocks of this cluster")
        return [block for block in self.blocks if mask >> block.rank & 1]


class Block:
    def __init__(self, cluster, rank, spec):
        self.cluster, self.rank = cluster, rank
        self._shared = np.full(FIRST_SHARED + spec.shared_bytes, POISON, np.uint8)
        self.unfenced = None  # POISON wherever a thread has written since the last proxy fence.
        self.barriers, self.meetings, self.wgmmas = {}, {}, {}
        self.tensor_memory = None
        self.live_warps = spec.threads // 32

    @property
    def shared(self):
        require(self.live_warps, "a block's shared memory is used after it has exited")
        return self._shared

    def mark_unfenced(self, indices, size):
        if self.unfenced is None:
            self.unfenced = np.zeros_like(self._shared)
        self.unfenced[: len(self.unfenced) // size * size].reshape(-1, size)[indices] = POISON

    def in_async_proxy(self, start, end):
        """Shared memory as TMA and the tensor cores see it: a thread's write reaches them only through a fence."""
        return self.shared[start:end] if self.unfenced is None else self.shared[start:end] | self.unfenced[start:end]

    def barrier(self, address):
        require(self.live_warps, "a barrier is used after its block has exited")
        require(address % 2**RANK_SHIFT in self.barriers, "a barrier is used before it is initialized")
        return self.barriers[address % 2**RANK_SHIFT]
