"""The factors of a weight gradient in FP8, where each 128 rows of a column share a scale.

Blocks restart with each group, so that no scale depends on another group's rows. A quantized factor is a `QArray` of
`[blocks, columns, 128]`, with each expert's blocks side by side: FP8 tensor cores read only along the sum.
"""

from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._core.grouping import Groups
from pallas_gemm._core.schedule import ceil_div
from pallas_gemm._core.spans import by_expert, interval_of
from pallas_gemm._core.weight_gradient import BLOCK_ROWS, FACTOR_FORMAT, Gathered, WeightGradient, rows_of
from pallas_gemm._formats import codec
from pallas_gemm._formats.qarray import QArray

_EXPONENT = 0x7F800000
_HEADROOM = 64  # 448 times a scale below twice this stays within float16.


def encode(columns: jax.Array) -> QArray:
    return codec.encode(columns, None, FACTOR_FORMAT, FACTOR_FORMAT.default_rounding)


class Blocks(NamedTuple):
    """Which rows each block has. At least the last block has none."""

    rows: jax.Array  # [blocks, 128]
    is_live: jax.Array  # Zeros take the place of the other rows.
    bounds: jax.Array  # Expert `e` has the blocks from `bounds[e]` to `bounds[e + 1]`.

    @classmethod
    def of(cls, problem: WeightGradient, groups: Groups) -> Self:
        ends, counts, bounds = by_expert(groups, problem.m, problem.experts)
        through = jnp.cumsum(ceil_div(counts, BLOCK_ROWS), dtype=jnp.int32)
        before, block = jnp.pad(through, (1, 0)), jnp.arange(problem.blocks, dtype=jnp.int32)
        span = interval_of(block, through)
        first = ends[span] - counts[span] + (block - before[span]) * BLOCK_ROWS
        rows = first[:, None] + jnp.arange(BLOCK_ROWS, dtype=jnp.int32)[None]
        return cls(rows, rows < ends[span][:, None], before if bounds is None else before[bounds])

    @property
    def groups(self) -> Groups:
        """Those of the blocks' rows, one for each expert."""
        return Groups(None, self.bounds * BLOCK_ROWS, None, None)

    def in_source(self, factor: jax.Array | Gathered) -> tuple[jax.Array, jax.Array]:
        """The array that holds a factor, and the rows of it that each block has, or -1."""
        source, rows = factor, self.rows
        if isinstance(factor, Gathered):
            source, rows = factor.source, jnp.clip(rows_of(factor.rows, rows), 0, len(factor.source) - 1)
        return cast(jax.Array, source), jnp.where(self.is_live, rows, -1)

    def _of(self, factor: jax.Array | Gathered) -> jax.Array:
        return jnp.where(self.is_live[..., None], rows_of(factor, self.rows), 0)

    def quantized(self, factor: jax.Array | Gathered) -> QArray:
        return encode(self._of(factor).mT)

    def rounded(self, factor: jax.Array | Gathered, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        """Returns what `quantized` holds as plain rows, and `[experts, columns]` powers of two.

        Those have been taken out of the rows, so that they fit float16.
        """
        values, scales = codec.rounded_to_fp8(self._of(factor), 1, FACTOR_FORMAT)
        expert = interval_of(jnp.arange(len(self.rows), dtype=jnp.int32), self.bounds[1:])
        exponents = lax.bitcast_convert_type(scales, jnp.int32) & _EXPONENT
        largest = jax.ops.segment_max(exponents, expert, len(self.bounds) - 1, indices_are_sorted=True)
        largest = jnp.maximum(largest, 0)  # An expert without blocks has the least integer.
        units = lax.bitcast_convert_type(largest, jnp.float32)
        rows = values * (scales / units[expert] * _HEADROOM)
        return rows.astype(dtype).reshape(-1, rows.shape[-1]), units[:, 0]


def rescaled(sums: jax.Array, left_units: jax.Array, right_units: jax.Array) -> jax.Array:
    """Puts back what `Blocks.rounded` took out of the two factors."""
    return sums.astype(jnp.float32) / _HEADROOM**2 * (left_units[:, :, None] * right_units[:, None, :])
