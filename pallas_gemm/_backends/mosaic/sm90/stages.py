"""What a stage of the SM90 kernel holds, and where in the operands that comes from."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import RANK_AXIS
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Tile
from pallas_gemm._formats.qarray import values_of


class ScaleSlots(NamedTuple):
    """What `fp8_scales` fills."""

    lines: Any
    ring: Ring

    @classmethod
    def scratch(cls, plan: Plan) -> "ScaleSlots | None":
        if (shape := plan.scale_ring) is None:
            return None
        ring = Ring.scratch(shape.chunks, writes=1, readers=plan.readers, lanes=plan.lanes)
        return cls(plgpu.SMEM((shape.lines, shape.line_words), jnp.float32), ring)


class Buffers(NamedTuple):
    """The rows of all slots, one slot after another."""

    w: Any
    x: Any  # A slot has `x_boxes` boxes along K.
    scales: ScaleSlots | None

    @classmethod
    def scratch(cls, plan: Plan) -> "Buffers":
        config, w_dtype = plan.config, plan.problem.w_dtype
        x_rows = plan.stages * plan.x_boxes * config.tile_m
        return cls(
            plgpu.SMEM((plan.stages * config.tile_n, plan.w_row_bytes // w_dtype.itemsize), w_dtype),
            plgpu.SMEM((x_rows, plan.depth // plan.x_boxes), plan.x_dtype),
            ScaleSlots.scratch(plan),
        )


@dataclasses.dataclass(frozen=True)
class Stages:
    """The stages of one tile, or of one consumer's columns of it."""

    plan: Plan
    refs: Arrays
    buffers: Buffers
    tile: Tile
    number: Any  # How many tiles of products came before.
    first_w_row: Any = 0  # Of those columns, within a slot.

    def w_row(self, slot: Any) -> Any:
        return slot * self.plan.config.tile_n + self.first_w_row

    def x_row(self, slot: Any, box: int = 0) -> Any:
        return (slot * self.plan.x_boxes + box) * self.plan.config.tile_m

    @property
    def first_row(self) -> Any:
        return self.tile.batch * self.plan.problem.m + self.tile.row

    def along_k(self, step: Any) -> Any:
        """One of this block's steps, counted among those of its whole cluster."""
        return step if self.plan.config.split_k == 1 else step + lax.axis_index(RANK_AXIS) * self.plan.steps

    def weights(self, offset: int) -> tuple[Any, Any]:
        """The operand and the column that the `offset`-th column of weights comes from."""
        problem, weights, column = self.plan.problem, self.refs.w, self.tile.column
        if problem.gating is None or operands.gate_and_up_are_interleaved(problem, weights):
            source, column = operands.weight_source(problem, weights, column, is_up=0)
            return source, column + offset
        strip, within = divmod(offset, 2 * COLUMNS)
        is_up, within = divmod(within, COLUMNS)
        return operands.weight_source(problem, weights, column + (strip * COLUMNS + within), is_up)

    def source(self, block: int) -> Any:
        """The operand behind a block of 64 columns. The blocks of a (gate, up) pair alternate."""
        return self.refs.w[block % len(self.refs.w)]

    def boxes(self, heights: list[int], height_index: Any, slot: Any, step: Any) -> list[tma.Box]:
        plan, config, tile, buffers = self.plan, self.plan.config, self.tile, self.buffers
        boxes, step = [], self.along_k(step)
        for row in range(0, config.tile_n, plan.w_box_rows):
            (source, column), k = self.weights(row), step * buffers.w.shape[1]
            start = (tile.expert, column, k) if plan.problem.transpose_rhs else (tile.expert, k, column)
            target = buffers.w, self.w_row(slot) + row
            boxes.append(
                tma.Box(values_of(source), start, 1, plan.w_box_rows, *target, config.cluster_m, plan.reads_w_once)
            )
        for box in range(plan.x_boxes):
            start = self.first_row, tile.plane, (step * plan.x_boxes + box) * buffers.x.shape[1]
            target = buffers.x, self.x_row(slot, box)
            whole = tma.Box(values_of(self.refs.x), start, 0, heights[-1], *target, config.cluster_n)
            boxes.append(whole._replace(heights=heights, height_index=height_index))
        return boxes
