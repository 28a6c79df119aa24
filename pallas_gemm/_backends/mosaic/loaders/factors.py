"""The loaders of a weight gradient's factors, whose stages are rows of one expert."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.loaders import factor_blocks
from pallas_gemm._backends.mosaic.loaders.gathered import Gatherer, Warp
from pallas_gemm._backends.mosaic.ops import gather, tma
from pallas_gemm._backends.mosaic.ops.launch import cta_rank
from pallas_gemm._backends.mosaic.pipeline.k_ranges import DEPTH, Cursor, Spans
from pallas_gemm._core import Arrays, Device, Groups, Ref, Scalar, Tile, WeightGradient, ceil_div
from pallas_gemm._core.weight_gradient import Gathered, rows_of

BOX_COLUMNS = 64
# On Blackwell a tensor map that overlaps itself can fault if its array is smaller (NVIDIA's notes on driver 595.71.05).
_SMALLEST_OVERLAPPED_BYTES = 128 * 1024

type Side = Literal["x", "w"]  # The left factor stands for `x`, and the right one for `w`.


def as_arrays(problem: WeightGradient, left: Any, right: Any, groups: Groups, device: Device) -> Arrays:
    """The inputs of `WeightGradient.as_product`. Spans take the place of groups, since these run along K."""
    if problem.format is not None:
        return factor_blocks.as_arrays(problem, left, right, groups)
    spans = Spans.of(groups, problem.m, problem.experts)

    def by_tma(factor: jax.Array | Gathered) -> jax.Array:
        factor = operands.aligned(rows_of(*factor) if isinstance(factor, Gathered) else factor)
        missing = ceil_div(_SMALLEST_OVERLAPPED_BYTES, factor.shape[1] * factor.dtype.itemsize) - len(factor)
        if device.has_tensor_memory and missing > 0:
            factor = jnp.pad(factor, ((0, missing), (0, 0)))
        return tma.with_short_boxes(factor, spans.ends, spans.rows % DEPTH, DEPTH) if device.simulated else factor

    factors, side, rows = {"x": left, "w": right}, gathered_side(problem), None
    prepared = {name: by_tma(factor) for name, factor in factors.items() if name != side}
    if side is not None:
        prepared[side], rows = operands.aligned(factors[side].source)[:, None], factors[side].rows
    return Arrays(prepared["x"], (prepared["w"],), (), (), spans, None, rows)


def gathered_side(problem: WeightGradient) -> Side | None:
    """One factor always comes by TMA. If both are to be gathered, the narrower is copied."""
    of_left, of_right = problem.gathers
    return "x" if of_left and (not of_right or problem.p >= problem.q) else "w" if of_right else None


@dataclasses.dataclass(frozen=True)
class FactorLoader:
    """It loads `columns` columns in square boxes. They are the result's rows for "x", and its columns for "w"."""

    factor: Side
    columns: int
    dtype: np.dtype
    multicast: int = 1
    is_paired: bool = False  # Two CTAs then have the same tile, and each loads its own `columns` of it.

    @property
    def stage(self) -> tma.Rows:
        return tma.Rows(self.columns, BOX_COLUMNS, self.dtype)

    @property
    def copies(self) -> int:
        return self.columns // BOX_COLUMNS

    def start(self, refs: Arrays, tile: Tile) -> None:
        """There is nothing to prepare."""

    def place(self, refs: Arrays, tile: Tile) -> tuple[Ref, Scalar]:
        """The factor, and the first of this CTA's columns in it."""
        source, first = (refs.x, tile.row) if self.factor == "x" else (refs.w[0], tile.column)
        return source, first + ((cta_rank() & 1) * self.columns if self.is_paired else 0)

    def gathering(self, side: Side | None) -> "FactorLoader | GatheredFactor":
        return GatheredFactor(self) if side == self.factor else self

    def boxes(self, refs: Arrays, tile: Tile, step: Cursor, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        """A short stage is zeros, and then its rows. TMA reads no others, so no NaN in them can reach a sum."""
        source, first = self.place(refs, tile)
        rows, spare = jnp.minimum(step.remaining, DEPTH), len(refs.groups.rows) - step.span
        start, view = tma.short_box(source, step.end - step.remaining, rows, DEPTH, spare)
        return [
            tma.Box(source, (*start, first + at), len(start) - 1, DEPTH, buffer, slot * self.columns + at)._replace(
                multicast=self.multicast, view=view
            )
            for at in range(0, self.columns, BOX_COLUMNS)
        ]


@dataclasses.dataclass(frozen=True)
class GatheredFactor(Gatherer[Cursor]):
    """It fills a stage as `boxed` would, with the rows that `Arrays.rows` names. It never multicasts."""

    boxed: FactorLoader

    @property
    def stage(self) -> tma.Rows:
        return self.boxed.stage

    def hold(self, refs: Arrays, tile: Tile, warp: Warp) -> None:
        """Each step has other rows."""

    def gather(self, refs: Arrays, tile: Tile, step: Cursor, buffer: Ref, slot: Scalar, warp: Warp, held: None) -> None:
        (source, column), columns = self.boxed.place(refs, tile), self.boxed.columns
        share = gather.Share(DEPTH, gather.lines_at_once(self.stage), *warp)
        zeros = jnp.maximum(DEPTH - step.remaining, 0)
        first = step.end - step.remaining - zeros
        indices = share.hold(refs.rows, first, DEPTH, len(source), start=zeros)
        if share.tops:
            gather.prefetch(refs.rows, first + DEPTH)
        boxes = gather.Boxes(column, slot * columns, columns // BOX_COLUMNS, DEPTH)
        gather.copy(source, 0, share, indices, buffer, boxes, end=None)
