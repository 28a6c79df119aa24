"""What follows from a Blackwell config for a problem."""

import dataclasses
import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.mosaic.sm100.shapes import LANES, Products, Rings, Side
from pallas_gemm._core.checks import common_dtype
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import Schedule, ceil_div, round_up
from pallas_gemm.configs import BlackwellConfig

SHARED_BYTES = 227 * 1024
TENSOR_COLUMNS = 512
STRIP_WORDS = LANES + 32  # A strip has scales for 128 lines. It starts on a whole unit, and fills whole cache lines.
ATOM_BYTES = 4 * LANES
GATED_RUN = 64  # Without the swap, gate and up alternate in runs of so many lines.
MOST_STAGES = 16
_BOOKKEEPING_BYTES = 2 * 1024  # The queue of tiles, and the barriers.
_ALIGNMENT = 1024  # Of each buffer.
_ROW_BYTES = 128

type Mainloop = Literal["plain", "blockwise", "block_scaled", "decoding"]

_WARPGROUPS = {"plain": (2, 0), "blockwise": (2, 0), "block_scaled": (2, 1), "decoding": (1, 2)}  # Finishers, feeders.


def mainloop_for(problem: Problem) -> Mainloop:
    if problem.w_dtype.itemsize > 1:
        # TMA cannot make the swizzle that the tensor core wants for transposed TensorFloat-32.
        return "decoding" if problem.w_dtype == jnp.float32 and not problem.transpose_rhs else "plain"
    x_format, w_format = problem.x_format, problem.w_format
    if problem.x_dtype.itemsize > 1 or not problem.transpose_rhs:
        return "decoding"
    if x_format is None and w_format is None:
        return "plain"
    if x_format == w_format and x_format is not None and x_format.scale_dtype is not None:
        return "block_scaled"
    # No fragment may lie across two blocks of scales.
    starts = [start for _, start, _ in problem.planes] + [problem.out_n] * (problem.gating == "halves")
    w_suits = w_format is None or (w_format.block_rows > 1 and all(start % LANES == 0 for start in starts))
    return "blockwise" if w_suits and (x_format is None or x_format.block_k == _ROW_BYTES) else "decoding"


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    config: BlackwellConfig

    @functools.cached_property
    def mainloop(self) -> Mainloop:
        return mainloop_for(self.problem)

    @property
    def ctas(self) -> int:
        return 2 if self.config.pair else 1

    @property
    def cluster_size(self) -> int:
        return self.ctas * self.config.cluster_m * self.config.cluster_n

    @property
    def parts(self) -> int:
        """Lines of weights for each column of the result."""
        return 2 if self.problem.gating else 1

    @property
    def x_dtype(self) -> np.dtype:
        """In the kernel."""
        problem = self.problem
        keeps_bytes = self.mainloop != "decoding" and problem.w_dtype.itemsize == 1
        return problem.x_dtype if keeps_bytes else common_dtype(problem.x_dtype, problem.w_dtype)

    @property
    def x_bits(self) -> int:
        return self.w_bits if self.mainloop == "block_scaled" else 8 * self.x_dtype.itemsize

    @property
    def w_bits(self) -> int:
        return self.problem.w_format.bits if self.problem.w_format else 8 * self.problem.w_dtype.itemsize

    @property
    def tile_k(self) -> int:
        """By default a row of weights is 128 bytes, or 64 where x would otherwise fill the stage."""
        is_short = self.w_bits < self.x_bits and self.config.tile_m > 64
        return self.config.tile_k or 8 * _ROW_BYTES // self.w_bits // (2 if is_short else 1)

    @property
    def steps(self) -> int:
        return max(ceil_div(self.problem.k, self.tile_k), 1)

    @property
    def width(self) -> int:
        """The tile's flexible side."""
        return self.config.tile_m if self.config.swap else self.config.tile_n

    @property
    def mma_n(self) -> int:
        return self.config.mma_n or min(self.width, 256)

    @property
    def w_run(self) -> int:
        """Consecutive lines of weights that a block holds."""
        return LANES if self.config.swap else GATED_RUN if self.problem.gating else self.mma_n // self.ctas

    def minor_bytes(self, field: str) -> int:
        """The bytes that a swizzle must divide."""
        if field == "out_swizzle":
            rows, columns = self.fragment
            return (rows if self.problem.transpose_out else columns) * self.problem.out_dtype.itemsize
        if field == "w_swizzle" and not self.problem.transpose_rhs:
            return self.w_run * self.problem.w_dtype.itemsize
        return self.tile_k * (self.x_bits if field == "x_swizzle" else self.w_bits) // 8

    def swizzle(self, field: str) -> int:
        minor = self.minor_bytes(field)
        return getattr(self.config, field) or min(minor & -minor, _ROW_BYTES)

    @functools.cached_property
    def x(self) -> Side:
        depth = self.tile_k * self.x_bits // 8 // self.x_dtype.itemsize
        return Side(self.config.tile_m // self.ctas, depth, self.x_dtype, self.swizzle("x_swizzle"))

    @functools.cached_property
    def w(self) -> Side:
        dtype, lines = self.problem.w_dtype, self.config.tile_n // self.ctas
        depth = self.tile_k * self.w_bits // 8 // dtype.itemsize
        return Side(lines, depth, dtype, self.swizzle("w_swizzle"), self.problem.transpose_rhs)

    @functools.cached_property
    def products(self) -> Products:
        left, right = (self.w, self.x) if self.config.swap else (self.x, self.w)
        scaled = self.problem.w_format if self.mainloop == "block_scaled" else None
        return Products(left, right, self.ctas, self.width // self.mma_n, self.mainloop == "decoding", scaled)

    @property
    def fragment(self) -> tuple[int, int]:
        """The rows and columns of an output tile."""
        return (self.config.out_width, LANES) if self.config.swap else (LANES, self.config.out_width)

    @property
    def own_rows(self) -> int:
        """Of the result, in one block's sums."""
        return self.config.tile_m // (1 if self.config.swap else self.ctas)

    @property
    def own_columns(self) -> int:
        return self.config.tile_n // self.parts // (self.ctas if self.config.swap else 1)

    @property
    def words(self) -> int:
        """Of scales in a stage, for one line."""
        return self.products.words or 1

    @property
    def x_strips(self) -> int:
        is_staged = self.problem.x_format is not None and self.mainloop in ("blockwise", "block_scaled")
        return ceil_div(self.own_rows, LANES) if is_staged else 0

    @property
    def w_strips(self) -> int:
        return self.products.blocks if self.mainloop == "block_scaled" else 0

    @property
    def fed_slots(self) -> int:
        """Three let a feeder work a whole stage ahead. Decoded weights settle for two beside two accumulators."""
        if self.mainloop == "decoding":
            room = TENSOR_COLUMNS - (self.config.accumulator_stages or 2) * self.products.sum_columns
            return min(max(room // self.products.fed_columns(1), 2), 4)
        return 3 if self.mainloop == "block_scaled" else 0

    @property
    def most_accumulator_stages(self) -> int:
        room = TENSOR_COLUMNS - round_up(self.products.fed_columns(self.fed_slots), 8)
        return min(room // self.products.sum_columns, MOST_STAGES)

    @property
    def stage_bytes(self) -> int:
        return self.x.bytes + self.w.bytes + (self.x_strips + self.w_strips) * self.words * STRIP_WORDS * 4

    def shared_bytes(self, stages: int) -> int:
        out_tile = LANES * self.config.out_width * self.problem.out_dtype.itemsize
        buffers = [
            stages * self.x.bytes,
            stages * self.w.bytes,
            *(stages * strips * self.words * STRIP_WORDS * 4 for strips in (self.x_strips, self.w_strips)),
            self.fed_slots * len(self.products.atom_columns) * ATOM_BYTES,
            _WARPGROUPS[self.mainloop][0] * self.config.out_stages * out_tile,
        ]
        return _BOOKKEEPING_BYTES + sum(round_up(size, _ALIGNMENT) for size in buffers)

    @functools.cached_property
    def most_stages(self) -> int:
        return sum(self.shared_bytes(stages) <= SHARED_BYTES for stages in range(1, MOST_STAGES + 1))

    @functools.cached_property
    def rings(self) -> Rings:
        config, promotes = self.config, self.mainloop == "blockwise"
        finishers, feeders = _WARPGROUPS[self.mainloop]
        return Rings(
            # A ring of many short tiles only delays the first of them.
            stages=config.stages or min(self.most_stages, max(2 * self.steps, 4)),
            accumulators=config.accumulator_stages or min(self.most_accumulator_stages, 4 if promotes else 2),
            fed=self.fed_slots,
            finishers=finishers,
            feeders=feeders,
            promotes=promotes,
            ctas=self.ctas,
            cluster_size=self.cluster_size,
        )

    def schedule(self, fills: bool) -> Schedule:
        """It deals tiles to blocks, or to pairs of them."""
        config, problem = self.config, self.problem
        return Schedule(
            problem=problem,
            tile_m=config.tile_m,
            tile_n=config.tile_n // self.parts,
            row_step=min(config.row_step, config.tile_m) if config.swap else config.tile_m,
            column_alignment=1 if problem.transpose_rhs else 16 // problem.w_dtype.itemsize,
            cluster_m=config.cluster_m,
            cluster_n=config.cluster_n,
            panel_m=min(config.panel_m, ceil_div(max(problem.m, 1), config.tile_m)),
            sort_groups=config.sort_groups,
            fills=fills,
        )
