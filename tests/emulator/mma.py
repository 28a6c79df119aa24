"""The products of SM90, whose accumulators are registers: mma.sync for a warp, and wgmma for a warpgroup.

Lane `4 * g + t` holds columns `2 * t` and `2 * t + 1` out of every 8, of rows `g` and `g + 8` of its warp's 16.
"""

import re

import numpy as np

from tests.emulator import matrices
from tests.emulator.arithmetic import FLOATS
from tests.emulator.machine import Barrier, Unmodelled, require, spoiled
from tests.emulator.program import elements

_TYPES = {"tf32": FLOATS["f32"], **{kind: FLOATS[kind] for kind in ("f16", "bf16", "e4m3", "e5m2")}}
# Hopper is reported to keep about 14 bits in sums of FP8 products, which is why kernels move them to float32.
_FP8_SUM_BITS = 0xFFFFFC00


def _stacked(warp, operand):
    return np.array([warp.registers[name] for name in elements(operand)], np.uint32)


def _left(warp, operand, dtype):
    """Of four registers, the odd ones hold the lower rows, and the last two the second 16 bytes."""
    return matrices.numbers(_stacked(warp, operand).reshape(2, 16, 4).transpose(1, 0, 2).reshape(16, 8), dtype)


def _accumulator(warp, operand):
    return _stacked(warp, operand).view(np.float32).reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).reshape(16, -1)


def _set_accumulator(warp, operand, sums):
    registers = sums.view(np.uint32).reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
    warp.registers.update(zip(elements(operand), registers, strict=True))


def _multiply(warp, instruction):
    instruction.allow("sync", "aligned", "m16n8k16", "row", "col", "f32", "f16", "bf16")
    require(instruction.parts[-4] == instruction.parts[-1] == "f32", "the sums are not float32")
    (target, left, right, addend), dtype = instruction.operands, _TYPES[instruction.parts[-2]]
    right = matrices.numbers(_stacked(warp, right).reshape(2, 8, 4).transpose(1, 0, 2).reshape(8, 8), dtype)
    sums = _left(warp, left, dtype) @ right.T + _accumulator(warp, addend)
    _set_accumulator(warp, target, sums.astype(np.float32))


class _Wgmma:
    """One wgmma of a warpgroup.

    It may read shared memory at any time from when the first warp issues it until the first warp has waited for it.
    So it reads at both ends, and whatever has changed between them counts as NaN.
    """

    def __init__(self, warp, instruction):
        shape, sums, *kinds = instruction.parts[4:]
        if sums != "f32" or not set(kinds) <= set(_TYPES):
            raise Unmodelled("these types")
        self.instruction, self.issued, self._block = instruction, Barrier(4), warp.block
        self.left_type, right_type = (_TYPES[kind] for kind in kinds)
        width, depth = map(int, re.fullmatch(r"m64n(\d+)k(\d+)", shape).groups())
        self.descriptors = self.descriptors_of(warp)
        signs, transposes = ([*map(warp.scalar, instruction.operands[part])] for part in (slice(4, 6), slice(6, 8)))
        if signs != [1, 1] or any(matrices.field(each, 49, 3) for each in self.descriptors):
            raise Unmodelled("a negated operand, or a base offset")
        require(depth * right_type.itemsize == 32, f"no instruction is {depth} deep")
        # The first of these is left out if that operand is in registers.
        operands = zip((64, width), (self.left_type, right_type), [0, 0, *transposes][-2:], strict=True)
        self._operands = list(operands)[-len(self.descriptors) :]
        self._first_reading, self._numbers = self._read(), None

    def descriptors_of(self, warp):
        return [warp.scalar(name) for name in self.instruction.operands[1:3] if name[0] != "{"]

    def _read(self):
        return [
            matrices.in_shared(self._block, each, (16, 128, 64, 32)[each >> 62], lines, dtype.itemsize, 32, transposed)
            for each, (lines, dtype, transposed) in zip(self.descriptors, self._operands, strict=True)
        ]

    def operands(self):
        if self._numbers is None:
            readings = zip(self._first_reading, self._read(), self._operands, strict=True)
            self._numbers = [
                matrices.numbers(first if first.tobytes() == last.tobytes() else spoiled(first, last), dtype)
                for first, last, (_, dtype, _) in readings
            ]
        return self._numbers


def _issue(warp, instruction):
    key = warp.index // 4, warp.wgmmas.started
    if key not in warp.block.wgmmas:
        warp.block.wgmmas[key] = _Wgmma(warp, instruction)
    wgmma = warp.block.wgmmas[key]
    is_same = wgmma.instruction is instruction and wgmma.descriptors == wgmma.descriptors_of(warp)
    require(is_same, "the warps of a warpgroup issue different products")
    wgmma.issued.update(1)
    if wgmma.issued.phase:
        del warp.block.wgmmas[key]
    _, left, _, adds, *_ = instruction.operands
    warp.wgmmas.add((wgmma, _left(warp, left, wgmma.left_type) if left[0] == "{" else None, warp.scalar(adds)))


def _wait(warp, instruction):
    """Accumulators keep their old values until here. Products in flight may share one only if it has one shape."""
    sums, first_row = {}, warp.index % 4 * 16
    for wgmma, left, adds in warp.wgmmas.retire(warp.scalar(instruction.operands[0])):
        if not wgmma.issued.phase:
            yield wgmma.issued
        target, (*in_shared, right) = wgmma.instruction.operands[0], wgmma.operands()
        total = (in_shared[0][first_row : first_row + 16] if left is None else left) @ right.T
        if adds:
            total += sums[target] if target in sums else _accumulator(warp, target)
        sums[target] = total.astype(np.float32)
        if wgmma.left_type.itemsize == 1:
            sums[target].view(np.uint32)[...] &= _FP8_SUM_BITS
    names = [name for target in sums for name in elements(target)]
    require(len(set(names)) == len(names), "products of different shapes in flight share an accumulator")
    for target, total in sums.items():
        _set_accumulator(warp, target, total)


INSTRUCTIONS = {
    "mma.sync": _multiply,
    "wgmma.mma_async.sync": _issue,
    "wgmma.commit_group": lambda warp, instruction: warp.wgmmas.commit(),
    "wgmma.wait_group": _wait,
}
