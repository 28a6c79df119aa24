"""The weight gradient on the Blackwell kernel: its mainloop and its configs, which have not been tuned on hardware."""

from typing import Any

import jax

from pallas_gemm._backends.mosaic.loaders import factors
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES
from pallas_gemm._backends.mosaic.sm100 import kernel, plan
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Mainloop
from pallas_gemm._backends.mosaic.sm100.mainloops.fp8_gradient import Fp8GradientMainloop
from pallas_gemm._backends.mosaic.sm100.mainloops.gradient import GradientMainloop
from pallas_gemm._core import Device, Groups, WeightGradient, ceil_div
from pallas_gemm.configs import BlackwellConfig

_TILES = (256, 256), (128, 256), (256, 128), (128, 128), (128, 64)


def _mainloop(problem: WeightGradient, config: BlackwellConfig) -> Mainloop:
    if problem.format is not None:
        return Fp8GradientMainloop(problem.as_product, config)
    return GradientMainloop(problem.as_product, config, factors.gathered_side(problem))


def configs(problem: WeightGradient, device: Device) -> list[BlackwellConfig]:
    """The default is the largest tile that the result fills and that leaves no multiprocessor idle."""

    def suits(tile_m: int, tile_n: int) -> bool:
        ctas = problem.experts * ceil_div(problem.p, tile_m) * ceil_div(problem.q, tile_n) * (tile_m // LANES)
        return problem.p > tile_m - LANES and 2 * problem.q > tile_n and ctas >= device.cores

    tiles = dict.fromkeys([*(tile for tile in _TILES if suits(*tile)), *reversed(_TILES)])
    return [BlackwellConfig(tile_m=m, tile_n=n, pair=m > LANES, swap=False) for m, n in tiles]


def fault(problem: WeightGradient, config: BlackwellConfig) -> str | None:
    return plan.fault(_mainloop(problem, config))


def run(
    problem: WeightGradient, left: Any, right: Any, groups: Groups, config: BlackwellConfig, device: Device
) -> jax.Array:
    arrays = factors.as_arrays(problem, left, right, groups, device)
    return kernel.run(plan.Plan.of(_mainloop(problem, config)), arrays, device)[0]
