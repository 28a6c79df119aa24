"""Which weight gradients the kernels take, and the tiles that they take them in."""

import dataclasses
import functools

import jax.numpy as jnp

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.gradient.spans import DEPTH
from pallas_gemm._backends.mosaic.sm90 import cost_model, plan
from pallas_gemm._backends.mosaic.sm100 import plan as blackwell_plan
from pallas_gemm._backends.mosaic.sm100.shapes import LANES, Side
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem, WeightGradient
from pallas_gemm._core.schedule import ceil_div, round_up
from pallas_gemm.configs import BlackwellConfig, HopperConfig

BOX_COLUMNS = 64  # Of a factor, in one box of TMA.
_ROWS_FOR_A_CLUSTER = 384  # With fewer, storing the result takes the time, and sharing loads gains nothing.


def as_product(problem: WeightGradient) -> Problem:
    """The batched product with the same result, whose K is the rows of a mean expert."""
    return Problem(
        batch=problem.experts,
        m=problem.p,
        n=problem.q,
        k=ceil_div(problem.m, problem.experts),
        experts=problem.experts,
        groups=None,
        x_dtype=problem.dtype,
        w_dtype=problem.dtype,
        out_dtype=problem.out_dtype,
        precision=None,
        transpose_rhs=False,
        transpose_out=False,
    )


def why_not(problem: WeightGradient) -> str | None:
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the factors of the gradient are {problem.dtype}, and it transposes only bfloat16 and float16"
    return operands.why_too_long(problem.m, problem.groups) or operands.why_not(as_product(problem))


def for_hopper(problem: WeightGradient, device: Device) -> plan.Plan:
    """An expert's rows are few, so the consumers take turns and hide each other's stores."""
    product = as_product(problem)
    shapes = [HopperConfig(tile_m=192, tile_n=128), HopperConfig(tile_m=128, tile_n=64)]
    if product.k >= _ROWS_FOR_A_CLUSTER:
        shapes.append(HopperConfig(tile_m=192, tile_n=128, cluster_n=2))
    if problem.experts == 1:  # Among uneven experts, tiles this large end unevenly.
        shapes.append(HopperConfig(tile_m=256, tile_n=128, cluster_n=2, pingpong=False))
    tallest = round_up(problem.p, BOX_COLUMNS)
    configs = [dataclasses.replace(each, tile_m=min(each.tile_m, tallest), row_step=BOX_COLUMNS) for each in shapes]
    return plan.Plan(product, min(configs, key=lambda each: cost_model.nanoseconds(product, each, device)))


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
    return _BlackwellPlan(as_product(problem), config)
