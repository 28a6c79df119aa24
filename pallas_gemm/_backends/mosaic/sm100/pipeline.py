"""The rings between the roles of the SM100 kernel, and each role's way around them.

docs/blackwell.md has the table of who arrives and who waits. In a pair only the first CTA, the leader, issues MMAs,
so the other's warps arrive at the leader's barriers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.ops import sync
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.tcgen05.barriers import Cluster
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._backends.mosaic.types import Barriers
from pallas_gemm._core import Scalar


class Position(NamedTuple):
    """The MMA warp has passed so many stages, and so many accumulators."""

    stage: jax.Array
    accumulator: jax.Array


class Slots(NamedTuple):
    """One step along K has a slot in each ring."""

    stage: Scalar
    accumulator: Scalar
    transformed: Scalar


class Pipeline(NamedTuple):
    cluster: Cluster
    stages: Ring
    accumulators: Ring
    transformed: Ring | None  # It holds decoded weights, or scales that have been laid out.
    peer_full: Barriers | None  # They tell the leader that its peer's stage has landed, if no transform warp does.

    def _tell_leader(self, barriers: Barriers, index: Scalar) -> None:
        self.cluster.arrive(barriers, index, among=self.cluster.cta_group, count=1)

    def transform[C](
        self, position: jax.Array, steps: Scalar, write: Callable[[Scalar, Slots, C], C], carry: C
    ) -> jax.Array:
        """The transform warps fold `write(step, slots, carry)`, which turns a stage into what the tensor core reads."""
        ring = self.transformed
        assert ring is not None

        def step(index: jax.Array, state: tuple[jax.Array, C]) -> tuple[jax.Array, C]:
            position, carry = state
            slots = Slots(self.stages.slot(position), 0, ring.slot(position))
            ring.wait_until_empty(slots.transformed, position)
            self.stages.wait_until_full(slots.stage)
            carry = write(index, slots, carry)
            sync.fence_proxy_async()
            self._tell_leader(ring.full, slots.transformed)
            return position + 1, carry

        return plain_loop(steps, step, (position, carry))[0]

    def acquire(self, position: Position, is_first: Scalar) -> Slots:
        """The leader's MMA warp waits for a step's operands, and for its accumulator if no earlier step shares that."""
        _, stages, accumulators, transformed, peer_full = self
        slots = Slots(
            stages.slot(position.stage),
            accumulators.slot(position.accumulator),
            transformed.slot(position.stage) if transformed else 0,
        )
        pl.when(is_first)(lambda: accumulators.wait_until_empty(slots.accumulator, position.accumulator))
        if transformed:
            transformed.wait_until_full(slots.transformed)
        else:
            stages.wait_until_full(slots.stage)
        if peer_full is not None:
            plgpu.barrier_wait(peer_full.at[slots.stage])
        return slots

    def commit(self, position: Position, slots: Slots, is_last: Scalar) -> Position:
        """Once the step's MMAs are done, its operands are free, and after the last one its accumulator is full."""
        cluster = self.cluster
        pl.when(is_last)(lambda: cluster.commit(self.accumulators.full, slots.accumulator, among=cluster.cta_group))
        if self.transformed:
            cluster.commit(self.transformed.empty, slots.transformed, among=cluster.cta_group)
        cluster.commit(self.stages.empty, slots.stage, among=cluster.size)
        return Position(position.stage + 1, position.accumulator + jnp.int32(is_last))

    def relay(self, position: jax.Array, steps: Scalar) -> jax.Array:
        """The peer's MMA warp passes a tile's full stages on to the leader."""
        if (peer_full := self.peer_full) is None:
            return position

        def step(_: jax.Array, position: jax.Array) -> jax.Array:
            slot = self.stages.slot(position)
            self.stages.wait_until_full(slot)
            self._tell_leader(peer_full, slot)
            return position + 1

        return plain_loop(steps, step, position)

    def with_accumulator[T](self, position: Scalar, read: Callable[[jax.Array], T]) -> T:
        """The epilogue warps call `read(slot)` while an accumulator is theirs."""
        slot = self.accumulators.slot(position)
        self.accumulators.wait_until_full(slot)
        result = read(slot)
        self._tell_leader(self.accumulators.empty, slot)
        return result

    def with_stage[T](self, position: Scalar, read: Callable[[jax.Array], T]) -> T:
        """The epilogue warps call `read(slot)` on a stage, and then let every CTA's load warp know."""
        slot = self.stages.slot(position)
        self.stages.wait_until_full(slot)
        result = read(slot)
        sync.fence_proxy_async()
        self.cluster.arrive(self.stages.empty, slot, among=self.cluster.size, count=self.cluster.size)
        return result
