"""Sums a tile's products over K."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.operands import allows_tf32
from pallas_gemm._backends.triton.arithmetic import multiply_add, multiply_add_scaled, scale_add
from pallas_gemm._backends.triton.operands import Strip
from pallas_gemm._backends.triton.plan import Plan
from pallas_gemm._core import Scalar

type _Sums = list[jax.Array]  # One for each strip of weights.
type _Scales = list[jax.Array | None]


class _Operand(NamedTuple):
    tile: jax.Array
    sum_scales: jax.Array | None


def _factors(scales: tuple[jax.Array | None, ...]) -> list[jax.Array]:
    """Shapes the scales of a tile's rows and of its columns so that they broadcast."""
    return [jnp.expand_dims(each, 1 - axis) for axis, each in enumerate(scales) if each is not None]


def _factor(plan: Plan, of_x: jax.Array | None, of_w: jax.Array | None) -> jax.Array | None:
    factors = _factors(plan.ordered(of_x, of_w))
    return math.prod(factors[1:], start=factors[0]) if factors else None


def sums(plan: Plan, x: Strip, weights: list[Strip], first: Scalar, end: Scalar) -> _Sums:
    """The sums of the steps from `first` to `end`, as the matrix instruction holds them."""
    zeros = [jnp.zeros(plan.ordered(x.size, w.size), jnp.float32) for w in weights]
    if not plan.steps:
        return zeros
    if plan.config.block_scaled:
        return _block_scaled_steps(plan, x, weights, first, end, zeros)
    loop = _two_products_a_step if plan.terms < plan.config.tile_k else _one_product_a_step
    return loop(plan, x, weights, first, end, zeros)


def _block_scaled_steps(plan: Plan, x: Strip, weights: list[Strip], first: Scalar, end: Scalar, zeros: _Sums) -> _Sums:
    def add_step(step: Scalar, totals: _Sums) -> _Sums:
        rows = x.stored(step)
        pairs = [plan.ordered(rows, w.stored(step)) for w in weights]
        return [multiply_add_scaled(*pair, total) for pair, total in zip(pairs, totals, strict=True)]

    return lax.fori_loop(first, end, add_step, zeros)


def _one_product_a_step(plan: Plan, x: Strip, weights: list[Strip], first: Scalar, end: Scalar, zeros: _Sums) -> _Sums:
    tf32, strips = bool(allows_tf32(plan.problem.precision)), [x, *weights]

    def add(x: _Operand, w: _Operand, total: jax.Array) -> jax.Array:
        left, right = plan.ordered(x.tile, w.tile)
        if (factor := _factor(plan, x.sum_scales, w.sum_scales)) is None:
            return multiply_add(left, right.T, total, tf32=tf32)
        return scale_add(multiply_add(left, right.T, tf32=tf32), factor, total)

    def early(step: Scalar) -> _Scales:
        return [strip.early_scales(jnp.minimum(step, plan.steps - 1)) for strip in strips]

    def add_step(step: Scalar, state: tuple[_Sums, _Scales]) -> tuple[_Sums, _Scales]:
        (totals, scales), next_scales = state, early(step + 1)
        with_scales = zip(strips, scales, strict=True)
        rows, *columns = (_Operand(strip.tile(step, own), strip.sum_scales(step)) for strip, own in with_scales)
        return [add(rows, *pair) for pair in zip(columns, totals, strict=True)], next_scales

    return lax.fori_loop(first, end, add_step, (zeros, early(first)))[0]


def _two_products_a_step(plan: Plan, x: Strip, weights: list[Strip], first: Scalar, end: Scalar, zeros: _Sums) -> _Sums:
    """For FP8. While the tensor cores multiply one block of K, the sums of the block before are scaled and added."""

    def tiles(block: Scalar) -> list[jax.Array]:
        return [strip.tile(block) for strip in (x, *weights)]

    def multiply(rows: jax.Array, *columns: jax.Array) -> _Sums:
        return [multiply_add(left, right.T) for left, right in (plan.ordered(rows, each) for each in columns)]

    def factors(block: Scalar) -> _Scales:
        of_x = x.sum_scales(block)
        return [_factor(plan, of_x, w.sum_scales(block)) for w in weights]

    def add(sums: _Sums, factors: _Scales, totals: _Sums) -> _Sums:
        terms = zip(sums, factors, totals, strict=True)
        return [own + total if factor is None else scale_add(own, factor, total) for own, factor, total in terms]

    def add_step(step: Scalar, state: tuple[_Sums, _Sums]) -> tuple[_Sums, _Sums]:
        totals, odd = state
        even_tiles, odd_tiles = tiles(2 * step), tiles(2 * step + 1)
        of_odd, of_even = factors(jnp.maximum(2 * step - 1, 0)), factors(2 * step)
        even = multiply(*even_tiles)
        totals = add(odd, of_odd, totals)
        odd = multiply(*odd_tiles)
        return add(even, of_even, totals), odd

    totals, odd = lax.fori_loop(first, end, add_step, (zeros, zeros))
    return add(odd, factors(2 * end - 1), totals)


def products(plan: Plan, x: Strip, weights: list[Strip], totals: list[jax.Array]) -> list[jax.Array]:
    """Applies the factors that wait for the sums over all of K. The results are `[rows, columns]`."""
    if (unit := x.unit * weights[0].unit) > 1:
        totals = [unit * total for total in totals]
    factors = [_factors(plan.ordered(x.total_scales(), w.total_scales())) for w in weights]
    totals = [math.prod(each, start=total) for total, each in zip(totals, factors, strict=True)]
    return [total.T if plan.config.swap_operands else total for total in totals]
