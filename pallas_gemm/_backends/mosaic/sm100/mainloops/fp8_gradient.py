"""The weight gradient of FP8 factors. A step is one block of an expert's rows, and its scales come with its stage."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.factor_blocks import BlockLoader, BlockScaleLoader
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.tcgen05 import accumulators
from pallas_gemm._backends.mosaic.pipeline.k_ranges import ExpertBlocks
from pallas_gemm._backends.mosaic.sm100.epilogue import Epilogue
from pallas_gemm._backends.mosaic.sm100.loaders import RowLoader, WeightLoader
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Rule, Work
from pallas_gemm._backends.mosaic.sm100.mainloops.blockwise import BlockwiseMainloop
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._core import Arrays, Scalar, ceil_div

type _Totals = list[list[Fragment]]  # Each turn has one.


class Fp8GradientMainloop(BlockwiseMainloop):
    kernel_name = "pallas_gemm_blackwell_fp8_gradient"

    def rules(self) -> Iterator[Rule]:
        yield "swap", not self.config.swap, "False for the gradient of the weights"
        yield from super().rules()

    def loaders(self) -> list[Loader[Any]]:
        factors = BlockLoader(WeightLoader(self, self.w)), BlockLoader(RowLoader(self, self.x))
        return [*factors, BlockScaleLoader(self.own_shape, self.own)]

    def k_ranges(self, refs: Arrays) -> ExpertBlocks:
        return ExpertBlocks(refs.groups)

    def finish(self, work: Work, epilogue: Epilogue, position: jax.Array) -> jax.Array:
        turns = range(ceil_div(epilogue.most_fragments, epilogue.warpgroups))

        def step(index: jax.Array, totals: _Totals) -> _Totals:
            scales = work.pipeline.with_stage(position + index, lambda slot: self._scales(work, epilogue, slot, turns))

            def promote(slot: jax.Array) -> _Totals:
                return [self._promote(epilogue, slot, at, totals[at], *scales[at]) for at in turns]

            return work.pipeline.with_accumulator(position + index, promote)

        zeros = [[accumulators.zeros(self.layout, self.fragment_rows)] for _ in turns]
        totals = plain_loop(work.tile.steps, step, zeros)
        for turn in turns:
            pl.when(turn < epilogue.turns)(functools.partial(epilogue.write, turn, totals[turn].__getitem__))
        return position + work.tile.steps

    def _scales(
        self, work: Work, epilogue: Epilogue, slot: Scalar, turns: range
    ) -> list[tuple[list[Fragment], Fragment]]:
        """Each turn gets those of its columns and those of its rows. Turns with the same rows share theirs."""
        (of_rows, of_columns), rows = BlockScaleLoader.lines(slot), self.fragment_rows
        load = functools.partial(accumulators.row_scales, self.layout, rows, work.stages[2])

        def by_row(top: Scalar) -> Fragment:
            return load(of_rows, jnp.minimum(top, self.own_shape[0] - rows))

        shared = functools.cache(by_row)
        return [
            ([load(of_columns, left, by_column=True)], (shared if isinstance(top, int) else by_row)(top))
            for top, left in map(epilogue.corner, turns)
        ]
