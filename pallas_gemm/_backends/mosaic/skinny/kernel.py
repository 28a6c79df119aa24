"""The kernel for few rows: each block streams its own strip of the weights once.

A producer warpgroup fills a ring by cp.async, and a consumer warpgroup multiplies. A cluster splits K
between its blocks, so that a narrow N still has enough loads in flight to keep memory busy.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic import epilogue
from pallas_gemm._backends.mosaic.epilogue.store import DirectStore
from pallas_gemm._backends.mosaic.ops import cp_async, launch
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.pipeline.ring import Ring, barrier_writes, wrap
from pallas_gemm._backends.mosaic.skinny import mma, partial_sums
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Tile, quotient


class _Scratch(NamedTuple):
    w: Any
    x: Any
    stages: Ring
    sums: partial_sums.Scratch


def run(plan: Plan, arrays: Arrays, device: Device) -> jax.Array:
    """`arrays` come from `operands.prepared`."""

    def body(refs: Arrays, out: Any, scratch: _Scratch, stand_in: Any = None) -> None:
        accumulators = mma.Accumulators(plan)
        launch.declare_accumulators(accumulators.count)
        sums = partial_sums.PartialSums(plan, scratch.sums, stand_in)
        block = _Block(plan, refs, out, scratch, own_tile(plan), DependentLaunch(plan.config.dependent_launch))
        # As two branches, the producer's code comes first, and is fetched with the kernel's start.
        pl.when(launch.warpgroup() == 0)(block.produce)
        pl.when(launch.warpgroup() != 0)(functools.partial(block.consume, accumulators, sums))

    return launch.launch(
        body,
        arrays,
        out=plan.problem.out,
        scratch=functools.partial(_scratch, plan),
        clusters=plan.tiles,
        cluster_size=plan.config.split_k,
        threads=2,
        name="pallas_gemm_skinny",
        simulated=device.simulated,
        stand_ins=[partial_sums.stand_in(plan)] if device.simulated else [],
    )


def _scratch(plan: Plan) -> _Scratch:
    tile_k, dtype = plan.config.tile_k, plan.problem.w_dtype
    part = (plan.part_width, tile_k) if plan.problem.transpose_rhs else (tile_k, plan.part_width)
    return _Scratch(
        w=plgpu.SMEM((plan.stages * plan.parts, *part), dtype),
        x=plgpu.SMEM((plan.stages, plan.x_rows, tile_k), dtype),
        stages=Ring.scratch(plan.stages, writes=barrier_writes(plan.parts + 1), readers=1),
        sums=partial_sums.scratch(plan),
    )


def own_tile(plan: Plan) -> Tile:
    """Row tiles are neighbours in the grid, so that their weights are read from memory once."""
    problem, index = plan.problem, lax.axis_index(launch.CLUSTER_AXIS)
    strip = quotient(index, plan.row_tiles)
    batch = quotient(strip, plan.column_tiles) if problem.batch > 1 else 0
    row = (index - strip * plan.row_tiles) * plan.tile_m
    column = (strip - batch * plan.column_tiles) * plan.out_width
    rows, end = jnp.minimum(problem.m - row, plan.tile_m), jnp.minimum(column + plan.out_width, problem.out_n)
    return Tile(batch, batch if problem.experts > 1 else 0, row, rows, 0, column, column, end)


@dataclasses.dataclass(frozen=True)
class _Block:
    plan: Plan
    refs: Arrays
    out: Any
    scratch: _Scratch
    tile: Tile
    overlap: DependentLaunch

    def _copies(self, step: Any, slot: Any) -> list[cp_async.Copy]:
        """The weights' parts, then x."""
        plan, problem, tile = self.plan, self.plan.problem, self.tile
        if plan.staggers:
            step = wrap(step + quotient(tile.column, plan.out_width), plan.steps)
        k = (lax.axis_index(launch.RANK_AXIS) * plan.steps + step) * plan.config.tile_k
        whole_k = problem.k == plan.config.split_k * plan.steps * plan.config.tile_k
        inside = whole_k and problem.out_n % plan.out_width == 0
        copies = []
        for part in range(plan.parts):
            source, column = operands.weight_source(problem, self.refs.w, tile.column, part)
            start = (column, k) if problem.transpose_rhs else (k, column)
            index = slot * plan.parts + part
            copies.append(cp_async.Copy(source, tile.expert, *start, self.scratch.w, index, inside))
        inside = whole_k and problem.m % plan.x_rows == 0
        return [*copies, cp_async.Copy(self.refs.x, tile.batch, tile.row, k, self.scratch.x, slot, inside)]

    def produce(self) -> None:
        plan, ring = self.plan, self.scratch.stages

        def step(index: Any, slot: Any) -> Any:
            if plan.steps > plan.stages:
                ring.wait_until_empty(slot, index)
            cp_async.load(self._copies(index, slot), ring.full, slot)
            return ring.after(slot)

        self.overlap.start()
        launch.plain_loop(plan.steps, step, jnp.int32(0))
        self.overlap.end()
        ring.drain(plan.steps)

    def consume(self, accumulators: mma.Accumulators, sums: partial_sums.PartialSums) -> None:
        plan, scratch = self.plan, self.scratch
        self.overlap.start()
        store = DirectStore(
            plan.problem, epilogue.layout_for(plan.problem, self.refs), self.out, partial_sums.ROWS, plan.out_width
        )
        finish = epilogue.TileEpilogue(self.refs, store, self.tile, plan.strips)
        ahead = finish.load_ahead()

        def step(_: Any, carry: Any) -> Any:
            state, slot = carry
            scratch.stages.wait_until_full(slot)
            state = accumulators.multiply(state, scratch.w, scratch.x, slot)
            scratch.stages.release(slot)
            return state, scratch.stages.after(slot)

        state, _ = launch.plain_loop(plan.steps, step, (accumulators.zeroed(), jnp.int32(0)))
        self.overlap.end()
        sums.exchange(accumulators, state)
        finish.write(sums.read, plan.tile_m, ahead, position=0, is_mine=sums.is_mine)
