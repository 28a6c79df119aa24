"""Adds up the sums of the SM90 kernel's blocks that split a tile's K.

Such a cluster has one tile. Each later block writes into a place of its own in the first block's shared
memory, and the first adds the places in order, so the bits repeat.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import CLUSTER_AXIS, RANK_AXIS, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._compat.mosaic_lowering import native

type Reader = Callable[[int, int, int], jax.Array]  # From (block, top, rows) to a fragment.

_QUAD_BYTES = 128 * 16  # Four registers of each thread.


class Inbox(NamedTuple):
    places: Any
    landed: Any  # A barrier for each consumer of the tile.

    @classmethod
    def scratch(cls, plan: Plan) -> "Inbox":
        if interpreting():
            return cls(None, plgpu.ClusterBarrier(collective_axes=(RANK_AXIS,), num_barriers=plan.readers))
        return cls(plgpu.SMEM((plan.inbox_bytes // 4,), jnp.float32), plgpu.Barrier(num_barriers=plan.readers))


def stand_in(plan: Plan, clusters: int) -> jax.ShapeDtypeStruct:
    """The interpreter's blocks cannot reach one another's shared memory, so they use global memory."""
    return jax.ShapeDtypeStruct((clusters, plan.config.split_k, plan.config.tile_n, plan.tallest), jnp.float32)


@dataclasses.dataclass(frozen=True)
class SplitSums:
    plan: Plan
    inbox: Inbox
    stand_in: Any
    consumer: Any

    def gather(self, read: Reader, then: Callable[[Reader], None]) -> None:
        """Calls `then` in the first block alone, with what reads the whole sums."""
        plan, rank, landed = self.plan, lax.axis_index(RANK_AXIS), self.inbox.landed

        @pl.when(rank > 0)
        def _() -> None:
            for block, top in itertools.product(range(plan.blocks), range(0, plan.tallest, plan.store_rows)):
                self._send(rank, block, top, read(block, top, min(plan.store_rows, plan.tallest - top)))

        if interpreting():
            plgpu.barrier_arrive(landed.at[self.consumer])
            plgpu.barrier_wait(landed.at[self.consumer])

        def total(block: int, top: int, rows: int) -> jax.Array:
            others = (self._received(other, block, top, rows) for other in range(1, plan.config.split_k))
            return functools.reduce(jnp.add, others, read(block, top, rows))

        @pl.when(rank == 0)
        def _() -> None:
            if not interpreting():
                native(self._emit_expectation, landed, self.consumer, writes=[landed])
                plgpu.barrier_wait(landed.at[self.consumer])
            then(total)

    def _emit_expectation(self, lowering: Any, landed: Any, consumer: Any) -> None:
        barrier = Int.of(landed[Int.of(consumer).value])
        ptx.mbarrier_expect_tx(
            barrier, Int.of(self.plan.inbox_bytes // self.plan.readers), Int(lowering.warpgroup_leader)
        )
        ptx.mbarrier_arrive(barrier, 1, when=None)

    def _twin_place(self, rank: Any, block: int, top: int, rows: int) -> Any:
        columns = pl.ds((self.consumer * self.plan.blocks + block) * COLUMNS, COLUMNS)
        return self.stand_in.at[lax.axis_index(CLUSTER_AXIS), rank, columns, pl.ds(top, rows)]

    def _own_quad(self, places: Any, consumer: Any, rank: Int, block: int, top: int) -> Int:
        """A thread's first in a fragment, which has one for each 8 rows."""
        plan = self.plan
        strip = ((rank - 1) * plan.readers + Int.of(consumer)) * plan.blocks + block
        return Int.of(places) + (strip * plan.tallest + top) * (_QUAD_BYTES // 8) + ptx.thread_in_warpgroup() * 16

    def _send(self, rank: Any, block: int, top: int, fragment: jax.Array) -> None:
        if interpreting():
            self._twin_place(rank, block, top, fragment.shape[1])[...] = fragment
            return

        def emit(_: Any, inbox: Inbox, consumer: Any, rank: Any, fragment: Any) -> None:
            first = self._own_quad(inbox.places, consumer, Int.of(rank), block, top)
            barrier = Int.of(inbox.landed[Int.of(consumer).value])
            for index, quad in enumerate(itertools.batched(fragments.registers(fragment), 4)):
                ptx.st_async(first + index * _QUAD_BYTES, quad, barrier, rank=Int.of(0))

        native(emit, self.inbox, self.consumer, rank, fragment, writes=self.inbox)

    def _received(self, rank: int, block: int, top: int, rows: int) -> jax.Array:
        if interpreting():
            return self._twin_place(rank, block, top, rows)[...]

        def emit(_: Any, places: Any, consumer: Any) -> Any:
            first = self._own_quad(places, consumer, Int.of(rank), block, top)
            quads = (ptx.ld_shared_floats(first + index * _QUAD_BYTES) for index in range(rows // 8))
            return fragments.from_registers([*itertools.chain(*quads)])

        return native(emit, self.inbox.places, self.consumer, results=fragments.shape_of(rows))
