"""The weight gradient of FP8 factors. A step is one block of an expert's rows, and its scales come with its stage."""

import dataclasses
from typing import Any

from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.factor_blocks import BlockLoader, BlockScaleLoader
from pallas_gemm._backends.mosaic.loaders.fp8_scales import ScaleLoader
from pallas_gemm._backends.mosaic.ops import fp8_scales, sync, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import UNSWAPPED
from pallas_gemm._backends.mosaic.ops.wgmma import A_LINES
from pallas_gemm._backends.mosaic.pipeline.k_ranges import ExpertBlocks
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Mainloop, Stage, Work
from pallas_gemm._backends.mosaic.sm90.mainloops.fp8 import Fp8Mainloop
from pallas_gemm._core import Arrays, Problem, round_up
from pallas_gemm.configs import HopperConfig


class Fp8GradientMainloop(Fp8Mainloop):
    kernel_name = "pallas_gemm_hopper_fp8_gradient"
    take_steps = Mainloop.take_steps  # The count of steps is not known, so the loop cannot be unrolled.

    @staticmethod
    def shapes(problem: Problem) -> tuple[HopperConfig, ...]:
        rows = round_up(problem.m, A_LINES)
        fitted = (dataclasses.replace(each, tile_m=min(each.tile_m, rows)) for each in Fp8Mainloop.shapes(problem))
        return tuple(dataclasses.replace(Fp8Mainloop.refined(each), row_step=A_LINES) for each in fitted)

    @property
    def loaders(self) -> tuple[Loader[Any], ...]:
        return *map(BlockLoader, super().loaders), BlockScaleLoader((self.config.tile_m, self.config.tile_n))

    @property
    def scale_loaders(self) -> list[ScaleLoader]:
        return []

    def k_ranges(self, refs: Arrays) -> ExpertBlocks:
        return ExpertBlocks(refs.groups)

    def start(self, work: Work) -> Any:
        self.sums(work.twins).zero()

    def step(self, stage: Stage, carry: Any) -> Any:
        work, (of_rows, of_columns) = stage.work, BlockScaleLoader.lines(stage.slot)
        totals, partial, [scales] = self.sums(work.twins), self._partial(work.twins), work.others
        w, x = self.w_of(stage), self.x_of(stage)
        stage.wait()
        x_scales = fp8_scales.read(scales, of_rows, stage.rows, first_tile=0, tiles=0).x
        for top, own in zip(range(0, stage.rows, A_LINES), x_scales, strict=True):
            wgmma.multiply(partial, UNSWAPPED, x._replace(row=x.row + top), w, A_LINES, accumulate=0)
            if top == 0:
                sync.sync_warpgroup()  # Another warp may still be reading the scales of the step before.
                stage.release_previous()
            factors = wgmma.scale_products(own, [], self.mma_tiles)
            wgmma.promote(totals, top, partial, factors, wgmma.ColumnScales(scales, of_columns, work.first_w_row))

    def finish(self, work: Work) -> None:
        sync.fence_proxy_async()
        sync.sync_warpgroup()
