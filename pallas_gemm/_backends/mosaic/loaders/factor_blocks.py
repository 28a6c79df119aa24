"""The loaders of a weight gradient's FP8 factors, whose stages are blocks of one expert."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.pipeline.k_ranges import BlockRanges
from pallas_gemm._core import Arrays, Groups, Ref, Scalar, Tile, WeightGradient, round_up
from pallas_gemm._formats.qarray import QArray, with_leaves


def as_arrays(problem: WeightGradient, left: QArray, right: QArray, groups: Groups) -> Arrays:
    """The inputs of `WeightGradient.as_product`. The blocks lie like the entries of a batch."""
    x, w = (with_leaves(each, scales=operands.aligned(each.scales[..., 0])) for each in (left, right))
    x = with_leaves(x, values=x.values.reshape(-1, 1, x.values.shape[-1]))
    return Arrays(x, (w,), (), (), BlockRanges.of(groups, problem.m, problem.experts), None)


@dataclasses.dataclass(frozen=True)
class BlockLoader:
    """It has a product's loader take each step from another entry of the batch."""

    loader: Loader[Scalar]

    @property
    def stage(self) -> tma.Rows:
        return self.loader.stage

    @property
    def copies(self) -> int:
        return self.loader.copies

    def start(self, refs: Arrays, tile: Tile) -> None:
        """There is nothing to prepare."""

    def boxes(self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        return self.loader.boxes(refs, tile._replace(batch=step, expert=step), 0, buffer, slot)


@dataclasses.dataclass(frozen=True)
class BlockScaleLoader:
    """A stage has two lines of float32: the scales of the CTA's rows of the result, and those of its columns."""

    shape: tuple[int, int]  # Of a CTA's part of a tile.
    own: Callable[[Tile], Tile] = lambda tile: tile

    @property
    def stage(self) -> tma.Rows:
        return tma.Rows(2, round_up(max(self.shape), 128), np.dtype(jnp.float32))

    @property
    def copies(self) -> int:
        return 2

    @staticmethod
    def lines(slot: Scalar) -> tuple[Scalar, Scalar]:
        return 2 * slot, 2 * slot + 1

    def start(self, refs: Arrays, tile: Tile) -> None:
        """There is nothing to prepare."""

    def boxes(self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        own = self.own(tile)
        places = zip((refs.x, refs.w[0]), (own.row, own.column), self.lines(slot), strict=True)
        return [tma.Box(factor.scales, (step, first), 0, 1, buffer, line) for factor, first, line in places]
