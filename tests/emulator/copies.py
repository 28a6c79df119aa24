"""Asynchronous copies. A load spoils its target at once and fills it late. A store reads its source early and late."""

import functools
import re

import numpy as np

from tests.emulator.accesses import in_own_block
from tests.emulator.collectives import barriers_named
from tests.emulator.machine import POISON, RANK_SHIFT, require
from tests.emulator.program import elements


class _Copy:
    """One cp.async of a warp. What the source lacks is filled with zeros."""

    def __init__(self, warp, instruction):
        instruction.allow("async", "ca", "cg", "shared", "shared::cta", "global", "L2::128B", "L2::256B")
        target, source, size, *source_size = instruction.operands
        size, self._cluster, self.lanes = warp.scalar(size), warp.cluster, warp.mask
        require(size == 16 or ("ca" in instruction.parts and size in (4, 8)), f"it cannot copy {size} bytes")
        targets, sources = in_own_block(warp, warp.address(target)), warp.address(source)
        sizes = warp.running(warp.registers[source_size[0] if source_size else str(size)])
        require(sizes.dtype != bool and (sizes <= size).all(), "a source is larger than its copy")
        data = np.zeros((len(targets), size), np.uint8)
        if (is_whole := sizes == size).any():
            data[is_whole] = warp.launch.memory.read(sources[is_whole], size)
        for lane in np.flatnonzero((sizes > 0) & ~is_whole):
            count = int(sizes[lane])
            data[lane, :count] = warp.launch.memory.read(sources[lane] + np.arange(count), 1).ravel()
        warp.cluster.write(targets, np.full_like(data, POISON))
        self._targets, self._data = warp.spread(targets), warp.spread(data)

    def land(self, lanes):
        if (landing := lanes & self.lanes).any():
            self._cluster.write(self._targets[landing], self._data[landing])
            self.lanes = self.lanes & ~landing


def _copy(warp, instruction):
    warp.copies.add(_Copy(warp, instruction))


def _wait_for_copies(warp, instruction):
    if "wait_all" in instruction.parts:
        warp.copies.commit()
    for copy in warp.copies.retire(warp.scalar((*instruction.operands, "0")[0])):
        copy.land(warp.mask)


def _arrive_after_copies(warp, instruction):
    """Without .noinc, it first adds its own arrival to those that the barrier expects."""
    warp.copies.open = [copy for copy in warp.copies.open if copy.lanes.any()]
    barriers, copies, mask = barriers_named(warp, instruction, instruction.operands[0]), list(warp.copies), warp.mask
    for barrier, lanes in barriers:
        barrier.pending += 0 if "noinc" in instruction.parts else lanes

    def arrive():
        for copy in copies:
            copy.land(mask)
        for barrier, lanes in barriers:
            barrier.update(lanes)

    warp.launch.later("copies", arrive)


def _copy_box(warp, instruction):
    """[9.7.9.25.5]"""
    spaces = "global", "shared::cta", "shared::cluster"
    options = "tile", "bulk_group", "mbarrier::complete_tx::bytes", "multicast::cluster", "L2::cache_hint"
    instruction.allow(*instruction.parts[1:5], *spaces, *options, "cta_group::1")
    require(np.count_nonzero(warp.mask) == 1, "several threads issue it")
    launch, is_store = warp.launch, instruction.parts[5] == "global"
    shared, tensor = instruction.operands[1::-1] if is_store else instruction.operands[:2]
    tensor_map, *start = map(warp.scalar, elements(re.sub(r"[][{}]", "", tensor)))
    tensor_map, address = launch.spec.tensor_maps[tensor_map], warp.scalar_address(shared)
    start = [(each + 2**31) % 2**32 - 2**31 for each in reversed(start)]
    if is_store:
        reading = tensor_map.read(warp.block, address)
        warp.stores.add(functools.partial(tensor_map.store, launch.memory, start, warp.block, address, reading))
        return
    if "multicast::cluster" in instruction.parts:
        blocks = warp.cluster.named_by(warp.scalar(instruction.operands[3]))
    else:
        blocks = [warp.block if "shared::cta" in instruction.parts else warp.cluster.block(address >> RANK_SHIFT)]
    barrier = warp.scalar_address(instruction.operands[2])
    for block in blocks:
        tensor_map.spoil(block, address)
        launch.later("copies", functools.partial(tensor_map.load, launch.memory, start, block, address, barrier))


def _wait_for_stores(warp, instruction):
    for store in warp.stores.retire(warp.scalar(instruction.operands[0])):
        store()


def _fence(warp, instruction):
    """It also covers the writes of warps that it has not waited for, which a GPU does not promise."""
    warp.block.unfenced = None


INSTRUCTIONS = {
    "fence.proxy.async": _fence,
    "cp.async.ca": _copy,
    "cp.async.cg": _copy,
    "cp.async.commit_group": lambda warp, instruction: warp.copies.commit(),
    "cp.async.wait_group": _wait_for_copies,
    "cp.async.wait_all": _wait_for_copies,
    "cp.async.mbarrier.arrive": _arrive_after_copies,
    "cp.async.bulk.tensor": _copy_box,
    "cp.async.bulk.commit_group": lambda warp, instruction: warp.stores.commit(),
    "cp.async.bulk.wait_group": _wait_for_stores,
}
