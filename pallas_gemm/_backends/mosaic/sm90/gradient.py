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
from pallas_gemm._backends.mosaic.sm90.mainloops.plain import FOR_GATHERING
from pallas_gemm._core import Device, Groups, WeightGradient, round_up
from pallas_gemm.configs import HopperConfig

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

    def fitted(shape: HopperConfig) -> HopperConfig:
        tile_m = min(shape.tile_m, round_up(problem.p, BOX_COLUMNS))
        return dataclasses.replace(shape, tile_m=tile_m, row_step=BOX_COLUMNS)

    shapes = (GradientMainloop if problem.format is None else Fp8GradientMainloop).shapes(problem.as_product)
    if factors.gathered_side(problem) == "x":  # It cannot be multicast, so a pair shares the other factor.
        shapes = tuple(dataclasses.replace(each, cluster_m=each.cluster_n, cluster_n=1) for each in shapes)
    ranked = [*sorted(shapes, key=nanoseconds), *map(fitted, _OTHER_SHAPES)]
    if problem.format is None and any(problem.gathers) and problem.q > FOR_GATHERING.tile_n // 2:
        ranked.insert(0, fitted(FOR_GATHERING))
    return [config for config in dict.fromkeys(ranked) if fault(problem, config) is None]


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
