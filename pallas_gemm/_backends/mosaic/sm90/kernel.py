"""The SM90 kernel: persistent, with roles that meet only through rings.

A scheduler warp deals tiles. A producer warp loads each tile's operands, a stage at a time. Two
consumer warpgroups multiply them, then finish and store the tile while the next one's stages arrive.
Some plans have a warp for the scales of blockwise FP8, one for an epilogue's whole operands, or one that paces the
stores. Spare warps help to gather rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_gemm._backends.mosaic.loaders import producer
from pallas_gemm._backends.mosaic.loaders.gathered import Warp
from pallas_gemm._backends.mosaic.ops import accumulators, launch
from pallas_gemm._backends.mosaic.sm90.consumer import Consumer
from pallas_gemm._backends.mosaic.sm90.cta import Cta, Progress, Scratch
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CONSUMERS, Mainloop
from pallas_gemm._backends.mosaic.sm90.pacer import pace_stores
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._core import Arrays, Device, Scalar, Tile, quotient


def run(mainloop: Mainloop, arrays: Arrays, device: Device) -> list[Any]:
    """`arrays` come from `operands.prepared`. It returns the problem's outputs."""
    plan = Plan.of(mainloop, device, arrays)
    needs = {
        _deal: plan.queues_tiles,
        _load_scales: plan.scale_loader,
        _load_whole_operands: plan.whole_operands,
        pace_stores: plan.paces_stores,
    }
    others = [helper for helper, is_needed in needs.items() if is_needed]
    producers = [functools.partial(_produce, warp) for warp in producer.warps(mainloop.loaders, len(others))]
    helpers: list[Callable[[Cta], None]] = [*producers, *others]
    helper_registers = 56 if mainloop.problem.source_rows is not None else 40  # They keep their rows' indices.

    def body(refs: Arrays, outputs: list[Any], scratch: Scratch) -> None:
        accumulators.declare(mainloop.sums(scratch.twins).numbers.stop)
        cta = Cta(plan, refs, outputs, scratch)
        roles = [functools.partial(helper, cta) for helper in helpers]
        launch.run_roles(lambda index: Consumer(cta, index).run(), CONSUMERS, roles, helper_registers)

    written = launch.launch(
        body,
        arrays,
        out=plan.outputs.types,
        scratch=functools.partial(Scratch.of, plan, len(helpers), len(producers)),
        clusters=plan.clusters,
        cluster_size=plan.cluster_size,
        threads=CONSUMERS + (len(helpers) if device.simulated else 1),
        name=mainloop.kernel_name,
        simulated=device.simulated,
    )
    return plan.outputs.finished(written)


def _deal(cta: Cta) -> None:
    cta.scheduler.deal(launch.cta_rank(), cta.refs.groups)


def _produce(warp: Warp, cta: Cta) -> None:
    ring = cta.scratch.stages
    loads = producer.Producer(cta.plan.mainloop.loaders, cta.scratch.operands, ring, cta.refs, warp)

    def load_tile(tile: Tile, progress: Progress) -> Progress:
        first = cta.position(progress)

        def load_stage(index: jax.Array, step: Any, slot: jax.Array) -> jax.Array:
            ring.wait_until_empty(slot, first + index)
            loads.load(tile, step, slot, ring.full_index(slot, cta.turn(progress.tiles)), held)
            return ring.after(slot)

        held = loads.start(tile)
        cta.scheduler.k_ranges.walk(tile, load_stage, ring.slot(first))
        return progress.after(tile)

    ring.drain(cta.position(cta.scheduler.for_each_product(load_tile, Progress.start(), as_warp=True)))


def _load_scales(cta: Cta) -> None:
    loader, buffer = cta.plan.scale_loader, cta.scratch.scales
    assert loader is not None and buffer is not None

    def load_tile(tile: Tile, progress: Progress) -> Progress:
        loader.load(cta.refs, tile, buffer, progress.tiles, cta.turn(progress.tiles))
        return progress.after(tile)

    buffer.ring.drain(cta.scheduler.for_each_product(load_tile, Progress.start(), as_warp=True).tiles * loader.chunks)


def _load_whole_operands(cta: Cta) -> None:
    whole, buffers, plan = cta.plan.whole_operands, cta.scratch.whole_operands, cta.plan
    assert whole is not None and buffers is not None

    def load_tile(tile: Tile, counts: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        tiles, position = counts

        def reader(number: Scalar) -> Scalar:
            return cta.turn(tiles) if plan.mainloop.config.pingpong else quotient(number, plan.strips) & 1

        return tiles + 1, whole.load(cta.refs, buffers, tile, position, reader)

    buffers.ring.drain(cta.scheduler.for_each_product(load_tile, (jnp.int32(0), jnp.int32(0)), as_warp=True)[1])
