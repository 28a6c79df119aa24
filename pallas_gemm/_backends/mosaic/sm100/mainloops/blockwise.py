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
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, accumulators
from pallas_gemm._backends.mosaic.sm100.epilogue import Epilogue
from pallas_gemm._backends.mosaic.sm100.loaders import ScaleLoader
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Rule, Work
from pallas_gemm._backends.mosaic.sm100.mainloops.plain import PlainMainloop
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._core import Arrays, Problem, Scalar, ceil_div, quotient
from pallas_gemm._formats import FORMATS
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
        return operands.multiplies_in_fp8(problem)

    @property
    def _scales_each_row(self) -> bool:
        return operands.has_block_scales(self.problem.x_format)

    @property
    def _scales_each_column(self) -> bool:
        return operands.has_scales_by_column(self.problem, _BLOCK)

    def rules(self) -> Iterator[Rule]:
        yield "tile_k", self.depth == _BLOCK, f"None or {_BLOCK} for {self.description}"
        most, field = _MOST_TOTALS // self.mma_tiles, self.layout.a_and_b("tile_m", "tile_n")[1]
        yield field, self.width <= most, f"at most {most}, for the totals of {self.description} to fit the registers"

    @property
    def _scale_loader(self) -> ScaleLoader:
        return ScaleLoader(self, "x", ceil_div(self.own_shape[0], LANES), 1, np.dtype(np.float32))

    def loaders(self) -> list[Loader[Any]]:
        return [*super().loaders(), self._scale_loader] if self._scales_each_row else super().loaders()

    def prepared(self, arrays: Arrays) -> Arrays:
        arrays = super().prepared(arrays)
        if self._scales_each_column:
            arrays = arrays._replace(w=tuple(map(_with_scales_by_row, arrays.w)))
        if not self._scales_each_row:
            return arrays
        scales = operands.with_gathered_scales(arrays.x, arrays.rows).scales
        return arrays._replace(x=with_leaves(arrays.x, scales=operands.aligned(scales.transpose(1, 2, 0))))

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

        def ahead(step: Scalar) -> list[_ByPart]:
            """Loading a step ahead hides a miss, but a scale for each column would take too many registers."""
            return [] if self._scales_each_column else load_w_scales(step)

        def step(index: jax.Array, carry: _Carry) -> _Carry:
            totals, w_scales, following = carry[0], carry[1] or load_w_scales(index), ahead(index + 1)
            x_scales = work.pipeline.with_stage(
                position + index, lambda slot: self._x_scales(work, epilogue, slot, turns)
            )

            def promote(slot: jax.Array) -> list[_ByPart]:
                return [self._promote(epilogue, slot, at, totals[at], w_scales[at], x_scales[at]) for at in turns]

            return work.pipeline.with_accumulator(position + index, promote), following

        zeros = [[accumulators.zeros(self.layout, self.fragment_rows)] * self.parts for _ in turns]
        totals, _ = plain_loop(self.steps, step, (zeros, ahead(0)))
        for turn in turns:
            pl.when(turn < epilogue.turns)(functools.partial(epilogue.write, turn, totals[turn].__getitem__))
        return position + self.steps

    def _w_scale(self, epilogue: Epilogue, step: Scalar, turn: int, part: int) -> jax.Array:
        """A fragment's lines of weights share one scale, or else get a fragment of them."""
        w, line = self.weights(epilogue.refs, epilogue.own.column + epilogue.corner(turn)[1], part, self.layout.columns)
        if not (isinstance(w, QArray) and operands.has_block_scales(self.problem.w_format)):
            return jnp.float32(1)
        if self._scales_each_column:
            start = epilogue.own.expert, step, line
            return fragments.load(self.layout, self.fragment_rows, w.scales, start, row_step=0, transposed=True)
        _, rows, count = w.scales.shape
        return w.scales[
            epilogue.own.expert, jnp.minimum(quotient(line, _BLOCK), rows - 1), jnp.minimum(step, count - 1)
        ]

    def _x_scales(self, work: Work, epilogue: Epilogue, slot: jax.Array, turns: range) -> list[Fragment | None]:
        """Returns a fragment of its rows' scales for each turn. Turns with the same rows share one."""
        if not self._scales_each_row:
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


def _with_scales_by_row(w: QArray) -> QArray:
    return with_leaves(w, scales=jnp.repeat(w.scales, FORMATS[w.format].block_rows, axis=1))
