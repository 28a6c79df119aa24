"""How a skinny config cuts a problem into tiles, whichever mainloop multiplies them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS, SWAPPED, UNSWAPPED, Layout
from pallas_gemm._backends.mosaic.ops.launch import CLUSTER_AXIS
from pallas_gemm._core import Problem, Tile, ceil_div, quotient, round_up
from pallas_gemm._core.checks import common_dtype
from pallas_gemm.configs import SkinnyConfig

_TALLEST = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    config: SkinnyConfig
    interleaved: bool = False  # Gate and up alternate in one array. Checks assume not, which needs no less.

    @property
    def x_dtype(self) -> np.dtype:
        """The type that the kernel takes `x` in, and multiplies in."""
        return common_dtype(self.problem.x_dtype, self.problem.w_dtype)

    @property
    def layout(self) -> Layout:
        """It says which operand is A, the side of m16n8k16 that has 16 lines."""
        return SWAPPED if self.config.swap else UNSWAPPED

    @property
    def mma_rows(self) -> int:
        return self.layout.a_and_b(16, 8)[0]

    @property
    def mma_columns(self) -> int:
        return self.layout.a_and_b(16, 8)[1]

    @property
    def row_tiles(self) -> int:
        return ceil_div(max(self.problem.m, 1), _TALLEST)

    @property
    def tile_m(self) -> int:
        return round_up(ceil_div(max(self.problem.m, 1), self.row_tiles), self.mma_rows)

    @property
    def x_rows(self) -> int:
        """So many are loaded. The instruction's other rows repeat the last of these."""
        return min(self.tile_m, max(self.problem.m, 1))

    @property
    def gate_parts(self) -> int:
        return 2 if self.problem.gating else 1

    @property
    def parts(self) -> int:
        """The runs of consecutive columns of w in a tile."""
        return 1 if self.interleaved else self.gate_parts

    @property
    def part_width(self) -> int:
        return self.config.tile_n // self.parts

    @property
    def out_width(self) -> int:
        return self.config.tile_n // self.gate_parts

    @property
    def strips(self) -> int:
        return ceil_div(self.out_width, COLUMNS)

    @property
    def mma_tiles(self) -> int:
        return self.strips * self.gate_parts

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.problem.out_n, self.out_width)

    @property
    def tiles(self) -> int:
        return self.problem.batch * self.row_tiles * self.column_tiles

    @property
    def steps(self) -> int:
        """Each CTA of a cluster takes so many."""
        return max(ceil_div(self.problem.k, self.config.tile_k * self.config.split_k), 1)

    @property
    def stages(self) -> int:
        return min(self.config.stages, self.steps)

    def own_tile(self) -> Tile:
        """Row tiles are neighbours in the grid, so that their weights are read from memory once."""
        problem, index = self.problem, lax.axis_index(CLUSTER_AXIS)
        strip = quotient(index, self.row_tiles)
        batch = quotient(strip, self.column_tiles) if problem.batch > 1 else 0
        row = (index - strip * self.row_tiles) * self.tile_m
        column = (strip - batch * self.column_tiles) * self.out_width
        rows, end = jnp.minimum(problem.m - row, self.tile_m), jnp.minimum(column + self.out_width, problem.out_n)
        return Tile(batch, batch if problem.experts > 1 else 0, row, rows, 0, column, column, end)
