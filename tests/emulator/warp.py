"""One warp: its registers and its control flow."""

import collections
import functools

import numpy as np

from tests.emulator import accesses, collectives, copies, mma, tcgen05
from tests.emulator.arithmetic import ARITHMETIC, UNSIGNED, assignments, constant
from tests.emulator.machine import FIRST_SHARED, RANK_SHIFT, KernelFault, Unmodelled, require
from tests.emulator.program import literal

_LANE = np.arange(32, dtype=np.uint32)
_ALL = np.ones(32, bool)
_UNSET = 0xFFDEFFDEFFDEFFDE  # NaN in every float type, and no plausible integer.
_JUMPS = ("bra", "brx", "ret", "exit")

# Hints, and orderings that hold here anyway.
_NO_EFFECT = [
    *("prefetch", "cp.async.bulk.prefetch", "fence", "setmaxnreg", "bar.warp", "griddepcontrol", "wgmma.fence"),
    *("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"),
    *("tcgen05.wait::ld", "tcgen05.relinquish_alloc_permit"),
]
# By the start of their names. Each takes a warp and an instruction, and is a generator if it may have to wait.
_INSTRUCTIONS = dict.fromkeys(_NO_EFFECT, lambda warp, instruction: None) | {
    name: run for module in (accesses, collectives, copies, mma, tcgen05) for name, run in module.INSTRUCTIONS.items()
}


@functools.cache
def _handler(name):
    """The longest start decides."""
    if name not in _INSTRUCTIONS and "." not in name:
        raise Unmodelled("an unknown instruction")
    return _INSTRUCTIONS.get(name) or _handler(name.rpartition(".")[0])


@functools.lru_cache(2**14)
def _base_and_offset(operand):
    name, _, offset = operand.strip("[]").partition("+")
    return name.strip(), int(offset or "0", 0)


class _Registers(dict):
    """Also gives literals, which are 64 bits wide."""

    def __init__(self, program):
        self._program = program

    def __missing__(self, name):
        if self._program.declares(name):
            return constant(_UNSET, self._program.width(name))
        if (value := literal(name)) is None:
            raise Unmodelled(f"the register {name}")
        self[name] = constant(value, 64)
        return self[name]


class Decoded(dict):
    """For each place in a program, the arithmetic from there to the next label or other instruction, and its end."""

    def __init__(self, program):
        self._instructions, self._labelled = program.instructions, set(program.labels.values())

    def __missing__(self, start):
        pairs, end = [], start
        while self._instructions[end].parts[0] in ARITHMETIC and (end == start or end not in self._labelled):
            pairs += assignments(self._instructions[end])
            end += 1
        self[start] = pairs, end
        return self[start]


class Warp:
    """`run` is a generator. It yields a barrier whose phase must end, or None to let others have a turn."""

    def __init__(self, launch, block, index):
        self.launch, self.block, self.cluster, self.index = launch, block, block.cluster, index
        self.registers = _Registers(launch.program)
        special = {
            "%ctaid.x": self.cluster.index * len(self.cluster.blocks) + block.rank,
            "%nctaid.x": launch.spec.blocks,
        }
        special |= {"%clusterid.x": self.cluster.index, "%cluster_ctarank": block.rank, "%cluster_ctaid.x": block.rank}
        self.registers |= {name: constant(value, 32) for name, value in special.items()}
        self.registers |= {"%tid.x": _LANE + 32 * index, "%laneid": _LANE, "%lanemask_lt": (1 << _LANE) - 1}
        self.registers["__dynamic_shmem__0"] = constant(block.rank << RANK_SHIFT | FIRST_SHARED, 64)
        self.registers |= dict.fromkeys(launch.program.parameters, constant(0, 64))
        self.mask = _ALL  # The lanes that run the present instruction.
        self.waits_at = self.cluster_phase = None
        self.copies, self.stores, self.wgmmas = (Groups() for _ in range(3))
        self.tensor_queue, self.tensor_stores = collections.deque(), []

    def set(self, name, value):
        value = value.astype(UNSIGNED[self.launch.program.width(name)], copy=False)
        self.registers[name] = value if self.mask is _ALL else np.where(self.mask, value, self.registers[name])

    def running(self, values):
        """Of the lanes that run."""
        return values if self.mask is _ALL else values[self.mask]

    def spread(self, values):
        """The inverse of `running`."""
        if self.mask is _ALL:
            return values
        result = np.zeros((32, *values.shape[1:]), values.dtype)
        result[self.mask] = values
        return result

    def scalar(self, name):
        """An operand that the lanes must agree on."""
        values = self.running(self.registers[name]).tolist()
        require(values.count(values[0]) == len(values), f"the lanes disagree on {name}")
        return values[0]

    def address(self, operand):
        name, offset = _base_and_offset(operand)
        return self.running(self.registers[name]).astype(np.int64) + offset

    def scalar_address(self, operand):
        name, offset = _base_and_offset(operand)
        return self.scalar(name) + offset

    def run(self):
        """Lanes that part run one group at a time, and join where they reach the same instruction."""
        instructions, decoded, registers = self.launch.program.instructions, self.launch.decoded, self.registers
        groups = {0: _ALL}
        while groups:
            ready = [at for at in groups if len(groups) == 1 or not instructions[at].needs_all_lanes]
            require(ready, "the lanes of a warp wait for one another at different instructions")
            at = min(ready)
            lanes, (pairs, end) = groups.pop(at), decoded[at]
            if lanes is _ALL:
                for target, compute in pairs:
                    registers[target] = compute(registers)
            else:
                for target, compute in pairs:
                    registers[target] = np.where(lanes, compute(registers), registers[target])
            successors = [(end, lanes)] if end > at else (yield from self._execute(at, instructions[at], lanes))
            for target, following in successors:
                groups[target] = _simplified(groups[target] | following) if target in groups else following

    def _execute(self, at, instruction, lanes):
        """Returns where which lanes go on."""
        self.mask, self.waits_at = lanes, instruction
        if guard := instruction.guard:
            holds = ~self.registers[guard[1:]] if guard[0] == "!" else self.registers[guard]
            self.mask = _simplified(holds if lanes is _ALL else lanes & holds)
        if self.mask is None:
            return [(at + 1, lanes)]
        try:
            if instruction.parts[0] in _JUMPS:
                rest = None if self.mask is _ALL else _simplified(lanes & ~self.mask)
                return [each for each in [(at + 1, rest), *self._jumps(instruction)] if each[1] is not None]
            require(self.mask is _ALL or not instruction.needs_all_lanes, "only some lanes of a warp run it")
            yield from _handler(instruction.name)(self, instruction) or ()
        except (KernelFault, Unmodelled) as error:
            raise type(error)(f"{error}: {instruction}") from None
        return [(at + 1, lanes)]

    def _jumps(self, instruction):
        program = self.launch.program
        if instruction.parts[0] == "bra":
            return [(program.labels[instruction.operands[0]], self.mask)]
        if instruction.parts[0] != "brx":
            return []
        index, labels = self.registers[instruction.operands[0]], program.tables[instruction.operands[1]]
        require((self.running(index) < len(labels)).all(), "a jump past the end of its table")
        return [(program.labels[label], _simplified(self.mask & (index == at))) for at, label in enumerate(labels)]


def _simplified(lanes):
    count = np.count_nonzero(lanes)
    return _ALL if count == 32 else lanes if count else None


class Groups:
    """Asynchronous operations of one kind, which are committed in groups and finish only when they are waited for."""

    def __init__(self):
        self.open, self.committed, self.started = [], collections.deque(), 0

    def add(self, operation):
        self.open.append(operation)
        self.started += 1

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def retire(self, pending):
        """The operations of all but the last `pending` groups."""
        return [each for _ in range(len(self.committed) - pending) for each in self.committed.popleft()]

    def __iter__(self):
        return (each for group in (*self.committed, self.open) for each in group)
