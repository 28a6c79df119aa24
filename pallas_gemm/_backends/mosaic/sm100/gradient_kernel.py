"""The weight gradient on SM100: a load warp, an MMA warp, and the product's own epilogue warpgroups."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.loaders.factors import BOX_COLUMNS, FactorLoader
from pallas_gemm._backends.mosaic.ops import launch, tma
from pallas_gemm._backends.mosaic.ops.lanes import current_lanes
from pallas_gemm._backends.mosaic.pipeline.k_ranges import Cursor, ExpertRows
from pallas_gemm._backends.mosaic.pipeline.scheduler import cluster_count
from pallas_gemm._backends.mosaic.sm100.finisher import Finisher, store_for
from pallas_gemm._backends.mosaic.sm100.pipeline import Barriers, Pipeline, Position
from pallas_gemm._backends.mosaic.sm100.plan import Plan
from pallas_gemm._backends.mosaic.sm100.stages import Stages, Strips
from pallas_gemm._backends.mosaic.sm100.tensor_core import Memory
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Schedule, Tile


class _Scratch(NamedTuple):
    memory: Memory
    out: Any
    barriers: Barriers


def run(plan: Plan, factors: Arrays, device: Device) -> jax.Array:
    schedule = plan.schedule(fills=False)
    clusters = cluster_count(schedule, plan.cluster_size, device)

    def body(refs: Arrays, out: Any, scratch: _Scratch) -> None:
        pipeline = Pipeline(plan.rings, plan.products, scratch.barriers, scratch.memory)
        block = _Block(plan, schedule, clusters, refs, pipeline)
        pipeline.run(functools.partial(block.finish, out, scratch.out), [block.load, block.issue])

    return launch.launch(
        body,
        factors,
        out=plan.problem.out,
        scratch=functools.partial(_scratch, plan),
        clusters=clusters,
        cluster_size=plan.cluster_size,
        threads=plan.rings.finishers + (3 if device.simulated else 1),  # As many as `Barriers` expects to meet.
        name="pallas_gemm_blackwell_gradient",
        simulated=device.simulated,
    )


def _scratch(plan: Plan) -> _Scratch:
    return _Scratch(
        Memory.scratch(plan.products, plan.rings),
        plgpu.SMEM((plan.rings.finishers, plan.config.out_stages, *plan.fragment), plan.problem.out_dtype),
        Barriers.scratch(plan.rings, copies=(plan.x.lines + plan.w.lines) // BOX_COLUMNS),
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    plan: Plan
    schedule: Schedule
    clusters: int
    factors: Arrays
    pipeline: Pipeline

    def _for_each[C](self, visit: Callable[[Tile, C], C], carry: C) -> C:
        """A cluster is one block or one pair, which has each tile whole."""
        cluster = jax.lax.axis_index(launch.CLUSTER_AXIS)
        rows = ExpertRows(self.factors.groups)
        return self.schedule.walk(
            lambda tile, carry: visit(rows.of(tile), carry),
            carry,
            groups=None,
            lanes=current_lanes(),
            cluster=cluster,
            clusters=self.clusters,
            rank=0,
        )

    def load(self) -> None:
        factors, memory, ring = self.factors, self.pipeline.memory, self.pipeline.barriers.stages

        def boxes(factor: Any, lines: int, target: Any, tile: Tile, cursor: Cursor, slot: Any) -> list[tma.Box]:
            loader = FactorLoader(factor, lines, self.plan.x_dtype, skipped=self.pipeline.place_in_pair * lines)
            return loader.boxes(factors, tile, cursor, target, slot)

        def load_tile(tile: Tile, position: Any) -> Any:
            def load_stage(_: Any, cursor: Cursor, position: Any) -> Any:
                slot = ring.slot(position)
                sides = ("x", self.plan.x.lines, memory.left), ("w", self.plan.w.lines, memory.right)
                ring.wait_until_empty(slot, position)
                tma.load([box for side in sides for box in boxes(*side, tile, cursor, slot)], ring.full, slot)
                return position + 1

            return ExpertRows(factors.groups).walk(tile, load_stage, position)

        ring.drain(self._for_each(load_tile, jnp.int32(0)))

    def issue(self) -> None:
        def for_each(visit: Callable[[Any, Any, Position], Position]) -> Position:
            return self._for_each(lambda tile, at: visit(tile.steps, self.plan.mma_n, at), Position.start())

        self.pipeline.issue(for_each)

    def finish(self, out: Any, buffers: Any, index: Any) -> None:
        refs = self.factors
        store = store_for(self.plan, refs, out, buffers, index)

        def write_tile(tile: Tile, counts: tuple[Any, Any]) -> tuple[Any, Any]:
            finisher = Finisher(Stages(self.plan, refs, self.pipeline, Strips(None, None), tile), store)
            return finisher.write_sums(*counts), counts[1] + finisher.turns

        self._for_each(write_tile, (jnp.int32(0),) * 2)
        store.drain()
