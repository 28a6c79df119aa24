"""Blockwise FP8: each stage has its own accumulator, which the epilogue warps scale and add to totals in registers."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, accumulators
from pallas_gemm._backends.mosaic.sm100.epilogue import Epilogue
from pallas_gemm._backends.mosaic.sm100.loaders import ScaleLoader
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Rule, Work
from pallas_gemm._backends.mosaic.sm100.mainloops.plain import PlainMainloop
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._core.problem import Arrays, Problem
from pallas_gemm._core.schedule import ceil_div, quotient
from pallas_gemm._core.types import Scalar
from pallas_gemm._formats.qarray import QArray, with_leaves

_BLOCK = 128  # So many elements of K share a scale, and so many lines of weights.
_MOST_TOTALS = 256  # Two warpgroups hold so many columns of accumulators in registers.

type _ByPart = list[jax.Array]  # It has gate and up, or one entry.
type _Carry = tuple[list[_ByPart], list[_ByPart]]  # Each turn has totals, and the coming scales of its weights.


class BlockwiseMainloop(PlainMainloop):
    description = "blockwise FP8"
    widest_fragment = 32
    stage_readers = 2
    helper_registers = 40
    useful_accumulators = 4
    depth_step = _BLOCK

    @staticmethod
    def accepts(problem: Problem) -> bool:
        x_format, w_format = problem.x_format, problem.w_format
        x_suits = problem.x_dtype.itemsize == 1 and (x_format is None or x_format.block_k == _BLOCK)
        # No fragment may lie across two blocks of scales.
        starts = [start for _, start, _ in problem.planes] + [problem.out_n] * (problem.gating == "halves")
        w_suits = w_format is None or (w_format.block_rows > 1 and all(start % _BLOCK == 0 for start in starts))
        return x_suits and w_suits and problem.w_dtype.itemsize == 1 and problem.transpose_rhs

    def rules(self) -> Iterator[Rule]:
        yield "tile_k", self.depth == _BLOCK, f"None or {_BLOCK} for {self.description}"
        most, field = _MOST_TOTALS // self.mma_tiles, self.layout.a_and_b("tile_m", "tile_n")[1]
        yield field, self.width <= most, f"at most {most}, for the totals of {self.description} to fit the registers"

    @property
    def _scale_loader(self) -> ScaleLoader:
        return ScaleLoader(self, "x", ceil_div(self.own_shape[0], LANES), 1, np.dtype(np.float32))

    def loaders(self) -> list[Loader[Any]]:
        return [*super().loaders(), self._scale_loader] if self.problem.x_format else super().loaders()

    def prepared(self, arrays: Arrays) -> Arrays:
        arrays = super().prepared(arrays)
        if not isinstance(arrays.x, QArray):
            return arrays
        return arrays._replace(x=with_leaves(arrays.x, scales=operands.aligned(arrays.x.scales.transpose(1, 2, 0))))

    def stage_cycles(self, width: int) -> float:
        """With rows as B each column of an accumulator has its own scale, which slows the promotion."""
        return super().stage_cycles(width) * (1.2 if self.config.swap else 1)

    def tile_cycles(self, of_stages: float, of_epilogue: float, accumulators: int) -> float:
        return of_stages + of_epilogue

    def place_in_accumulator(self, step: jax.Array, steps: Scalar) -> tuple[Scalar, Scalar]:
        return 0, True

    def finish(self, work: Work, epilogue: Epilogue, position: jax.Array) -> jax.Array:
        turns, parts = range(ceil_div(epilogue.most_fragments, epilogue.warpgroups)), range(self.parts)

        def load_w_scales(step: Scalar) -> list[_ByPart]:
            return [[self._w_scale(epilogue, step, turn, part) for part in parts] for turn in turns]

        def step(index: jax.Array, carry: _Carry) -> _Carry:
            (totals, w_scales), following = carry, load_w_scales(index + 1)  # A step ahead, to hide a miss.
            x_scales = work.pipeline.with_stage(
                position + index, lambda slot: self._x_scales(work, epilogue, slot, turns)
            )

            def promote(slot: jax.Array) -> list[_ByPart]:
                return [self._promote(epilogue, slot, at, totals[at], w_scales[at], x_scales[at]) for at in turns]

            return work.pipeline.with_accumulator(position + index, promote), following

        zeros = [[accumulators.zeros(self.layout, self.fragment_rows)] * self.parts for _ in turns]
        totals, _ = plain_loop(self.steps, step, (zeros, load_w_scales(0)))
        for turn in turns:
            pl.when(turn < epilogue.turns)(functools.partial(epilogue.write, turn, totals[turn].__getitem__))
        return position + self.steps

    def _w_scale(self, epilogue: Epilogue, step: Scalar, turn: int, part: int) -> jax.Array:
        """A fragment's lines of weights share one scale."""
        w, line = self.weights(epilogue.refs, epilogue.own.column + epilogue.corner(turn)[1], part, self.layout.columns)
        if not isinstance(w, QArray):
            return jnp.float32(1)
        _, rows, count = w.scales.shape
        return w.scales[
            epilogue.own.expert, jnp.minimum(quotient(line, _BLOCK), rows - 1), jnp.minimum(step, count - 1)
        ]

    def _x_scales(self, work: Work, epilogue: Epilogue, slot: jax.Array, turns: range) -> list[Fragment | None]:
        """Returns a fragment of its rows' scales for each turn. Turns with the same rows share one."""
        if self.problem.x_format is None:
            return [None for _ in turns]
        loader, rows = self._scale_loader, self.fragment_rows

        def load(top: Scalar) -> Fragment:
            top = jnp.minimum(top, self.own_shape[0] - rows)
            strip = quotient(top, LANES)
            first = loader.leads(work.refs, work.tile)[0] + top - strip * LANES
            return accumulators.row_scales(self.layout, rows, work.stages[2], slot * loader.copies + strip, first)

        shared, tops = functools.cache(load), [epilogue.corner(turn)[0] for turn in turns]
        return [(shared if isinstance(top, int) else load)(top) for top in tops]

    def _promote(
        self, epilogue: Epilogue, slot: Scalar, turn: int, totals: _ByPart, scales: _ByPart, by_row: Fragment | None
    ) -> _ByPart:
        def add() -> _ByPart:
            partials = (epilogue.read(slot, turn, part) for part in range(self.parts))
            return [
                accumulators.promote(self.layout, total, partial, scale.astype(jnp.float32), by_row)
                for total, partial, scale in zip(totals, partials, scales, strict=True)
            ]

        if not self.config.swap and (turn + 1) * epilogue.warpgroups <= epilogue.most_fragments:
            return add()  # Sums of rows that are not there do no harm, and branches would slow all others.
        return lax.cond(turn < epilogue.turns, add, lambda: totals)
