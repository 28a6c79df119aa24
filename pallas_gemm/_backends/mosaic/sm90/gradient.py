"""The weight gradient on the Hopper kernel: its mainloop, its configs and their limits."""

import dataclasses
from typing import Any

import jax

from pallas_gemm._backends import is_multiple, refusal
from pallas_gemm._backends.mosaic.loaders import factors
from pallas_gemm._backends.mosaic.loaders.factors import BOX_COLUMNS
from pallas_gemm._backends.mosaic.sm90 import cost_model, kernel, plan
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Mainloop
from pallas_gemm._backends.mosaic.sm90.mainloops.fp8_gradient import Fp8GradientMainloop
from pallas_gemm._backends.mosaic.sm90.mainloops.gradient import GradientMainloop
from pallas_gemm._core import Device, Groups, WeightGradient, round_up
from pallas_gemm.configs import HopperConfig

# The producer's gather is what takes the time, so the largest tile wins, and a partner would only wait for it.
_FOR_GATHERING = HopperConfig(tile_m=192, tile_n=256, row_step=BOX_COLUMNS, pingpong=False)
# Only tuning tries these.
_OTHER_SHAPES = (
    HopperConfig(tile_m=128, tile_n=128),
    HopperConfig(tile_m=128, tile_n=256, pingpong=False),
    HopperConfig(tile_m=128, tile_n=128, pingpong=False),
    HopperConfig(tile_m=64, tile_n=64),
)


def _mainloop(problem: WeightGradient, config: HopperConfig) -> Mainloop:
    """Tiles start at whole boxes."""
    whole = dataclasses.replace(config, row_step=round_up(config.row_step, BOX_COLUMNS))
    if problem.format is not None:
        return Fp8GradientMainloop(problem.as_product, whole)
    return GradientMainloop(problem.as_product, whole, factors.gathered_side(problem))


def configs(problem: WeightGradient, device: Device) -> list[HopperConfig]:
    def nanoseconds(config: HopperConfig) -> float:
        return cost_model.nanoseconds(_mainloop(problem, config), 1, device)

    rows = round_up(problem.p, BOX_COLUMNS)
    others = [dataclasses.replace(each, tile_m=min(each.tile_m, rows), row_step=BOX_COLUMNS) for each in _OTHER_SHAPES]
    shapes = (GradientMainloop if problem.format is None else Fp8GradientMainloop).shapes(problem.as_product)
    if factors.gathered_side(problem) == "x":  # It cannot be multicast, so a pair shares the other factor.
        shapes = tuple(dataclasses.replace(each, cluster_m=each.cluster_n, cluster_n=1) for each in shapes)
    is_wide = problem.format is None and any(problem.gathers) and problem.q > _FOR_GATHERING.tile_n // 2
    first = [dataclasses.replace(_FOR_GATHERING, tile_m=min(_FOR_GATHERING.tile_m, rows))] * is_wide
    ranked = dict.fromkeys([*first, *sorted(shapes, key=nanoseconds), *others])
    return [config for config in ranked if fault(problem, config) is None]


def fault(problem: WeightGradient, config: HopperConfig) -> str | None:
    if config.swap is not True:
        return refusal(config, "swap", "True for the gradient of the weights")
    if config.split_k != 1:
        return refusal(config, "split_k", "1 for the gradient of the weights, whose rows GradientConfig.splits divides")
    for field, step in (("tile_m", BOX_COLUMNS), ("row_step", 8)):
        if not is_multiple(getattr(config, field), step, 256):
            return refusal(config, field, f"a multiple of {step}, up to 256")
    return plan.fault(_mainloop(problem, config))


def run(
    problem: WeightGradient, left: Any, right: Any, groups: Groups, config: HopperConfig, device: Device
) -> jax.Array:
    return kernel.run(_mainloop(problem, config), factors.as_arrays(problem, left, right, groups, device), device)[0]
