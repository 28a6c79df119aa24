"""Runs a compiled kernel, one cluster after another."""

import functools
import heapq
import itertools
import random

import numpy as np

from tests.emulator.machine import Cluster, GlobalMemory, KernelFault, require
from tests.emulator.program import Program
from tests.emulator.warp import Decoded, Warp


@functools.lru_cache(4)
def _parsed(ptx):
    program = Program(ptx)
    return program, Decoded(program)


class Launch:
    """Warps, copies and tensor cores are actors, whose steps take random times."""

    def __init__(self, kernel, lenient=False):
        (self.program, self.decoded), self.spec, self.lenient = _parsed(kernel.ptx), kernel.spec, lenient
        self.parameters = dict(zip(self.program.parameters, self.spec.parameters, strict=True))
        self._random, self._events, self._time, self._numbers = random.Random(0), [], 0.0, itertools.count()

    def run(self, inputs, out_types):
        self.memory = GlobalMemory(inputs, out_types)
        with np.errstate(all="ignore"):
            for index in range(self.spec.blocks // self.spec.cluster_size):
                self._run_cluster(Cluster(index, self.spec))
        return [raw.view(out.dtype).reshape(out.shape) for raw, out in zip(self.memory.outputs, out_types, strict=True)]

    def later(self, actor, action):
        time = self._time + self._random.expovariate(self._haste[actor])
        heapq.heappush(self._events, (time, next(self._numbers), action))

    def _run_cluster(self, cluster):
        warps = [Warp(self, block, index) for block in cluster.blocks for index in range(block.live_warps)]
        # Some actors are far slower than others, so that the quick ones get as far ahead as barriers let them.
        self._haste = {actor: 10 ** self._random.uniform(-2, 1) for actor in [*warps, "copies", "tensor core"]}
        self._running = {warp: warp.run() for warp in warps}
        for warp in warps:
            self._wake(warp)
        while self._events:
            require(self._running, "work outlives its cluster")
            self._time, _, action = heapq.heappop(self._events)
            action()
        if self._running:
            places = {(warp.block.rank, warp.index): str(warp.waits_at) for warp in self._running}
            raise KernelFault(f"a deadlock at {places}")

    def _wake(self, warp):
        self.later(warp, functools.partial(self._step, warp))

    def _step(self, warp):
        barrier = next(self._running[warp], self)
        if barrier is self:
            self._exit(warp)
        elif barrier is None:
            self._wake(warp)
        else:
            barrier.waiters.append(functools.partial(self._wake, warp))

    def _exit(self, warp):
        del self._running[warp]
        require(not list(warp.stores), "a warp exits before its stores have read shared memory")
        warp.block.live_warps -= 1
        require(warp.block.live_warps or warp.block.tensor_memory is None, "a block exits with tensor memory allocated")
