"""The loaders of the SM100 kernel. Each CTA of a pair loads half of both operands."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.gathered import GatheredRows
from pallas_gemm._backends.mosaic.ops import tma, weight_scales
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, Operand
from pallas_gemm._backends.mosaic.ops.tcgen05.scales import STRIP_WORDS
from pallas_gemm._backends.mosaic.sm100.tiling import Tiling
from pallas_gemm._core import Arrays, Ref, Scalar, Tile, quotient
from pallas_gemm._formats.qarray import QArray, values_of


def _multicast(tiling: Tiling, side: Literal["x", "w"], box: tma.Box) -> tma.Box:
    config = tiling.config
    if side == "w":
        return box._replace(multicast=config.cluster_m, rank_step=tiling.cta_group)
    return box._replace(multicast=config.cluster_n, rank_step=tiling.cta_group * config.cluster_m)


class WeightLoader:
    def __init__(self, tiling: Tiling, operand: Operand, prefetches_scales: bool = False) -> None:
        self.tiling, self.operand, self.prefetches_scales = tiling, operand, prefetches_scales
        self.stage, self.box_rows = operand.stage, tiling.w_run if operand.k_major else operand.depth
        self.copies = self.stage.height // self.box_rows

    def start(self, refs: Arrays, tile: Tile) -> None:
        for w, line in self.tiling.weight_runs(refs, tile):
            if self.prefetches_scales and isinstance(w, QArray):
                weight_scales.prefetch(w, tile.expert, line, self.tiling.w_run)

    def boxes(self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        operand, k, boxes = self.operand, step * self.operand.depth, []

        def stored(lines: Any) -> Any:
            return lines if operand.k_major else operands.stored_column(self.tiling.problem, lines)

        lines = stored(self.tiling.w_run)
        for run, (w, line) in enumerate(self.tiling.weight_runs(refs, tile)):
            for minor in range(0, operand.depth if operand.k_major else lines, self.stage.elements):
                across, along = (0, minor) if operand.k_major else (minor, 0)
                start = (line, k + along) if operand.k_major else (k, stored(line) + across)
                row = slot * self.stage.height + operand.locate(run * lines + across, along)[0]
                boxes.append(tma.Box(values_of(w), (tile.expert, *start), 1, self.box_rows, buffer, row))
        return [_multicast(self.tiling, "w", box) for box in boxes]


class RowLoader:
    """Its boxes are no taller than the tile needs."""

    def __init__(self, tiling: Tiling, operand: Operand) -> None:
        self.tiling, self.operand, self.stage = tiling, operand, operand.stage
        self.pieces = tiling.pieces if tiling.config.swap else 1
        self.copies = operand.depth // self.stage.elements * self.pieces

    def start(self, refs: Arrays, tile: Tile) -> None:
        """There is nothing to prepare."""

    def boxes(self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        tiling, operand, schedule, boxes = self.tiling, self.operand, self.tiling.schedule, []
        heights = [height // self.pieces // tiling.cta_group for height in schedule.heights]
        share = quotient(tiling.mma_n_of(tile), tiling.cta_group) if tiling.config.swap else 0
        for piece in range(self.pieces):
            first = tiling.first_row(tile) + (piece * tiling.cta_group + tiling.place_in_pair()) * share
            for k in range(0, operand.depth, self.stage.elements):
                row = slot * self.stage.height + operand.locate(piece * operand.lines // self.pieces, k)[0]
                box = tma.Box(
                    values_of(refs.x), (first, tile.plane, step * operand.depth + k), 0, heights[-1], buffer, row
                )
                boxes.append(box._replace(heights=heights, height_index=schedule.height_index(tile)))
        return [_multicast(tiling, "x", box) for box in boxes]


def row_loader(tiling: Tiling, operand: Operand) -> Loader[Scalar]:
    """That of `x`. Gathered rows lie where `RowLoader` would put them, and are never multicast."""
    if tiling.problem.source_rows is None:
        return RowLoader(tiling, operand)

    def pieces(tile: Tile) -> list[tuple[Scalar, Scalar]]:
        own = tiling.own(tile)
        if not tiling.config.swap:
            return [(own.row, own.rows)]
        share = quotient(tiling.mma_n_of(tile), tiling.cta_group)
        tops = ((piece * tiling.cta_group + tiling.place_in_pair()) * share for piece in range(tiling.pieces))
        return [(own.row + top, jnp.minimum(own.rows - top, share)) for top in tops]

    return GatheredRows(operand.stage, operand.lines, pieces)


@dataclasses.dataclass(frozen=True)
class ScaleLoader:
    """It loads `copies` strips of scales that are `[experts or planes, words along K, lines]`."""

    tiling: Tiling
    side: Literal["x", "w"]
    copies: int
    words: int
    dtype: np.dtype

    @property
    def stage(self) -> tma.Rows:
        return tma.Rows(self.copies * self.words, STRIP_WORDS, self.dtype)

    def _strips(self, refs: Arrays, tile: Tile) -> list[tuple[Any, Scalar]]:
        if self.side == "w":
            return list(self.tiling.weight_runs(refs, tile))
        return [(refs.x, self.tiling.first_row(tile) + strip * LANES) for strip in range(self.copies)]

    def leads(self, refs: Arrays, tile: Tile) -> list[Scalar]:
        """TMA starts a strip at a whole unit, so up to three words of earlier lines come before its first."""
        return [line & (operands.ALIGNMENT_BYTES // 4 - 1) for _, line in self._strips(refs, tile)]

    def start(self, refs: Arrays, tile: Tile) -> None:
        """There is nothing to prepare."""

    def boxes(self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        boxes, leads = [], self.leads(refs, tile)
        for strip, (source, line) in enumerate(self._strips(refs, tile)):
            start = tile.expert if self.side == "w" else tile.plane, step * self.words, line - leads[strip]
            boxes.append(
                tma.Box(source.scales, start, 1, self.words, buffer, (slot * self.copies + strip) * self.words)
            )
        return [_multicast(self.tiling, self.side, box) for box in boxes]
