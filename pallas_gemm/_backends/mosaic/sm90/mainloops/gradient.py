"""The weight gradient: a batched product with an entry for each expert, whose K is that expert's rows.

The left factor stands for `x` and the right one for `w`, and wgmma transposes both.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.factors import BOX_COLUMNS, FactorLoader, Side
from pallas_gemm._backends.mosaic.ops import wgmma
from pallas_gemm._backends.mosaic.ops.fragments import SWAPPED
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.wgmma import SLICES
from pallas_gemm._backends.mosaic.pipeline.k_ranges import ExpertRows
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Stage, Work
from pallas_gemm._backends.mosaic.sm90.mainloops.plain import PlainMainloop
from pallas_gemm._core import Arrays, Problem, round_up
from pallas_gemm.configs import HopperConfig

_ROWS_FOR_A_CLUSTER = 384  # With fewer, storing the result takes the time, and multicast gains nothing.


@dataclasses.dataclass(frozen=True)
class GradientMainloop(PlainMainloop):
    gathered: Side | None = None

    kernel_name = "pallas_gemm_hopper_gradient"

    @staticmethod
    def shapes(problem: Problem) -> tuple[HopperConfig, ...]:
        """An expert's rows are few, so the consumers take turns and hide each other's stores."""
        shapes = [HopperConfig(tile_m=192, tile_n=128), HopperConfig(tile_m=128, tile_n=64)]
        if problem.k >= _ROWS_FOR_A_CLUSTER:
            shapes.append(HopperConfig(tile_m=192, tile_n=128, cluster_n=2))
        if problem.experts == 1:  # Among uneven experts, tiles this large end unevenly.
            shapes.append(HopperConfig(tile_m=256, tile_n=128, cluster_n=2, pingpong=False))
        rows = round_up(problem.m, BOX_COLUMNS)
        return tuple(dataclasses.replace(each, tile_m=min(each.tile_m, rows), row_step=BOX_COLUMNS) for each in shapes)

    @property
    def loaders(self) -> tuple[Loader[Any], ...]:
        config, dtype = self.config, self.problem.w_dtype
        w = FactorLoader("w", config.tile_n, dtype, config.cluster_m)
        x = FactorLoader("x", config.tile_m, dtype, config.cluster_n)
        return w.gathering(self.gathered), x.gathering(self.gathered)

    def k_ranges(self, refs: Arrays) -> ExpertRows:
        return ExpertRows(refs.groups)

    def step(self, stage: Stage, carry: None, slices: int = SLICES) -> None:
        stage.wait()
        x, w = self.x_of(stage)._replace(is_k_major=False), self.w_of(stage)
        wgmma.multiply(self.sums(stage.work.twins), SWAPPED, x, w, stage.rows, stage.step, slices)
        wgmma.wait(pending=1)
        stage.release_previous()

    def take_steps(self, work: Work, rows: int, state: tuple[None, jax.Array, jax.Array]) -> None:
        """The last stage runs only the instructions that have rows, so a mean group wastes 8 rows and not 32."""
        last, last_slice = work.tile.steps - 1, self.k_ranges(work.refs).slices(work.tile) - 1
        _, previous_slot, slot = plain_loop(last, functools.partial(self.advance, work, rows), state)

        def end(slices: int) -> None:
            self.step(Stage(work, last, slot, previous_slot, rows), None, slices)
            wgmma.wait(pending=0)  # Where branches meet with products running, ptxas waits after every wgmma.

        lax.switch(last_slice & (SLICES - 1), [functools.partial(end, count + 1) for count in range(SLICES)])
