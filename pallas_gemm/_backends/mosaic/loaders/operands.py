"""The loaders of a product's `w` and `x`, by TMA."""

import dataclasses
from typing import Any

import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.ops import tma, weight_scales
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._core import Arrays, Problem, Ref, Scalar, Schedule, Tile
from pallas_gemm._formats.qarray import values_of


def weights_behind(problem: Problem, refs: Arrays, tile: Tile, offset: int) -> tuple[Any, Scalar]:
    """The operand and the column behind line `offset` of a stage, where gate and up alternate in runs of 64."""
    if problem.gating is None or operands.gate_and_up_are_interleaved(problem, refs.w):
        source, column = operands.weight_source(problem, refs.w, tile.column, is_up=0)
        return source, column + offset
    strip, within = divmod(offset, 2 * COLUMNS)
    is_up, within = divmod(within, COLUMNS)
    return operands.weight_source(problem, refs.w, tile.column + (strip * COLUMNS + within), is_up)


@dataclasses.dataclass(frozen=True)
class WeightLoader:
    schedule: Schedule
    stage: tma.Rows
    prefetches_scales: bool = False

    @property
    def _box_rows(self) -> int:
        problem = self.schedule.problem
        return self._depth if not problem.transpose_rhs else COLUMNS if problem.gating else self.stage.height

    @property
    def _depth(self) -> int:
        """Along the stored K. A box of `[K, N]` weights has as many lines as columns."""
        return COLUMNS if self.schedule.problem.sums_across_blocks else self.stage.elements

    @property
    def copies(self) -> int:
        return self.stage.height // self._box_rows

    @property
    def _reads_once(self) -> bool:
        """Whether a group most likely fits one tile, so that caching its weights would only evict x."""
        problem, rows = self.schedule.problem, self.schedule.tile_m * self.schedule.cluster_m
        if problem.groups is None:
            return problem.m <= rows and problem.experts == problem.batch
        return problem.groups <= problem.experts and problem.m <= max(rows, problem.groups * rows // 2)

    def start(self, refs: Arrays, tile: Tile) -> None:
        for row in range(0, self.stage.height if self.prefetches_scales else 0, self._box_rows):
            w, column = weights_behind(self.schedule.problem, refs, tile, row)
            weight_scales.prefetch(w, tile.expert, column, self._box_rows)

    def boxes(self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        problem, boxes = self.schedule.problem, []
        for row in range(0, self.stage.height, self._box_rows):
            (source, column), k = weights_behind(problem, refs, tile, row), step * self._depth
            start = (
                tile.expert,
                *((column, k) if problem.transpose_rhs else (k, operands.stored_column(problem, column))),
            )
            box = tma.Box(values_of(source), start, 1, self._box_rows, buffer, slot * self.stage.height + row)
            boxes.append(box._replace(multicast=self.schedule.cluster_m, evict_first=self._reads_once))
        return boxes


@dataclasses.dataclass(frozen=True)
class RowLoader:
    """A stage has `copies` boxes along K, each no taller than the tile needs."""

    schedule: Schedule
    dtype: np.dtype
    copies: int

    @property
    def stage(self) -> tma.Rows:
        return tma.Rows(self.copies * self.schedule.tile_m, tma.ROW_BYTES // self.dtype.itemsize, self.dtype)

    def start(self, refs: Arrays, tile: Tile) -> None:
        """There is nothing to prepare."""

    def boxes(self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        schedule, boxes = self.schedule, []
        heights, height_index = schedule.heights, schedule.height_index(tile)
        for box in range(self.copies):
            start = tile.batch * schedule.problem.m + tile.row, tile.plane, (step * self.copies + box) * buffer.shape[1]
            whole = tma.Box(
                values_of(refs.x), start, 0, heights[-1], buffer, (slot * self.copies + box) * schedule.tile_m
            )
            boxes.append(whole._replace(multicast=schedule.cluster_n, heights=heights, height_index=height_index))
        return boxes
