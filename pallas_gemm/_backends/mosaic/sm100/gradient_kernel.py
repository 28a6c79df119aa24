"""The weight gradient on SM100: a load warp, an MMA warp, and the product's own epilogue warpgroups."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.gradient.factors import Factors, Share
from pallas_gemm._backends.mosaic.gradient.plans import BOX_COLUMNS
from pallas_gemm._backends.mosaic.ops import launch
from pallas_gemm._backends.mosaic.pipeline.persistent import cluster_count, for_each_tile
from pallas_gemm._backends.mosaic.sm100.finisher import Finisher, store_for
from pallas_gemm._backends.mosaic.sm100.pipeline import Barriers, Pipeline, Position
from pallas_gemm._backends.mosaic.sm100.plan import Plan
from pallas_gemm._backends.mosaic.sm100.stages import Stages, Strips
from pallas_gemm._backends.mosaic.sm100.tensor_core import Memory
from pallas_gemm._core.device import Device
from pallas_gemm._core.schedule import Schedule, Tile


class _Scratch(NamedTuple):
    memory: Memory
    out: Any
    barriers: Barriers


def run(plan: Plan, factors: Factors, device: Device) -> jax.Array:
    schedule = plan.schedule(fills=False)
    clusters = cluster_count(schedule, plan.cluster_size, device)

    def body(refs: Factors, out: Any, scratch: _Scratch) -> None:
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
    factors: Factors
    pipeline: Pipeline

    def _for_each[C](self, visit: Callable[[Tile, C], C], carry: C) -> C:
        """A cluster is one block or one pair, which has each tile whole."""
        return for_each_tile(self.schedule, self.clusters, 0, visit, carry)

    def load(self) -> None:
        factors, memory, ring = self.factors, self.pipeline.memory, self.pipeline.barriers.stages

        def share(source: Any, column: Any, lines: int, target: Any) -> Share:
            return Share(source, column + self.pipeline.place_in_pair * lines, lines, target)

        def load_tile(tile: Tile, position: Any) -> Any:
            shares = [
                share(factors.left, tile.row, self.plan.x.lines, memory.left),
                share(factors.right, tile.column, self.plan.w.lines, memory.right),
            ]
            return factors.load(tile, shares, ring, position)

        ring.drain(self._for_each(load_tile, jnp.int32(0)))

    def issue(self) -> None:
        def for_each(visit: Callable[[Any, Any, Position], Position]) -> Position:
            return self._for_each(
                lambda tile, at: visit(self.factors.steps(tile), self.plan.mma_n, at), Position.start()
            )

        self.pipeline.issue(for_each)

    def finish(self, out: Any, buffers: Any, index: Any) -> None:
        refs = self.factors.as_product
        store = store_for(self.plan, refs, out, buffers, index)

        def write_tile(tile: Tile, counts: tuple[Any, Any]) -> tuple[Any, Any]:
            finisher = Finisher(Stages(self.plan, refs, self.pipeline, Strips(None, None), tile), store)
            return finisher.write_sums(*counts), counts[1] + finisher.turns

        self._for_each(write_tile, (jnp.int32(0),) * 2)
        store.drain()
