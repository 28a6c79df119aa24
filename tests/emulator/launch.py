"""Runs a compiled kernel, one cluster after another."""

import dataclasses
import functools
import random
import re
from unittest import mock

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import launch_context
from jaxlib.mlir import ir

from tests import absent_gpu
from tests.emulator.machine import POISON, Barrier, Block, GlobalMemory, TensorMap, require
from tests.emulator.program import Program
from tests.emulator.warp import Warp


@dataclasses.dataclass(frozen=True)
class Kernel:
    ptx: str
    tensor_maps: list
    arguments: list  # For each pointer that the kernel takes, which argument it points at.
    blocks: int
    shared_bytes: int


def build(function, *args):
    """Compiles a function that is one kernel, whose arguments are the leaves of `args`."""
    tensor_maps, describe = {}, mgpu.LaunchContext._get_tma_desc

    def record(context, ref, transforms, peer, box, swizzle, *more, **options):
        argument = launch_context._find_kernel_argument_for_gmem_ref(ref)
        view = ir.MemRefType(functools.reduce(lambda ref, each: each.apply(ref), transforms, argument).type)
        packing = max(8 // mgpu.bitwidth(view.element_type), 1)  # Two 4-bit values count as one byte.
        *strides, last = view.get_strides_and_offset()[0]
        tensor_maps.setdefault(
            (argument, box, swizzle, transforms),
            TensorMap(
                argument=argument.owner.attributes[launch_context.KERNEL_ARG_ID_ATTR].value,
                itemsize=mgpu.bitwidth(view.element_type) * packing // 8,
                offset=sum(getattr(each, "offset", 0) for each in transforms),
                shape=(*view.shape[:-1], view.shape[-1] // packing),
                strides=(*(stride // packing for stride in strides), last),
                box=(*box[:-1], box[-1] // packing),
                swizzle=None if swizzle in (None, 16) else swizzle,
            ),
        )
        return describe(context, ref, transforms, peer, box, swizzle, *more, **options)

    with mock.patch.object(mgpu.LaunchContext, "_get_tma_desc", record):
        compiled = absent_gpu.compile_for(100, function, *args)
    host, launch = re.match(r".*(?:llvm|func)\.func (.*?)gpu\.launch_func([^\n]*)", compiled.passes, re.DOTALL).groups()

    def operand(name, pattern):
        return re.search(rf"{re.escape(name)} = {pattern}", host)

    def number(name):
        return int(operand(name, r"llvm\.mlir\.constant\((\d+)")[1])

    def argument(name):
        place = operand(operand(name, r"llvm\.load (%\w+)")[1], r"llvm\.getelementptr %\w+\[(\d+)\]")
        return int(place[1]) if place else 0

    return Kernel(
        compiled.ptx,
        list(tensor_maps.values()),
        [argument(name) for name in re.findall(r"(%\w+) : !llvm\.ptr", launch.split("args(")[1])],
        number(re.search(r"blocks in \((%\w+)", launch)[1]),
        number(re.search(r"dynamic_shared_memory_size (%\w+)", launch)[1]),
    )


class Launch:
    """`lenient` allows what JAX does against the manual: no fixed bit in descriptors, and no lanes in addresses."""

    new_barrier = staticmethod(lambda count: Barrier(count, count))

    def __init__(self, kernel, seed=0, lenient=False):
        self.kernel, self.program, self.random = kernel, Program(kernel.ptx), random.Random(seed)
        self.tensor_maps, self.lenient, self.loads = kernel.tensor_maps, lenient, []
        self.pointers = dict(zip(self.program.pointers, map(GlobalMemory.pointer, kernel.arguments), strict=True))

    def run(self, inputs, out):
        self.memory = GlobalMemory([*jax.tree.leaves(inputs), np.full(out.size * out.dtype.itemsize, POISON, np.uint8)])
        with np.errstate(all="ignore"):
            for index in range(self.kernel.blocks // self.program.cluster_size):
                self._run_cluster(index)
        return self.memory.buffers[-1].view(out.dtype).reshape(out.shape)

    def _run_cluster(self, index):
        cluster, count = [], self.program.threads // 32
        cluster += [Block(cluster, rank, self.kernel.shared_bytes) for rank in range(self.program.cluster_size)]
        warps = [Warp(self, block, number, index) for block in cluster for number in range(count)]
        for block in cluster:
            block.live_warps = count
        running, conditions = {warp: warp.run() for warp in warps}, dict.fromkeys(warps)
        # Some warps are far slower than others, so that the quick ones get as far ahead as barriers let them.
        haste = {actor: 10 ** self.random.uniform(-2, 1) for actor in [*warps, "loads", "tensor core"]}
        while running:
            actors = [warp for warp in running if conditions[warp] is None or conditions[warp]()]
            queues = [warp.tensor_queue for warp in warps if warp.tensor_queue]
            actors += ["loads"] * bool(self.loads) + ["tensor core"] * bool(queues)
            require(
                actors,
                f"a deadlock at { ({(w.block.rank, w.index): str(w.waits_at) for w in running}) }"
                if not actors
                else "",
            )
            [actor] = self.random.choices(actors, [haste[actor] for actor in actors])
            if actor == "loads":
                self.loads.pop(self.random.randrange(len(self.loads)))()
            elif actor == "tensor core":
                self.random.choice(queues).popleft()()
            elif (condition := next(running[actor], self)) is not self:
                conditions[actor] = condition
            else:
                del running[actor]
                self._exit(actor)
        require(not self.loads and not any(warp.tensor_queue for warp in warps), "work outlives its cluster")

    def _exit(self, warp):
        require(
            not warp.stores and not any(warp.store_groups), "a warp exits before its stores have read shared memory"
        )
        warp.block.live_warps -= 1
        require(warp.block.live_warps or warp.block.tensor_memory is None, "a block exits with tensor memory allocated")
