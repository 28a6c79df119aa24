"""The TMA unit, which copies boxes between a tensor in global memory and shared memory."""

import dataclasses
import functools
import math

import numpy as np

from tests.emulator.machine import FIRST_SHARED, POISON, RANK_SHIFT, require, spoiled, swizzled

_PATTERN_BYTES = 1024  # Every swizzle repeats after them.


@functools.cache
def _units(start, count, swizzle):
    return swizzled(start + 16 * np.arange(count), swizzle) // 16


@dataclasses.dataclass(frozen=True)
class TensorMap:
    base: int
    itemsize: int
    shape: tuple
    strides: tuple  # In bytes.
    box: tuple
    swizzle: int

    def __post_init__(self):
        row_bytes = self.box[-1] * self.itemsize
        require(max(self.box) <= 256 and row_bytes % 16 == 0, f"TMA has no box of {self.box}")
        require(self.swizzle in (16, row_bytes), f"rows of {row_bytes} bytes do not fill a swizzle of {self.swizzle}")
        require(not any(each % 16 for each in (self.base, *self.strides[:-1])), f"TMA cannot stride {self.strides}")

    @functools.cached_property
    def box_bytes(self):
        return math.prod(self.box) * self.itemsize

    def _in_shared(self, block, address):
        """The bytes around the box, and the indices of the box's among their units of 16."""
        address = address % 2**RANK_SHIFT
        require(address % 128 == 0, "a box is misaligned")
        require(FIRST_SHARED <= address <= len(block.shared) - self.box_bytes, "a box lies outside shared memory")
        start, within = address - address % _PATTERN_BYTES, address % _PATTERN_BYTES
        end = min(address + self.box_bytes + _PATTERN_BYTES, len(block.shared)) // 16 * 16
        return slice(start, end), _units(within, self.box_bytes // 16, self.swizzle)

    def _in_global(self, memory, start):
        """The part of the tensor that the box covers, and which part of the box that is [5.5.3]."""
        require(start[-1] * self.itemsize % 16 == 0, "a box is misaligned")
        lows = [max(first, 0) for first in start]
        sizes = [max(min(a + b, c) - low, 0) for a, b, c, low in zip(start, self.box, self.shape, lows, strict=True)]
        part = tuple(
            slice(low - first, low - first + size) for low, first, size in zip(lows, start, sizes, strict=True)
        )
        if not all(sizes):
            return np.empty(sizes, f"u{self.itemsize}"), part
        buffer, offset = memory.around(self.base)
        offset += sum(low * stride for low, stride in zip(lows, self.strides, strict=True))
        last = offset + sum((size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True))
        require(offset >= 0 and last + self.itemsize <= len(buffer), "a tensor map reaches outside its argument")
        return np.ndarray(sizes, f"u{self.itemsize}", buffer, offset, self.strides), part

    def spoil(self, block, address):
        """From the start of a load to its end, its target may hold anything."""
        span, indices = self._in_shared(block, address)
        block.shared[span].view("V16")[indices] = bytes([POISON] * 16)

    def load(self, memory, start, block, address, barrier):
        require(memory.offset(self.base) >= 0, "a load's tensor starts before its argument, which can fault")
        (tensor, part), box = self._in_global(memory, start), np.zeros(self.box, f"u{self.itemsize}")
        box[part] = tensor
        span, indices = self._in_shared(block, address)
        block.shared[span].view("V16")[indices] = box.reshape(-1).view("V16")
        if block.unfenced is not None:
            block.unfenced[span].view("V16")[indices] = bytes(16)
        block.barrier(barrier).update(bytes=-self.box_bytes)

    def read(self, block, address):
        span, indices = self._in_shared(block, address)
        units = block.in_async_proxy(span.start, span.stop).view("V16")
        return units[indices].view(f"u{self.itemsize}").reshape(self.box)

    def store(self, memory, start, block, address, first_reading):
        require(min(start) >= 0, "a stored box starts before the tensor")
        tensor, part = self._in_global(memory, start)
        require(tensor.flags.writeable, "a store into an input")
        tensor[...] = spoiled(first_reading, self.read(block, address))[part]
