"""Loads and stores of registers."""

import numpy as np

from tests.emulator.arithmetic import UNSIGNED, constant
from tests.emulator.machine import RANK_SHIFT, GlobalMemory, require
from tests.emulator.program import bits_in, elements

_SPACES = ("global", "shared", "shared::cta", "shared::cluster")
_HINTS = ("weak", "volatile", "nc", "L1::no_allocate", "L1::evict_last", "L2::128B", "L2::256B", "v2", "v4", "v8")


def in_own_block(warp, addresses):
    """An address in `shared::cta` names no block, whatever its high bits."""
    return addresses % 2**RANK_SHIFT + (warp.block.rank << RANK_SHIFT)


def _locate(warp, instruction, operand):
    addresses, parts = warp.address(operand), instruction.parts
    if "shared" in parts or "shared::cta" in parts:
        return warp.cluster, in_own_block(warp, addresses)
    is_global = "global" in parts or addresses[0] >= GlobalMemory.pointer(0) // 2
    return warp.launch.memory if is_global else warp.cluster, addresses


def _load(warp, instruction):
    names, kind = elements(instruction.operands[0]), instruction.parts[-1]
    if instruction.parts[1].startswith("param"):
        warp.set(names[0], constant(warp.launch.parameters[instruction.operands[1].strip("[]")], 64))
        return
    instruction.allow(kind, *_SPACES, *_HINTS)
    size, (memory, addresses) = bits_in(kind) // 8, _locate(warp, instruction, instruction.operands[1])
    values = warp.spread(memory.read(addresses, size * len(names)).view(f"{'i' if kind[0] == 's' else 'u'}{size}"))
    for name, value in zip(names, values.T.copy(), strict=True):
        warp.set(name, value)


def _stored(warp, instruction):
    """`[lanes, values]`."""
    dtype = UNSIGNED[bits_in(instruction.parts[-1])]
    return warp.running(np.array([warp.registers[name].astype(dtype) for name in elements(instruction.operands[1])]).T)


def _store(warp, instruction):
    instruction.allow(instruction.parts[-1], *_SPACES, *_HINTS)
    memory, addresses = _locate(warp, instruction, instruction.operands[0])
    memory.write(addresses, _stored(warp, instruction))


def _store_async(warp, instruction):
    """It lands later, and then counts its bytes on a barrier of the same block."""
    instruction.allow(instruction.parts[-1], "async", "shared::cluster", "mbarrier::complete_tx::bytes", *_HINTS)
    addresses, values = warp.address(instruction.operands[0]), _stored(warp, instruction)
    barriers = warp.address(instruction.operands[2])
    require((addresses >> RANK_SHIFT == barriers >> RANK_SHIFT).all(), "a store and its barrier are in two blocks")

    def land():
        warp.cluster.write(addresses, values)
        for barrier, count in zip(*np.unique(barriers, return_counts=True), strict=True):
            warp.cluster.barrier(int(barrier)).update(bytes=-int(count) * values[0].nbytes)

    warp.launch.later("copies", land)


def _rows(warp, instruction, operand, count):
    """Lane `8 * m + r` names row `r` of matrix `m`, and lane `t` holds two elements of its row `t // 4`."""
    instruction.allow("sync", "aligned", "m8n8", f"x{count}", "trans", "shared", "shared::cta", "b16")
    return in_own_block(warp, warp.address(operand)[: 8 * count])


def _store_matrices(warp, instruction):
    names = elements(instruction.operands[1])
    matrices = np.array([warp.registers[name] for name in names]).view(np.uint16).reshape(-1, 8, 8)
    addresses = _rows(warp, instruction, instruction.operands[0], len(names))
    warp.cluster.write(addresses, matrices.mT if "trans" in instruction.parts else matrices)


def _load_matrices(warp, instruction):
    names = elements(instruction.operands[0])
    matrices = warp.cluster.read(_rows(warp, instruction, instruction.operands[1], len(names)), 16)
    matrices = matrices.view(np.uint16).reshape(-1, 8, 8)
    matrices = matrices.mT.copy() if "trans" in instruction.parts else matrices
    warp.registers.update(zip(names, matrices.view(np.uint32).reshape(-1, 32), strict=True))


def _map_address(warp, instruction):
    target, address, rank = instruction.operands
    address, rank = (warp.registers[name].astype(np.uint64) for name in (address, rank))
    warp.set(target, address % 2**RANK_SHIFT | (rank & 0xFF) << RANK_SHIFT)


INSTRUCTIONS = {
    "ld": _load,
    "st": _store,
    "st.async": _store_async,
    "ldmatrix": _load_matrices,
    "stmatrix": _store_matrices,
    "mapa": _map_address,
}
