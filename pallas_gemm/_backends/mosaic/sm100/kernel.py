"""The SM100 kernel: persistent, with roles that meet only through rings.

A scheduler warp deals tiles. A load warp streams each tile's stages by TMA. An MMA warp multiplies them
into tensor memory, and epilogue warpgroups drain one slot of sums while the next fills. For block-scaled or
decoded weights, feeder warpgroups stand between the loads and the products.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.ops import launch, tma, weight_scales
from pallas_gemm._backends.mosaic.pipeline.k_ranges import EqualSteps
from pallas_gemm._backends.mosaic.pipeline.scheduler import Scheduler, TileQueue, cluster_count
from pallas_gemm._backends.mosaic.sm100.feeders import ScaleFeeder, WeightFeeder
from pallas_gemm._backends.mosaic.sm100.finisher import Finisher, store_for
from pallas_gemm._backends.mosaic.sm100.pipeline import Barriers, Pipeline, Position
from pallas_gemm._backends.mosaic.sm100.plan import Plan
from pallas_gemm._backends.mosaic.sm100.promotion import Promotion
from pallas_gemm._backends.mosaic.sm100.stages import Stages, Strips, box_count
from pallas_gemm._backends.mosaic.sm100.tensor_core import Memory
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Schedule, Tile, quotient


class _Scratch(NamedTuple):
    memory: Memory
    strips: Strips
    out: Any
    barriers: Barriers
    tiles: TileQueue


def run(plan: Plan, arrays: Arrays, device: Device) -> jax.Array:
    """`arrays` come from `scale_layout.prepared`."""
    schedule, consumers = plan.schedule(fills=arrays.fill is not None), plan.rings.finishers + plan.rings.feeders
    clusters = cluster_count(schedule, plan.cluster_size, device)

    def body(refs: Arrays, out: Any, scratch: _Scratch) -> None:
        pipeline = Pipeline(plan.rings, plan.products, scratch.barriers, scratch.memory)
        block = _Block(plan, schedule, clusters, refs, out, scratch, pipeline)
        pipeline.run(block.consume, [block.load, block.issue, block.deal])

    return launch.launch(
        body,
        arrays,
        out=plan.problem.out,
        scratch=functools.partial(_scratch, plan),
        clusters=clusters,
        cluster_size=plan.cluster_size,
        threads=consumers + (3 if device.simulated else 1),
        name="pallas_gemm_blackwell",
        simulated=device.simulated,
    )


def _scratch(plan: Plan) -> _Scratch:
    rings, problem = plan.rings, plan.problem
    out_tile = plan.fragment[::-1] if problem.transpose_out else plan.fragment
    return _Scratch(
        memory=Memory.scratch(plan.products, rings),
        strips=Strips.scratch(plan),
        out=plgpu.SMEM((rings.finishers, plan.config.out_stages, *out_tile), problem.out_dtype),
        barriers=Barriers.scratch(rings, box_count(plan)),
        tiles=TileQueue.scratch(readers=rings.finishers + rings.feeders + 2),
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    plan: Plan
    schedule: Schedule
    clusters: int
    refs: Arrays
    out: Any
    scratch: _Scratch
    pipeline: Pipeline

    def deal(self) -> None:
        """Both blocks of a pair work out the same tiles."""
        self._scheduler.deal(quotient(launch.cta_rank(), self.plan.ctas), self.refs.groups)

    @property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.schedule, self.clusters, self.scratch.tiles, EqualSteps(self.plan.steps))

    def _for_each[C](
        self,
        product: Callable[[Stages, C], C],
        carry: C,
        *,
        as_warp: bool,
        fill: Callable[[Stages, C], C] = lambda stages, carry: carry,
    ) -> C:
        def on_stages(visit: Callable[[Stages, C], C]) -> Callable[[Tile, C], C]:
            return lambda tile, carry: visit(
                Stages(self.plan, self.refs, self.pipeline, self.scratch.strips, tile), carry
            )

        return self._scheduler.for_each_product(on_stages(product), carry, as_warp=as_warp, fill=on_stages(fill))

    def load(self) -> None:
        plan, ring = self.plan, self.scratch.barriers.stages

        def load_tile(stages: Stages, position: Any) -> Any:
            def with_height(height: int) -> Any:
                def start_loads(step: Any, slot: Any) -> None:
                    tma.load(stages.boxes(height, slot, step), ring.full, slot)

                return self.pipeline.load(position, plan.steps, start_loads)

            if plan.mainloop == "decoding" and plan.problem.w_format:
                for w, line in stages.weight_runs():
                    weight_scales.prefetch(w, stages.tile.expert, line, plan.w_run)
            branches = [functools.partial(with_height, height) for height in self.schedule.heights]
            return lax.switch(self.schedule.height_index(stages.tile), branches)

        ring.drain(self._for_each(load_tile, jnp.int32(0), as_warp=True))

    def _width(self, tile: Tile) -> Any:
        """Of one instruction. Unlike a box of TMA, it need not be a constant."""
        if not self.plan.config.swap:
            return self.plan.mma_n
        index, width = self.schedule.height_index(tile), jnp.int32(0)
        for at, height in enumerate(self.schedule.heights):
            width = jnp.where(index >= at, height // self.plan.products.pieces, width)
        return width

    def issue(self) -> None:
        def for_each(visit: Callable[[Any, Any, Position], Position]) -> Position:
            def product(stages: Stages, position: Position) -> Position:
                return visit(self.plan.steps, self._width(stages.tile), position)

            return self._for_each(product, Position.start(), as_warp=True)

        self.pipeline.issue(for_each)

    def consume(self, consumer: Any) -> None:
        finishers = self.plan.rings.finishers
        if self.plan.rings.feeders:
            lax.cond(consumer < finishers, lambda: self._finish(consumer), lambda: self._feed(consumer - finishers))
        else:
            self._finish(consumer)

    def _feed(self, index: Any) -> None:
        def feed_tile(stages: Stages, position: Any) -> Any:
            feeder = (WeightFeeder if self.plan.mainloop == "decoding" else ScaleFeeder)(stages, index)
            return self.pipeline.feed(position, self.plan.steps, feeder.write, feeder.start())

        assert self.scratch.barriers.fed is not None
        self.scratch.barriers.fed.drain(self._for_each(feed_tile, jnp.int32(0), as_warp=False))

    def _finish(self, index: Any) -> None:
        store = store_for(self.plan, self.refs, self.out, self.scratch.out, index)

        def product(stages: Stages, counts: tuple[Any, Any]) -> tuple[Any, Any]:
            (position, stored), finisher = counts, Finisher(stages, store)
            writer = Promotion(finisher) if self.plan.rings.promotes else finisher
            return writer.write_sums(position, stored), stored + finisher.turns

        def fill(stages: Stages, counts: tuple[Any, Any]) -> tuple[Any, Any]:
            (position, stored), finisher = counts, Finisher(stages, store)
            finisher.write_fill(stored)
            return position, stored + finisher.turns

        self._for_each(product, (jnp.int32(0), jnp.int32(0)), as_warp=False, fill=fill)
        store.drain()
