"""The tiles of the weight gradient on SM100."""

import dataclasses
import functools

from pallas_gemm._backends.mosaic.pipeline.k_ranges import DEPTH
from pallas_gemm._backends.mosaic.sm100 import plan as blackwell_plan
from pallas_gemm._backends.mosaic.sm100.shapes import LANES, Side
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import WeightGradient
from pallas_gemm._core.schedule import ceil_div
from pallas_gemm.configs import BlackwellConfig


class _BlackwellPlan(blackwell_plan.Plan):
    @functools.cached_property
    def x(self) -> Side:
        return dataclasses.replace(super().x, k_major=False)


def for_blackwell(problem: WeightGradient, device: Device) -> blackwell_plan.Plan:
    """The largest tile that the result fills and that leaves no multiprocessor idle. Not tuned on hardware."""
    for tile_m, tile_n in ((256, 256), (128, 256), (256, 128), (128, 128), (128, 64)):
        blocks = problem.experts * ceil_div(problem.p, tile_m) * ceil_div(problem.q, tile_n) * (tile_m // LANES)
        if problem.p > tile_m - LANES and 2 * problem.q > tile_n and blocks >= device.cores:
            break
    config = BlackwellConfig(tile_m=tile_m, tile_n=tile_n, tile_k=DEPTH, pair=tile_m > LANES, swap=False)
    return _BlackwellPlan(problem.as_product, config)
