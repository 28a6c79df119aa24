"""What lanes, warps and blocks do together: exchanges within a warp, and barriers."""

import collections
import functools

import numpy as np

from tests.emulator.accesses import in_own_block
from tests.emulator.arithmetic import constant
from tests.emulator.machine import RANK_SHIFT, Barrier, Unmodelled, require

_LANE = np.arange(32)
_IS_FIRST = _LANE == 0
_ORDERINGS = ("release", "acquire", "relaxed", "cta", "cluster", "shared", "shared::cta", "shared::cluster", "b64")


def _require_whole_warp(warp, instruction):
    if warp.scalar(instruction.operands[-1]) % 2**32 != 2**32 - 1:
        raise Unmodelled("a mask of only some lanes")


def _elect(warp, instruction):
    _require_whole_warp(warp, instruction)
    lane, is_elected = instruction.operands[0].split("|")
    warp.registers |= {lane: constant(0, 32), is_elected: _IS_FIRST}


@functools.lru_cache(2**10)
def _sources(mode, operands, bounds):
    """The lane that each one reads, and whether that is in range."""
    operand, segment = np.array(operands) & 31, bounds >> 8 & 31
    first, last = _LANE & segment, _LANE & segment | bounds & 31 & ~segment
    lanes = {"up": _LANE - operand, "down": _LANE + operand, "bfly": _LANE ^ operand, "idx": first | operand & ~segment}
    is_valid = lanes[mode] >= last if mode == "up" else lanes[mode] <= last
    return np.where(is_valid, lanes[mode], _LANE), is_valid


def _shuffle(warp, instruction):
    _require_whole_warp(warp, instruction)
    targets, source, operand, bounds, _ = instruction.operands
    operands = tuple(warp.registers[operand].astype(np.uint32).tolist())
    lanes, is_valid = _sources(instruction.parts[2], operands, warp.scalar(bounds) % 2**32)
    for target, value in zip(targets.split("|"), (warp.registers[source][lanes], is_valid), strict=False):
        warp.set(target, value)


def _ballot(warp, instruction):
    _require_whole_warp(warp, instruction)
    target, source, _ = instruction.operands
    warp.set(target, constant(int(((warp.registers[source] != 0) << _LANE).sum()), 32))


def _reduce(warp, instruction):
    _require_whole_warp(warp, instruction)
    instruction.allow("sync", "add", "min", "max", "s32", "u32")
    values = warp.registers[instruction.operands[1]].astype("i4" if "s32" in instruction.parts else "u4").tolist()
    warp.set(instruction.operands[0], constant({"add": sum, "min": min, "max": max}[instruction.parts[2]](values), 32))


def _transpose(warp, instruction):
    matrix = warp.registers[instruction.operands[1]].view(np.uint16).reshape(8, 8)
    warp.set(instruction.operands[0], matrix.T.copy().view(np.uint32).ravel())


def _meet(warp, instruction):
    """At a named barrier."""
    instruction.allow("cta", "sync", "arrive", "aligned")
    number, threads, *_ = (*(warp.scalar(name) % 2**32 for name in instruction.operands), warp.launch.spec.threads)
    require(number < 16 and threads % 32 == 0, "no such named barrier")
    meeting = warp.block.meetings.setdefault(number, Barrier(threads // 32))
    require(meeting.count == threads // 32, "warps disagree on how many meet")
    meeting.update(1)
    if meeting.phase:
        del warp.block.meetings[number]
    elif "sync" in instruction.parts:
        yield meeting


def _arrive_in_cluster(warp, instruction):
    require(warp.cluster_phase is None and warp.mask.all(), "a second arrival before the wait, or one of some lanes")
    warp.cluster_phase = warp.cluster.meeting.phase
    warp.cluster.meeting.update(1)


def _wait_for_cluster(warp, instruction):
    require(warp.cluster_phase is not None, "a wait without an arrival")
    while warp.cluster.meeting.phase == warp.cluster_phase:
        yield warp.cluster.meeting
    warp.cluster_phase = None


def _initialize(warp, instruction):
    count = warp.scalar(instruction.operands[1])
    require(0 < count < 2**20, f"no barrier counts to {count}")
    for address in warp.address(instruction.operands[0]).tolist():
        warp.block.barriers[address % 2**RANK_SHIFT] = Barrier(count)


def barriers_named(warp, instruction, operand):
    """Each barrier, with how many lanes name it."""
    addresses = warp.address(operand)
    if "shared" in instruction.parts or "shared::cta" in instruction.parts:
        addresses = in_own_block(warp, addresses)
    return [
        (warp.cluster.barrier(address), lanes) for address, lanes in collections.Counter(addresses.tolist()).items()
    ]


def _try_wait(warp, instruction):
    """It never gives up, which a program cannot tell from a long time limit."""
    instruction.allow("try_wait", "parity", *_ORDERINGS)
    barrier, parity = warp.block.barrier(warp.scalar_address(instruction.operands[1])), instruction.operands[2]
    while barrier.phase % 2 == warp.scalar(parity) & 1:
        yield barrier
    yield None
    warp.set(instruction.operands[0], constant(1, 1))


def _arrive(warp, instruction):
    instruction.allow("arrive", "expect_tx", *_ORDERINGS)
    _, address, *amount = instruction.operands
    amount = warp.scalar(amount[0]) if amount else 1
    for barrier, lanes in barriers_named(warp, instruction, address):
        barrier.update(lanes, lanes * amount) if "expect_tx" in instruction.parts else barrier.update(lanes * amount)
    yield None


def _expect(warp, instruction):
    instruction.allow("expect_tx", *_ORDERINGS)
    for barrier, lanes in barriers_named(warp, instruction, instruction.operands[0]):
        barrier.update(bytes=lanes * warp.scalar(instruction.operands[1]))


def _sleep(warp, instruction):
    yield None


INSTRUCTIONS = {
    "elect.sync": _elect,
    "shfl.sync": _shuffle,
    "vote.sync.ballot": _ballot,
    "redux.sync": _reduce,
    "movmatrix.sync.aligned.m8n8.trans.b16": _transpose,
    "bar": _meet,
    "barrier": _meet,
    "barrier.cluster.arrive": _arrive_in_cluster,
    "barrier.cluster.wait": _wait_for_cluster,
    "mbarrier.init": _initialize,
    "mbarrier.try_wait.parity": _try_wait,
    "mbarrier.arrive": _arrive,
    "mbarrier.expect_tx": _expect,
    "nanosleep": _sleep,
}
