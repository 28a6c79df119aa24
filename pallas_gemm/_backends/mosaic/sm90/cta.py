"""What the roles of one block of the SM90 kernel share."""

import dataclasses
from typing import Any, NamedTuple

from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import epilogue
from pallas_gemm._backends.mosaic.epilogue.staged_store import StagedStore
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.pipeline.ring import Ring, TileQueue, barrier_writes
from pallas_gemm._backends.mosaic.sm90.paced_store import PacedStore
from pallas_gemm._backends.mosaic.sm90.plan import CONSUMERS, Plan
from pallas_gemm._backends.mosaic.sm90.split_sums import Inbox
from pallas_gemm._backends.mosaic.sm90.stages import Buffers, Stages
from pallas_gemm._core.grouping import SKIPPED
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Schedule, Tile


class Scratch(NamedTuple):
    buffers: Buffers
    out: Any
    stages: Ring
    tiles: TileQueue
    staged: Ring | None  # Its one slot is all of `out`, if stores are paced.
    inbox: Inbox | None

    @classmethod
    def of(cls, plan: Plan, helpers: int) -> "Scratch":
        out_tile = (COLUMNS, plan.store_rows) if plan.problem.transpose_out else (plan.store_rows, COLUMNS)
        return cls(
            buffers=Buffers.scratch(plan),
            out=plgpu.SMEM((CONSUMERS, plan.store_buffers, *out_tile), plan.problem.out_dtype),
            stages=Ring.scratch(
                plan.stages,
                writes=barrier_writes(plan.config.tile_n // plan.w_box_rows + plan.x_boxes),
                readers=plan.readers,
                lanes=plan.lanes,
                shared=plan.config.split_k == 1,
            ),
            tiles=TileQueue.scratch(readers=CONSUMERS + helpers - 1),
            staged=Ring.scratch(1, writes=CONSUMERS, readers=1) if plan.paces_stores else None,
            inbox=Inbox.scratch(plan) if plan.config.split_k > 1 else None,
        )


@dataclasses.dataclass(frozen=True)
class Block:
    plan: Plan
    schedule: Schedule
    clusters: int
    refs: Arrays
    out: Any
    scratch: Scratch
    stand_in: Any = None  # For the interpreter's `SplitSums`.

    def by_kind(self, tile: Tile, product: Any, fill: Any) -> Any:
        return lax.cond(tile.expert != SKIPPED, product, fill) if self.schedule.fills else product()

    def stages(self, tile: Tile, products: Any, first_w_row: Any = 0) -> Stages:
        return Stages(self.plan, self.refs, self.scratch.buffers, tile, products, first_w_row)

    def epilogue(self, tile: Tile, consumer: Any) -> epilogue.TileEpilogue:
        """For the consumer's columns of the tile."""
        plan = self.plan
        own = tile if plan.config.pingpong else tile._replace(column=tile.column + consumer * (plan.strips * COLUMNS))
        return epilogue.TileEpilogue(self.refs, self.store(consumer), own, plan.strips)

    def store(self, consumer: Any) -> StagedStore:
        plan, kind = self.plan, PacedStore if self.plan.paces_stores else StagedStore
        layout = fragments.ROWS_ON_LEFT if plan.mainloop == "fp8" else epilogue.layout_for(plan.problem, self.refs)
        whole = plan.problem.groups is None and plan.config.row_step % plan.store_rows == 0
        return kind(plan.problem, layout, self.out, self.scratch.out, consumer, plan.store_swizzle, whole)
