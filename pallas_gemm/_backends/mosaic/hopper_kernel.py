"""The SM90 kernel: persistent, with roles that meet only through rings.

A scheduler warp deals tiles. A producer warp loads each tile's operands, a stage at a time. Two
consumer warpgroups multiply them, then finish and store the tile while the next one's stages arrive.
One more warp loads the scales of blockwise FP8.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import epilogue, fragments, launch, tma, weight_scales
from pallas_gemm._backends.mosaic.decoding_mainloop import DecodingMainloop
from pallas_gemm._backends.mosaic.fp8_mainloop import Fp8Mainloop
from pallas_gemm._backends.mosaic.fp8_scales import ScaleRing
from pallas_gemm._backends.mosaic.fragments import COLUMNS
from pallas_gemm._backends.mosaic.hopper_plan import CONSUMERS, Plan
from pallas_gemm._backends.mosaic.hopper_stages import Buffers, Stages
from pallas_gemm._backends.mosaic.mainloop import Mainloop, Step
from pallas_gemm._backends.mosaic.persistent import cluster_count, for_each_tile
from pallas_gemm._backends.mosaic.plain_mainloop import PlainMainloop
from pallas_gemm._backends.mosaic.ring import Ring, TileQueue, barrier_writes
from pallas_gemm._backends.mosaic.staged_store import StagedStore
from pallas_gemm._device import Device
from pallas_gemm._groups import SKIPPED
from pallas_gemm._problem import Arrays
from pallas_gemm._schedule import Schedule, Tile

_MAINLOOPS: dict[str, type[Mainloop]] = {"plain": PlainMainloop, "fp8": Fp8Mainloop, "decoding": DecodingMainloop}


class _Scratch(NamedTuple):
    buffers: Buffers
    out: Any
    stages: Ring
    tiles: TileQueue


def run(plan: Plan, arrays: Arrays, device: Device) -> jax.Array:
    """`arrays` come from `operands.prepared`."""
    schedule = plan.schedule(fills=arrays.fill is not None)
    clusters = cluster_count(schedule, plan.cluster_size, device)

    def body(refs: Arrays, out: Any, scratch: _Scratch) -> None:
        launch.declare_accumulators(_MAINLOOPS[plan.mainloop].registers(plan))
        block = _Block(plan, schedule, clusters, refs, out, scratch)
        launch.run_roles(
            block.consume, CONSUMERS, [block.produce, block.deal, *[block.bring_scales] * bool(plan.scale_ring)]
        )

    return launch.launch(
        body,
        arrays,
        out=plan.problem.out,
        scratch=functools.partial(_scratch, plan),
        clusters=clusters,
        cluster_size=plan.cluster_size,
        threads=CONSUMERS + 1 + (_loaders(plan) if device.simulated else 0),
        name="pallas_gemm_hopper",
        simulated=device.simulated,
    )


def _loaders(plan: Plan) -> int:
    return 2 if plan.scale_ring else 1


def _scratch(plan: Plan) -> _Scratch:
    config = plan.config
    out_tile = (COLUMNS, plan.store_rows) if plan.problem.transpose_out else (plan.store_rows, COLUMNS)
    return _Scratch(
        buffers=Buffers.scratch(plan),
        out=plgpu.SMEM((CONSUMERS, plan.store_buffers, *out_tile), plan.problem.out_dtype),
        stages=Ring.scratch(
            plan.stages,
            writes=barrier_writes(config.tile_n // plan.w_box_rows + plan.x_boxes),
            readers=plan.readers,
            lanes=plan.lanes,
            shared=True,
        ),
        tiles=TileQueue.scratch(readers=CONSUMERS + _loaders(plan)),
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    plan: Plan
    schedule: Schedule
    clusters: int
    refs: Arrays
    out: Any
    scratch: _Scratch

    def deal(self) -> None:
        tiles, rank = self.scratch.tiles, lax.axis_index(launch.RANK_AXIS)
        tiles.close(for_each_tile(self.schedule, self.clusters, rank, tiles.push, jnp.int32(0), self.refs.groups))

    def _for_height(self, tile: Tile, action: Any) -> Any:
        """Calls `action` with the tile's height as a constant, which is what wgmma needs."""
        branches = [functools.partial(action, height) for height in self.schedule.heights]
        return lax.switch(self.schedule.height_index(tile), branches)

    def _by_kind(self, tile: Tile, product: Any, fill: Any) -> Any:
        return lax.cond(tile.expert != SKIPPED, product, fill) if self.schedule.fills else product()

    def produce(self) -> None:
        plan, ring = self.plan, self.scratch.stages
        prefetches = plan.mainloop == "decoding" and plan.problem.w_format is not None

        def load_tile(tile: Tile, products: Any) -> Any:
            stages = Stages(plan, self.refs, self.scratch.buffers, tile, products)
            first, height_index = products * plan.steps, self.schedule.height_index(tile)

            def step(index: Any, slot: Any) -> Any:
                ring.wait_until_empty(slot, first + index)
                boxes = stages.boxes(self.schedule.heights, height_index, slot, index)
                tma.load(boxes, ring.full, ring.full_index(slot, plan.lane(products)))
                return ring.after(slot)

            def product() -> Any:
                for offset in range(0, plan.config.tile_n if prefetches else 0, plan.w_box_rows):
                    w, column = stages.weights(offset)
                    weight_scales.prefetch(w, tile.expert, column, plan.w_box_rows)
                launch.plain_loop(plan.steps, step, ring.slot(first))
                return products + 1

            return self._by_kind(tile, product, lambda: products)

        ring.drain(self.scratch.tiles.for_each(load_tile, jnp.int32(0), as_warp=True) * plan.steps)

    def bring_scales(self) -> None:
        """On a warp of its own, because its many small copies would hold up the producer's."""
        shape, slots = self.plan.scale_ring, self.scratch.buffers.scales
        assert shape is not None and slots is not None

        def load_tile(tile: Tile, products: Any) -> Any:
            def product() -> Any:
                ScaleRing(Stages(self.plan, self.refs, self.scratch.buffers, tile, products)).fill()
                return products + 1

            return self._by_kind(tile, product, lambda: products)

        slots.ring.drain(self.scratch.tiles.for_each(load_tile, jnp.int32(0), as_warp=True) * shape.chunks_in_a_tile)

    def consume(self, consumer: Any) -> None:
        plan, pingpong = self.plan, self.plan.config.pingpong
        layout = fragments.ROWS_ON_LEFT if plan.mainloop == "fp8" else epilogue.layout_for(plan.problem, self.refs)
        whole = plan.problem.groups is None and plan.config.row_step % plan.store_rows == 0
        store = StagedStore(plan.problem, layout, self.out, self.scratch.out, consumer, plan.store_swizzle, whole)

        def take_tile(tile: Tile, counts: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            products, fills, stored = counts
            own = tile if pingpong else tile._replace(column=tile.column + consumer * (plan.strips * COLUMNS))
            finish = epilogue.TileEpilogue(self.refs, store, own, plan.strips)

            def on_turn(count: Any, action: Any) -> Any:
                if not pingpong:
                    action()
                    return stored + finish.fragment_count()
                mine = plan.lane(count) == consumer
                pl.when(mine)(action)
                return stored + jnp.where(mine, finish.fragment_count(), 0)

            def compute() -> None:
                ahead = finish.load_ahead() if plan.has_registers_for_biases else None
                read = self._multiply(own, consumer, products)
                finish.write(read, plan.tallest, ahead or finish.load_ahead(), stored)

            return self._by_kind(
                tile,
                lambda: (products + 1, fills, on_turn(products, compute)),
                lambda: (products, fills + 1, on_turn(fills, lambda: finish.write_fill(stored))),
            )

        self.scratch.tiles.for_each(take_tile, (jnp.int32(0),) * 3, as_warp=False)
        store.drain()

    def _multiply(self, tile: Tile, consumer: Any, products: Any) -> Any:
        """Runs the mainloop over this consumer's columns, and returns what reads the sums."""
        plan, ring, first = self.plan, self.scratch.stages, products * self.plan.steps
        own_w_row = 0 if plan.config.pingpong else consumer * (plan.blocks * COLUMNS)
        mainloop = _MAINLOOPS[plan.mainloop](Stages(plan, self.refs, self.scratch.buffers, tile, products, own_w_row))
        lane, first_slot = plan.lane(products), ring.slot(first)
        if mainloop.waits_ahead:
            ring.wait_until_full(first_slot, lane)
        start = mainloop.start(), first_slot, first_slot

        def loop(height: int) -> Any:
            def step(index: Any, carry: Any) -> Any:
                state, previous, slot = carry

                def release_previous() -> None:
                    pl.when(index > 0)(lambda: ring.release(previous))

                def wait_for_next() -> None:
                    pl.when(index < plan.steps - 1)(lambda: ring.wait_until_full(ring.after(slot), lane))

                if not mainloop.waits_ahead:
                    ring.wait_until_full(slot, lane)
                state = mainloop.multiply(state, Step(index, slot, height, release_previous, wait_for_next))
                return state, slot, ring.after(slot)

            state, _, _ = launch.plain_loop(plan.steps, step, start)
            mainloop.finish()
            return state

        state = self._for_height(tile, loop)
        ring.release(ring.slot(first + (plan.steps - 1)))
        return mainloop.reader(state)
