"""FP8 times FP8 on the tensor cores, whose short sums are scaled and promoted to float32 every 128 terms.

Here x is operand A. A thread then holds two rows of each 64, and needs two scales of x a step; with the operands
swapped it would need one for every second accumulator.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.loaders import fp8_scales
from pallas_gemm._backends.mosaic.loaders.fp8_scales import ScaleLoader
from pallas_gemm._backends.mosaic.ops import accumulators, wgmma
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.fp8_scales import StepScales
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS, UNSWAPPED, Layout
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.wgmma import A_LINES
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CONSUMERS, Mainloop, Stage, Work
from pallas_gemm._core import Arrays, Problem, Ref, ceil_div, round_up
from pallas_gemm.configs import HopperConfig

# Nanoseconds: for a stage, for waiting on 64 rows' partial sums, and for promoting each column of those.
COSTS = {"fp8_stage": 50.0, "fp8_wait": 100.0, "fp8_column": 1.0}

_ACCUMULATORS = 192  # Of a thread's 232 registers.
_WIDE = HopperConfig(tile_m=128, tile_n=256, pingpong=False)
_SHAPES = (
    dataclasses.replace(_WIDE, cluster_m=2),
    _WIDE,
    HopperConfig(tile_m=192, tile_n=128, pingpong=False),
    HopperConfig(tile_m=64),
    HopperConfig(tile_m=128, tile_n=64),
)


class _Coming(NamedTuple):
    """The coming step's scales, and their line in the ring."""

    line: jax.Array | None
    scales: StepScales


class Fp8Mainloop(Mainloop[_Coming]):
    swap_ab = False
    row_multiple = A_LINES
    has_whole_fragments = True

    @staticmethod
    def accepts(problem: Problem) -> bool:
        return operands.multiplies_in_fp8(problem)

    @staticmethod
    def shapes(problem: Problem) -> tuple[HopperConfig, ...]:
        """Instructions of 64 rows leave a pair of CTAs too much to waste at the end of each group."""
        return _SHAPES if problem.groups is None else _SHAPES[1:]

    @staticmethod
    def refined(config: HopperConfig) -> HopperConfig:
        tile_m = round_up(config.tile_m, A_LINES)
        # A fourth stage of the largest tile would take the room that its stores need.
        stages = 3 if tile_m * config.tile_n == 128 * 256 else None
        return dataclasses.replace(config, tile_m=tile_m, row_step=A_LINES if tile_m > A_LINES else 16, stages=stages)

    def stage_nanoseconds(self, rows: int) -> float:
        promoting = COSTS["fp8_wait"] + self.config.tile_n * COSTS["fp8_column"] * (1 + self._scales_each_column)
        return COSTS["fp8_stage"] + ceil_div(rows, A_LINES) * promoting

    @property
    def tallest_possible(self) -> int:
        """The partial sums take 64 rows' worth."""
        return min(2 * _ACCUMULATORS // self.mma_tiles // A_LINES - 1, 3) * A_LINES

    @property
    def has_registers_for_biases(self) -> bool:
        return False  # In this layout a thread has too many columns.

    @property
    def x_dtype(self) -> np.dtype:
        return self.problem.x_dtype

    @property
    def scale_loaders(self) -> list[ScaleLoader]:
        problem, config = self.problem, self.config
        rows = config.tile_m if operands.has_block_scales(problem.x_format) else 0
        columns = config.tile_n if operands.has_block_scales(problem.w_format) else 0
        shapes = fp8_scales.SHAPES if rows or columns else ()
        return [ScaleLoader(problem, rows, columns, self._scales_each_column, self.steps, *shape) for shape in shapes]

    @property
    def _scales_each_column(self) -> bool:
        """It doubles the work of promoting."""
        return operands.has_scales_by_column(self.problem, COLUMNS)

    def layout(self, refs: Arrays) -> Layout:
        return UNSWAPPED

    def scratch(self) -> list[Ref]:
        return [*super().scratch(), accumulators.scratch(CONSUMERS, self.mma_tiles, A_LINES)]

    def _partial(self, twins: list[Ref]) -> Accumulators:
        return Accumulators(twins[1], self.mma_tiles, A_LINES // 2)

    def sums(self, twins: list[Ref]) -> Accumulators:
        return dataclasses.replace(super().sums(twins), first=self._partial(twins).numbers.stop)

    def start(self, work: Work) -> _Coming:
        work.ring.wait_until_full(work.ring.slot(work.position), work.turn)
        coming = _Coming(None, StepScales([], []))
        if work.scales:
            line = work.scales.wait_for_first_line()
            coming = _Coming(line, work.scales.read(line, self.tallest))
        self.sums(work.twins).zero()
        return coming

    def step(self, stage: Stage, carry: _Coming) -> _Coming:
        """The other consumer covers only a short gap between our products, so all else is done while they run."""
        totals, partial, scales = self.sums(stage.work.twins), self._partial(stage.work.twins), carry.scales
        for index, top in enumerate(range(0, stage.rows, A_LINES)):
            w, x = self.w_of(stage), self.x_of(stage)
            wgmma.multiply(partial, UNSWAPPED, x._replace(row=x.row + top), w, A_LINES, accumulate=0)
            if top == 0:
                stage.release_previous()
            factors = wgmma.scale_products(scales.x[index] if scales.x else [], scales.w, self.mma_tiles)
            is_last, of_columns = top + A_LINES >= stage.rows, None
            if self._scales_each_column:  # They stay in their line, which must not be released before they are read.
                assert stage.work.scales and carry.line is not None
                of_columns = stage.work.scales.of_columns(carry.line)
            elif is_last:
                carry = self._following(stage, carry)
            wgmma.promote(totals, top, partial, factors, of_columns)
            if is_last and of_columns:
                carry = self._following(stage, carry)
        return carry

    def _following(self, stage: Stage, coming: _Coming) -> _Coming:
        stage.wait_for_next()
        if stage.work.scales is None or coming.line is None:
            return coming
        line = stage.work.scales.wait_for_line_after(coming.line, stage.step)
        read = stage.work.scales.read(line, stage.rows, is_used=stage.step < self.steps - 1)
        return _Coming(line, read._replace(x=read.x + coming.scales.x[len(read.x) :]))

    def take_steps(self, work: Work, rows: int, state: tuple[_Coming, jax.Array, jax.Array]) -> None:
        """This loop feels every instruction, so it is unrolled. Groups have more heights, and would compile slowly."""
        if self.steps % 2 or self.problem.groups is not None:
            super().take_steps(work, rows, state)
            return
        advance = functools.partial(self.advance, work, rows)
        plain_loop(self.steps // 2, lambda index, state: advance(2 * index + 1, advance(2 * index, state)), state)

    def finish(self, work: Work) -> None:
        """Every step has waited for its own products."""
        if work.scales:
            work.scales.release_last_line()
