"""The SM90 kernel: persistent, with roles that meet only through rings.

A scheduler warp deals tiles. A producer warp loads each tile's operands, a stage at a time. Two
consumer warpgroups multiply them, then finish and store the tile while the next one's stages arrive.
Some plans have a warp for the scales of blockwise FP8, and one that paces the stores.
"""

import functools
from typing import Any

import jax

from pallas_gemm._backends.mosaic.ops import accumulators, launch, tma
from pallas_gemm._backends.mosaic.sm90.consumer import Consumer
from pallas_gemm._backends.mosaic.sm90.cta import Cta, Progress, Scratch
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CONSUMERS, Mainloop
from pallas_gemm._backends.mosaic.sm90.pacer import pace_stores
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._core import Arrays, Device, Tile


def run(mainloop: Mainloop, arrays: Arrays, device: Device) -> list[Any]:
    """`arrays` come from `operands.prepared`. It returns the problem's outputs."""
    plan = Plan.of(mainloop, device, fills=arrays.fill is not None)
    needs = {_produce: True, _deal: plan.queues_tiles, _load_scales: plan.scale_loader, pace_stores: plan.paces_stores}
    helpers = [helper for helper, is_needed in needs.items() if is_needed]

    def body(refs: Arrays, outputs: list[Any], scratch: Scratch) -> None:
        accumulators.declare(mainloop.sums(scratch.twins).numbers.stop)
        cta = Cta(plan, refs, outputs, scratch)
        roles = [functools.partial(helper, cta) for helper in helpers]
        launch.run_roles(lambda index: Consumer(cta, index).run(), CONSUMERS, roles)

    written = launch.launch(
        body,
        arrays,
        out=plan.outputs.types,
        scratch=functools.partial(Scratch.of, plan, len(helpers)),
        clusters=plan.clusters,
        cluster_size=plan.cluster_size,
        threads=CONSUMERS + (len(helpers) if device.simulated else 1),
        name=mainloop.kernel_name,
        simulated=device.simulated,
    )
    return plan.outputs.finished(written)


def _deal(cta: Cta) -> None:
    cta.scheduler.deal(launch.cta_rank(), cta.refs.groups)


def _produce(cta: Cta) -> None:
    refs, ring, loaders = cta.refs, cta.scratch.stages, cta.plan.mainloop.loaders

    def load_tile(tile: Tile, progress: Progress) -> Progress:
        first = cta.position(progress)

        def load_stage(index: jax.Array, step: Any, slot: jax.Array) -> jax.Array:
            ring.wait_until_empty(slot, first + index)
            pairs = zip(loaders, cta.scratch.operands, strict=True)
            boxes = [box for loader, buffer in pairs for box in loader.boxes(refs, tile, step, buffer, slot)]
            tma.load(boxes, ring.full, ring.full_index(slot, cta.turn(progress.tiles)))
            return ring.after(slot)

        for loader in loaders:
            loader.start(refs, tile)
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
