"""How a config cuts a problem into tiles, and a tile among CTAs, whatever the types of the operands."""

import dataclasses
import functools
from collections.abc import Iterator

import jax.numpy as jnp

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.ops.fragments import Layout
from pallas_gemm._backends.mosaic.ops.launch import cta_rank
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES
from pallas_gemm._backends.mosaic.pipeline.scheduler import schedule_for
from pallas_gemm._core import Arrays, Problem, Ref, Scalar, Schedule, Tile
from pallas_gemm._formats.qarray import QArray
from pallas_gemm.configs import BlackwellConfig

GATED_RUN = 64  # Unless A and B are swapped, gate and up alternate in runs of so many lines.

type Weights = tuple[QArray | Ref, Scalar]  # It is an operand, and a line in it.


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Problem
    config: BlackwellConfig

    @property
    def cta_group(self) -> int:
        return 2 if self.config.pair else 1

    @property
    def cluster_size(self) -> int:
        return self.cta_group * self.config.cluster_m * self.config.cluster_n

    @property
    def parts(self) -> int:
        """Each column of the result has so many lines of weights."""
        return 2 if self.problem.gating else 1

    @functools.cached_property
    def layout(self) -> Layout:
        """It is that of the accumulators as they leave TMEM, where a warp loads its 32 lanes 16 at a time."""
        swap = self.config.swap
        return Layout(32, 8, swap, tiles=(0, 16), columns=LANES if swap else self.config.out_width)

    @property
    def fragment_rows(self) -> int:
        return self.config.out_width if self.config.swap else LANES

    @property
    def mma_tiles(self) -> int:
        """A CTA has so many times 128 lines of A."""
        return self.layout.a_and_b(self.config.tile_m, self.config.tile_n)[0] // self.cta_group // LANES

    @property
    def width(self) -> int:
        """A tile has so many lines of B."""
        return self.layout.a_and_b(self.config.tile_m, self.config.tile_n)[1]

    @property
    def mma_n(self) -> int:
        return self.config.mma_n or min(self.width, 256)

    @property
    def pieces(self) -> int:
        return self.width // self.mma_n

    @property
    def accumulator_columns(self) -> int:
        return self.mma_tiles * self.width

    @property
    def w_run(self) -> int:
        """A CTA holds the weights in runs of so many consecutive lines."""
        return LANES if self.config.swap else GATED_RUN if self.problem.gating else self.mma_n // self.cta_group

    @property
    def own_shape(self) -> tuple[int, int]:
        """One CTA's accumulators have so many rows and columns of the result."""
        down, across = self.layout.a_and_b(self.cta_group, 1)
        return self.config.tile_m // down, self.config.tile_n // self.parts // across

    @functools.cached_property
    def schedule(self) -> Schedule:
        """It deals tiles to CTAs, or to pairs of them."""
        config = self.config
        return schedule_for(self.problem, config, min(config.row_step, config.tile_m) if config.swap else config.tile_m)

    def place_in_pair(self) -> Scalar:
        return cta_rank() & 1 if self.config.pair else 0

    def mma_n_of(self, tile: Tile) -> Scalar:
        """With rows as B, a short tile runs narrow instructions."""
        if not self.config.swap:
            return self.mma_n
        index, n = self.schedule.height_index(tile), jnp.int32(0)
        for at, height in enumerate(self.schedule.heights):
            n = jnp.where(index >= at, height // self.pieces, n)
        return n

    def own(self, tile: Tile) -> Tile:
        """Returns the part of a tile whose accumulators this CTA holds."""
        (rows, columns), place = self.own_shape, self.place_in_pair()
        if self.config.swap:
            return tile._replace(column=tile.column + place * columns)
        return tile._replace(row=tile.row + place * rows, rows=jnp.clip(tile.rows - place * rows, 0, rows))

    def first_row(self, tile: Tile) -> Scalar:
        """Returns that of `own`, among the rows of all batch entries."""
        return tile.batch * self.problem.m + self.own(tile).row

    def weights(self, refs: Arrays, column: Scalar, part: int, lines: int) -> Weights:
        """Finds a run of `lines` lines of gate (or for part 1, up) behind a column of the result."""
        source, line = operands.weight_source(self.problem, refs.w, column, part)
        return source, line + (part * lines if operands.gate_and_up_are_interleaved(self.problem, refs.w) else 0)

    def weight_runs(self, refs: Arrays, tile: Tile) -> Iterator[Weights]:
        """Yields the runs that this CTA loads, in the order of its stage."""
        pieces = 1 if self.config.swap else self.pieces
        share = self.config.tile_n // self.cta_group // pieces // self.parts
        for piece in range(pieces):
            first = tile.column + (piece * self.cta_group + self.place_in_pair()) * share
            for column in range(0, share, self.w_run):
                yield from (self.weights(refs, first + column, part, self.w_run) for part in range(self.parts))
