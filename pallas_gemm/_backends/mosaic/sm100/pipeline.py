"""The barriers between the roles of a Blackwell kernel, and the role that issues products.

docs/blackwell.md has the table of who arrives and who waits. In a pair only the first block, the leader,
issues products, so the other's warps arrive at the leader's barriers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import launch, sync
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ops.scratch import mbarriers
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._backends.mosaic.ptx import Int, ptx_sm100
from pallas_gemm._backends.mosaic.sm100 import model, tensor_core
from pallas_gemm._backends.mosaic.sm100.shapes import Products, Rings
from pallas_gemm._compat.mosaic_lowering import modelled, native


class Barriers(NamedTuple):
    stages: Ring
    sums: Ring
    fed: Ring | None
    peer_full: Any  # Tells the leader that the other block's stage has landed, if no feeder does.
    cluster: Any  # In the interpreter, for the meetings that Mosaic puts around a kernel.

    @classmethod
    def scratch(cls, rings: Rings, copies: int) -> "Barriers":
        """`copies` is the count of TMA boxes in a stage."""

        def counting(slots: int, *, others: int = 0, warpgroups: int = 0) -> Any:
            # With this flag an arrival counts as one, and a wait ends with tcgen05.fence::after_thread_sync.
            arrivals = others + warpgroups * (1 if interpreting() else 4)
            return plgpu.Barrier(num_arrivals=arrivals, num_barriers=slots, orders_tensor_core=True)

        scale_readers = rings.finishers * rings.cluster_size if rings.promotes else 0
        threads = rings.finishers + rings.feeders + 3
        return cls(
            stages=Ring(
                mbarriers(rings.stages, sync.arrivals_of(copies)),
                counting(rings.stages, others=rings.cluster_size // rings.ctas, warpgroups=scale_readers),
            ),
            sums=Ring(
                counting(rings.accumulators, others=1),
                counting(rings.accumulators, warpgroups=rings.finishers * rings.ctas),
            ),
            fed=Ring(counting(rings.fed, warpgroups=rings.feeders * rings.ctas), counting(rings.fed, others=1))
            if rings.fed
            else None,
            peer_full=counting(rings.stages, others=1) if rings.ctas > 1 and not rings.fed else None,
            cluster=plgpu.ClusterBarrier(collective_axes=(launch.RANK_AXIS,), num_arrivals=threads)
            if interpreting()
            else None,
        )


class Position(NamedTuple):
    """How many stages, and how many slots of sums, a role has passed."""

    stage: Any
    sums: Any

    @classmethod
    def start(cls) -> "Position":
        return cls(jnp.int32(0), jnp.int32(0))


@dataclasses.dataclass(frozen=True)
class Pipeline:
    rings: Rings
    products: Products
    barriers: Barriers
    memory: tensor_core.Memory

    @property
    def place_in_pair(self) -> Any:
        return lax.axis_index(launch.RANK_AXIS) & 1 if self.rings.ctas > 1 else 0

    def run(self, consumer: Callable[[Any], None], helpers: list[Callable[[], None]]) -> None:
        """Runs finishers and then feeders as consumers, and each helper on a warp of one more warpgroup."""
        consumers = self.rings.finishers + self.rings.feeders
        self._meet()
        launch.run_roles(consumer, consumers, helpers, helper_registers=40 if self.rings.promotes else 56)
        if self.rings.ctas > 1:  # Before it frees tensor memory.
            self._meet()

    def _meet(self) -> None:
        if interpreting():
            plgpu.barrier_arrive(self.barriers.cluster)
            plgpu.barrier_wait(self.barriers.cluster)

    def _signal(self, barriers: Any, index: Any, among: int, count: int, after_products: bool = False) -> None:
        """Arrives in the first `count` of the `among` neighbouring blocks that this is one of."""
        if interpreting():
            modelled(functools.partial(model.arrive, among, count, after_products), barriers, index)
            return

        def emit(_: Any, barriers: Any, index: Any) -> None:
            barrier, size = Int.of(barriers[Int.of(index).value]), self.rings.cluster_size
            first = ptx.cluster_ctarank() // among * among if among < size else Int.of(0)
            if after_products:
                ptx_sm100.commit(barrier, self.rings.ctas, ptx.cta_mask(first, count) if count > 1 else None)
                return
            ptx_sm100.fence_before_arrival()
            ptx.bar_warp_sync()
            lane = ptx.steady_thread_in_warpgroup() % 32
            ptx_sm100.arrive_in_block(barrier, first + lane % count, when=lane < count)

        native(emit, barriers, index, writes=[barriers])

    def _tell_leader(self, barriers: Any, index: Any) -> None:
        self._signal(barriers, index, self.rings.ctas, 1)

    def load(self, position: Any, steps: Any, start_loads: Callable[[Any, Any], None]) -> Any:
        """For the load warp: calls `start_loads(step, slot)` for each stage of a tile, once the slot is free."""
        ring = self.barriers.stages

        def step(index: Any, position: Any) -> Any:
            slot = ring.slot(position)
            ring.wait_until_empty(slot, position)
            start_loads(index, slot)
            return position + 1

        return launch.plain_loop(steps, step, position)

    def feed[C](self, position: Any, steps: Any, write: Callable[[Any, Any, Any, C], C], carry: C) -> Any:
        """For feeders: `write(step, slot, fed slot, carry)` turns a stage into what the tensor core reads."""
        stages, fed = self.barriers.stages, self.barriers.fed
        assert fed is not None

        def step(index: Any, state: tuple[Any, C]) -> tuple[Any, C]:
            position, carry = state
            slot, fed_slot = stages.slot(position), fed.slot(position)
            fed.wait_until_empty(fed_slot, position)
            stages.wait_until_full(slot)
            carry = write(index, slot, fed_slot, carry)
            sync.fence_proxy_async()
            self._tell_leader(fed.full, fed_slot)
            return position + 1, carry

        return launch.plain_loop(steps, step, (position, carry))[0]

    def issue(self, for_each_tile: Callable[[Callable[[Any, Any, Position], Position]], Position]) -> None:
        """The MMA warp. `for_each_tile(visit)` folds `visit(steps, width, position)` over the block's tiles."""

        def lead() -> None:
            self.barriers.sums.drain(for_each_tile(self._issue_tile).sums)

        def follow() -> None:
            for_each_tile(self._relay_tile)

        if self.rings.ctas == 1:
            lead()
        else:
            lax.cond(self.place_in_pair == 0, lead, follow)

    def _relay_tile(self, steps: Any, width: Any, position: Position) -> Position:
        if self.barriers.peer_full is None:
            return position

        def step(_: Any, stage: Any) -> Any:
            slot = self.barriers.stages.slot(stage)
            self.barriers.stages.wait_until_full(slot)
            self._tell_leader(self.barriers.peer_full, slot)
            return stage + 1

        return position._replace(stage=launch.plain_loop(steps, step, position.stage))

    def _issue_tile(self, steps: Any, width: Any, position: Position) -> Position:
        rings, (stages, sums, fed, peer_full, _) = self.rings, self.barriers

        def step(index: Any, position: Position) -> Position:
            opens, closes = (True, True) if rings.promotes else (index == 0, index == steps - 1)
            slot, sums_slot = stages.slot(position.stage), sums.slot(position.sums)
            fed_slot = fed.slot(position.stage) if fed else 0
            pl.when(opens)(lambda: sums.wait_until_empty(sums_slot, position.sums))
            if fed:
                fed.wait_until_full(fed_slot)
            else:
                stages.wait_until_full(slot)
            if peer_full is not None:
                plgpu.barrier_wait(peer_full.at[slot])
            column, adds = sums_slot * self.products.sum_columns, 0 if rings.promotes else index
            tensor_core.multiply(self.products, self.memory, slot, fed_slot, column, width, adds)
            pl.when(closes)(lambda: self._signal(sums.full, sums_slot, rings.ctas, rings.ctas, after_products=True))
            if fed:
                self._signal(fed.empty, fed_slot, rings.ctas, rings.ctas, after_products=True)
            self._signal(stages.empty, slot, rings.cluster_size, rings.cluster_size, after_products=True)
            return Position(position.stage + 1, position.sums + jnp.int32(closes))

        return launch.plain_loop(steps, step, position)

    def with_sums[T](self, position: Any, read: Callable[[Any], T]) -> T:
        """For finishers: calls `read(first column)` while a slot of sums is theirs."""
        ring = self.barriers.sums
        slot = ring.slot(position)
        ring.wait_until_full(slot)
        result = read(slot * self.products.sum_columns)
        self._tell_leader(ring.empty, slot)
        return result

    def with_stage[T](self, position: Any, read: Callable[[Any], T]) -> T:
        """For finishers that need a stage's scales: calls `read(slot)`, and lets every block's load warp know."""
        ring, size = self.barriers.stages, self.rings.cluster_size
        slot = ring.slot(position)
        ring.wait_until_full(slot)
        result = read(slot)
        sync.fence_proxy_async()
        self._signal(ring.empty, slot, size, size)
        return result
