"""The weight gradient on SM90: a load warp, and two warpgroups that multiply with both operands transposed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.epilogue import TileEpilogue
from pallas_gemm._backends.mosaic.epilogue.staged_store import StagedStore
from pallas_gemm._backends.mosaic.gradient.factors import Factors, Share
from pallas_gemm._backends.mosaic.gradient.plans import BOX_COLUMNS
from pallas_gemm._backends.mosaic.gradient.spans import DEPTH, SLICE, SLICES
from pallas_gemm._backends.mosaic.ops import fragments, launch, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.pipeline.persistent import cluster_count, for_each_tile
from pallas_gemm._backends.mosaic.pipeline.ring import Ring, barrier_writes
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.plan import CONSUMERS, Plan
from pallas_gemm._backends.mosaic.sm90.stages import Buffers
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.device import Device
from pallas_gemm._core.schedule import Schedule, Tile, quotient


class _Scratch(NamedTuple):
    buffers: Buffers
    out: Any
    stages: Ring


def run(plan: Plan, factors: Factors, device: Device) -> jax.Array:
    schedule = plan.schedule(fills=False)
    clusters = cluster_count(schedule, plan.cluster_size, device)

    def body(refs: Factors, out: Any, scratch: _Scratch) -> None:
        launch.declare_accumulators(wgmma.Accumulators.of(plan).count)
        block = _Block(plan, schedule, clusters, refs, out, scratch)
        launch.run_roles(block.consume, CONSUMERS, [block.produce])

    return launch.launch(
        body,
        factors,
        out=plan.problem.out,
        scratch=functools.partial(_scratch, plan),
        clusters=clusters,
        cluster_size=plan.cluster_size,
        threads=CONSUMERS + 1,
        name="pallas_gemm_hopper_gradient",
        simulated=device.simulated,
    )


def _scratch(plan: Plan) -> _Scratch:
    config, turns = plan.config, CONSUMERS if plan.config.pingpong else 1
    writes = barrier_writes((config.tile_m + config.tile_n) // BOX_COLUMNS)
    return _Scratch(
        Buffers.scratch(plan),
        plgpu.SMEM((CONSUMERS, plan.store_buffers, plan.store_rows, COLUMNS), plan.problem.out_dtype),
        Ring.scratch(plan.stages, writes=writes, readers=CONSUMERS // turns, lanes=turns, shared=True),
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    plan: Plan
    schedule: Schedule
    clusters: int
    factors: Factors
    out: Any
    scratch: _Scratch

    def _for_each[C](self, visit: Callable[[Tile, C], C], carry: C) -> C:
        """Every expert has the same tiles, so each role works them out for itself, with no queue."""
        return for_each_tile(self.schedule, self.clusters, lax.axis_index(launch.RANK_AXIS), visit, carry)

    def _lane(self, tiles: Any) -> Any:
        """Which consumer's turn it is, after so many tiles."""
        return tiles & 1 if self.plan.config.pingpong else 0

    def produce(self) -> None:
        config, factors, (buffers, _, ring) = self.plan.config, self.factors, self.scratch

        def load_tile(tile: Tile, counts: tuple[Any, Any]) -> tuple[Any, Any]:
            tiles, position = counts
            shares = [
                Share(factors.left, tile.row, config.tile_m, buffers.x, config.cluster_n),
                Share(factors.right, tile.column, config.tile_n, buffers.w, config.cluster_m),
            ]
            return tiles + 1, factors.load(tile, shares, ring, position, self._lane(tiles))

        ring.drain(self._for_each(load_tile, (jnp.int32(0),) * 2)[1])

    def consume(self, consumer: Any) -> None:
        plan, pingpong = self.plan, self.plan.config.pingpong
        store = StagedStore(plan.problem, fragments.PLAIN, self.out, self.scratch.out, consumer)
        own_column = 0 if pingpong else consumer * (plan.blocks * COLUMNS)

        def take_tile(tile: Tile, counts: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            tiles, position, stored = counts
            own = tile._replace(column=tile.column + own_column)
            finish = TileEpilogue(self.factors.as_product, store, own, plan.strips)

            def compute() -> Any:
                state = self._multiply(tile, own_column, position, self._lane(tiles))
                read = functools.partial(wgmma.Accumulators.of(plan).read, state)
                finish.write(read, plan.tallest, finish.load_ahead(), stored)
                return stored + finish.fragment_count()

            now_stored = lax.cond(self._lane(tiles) == consumer, compute, lambda: stored) if pingpong else compute()
            return tiles + 1, position + self.factors.steps(tile), now_stored

        self._for_each(take_tile, (jnp.int32(0),) * 3)
        store.drain()

    def _multiply(self, tile: Tile, own_column: Any, position: Any, lane: Any) -> Any:
        """The last stage runs only the instructions that have rows, so a mean group wastes 8 rows and not 32."""
        ring, last_slice = self.scratch.stages, self.factors.slices(tile) - 1
        whole_steps = quotient(last_slice, SLICES)

        def step(height: int, slices: int, index: Any, carry: Any) -> Any:
            state, previous, slot = carry
            ring.wait_until_full(slot, lane)
            state = self._add_stage(state, slot, own_column, index, height, slices)
            wgmma.wait(pending=1)
            pl.when(index > 0)(lambda: ring.release(previous))
            return state, slot, ring.after(slot)

        def last_step(height: int, slices: int, carry: Any) -> Any:
            state, slot, _ = step(height, slices, whole_steps, carry)
            wgmma.wait(pending=0)
            ring.release(slot)
            return state

        def loop(height: int) -> Any:
            start = wgmma.Accumulators.of(self.plan).unset(), ring.slot(position), ring.slot(position)
            carry = launch.plain_loop(whole_steps, functools.partial(step, height, SLICES), start)
            endings = [functools.partial(last_step, height, count + 1) for count in range(SLICES)]
            return lax.switch(last_slice & (SLICES - 1), endings, carry)

        loops = [functools.partial(loop, height) for height in self.schedule.heights]
        return lax.switch(self.schedule.height_index(tile), loops)

    def _add_stage(self, state: Any, slot: Any, own_column: Any, index: Any, height: int, slices: int) -> Any:
        """The right factor is wgmma's left operand, as the weights are in a product."""
        plan, (right, left, _) = self.plan, self.scratch.buffers
        right_row, left_row = slot * plan.config.tile_n + own_column, slot * plan.config.tile_m
        if launch.interpreting():

            def lines(buffer: Any, row: Any, count: int) -> jax.Array:
                boxes = buffer[pl.ds(row, count)].reshape(-1, DEPTH, BOX_COLUMNS)
                return boxes.mT.reshape(count, DEPTH)[:, -slices * SLICE :]

            factors = lines(right, right_row, plan.blocks * COLUMNS), lines(left, left_row, height)
            return wgmma.interpret_product(state, *factors, index)

        def emit(_: Any, *values: Any) -> None:
            right, right_row, left, left_row, index = map(Int.of, values)
            ptx.wgmma_mma_async(
                wgmma.Accumulators.of(plan).first_rows(height),
                (ptx.type_name(plan.x_dtype),) * 2,
                wgmma.start_of_row(right, right_row),
                wgmma.start_of_row(left, left_row),
                accumulate=index,
                left_is_k_major=False,
                right_is_k_major=False,
                slices=slices,
            )

        native(emit, right, right_row, left, left_row, index)
        return state
