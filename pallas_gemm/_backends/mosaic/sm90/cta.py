"""What the roles of one CTA of the SM90 kernel share. docs/kernels.md lists its barriers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_gemm._backends.mosaic.epilogue import TileEpilogue
from pallas_gemm._backends.mosaic.epilogue.outputs import Buffers
from pallas_gemm._backends.mosaic.epilogue.stores import PacedStore, StagedStore, Store
from pallas_gemm._backends.mosaic.epilogue.whole_operands import OperandBuffers
from pallas_gemm._backends.mosaic.loaders import producer
from pallas_gemm._backends.mosaic.loaders.fp8_scales import ScaleBuffer
from pallas_gemm._backends.mosaic.ops import split_k, tma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._backends.mosaic.pipeline.scheduler import Scheduler, TileQueue
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CONSUMERS
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._core import Arrays, Output, Ref, Scalar, Tile


class Scratch(NamedTuple):
    operands: list[Ref]  # There is one for each loader.
    scales: ScaleBuffer | None
    outputs: list[Buffers]
    stages: Ring
    tiles: TileQueue | None
    staged: Ring | None  # Its one slot is all of `outputs`, if stores are paced.
    addends: split_k.Scratch | None
    whole_operands: OperandBuffers | None
    twins: list[Ref]

    @classmethod
    def of(cls, plan: Plan, helpers: int, producers: int) -> "Scratch":
        mainloop, loaders = plan.mainloop, plan.mainloop.loaders
        readers, turns = mainloop.readers, CONSUMERS // mainloop.readers if plan.queues_tiles else 1
        ring, writes = producer.ring_kind(loaders), producer.arrivals(loaders, producers)
        return cls(
            operands=[loader.stage.scratch(plan.stages) for loader in loaders],
            scales=plan.scale_loader.scratch(readers, turns) if plan.scale_loader else None,
            outputs=plan.outputs.scratch(plan.store_buffers),
            stages=ring.scratch(
                plan.stages, writes=writes, readers=readers, turns=turns, multicast=not mainloop.releases_by_thread
            ),
            tiles=TileQueue.scratch(readers=CONSUMERS + helpers - 1) if plan.queues_tiles else None,
            staged=Ring.scratch(1, writes=CONSUMERS, readers=1) if plan.paces_stores else None,
            addends=plan.reduction.scratch(plan.clusters) if plan.reduction else None,
            whole_operands=plan.whole_operands.scratch(CONSUMERS) if plan.whole_operands else None,
            twins=mainloop.scratch(),
        )


class Progress(NamedTuple):
    """How many tiles of products, and how many stages, a role has passed."""

    tiles: jax.Array
    stages: jax.Array

    @classmethod
    def start(cls) -> "Progress":
        return cls(jnp.int32(0), jnp.int32(0))

    def after(self, tile: Tile) -> "Progress":
        return Progress(self.tiles + 1, self.stages + tile.steps)


@dataclasses.dataclass(frozen=True)
class Cta:
    plan: Plan
    refs: Arrays
    outputs: list[Any]
    scratch: Scratch

    @property
    def scheduler(self) -> Scheduler:
        plan = self.plan
        return Scheduler(plan.schedule, plan.clusters, self.scratch.tiles, plan.mainloop.k_ranges(self.refs))

    def position(self, progress: Progress) -> jax.Array:
        """The place of the next stage in their ring."""
        return self.scheduler.k_ranges.steps_before(*progress)

    def turn(self, tiles: Scalar) -> Scalar:
        """Which consumer takes a tile after so many, if they take turns."""
        return tiles & 1 if self.plan.mainloop.config.pingpong else 0

    def first_column(self, consumer: Scalar, width: int) -> Scalar:
        """Where a consumer's `width` columns start, within a tile."""
        return 0 if self.plan.mainloop.config.pingpong else consumer * width

    def stores(self, consumer: Scalar) -> list[Store]:
        plan, mainloop = self.plan, self.plan.mainloop
        kind, layout = PacedStore if plan.paces_stores else StagedStore, mainloop.layout(self.refs)
        is_whole = mainloop.problem.groups is None and mainloop.config.row_step % plan.store_rows == 0

        def staging(output: Output, out: Ref, buffers: Ref) -> Store:
            swizzle = min(buffers.shape[-1] * output.dtype.itemsize, tma.ROW_BYTES)
            slides = output.dtype.itemsize > 1  # jax 0.11 crashes on a tensor map of float8 with an offset.
            return kind(output, layout, out, buffers, consumer, swizzle, is_whole, slides)

        return plan.outputs.stores(self.outputs, self.scratch.outputs, layout, consumer, staging)

    def epilogue(self, tile: Tile, consumer: Scalar) -> TileEpilogue:
        """It is for the consumer's columns of the tile."""
        plan = self.plan
        own = tile._replace(column=tile.column + self.first_column(consumer, plan.strips * COLUMNS))
        stores, remainder = self.stores(consumer), plan.mainloop.remainder(self.refs)
        return TileEpilogue(plan.mainloop.problem, self.refs, stores, own, plan.strips, remainder)
