"""The tcgen05 instructions, from the bits of their descriptors."""

import functools

import jax.numpy as jnp
import numpy as np

from tests.emulator import matrices
from tests.emulator.machine import FIRST_SHARED, RANK_SHIFT, require
from tests.emulator.matrices import field, numbers
from tests.emulator.program import elements

_BYTES = {0: jnp.float8_e4m3fn, 1: jnp.float8_e5m2}
_TYPES = {
    "f16": {0: np.float16, 1: jnp.bfloat16},
    "tf32": {2: np.float32},
    "f8f6f4": _BYTES,
    "mxf8f6f4": _BYTES,
    "mxf4nvf4": {1: jnp.float4_e2m1fn},
}


def _option(instruction, name):
    return next((part.split("::")[1] for part in instruction.parts if part.startswith(name + "::")), None)


def _group(warp, instruction):
    """The blocks whose tensor memory an instruction uses [9.7.16.5.1]."""
    size = int(_option(instruction, "cta_group"))
    first = warp.block.rank // size * size
    require(first + size <= len(warp.cluster.blocks), "a pair lacks its second block")
    return warp.cluster.blocks[first : first + size]


def _columns(block, address, count):
    require(block.tensor_memory is not None and block.live_warps, "tensor memory is used while it is not allocated")
    first = field(address, 0, 16)
    require(first + count <= block.tensor_memory.shape[1], "an access past the allocated tensor memory")
    return block.tensor_memory[:, first : first + count]


def _matrix(warp, block, descriptor, lines, size, row_bytes=32, transposed=False):
    """[9.7.16.4.1]"""
    require(field(descriptor, 46, 15) == 1 or warp.launch.lenient, "a matrix descriptor's fixed bits are wrong")
    swizzle = {0: 16, 2: 128, 4: 64, 6: 32}[field(descriptor, 61, 3)]
    return matrices.in_shared(block, descriptor, swizzle, lines, size, row_bytes, transposed)


def _enqueue(warp, operation):
    """A thread's operations run late, and in order."""
    require(np.count_nonzero(warp.mask) == 1, "several threads issue it")
    warp.tensor_queue.append(operation)
    warp.launch.later("tensor core", lambda: warp.tensor_queue.popleft()())


def _scales(block, address, lines, first, count, dtype):
    """Line `l` has a word in lane `l % 32` and column `l // 32`, in each quarter of the lanes [9.7.16.10.7]."""
    require(address % 4 == 0 and first % count == 0, "scales are misaligned")
    quarters = _columns(block, address, -(-lines // 32)).reshape(4, 32, -1)
    words = np.ascontiguousarray(quarters.swapaxes(1, 2).reshape(4, -1)[:, :lines, None])
    require((words == words[0]).all(), "scales differ between the quarters of tensor memory")
    scales = words[0].view(np.uint8)[:, first : first + count]
    return (scales if dtype == jnp.float8_e8m0fnu else scales & 0x7F).view(dtype).astype(np.float64)


def _multiply(warp, instruction):
    """[9.7.16.10], with the instruction descriptors of [9.7.16.4.2]."""
    blocks, is_scaled = _group(warp, instruction), "block_scale" in instruction.parts
    sums, left, right, shape, *scales, adds = (warp.scalar(name.strip("[]")) for name in instruction.operands)
    lines = field(shape, 27, 2) << 7 if is_scaled else field(shape, 24, 5) << 4
    width, types = field(shape, 17, 6) << 3, _TYPES[_option(instruction, "kind")]
    left_type, right_type = types[field(shape, 7, 3)], types[field(shape, 10, 3)]
    require(lines == 128 * len(blocks), f"{lines} lines are not modelled")
    require(0 < width <= 256 and width % (8 * len(blocks)) == 0, f"no instruction is {width} wide")
    if instruction.operands[1].startswith("["):  # CUTLASS is stricter here than the manual.
        require(width % (16 * len(blocks)) == 0, f"no instruction with A in tensor memory is {width} wide")
    require(not shape & (0x8700604F if is_scaled else 0xE080604F), "a reserved or unused bit of a descriptor is set")
    require(is_scaled or field(shape, 4, 2) == 1, "the sums are not float32")
    size = np.dtype(right_type).itemsize

    def scaled(values, block, address, first):
        count = int(_option(instruction, "scale_vec")[0])
        dtype = jnp.float8_e8m0fnu if field(shape, 23, 1) else jnp.float8_e4m3fn
        return values * _scales(block, address, len(values), first, count, dtype).repeat(values.shape[1] // count, 1)

    def run():
        halves = [
            _matrix(warp, block, right, width // len(blocks), size, transposed=field(shape, 16, 1)) for block in blocks
        ]
        for block in blocks:
            if instruction.operands[1].startswith("["):
                raw = np.ascontiguousarray(_columns(block, left, 8)).view(np.uint8)
            else:
                raw = _matrix(warp, block, left, 128, size, transposed=field(shape, 15, 1))
            a, b = numbers(raw, left_type), numbers(np.concatenate(halves), right_type)
            if is_scaled:
                a, b = (
                    scaled(a, block, scales[0], field(shape, 29, 2)),
                    scaled(b, block, scales[1], field(shape, 4, 2)),
                )
            target = _columns(block, sums, width).view(np.float32)
            target[...] = a @ b.T + (target if adds & 1 else 0)

    _enqueue(warp, run)


def _copy(warp, instruction):
    require(instruction.parts[-2:] == ["32x128b", "warpx4"], "only copies of scales are modelled")
    blocks, (target, source) = (
        _group(warp, instruction),
        (warp.scalar(name.strip("[]")) for name in instruction.operands),
    )

    def run():
        for block in blocks:
            _columns(block, target, 4)[...] = np.tile(_matrix(warp, block, source, 32, 1, 16).view(np.uint32), (4, 1))

    _enqueue(warp, run)


def _commit(warp, instruction):
    address, *mask = instruction.operands
    address = warp.scalar_address(address)
    for block in warp.cluster.named_by(warp.scalar(mask[0])) if mask else [warp.cluster.block(address >> RANK_SHIFT)]:
        _enqueue(warp, lambda block=block: block.barrier(address).update(arrivals=1))


@functools.cache
def _shape(name, count):
    """For each register and thread, its lane and column [9.7.16.2.3.1]."""
    register, thread = np.ix_(np.arange(count), np.arange(32))
    if name == "32x32b":
        return thread + 0 * register, register + 0 * thread
    return thread // 4 + register // 2 % 2 * 8, register // 4 * 8 + thread % 4 * 2 + register % 2


def _places(warp, instruction, address, count):
    instruction.allow(
        "ld", "st", "sync", "aligned", "32x32b", "16x256b", "b32", *(f"x{2**power}" for power in range(8))
    )
    (lanes, columns), address = _shape(instruction.parts[4], count), warp.scalar_address(address)
    lanes = lanes + (address >> 16)
    require((lanes // 32 == warp.index % 4).all() or warp.launch.lenient, "a warp reaches another warp's lanes")
    return _columns(warp.block, address, columns.max() + 1), (lanes % 32 + warp.index % 4 * 32, columns)


def _load(warp, instruction):
    names = elements(instruction.operands[0])
    memory, places = _places(warp, instruction, instruction.operands[1], len(names))
    warp.registers.update(zip(names, memory[places], strict=True))


def _store(warp, instruction):
    """It lands only when the warp waits for it."""
    values = np.array([warp.registers[name] for name in elements(instruction.operands[1])], np.uint32)
    warp.tensor_stores.append((*_places(warp, instruction, instruction.operands[0], len(values)), values))


def _wait_for_stores(warp, instruction):
    while warp.tensor_stores:
        memory, places, values = warp.tensor_stores.pop(0)
        memory[places] = values


def _allocate(warp, instruction):
    columns, address = warp.scalar(instruction.operands[1]), warp.scalar_address(instruction.operands[0])
    require(columns in (32, 64, 128, 256, 512), f"tensor memory cannot give {columns} columns")
    warp.block.tensor_memory = np.full((128, columns), 2**32 - 1, np.uint32)
    require(address % 2**RANK_SHIFT >= FIRST_SHARED, "the address of tensor memory is written outside shared memory")
    warp.block.shared[address % 2**RANK_SHIFT :][:4] = 0


def _free(warp, instruction):
    warp.block.tensor_memory = None


INSTRUCTIONS = {
    "tcgen05.mma": _multiply,
    "tcgen05.cp": _copy,
    "tcgen05.commit": _commit,
    "tcgen05.ld": _load,
    "tcgen05.st": _store,
    "tcgen05.wait::st": _wait_for_stores,
    "tcgen05.alloc": _allocate,
    "tcgen05.dealloc": _free,
}
