"""Sums a tile's products over K."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.operands import allows_tf32
from pallas_gemm._backends.triton.arithmetic import multiply_add, multiply_add_scaled, scale_add
from pallas_gemm._backends.triton.operands import Strip
from pallas_gemm._backends.triton.plan import Plan
from pallas_gemm._core import Scalar


def _factors(scales: tuple[jax.Array | None, ...]) -> list[jax.Array]:
    """Shapes the scales of a tile's rows and of its columns so that they broadcast."""
    return [jnp.expand_dims(each, 1 - axis) for axis, each in enumerate(scales) if each is not None]


def sums(plan: Plan, x: Strip, weights: list[Strip], first: Scalar, end: Scalar) -> list[jax.Array]:
    """The sums of the steps from `first` to `end`, for each strip of weights, as the matrix instruction holds them."""
    tf32 = bool(allows_tf32(plan.problem.precision))

    def add_step(step: Scalar, totals: list[jax.Array]) -> list[jax.Array]:
        rows, row_scales = x.tile(step), x.sum_scales(step)

        def add(w: Strip, total: jax.Array) -> jax.Array:
            left, right = plan.ordered(rows, w.tile(step))
            if not (factors := _factors(plan.ordered(row_scales, w.sum_scales(step)))):
                return multiply_add(left, right.T, total, tf32=tf32)
            sums = multiply_add(left, right.T, jnp.zeros_like(total), tf32=tf32)
            return scale_add(sums, factors[0] * factors[1] if len(factors) == 2 else factors[0], total)

        return list(map(add, weights, totals))

    def add_scaled_step(step: Scalar, totals: list[jax.Array]) -> list[jax.Array]:
        rows = x.stored(step)
        pairs = [plan.ordered(rows, w.stored(step)) for w in weights]
        return [multiply_add_scaled(*pair, total) for pair, total in zip(pairs, totals, strict=True)]

    totals = [jnp.zeros(plan.ordered(x.size, w.size), jnp.float32) for w in weights]
    if not plan.steps:
        return totals
    return lax.fori_loop(first, end, add_scaled_step if plan.config.block_scaled else add_step, totals)


def products(plan: Plan, x: Strip, weights: list[Strip], totals: list[jax.Array]) -> list[jax.Array]:
    """Applies the factors that wait for the sums over all of K. The results are `[rows, columns]`."""
    if (unit := x.unit * weights[0].unit) > 1:
        totals = [unit * total for total in totals]
    factors = [_factors(plan.ordered(x.total_scales(), w.total_scales())) for w in weights]
    totals = [math.prod(each, start=total) for total, each in zip(totals, factors, strict=True)]
    return [total.T if plan.config.swap_operands else total for total in totals]
