"""One warp: its registers, its control flow, and the instructions that reach beyond a thread."""

import collections
import functools
import re

import numpy as np

from tests.emulator import tensor_core
from tests.emulator.arithmetic import ARITHMETIC, bits_in, decode
from tests.emulator.machine import FIRST_SHARED, RANK_SHIFT, KernelFault, require
from tests.emulator.program import elements

_LANE = np.arange(32)
_ALL = np.ones(32, bool)
_NO_EFFECT = re.compile(
    r"prefetch|cp\.async\.bulk\.prefetch|fence|setmaxnreg|bar\.warp|tcgen05\.(fence|wait::ld|relinquish)"
)
_TENSOR_MAP_BYTES = 128


def _uniform(value):
    return np.full(32, value % 2**64, np.uint64)


@functools.cache
def _literal(text):
    if text[0] not in "-0123456789":
        return None
    return _uniform(int(text[2:], 16) if text[:2] in ("0f", "0F") else int(text.rstrip("U"), 0))


class Warp:
    """`run` is a generator. It yields a condition to wait for, or None to let others have a turn."""

    def __init__(self, launch, block, index, cluster_index):
        self.launch, self.block, self.index = launch, block, index
        self.lenient = launch.lenient
        size = len(block.cluster)
        special = {"%ctaid.x": cluster_index * size + block.rank, "%clusterid.x": cluster_index}
        special |= {"%cluster_ctarank": block.rank, "%cluster_ctaid.x": block.rank}
        special["__dynamic_shmem__0"] = block.rank << RANK_SHIFT | FIRST_SHARED
        self.registers = {name: _uniform(value) for name, value in special.items()}
        self.registers["%tid.x"] = (_LANE + 32 * index).astype(np.uint64)
        self.registers |= dict.fromkeys(launch.program.tensor_maps, _uniform(0))
        self.mask = _ALL
        self.tensor_queue, self.tensor_stores = collections.deque(), []
        self.stores, self.store_groups = [], collections.deque()
        self.waits_at = None

    def get(self, name):
        value = self.registers.get(name)
        if value is None:
            value = _literal(name)
        return _uniform(0xDEADBEEFDEADBEEF) if value is None else value

    def set(self, name, value):
        self.registers[name] = value if self.mask is _ALL else np.where(self.mask, value, self.get(name))

    def scalar(self, name):
        return int(self.get(name)[self.mask][0])

    def address(self, operand):
        """Of the lanes that run."""
        name, _, offset = operand.strip("[]").partition("+")
        return (self.get(name.strip()).astype(np.int64) + int(offset or 0))[self.mask]

    def run(self):
        """Lanes that part run one group at a time, and join where they reach the same instruction."""
        instructions, groups = self.launch.program.instructions, {0: _ALL}
        while groups:
            ready = [at for at in groups if len(groups) == 1 or not _needs_all_lanes(instructions[at].name)]
            require(ready, "the lanes of a warp wait for one another at different instructions")
            at = min(ready)
            lanes, instruction = groups.pop(at), instructions[at]
            self.mask, successors = lanes, [(at + 1, lanes)]
            if instruction.guard:
                holds = (self.get(instruction.guard.lstrip("!")) & 1 != 0) != instruction.guard.startswith("!")
                self.mask = _ALL if (lanes & holds).all() else lanes & holds
            name = instruction.parts[0]
            if name in ("bra", "brx", "ret"):
                successors = [(at + 1, lanes & ~self.mask), *self._jumps(instruction)]
            elif self.mask is _ALL or self.mask.any():
                try:
                    if name in ARITHMETIC:
                        result = ARITHMETIC[name](self, instruction)
                        results = result if isinstance(result, list) else [result]
                        for target, value in zip(elements(instruction.operands[0]), results, strict=True):
                            self.set(target, value)
                    else:
                        self.waits_at = instruction
                        yield from self._execute(instruction)
                except KernelFault as fault:
                    raise KernelFault(f"{fault}: {instruction}") from None
            for target, following in successors:
                if following is _ALL or following.any():
                    joined = groups[target] | following if target in groups else following
                    groups[target] = _ALL if joined is _ALL or joined.all() else joined

    def _jumps(self, instruction):
        program = self.launch.program
        if instruction.parts[0] == "bra":
            return [(program.target(instruction.operands[0], instruction.scope), self.mask)]
        if instruction.parts[0] == "ret":
            return []
        index, labels = self.get(instruction.operands[0]) & 0xFFFFFFFF, program.tables[instruction.operands[1]]
        require((index[self.mask] < len(labels)).all(), "a jump past the end of its table")
        return [(program.target(label, 0), self.mask & (index == at)) for at, label in enumerate(labels)]

    def _execute(self, instruction):
        name, second, *_ = instruction.parts
        require(self.mask is _ALL or not _needs_all_lanes(instruction.name), "only some lanes of a warp run it")
        if _NO_EFFECT.match(instruction.name):
            return
        if name == "tcgen05":
            require(second in tensor_core.WHOLE_WARP or self.mask.sum() == 1, "several threads issue it")
            (tensor_core.ONE_THREAD | tensor_core.WHOLE_WARP)[second](self, instruction)
        else:
            yield from getattr(self, f"_{name}")(instruction) or ()

    def _bytes(self, instruction, address, size):
        addresses = self.address(address)
        if "global" in instruction.parts or addresses[0] >= self.launch.memory.pointer(0):
            return self.launch.memory.locate(addresses, size)
        offsets = addresses % 2**RANK_SHIFT
        require(not (offsets % size).any(), "a misaligned access to shared memory")
        require(
            ((offsets >= FIRST_SHARED) & (offsets < len(self.block.shared))).all(), "an access outside shared memory"
        )
        return self.block.shared, offsets[:, None] + np.arange(size)

    def _ld(self, instruction):
        names, kind = elements(instruction.operands[0]), instruction.parts[-1]
        if instruction.parts[1].startswith("param"):
            self.set(names[0], _uniform(self.launch.pointers[instruction.operands[1].strip("[]")]))
            return
        size = bits_in(kind) // 8
        buffer, places = self._bytes(instruction, instruction.operands[1], size * len(names))
        values = np.zeros((32, len(names)), np.uint64)
        values[self.mask] = buffer[places].view(f"u{size}")
        for name, value in zip(names, values.T, strict=True):
            self.set(name, decode(value, kind).astype(np.uint64) if kind[0] == "s" else value)

    def _st(self, instruction):
        size = bits_in(instruction.parts[-1]) // 8
        values = np.stack([self.get(name)[self.mask] for name in elements(instruction.operands[1])], axis=1)
        buffer, places = self._bytes(instruction, instruction.operands[0], size * values.shape[1])
        buffer[places] = values.astype(f"u{size}").view(np.uint8)

    def _stmatrix(self, instruction):
        """Lane `8 * m + r` names row `r` of matrix `m`, and lane `t` holds two elements of its row `t // 4`."""
        buffer, places = self._bytes(instruction, instruction.operands[0], 16)
        for index, name in enumerate(elements(instruction.operands[1])):
            matrix = self.get(name).astype(np.uint32).view(np.uint16).reshape(8, 8)
            rows = np.ascontiguousarray(matrix.T if "trans" in instruction.parts else matrix)
            buffer[places[8 * index : 8 * index + 8]] = rows.view(np.uint8)

    def _ldmatrix(self, instruction):
        buffer, places = self._bytes(instruction, instruction.operands[1], 16)
        for index, name in enumerate(elements(instruction.operands[0])):
            rows = buffer[places[8 * index : 8 * index + 8]].view(np.uint16)
            matrix = np.ascontiguousarray(rows.T if "trans" in instruction.parts else rows)
            self.set(name, matrix.view(np.uint32).reshape(32).astype(np.uint64))

    def _elect(self, instruction):
        self.set(instruction.operands[0].split("|")[1], (_LANE == 0).astype(np.uint64))

    def _shfl(self, instruction):
        target, source, lane, bounds, _ = instruction.operands
        lane, segment = (self.get(lane) & 31).astype(int), self.scalar(bounds) >> 8 & 31
        choices = {"up": np.where(lane <= _LANE, _LANE - lane, _LANE), "bfly": _LANE ^ lane}
        self.set(target, self.get(source)[choices.get(instruction.parts[2], _LANE & segment | lane & ~segment)])

    def _vote(self, instruction):
        require("ballot" in instruction.parts, "only ballots are modelled")
        self.set(
            instruction.operands[0], _uniform(int(((self.get(instruction.operands[1]) & 1).astype(int) << _LANE).sum()))
        )

    def _redux(self, instruction):
        values = decode(self.get(instruction.operands[1]), instruction.parts[-1])
        self.set(instruction.operands[0], _uniform(int(getattr(values, instruction.parts[2])())))

    def _mapa(self, instruction):
        target, address, rank = instruction.operands
        self.set(target, self.get(address) % 2**RANK_SHIFT | (self.get(rank) & 0xFF) << RANK_SHIFT)

    def _meet(self, arrivals, warps):
        arrivals.append(self)
        goal = -(-len(arrivals) // warps) * warps
        return lambda: len(arrivals) >= goal

    def _bar(self, instruction):
        number, *threads = map(self.scalar, instruction.operands)
        yield self._meet(self.block.meetings[number % 2**32], (*threads, self.launch.program.threads)[0] // 32)

    def _barrier(self, instruction):
        if "cluster" not in instruction.parts:
            yield from self._bar(instruction)
        elif "arrive" in instruction.parts:
            warps = len(self.block.cluster) * self.launch.program.threads // 32
            self.cluster_has_met = self._meet(self.block.cluster[0].meetings["cluster"], warps)
        else:
            yield self.cluster_has_met

    def _mbarrier(self, instruction):
        action, operands = instruction.parts[1], instruction.operands
        if action == "init":
            count = self.scalar(operands[1]) % 2**32
            self.block.barriers[int(self.address(operands[0])[0]) % 2**RANK_SHIFT] = self.launch.new_barrier(count)
        elif action == "try_wait":
            barrier, parity = self.block.barrier(int(self.address(operands[1])[0])), self.scalar(operands[2]) & 1
            yield lambda: barrier.phase % 2 != parity
            self.set(operands[0], _uniform(1))
        else:
            require(action == "arrive", "it is not modelled")
            amount = self.scalar(operands[2]) % 2**32 if len(operands) > 2 else 1
            for address in self.address(operands[1]).tolist():
                barrier = self.block.owner(address).barrier(address)
                barrier.update(1, amount) if "expect_tx" in instruction.parts else barrier.update(amount)
            yield None

    def _cp(self, instruction):
        """Stores read shared memory as late as they may [9.7.9.25.5]."""
        launch, action = self.launch, instruction.parts[3]
        if action == "commit_group":
            self.store_groups.append(self.stores)
            self.stores = []
        elif action == "wait_group":
            while len(self.store_groups) > self.scalar(instruction.operands[0]):
                for store in self.store_groups.popleft():
                    store()
        else:
            require(action == "tensor" and self.mask.sum() == 1, "only one thread's tensor copies are modelled")
            is_store = instruction.parts[5] == "global"
            shared, tensor = instruction.operands[1::-1] if is_store else instruction.operands[:2]
            tensor_map, *start = (self.scalar(name) for name in elements(re.sub(r"[][{}]", "", tensor)))
            tensor_map, address = launch.tensor_maps[tensor_map // _TENSOR_MAP_BYTES], int(self.address(shared)[0])
            start = np.array(start[::-1], np.uint64).astype(np.int32).tolist()
            if is_store:
                self.stores.append(functools.partial(tensor_map.store, launch.memory, start, self.block, address))
                return
            barrier, multicasts = (
                int(self.address(instruction.operands[2])[0]),
                "multicast::cluster" in instruction.parts,
            )
            blocks = self.block.named_by(self.scalar(instruction.operands[3]) & 0xFFFF) if multicasts else [self.block]
            launch.loads += [
                functools.partial(tensor_map.load, launch.memory, start, b, address, barrier) for b in blocks
            ]


@functools.cache
def _needs_all_lanes(name):
    return ".sync" in name or ".aligned" in name
