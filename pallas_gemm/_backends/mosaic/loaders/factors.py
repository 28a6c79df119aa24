"""The loader of a weight gradient's factors, whose stages are rows of one expert."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.loaders import factor_blocks
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.launch import cta_rank
from pallas_gemm._backends.mosaic.pipeline.k_ranges import DEPTH, Cursor, Spans
from pallas_gemm._core import Arrays, Device, Groups, Ref, Scalar, Tile, WeightGradient, ceil_div

BOX_COLUMNS = 64
# On Blackwell a tensor map that overlaps itself can fault if its array is smaller (NVIDIA's notes on driver 595.71.05).
_SMALLEST_OVERLAPPED_BYTES = 128 * 1024


def as_arrays(problem: WeightGradient, left: Any, right: Any, groups: Groups, device: Device) -> Arrays:
    """The inputs of `WeightGradient.as_product`. Spans take the place of groups, since these run along K."""
    if problem.format is not None:
        return factor_blocks.as_arrays(problem, left, right, groups)
    spans = Spans.of(groups, problem.m, problem.experts)

    def prepared(factor: jax.Array) -> jax.Array:
        factor = operands.aligned(factor)
        missing = ceil_div(_SMALLEST_OVERLAPPED_BYTES, factor.shape[1] * factor.dtype.itemsize) - len(factor)
        if device.has_tensor_memory and missing > 0:
            factor = jnp.pad(factor, ((0, missing), (0, 0)))
        return tma.with_short_boxes(factor, spans.ends, spans.rows % DEPTH, DEPTH) if device.simulated else factor

    return Arrays(prepared(left), (prepared(right),), (), (), spans, None)


@dataclasses.dataclass(frozen=True)
class FactorLoader:
    """It loads `columns` columns in square boxes. They are the result's rows for "x", and its columns for "w"."""

    factor: Literal["x", "w"]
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

    def boxes(self, refs: Arrays, tile: Tile, step: Cursor, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        """A short stage is zeros, and then its rows. TMA reads no others, so no NaN in them can reach a sum."""
        source, first = (refs.x, tile.row) if self.factor == "x" else (refs.w[0], tile.column)
        first += (cta_rank() & 1) * self.columns if self.is_paired else 0
        rows, spare = jnp.minimum(step.remaining, DEPTH), len(refs.groups.rows) - step.span
        start, view = tma.short_box(source, step.end - step.remaining, rows, DEPTH, spare)
        return [
            tma.Box(source, (*start, first + at), len(start) - 1, DEPTH, buffer, slot * self.columns + at)._replace(
                multicast=self.multicast, view=view
            )
            for at in range(0, self.columns, BOX_COLUMNS)
        ]
