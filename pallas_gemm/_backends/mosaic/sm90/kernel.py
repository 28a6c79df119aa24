"""The SM90 kernel: persistent, with roles that meet only through rings.

A scheduler warp deals tiles. A producer warp loads each tile's operands, a stage at a time. Two
consumer warpgroups multiply them, then finish and store the tile while the next one's stages arrive.
Some plans have a warp for the scales of blockwise FP8, and one that paces the stores.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.mosaic.decode import weight_scales
from pallas_gemm._backends.mosaic.ops import launch, tma
from pallas_gemm._backends.mosaic.pipeline.persistent import cluster_count, for_each_tile
from pallas_gemm._backends.mosaic.sm90 import paced_store, split_sums
from pallas_gemm._backends.mosaic.sm90.consumer import MAINLOOPS, Consumer
from pallas_gemm._backends.mosaic.sm90.cta import Block, Scratch
from pallas_gemm._backends.mosaic.sm90.mainloops.fp8_scales import ScaleRing
from pallas_gemm._backends.mosaic.sm90.plan import CONSUMERS, Plan
from pallas_gemm._backends.mosaic.sm90.stages import Stages
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Tile


def run(plan: Plan, arrays: Arrays, device: Device) -> jax.Array:
    """`arrays` come from `operands.prepared`."""
    schedule, is_split = plan.schedule(fills=arrays.fill is not None), plan.config.split_k > 1
    clusters = schedule.most_tiles if is_split else cluster_count(schedule, plan.cluster_size, device)
    plan = dataclasses.replace(plan, is_long=schedule.most_tiles > 2 * clusters)
    helpers = [_produce, _deal, *[_bring_scales] * bool(plan.scale_ring), *[_pace_stores] * plan.paces_stores]

    def body(refs: Arrays, out: Any, scratch: Scratch, *stand_ins: Any) -> None:
        launch.declare_accumulators(MAINLOOPS[plan.mainloop].registers(plan))
        block = Block(plan, schedule, clusters, refs, out, scratch, *stand_ins)
        roles = [functools.partial(helper, block) for helper in helpers]
        launch.run_roles(lambda index: Consumer(block, index).run(), CONSUMERS, roles)

    return launch.launch(
        body,
        arrays,
        out=plan.problem.out,
        scratch=functools.partial(Scratch.of, plan, len(helpers)),
        clusters=clusters,
        cluster_size=plan.cluster_size,
        threads=CONSUMERS + (len(helpers) if device.simulated else 1),
        name="pallas_gemm_hopper",
        simulated=device.simulated,
        stand_ins=[split_sums.stand_in(plan, clusters)] if device.simulated and is_split else [],
    )


def _deal(block: Block) -> None:
    tiles, rank = block.scratch.tiles, lax.axis_index(launch.RANK_AXIS)
    tiles.close(for_each_tile(block.schedule, block.clusters, rank, tiles.push, jnp.int32(0), block.refs.groups))


def _for_each_product(block: Block, load: Callable[[Stages], None]) -> Any:
    """For a helper warp. Returns how many tiles of products there were."""

    def take(tile: Tile, products: Any) -> Any:
        def product() -> Any:
            load(block.stages(tile, products))
            return products + 1

        return block.by_kind(tile, product, lambda: products)

    return block.scratch.tiles.for_each(take, jnp.int32(0), as_warp=True)


def _produce(block: Block) -> None:
    plan, ring, schedule = block.plan, block.scratch.stages, block.schedule
    prefetches = plan.mainloop == "decoding" and plan.problem.w_format is not None

    def load(stages: Stages) -> None:
        first, height_index = stages.number * plan.steps, schedule.height_index(stages.tile)

        def step(index: Any, slot: Any) -> Any:
            ring.wait_until_empty(slot, first + index)
            boxes = stages.boxes(schedule.heights, height_index, slot, index)
            tma.load(boxes, ring.full, ring.full_index(slot, plan.lane(stages.number)))
            return ring.after(slot)

        for offset in range(0, plan.config.tile_n if prefetches else 0, plan.w_box_rows):
            w, column = stages.weights(offset)
            weight_scales.prefetch(w, stages.tile.expert, column, plan.w_box_rows)
        launch.plain_loop(plan.steps, step, ring.slot(first))

    ring.drain(_for_each_product(block, load) * plan.steps)


def _bring_scales(block: Block) -> None:
    """On a warp of its own, because its many small copies would hold up the producer's."""
    shape, slots = block.plan.scale_ring, block.scratch.buffers.scales
    assert shape is not None and slots is not None
    slots.ring.drain(_for_each_product(block, lambda stages: ScaleRing(stages).fill()) * shape.chunks_in_a_tile)


def _pace_stores(block: Block) -> None:
    assert block.scratch.staged is not None
    paced_store.send_tiles(block.plan, block.scratch.tiles, block.scratch.staged, block.epilogue)
