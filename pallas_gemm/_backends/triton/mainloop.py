"""Sums a tile's products over K."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.operands import allows_tf32
from pallas_gemm._backends.triton.arithmetic import (
    awaited,
    multiply_add,
    multiply_add_scaled,
    scale_add,
    scale_add_at_once,
)
from pallas_gemm._backends.triton.operands import Strip
from pallas_gemm._backends.triton.plan import Plan
from pallas_gemm._core import Scalar

type _Sums = list[jax.Array]  # For each strip of rows, one for each strip of weights.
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


def sums(plan: Plan, rows: list[Strip], weights: list[Strip], first: Scalar, end: Scalar) -> _Sums:
    """The sums of the steps from `first` to `end`, as the matrix instruction holds them."""
    zeros = [jnp.zeros(plan.ordered(x.size, w.size), jnp.float32) for x, w in itertools.product(rows, weights)]
    loop = _block_scaled_steps if plan.config.block_scaled else _steps
    return loop(plan, rows, weights, first, end, zeros) if plan.steps else zeros


def _block_scaled_steps(
    plan: Plan, rows: list[Strip], weights: list[Strip], first: Scalar, end: Scalar, zeros: _Sums
) -> _Sums:
    def add_step(step: Scalar, totals: _Sums) -> _Sums:
        pairs = itertools.product(*([strip.stored(step) for strip in side] for side in (rows, weights)))
        return [multiply_add_scaled(*plan.ordered(*pair), total) for pair, total in zip(pairs, totals, strict=True)]

    return lax.fori_loop(first, end, add_step, zeros)


def _steps(plan: Plan, rows: list[Strip], weights: list[Strip], first: Scalar, end: Scalar, zeros: _Sums) -> _Sums:
    tf32, strips = bool(allows_tf32(plan.problem.precision)), [*rows, *weights]

    def add(x: _Operand, w: _Operand, total: jax.Array, is_last: bool) -> jax.Array:
        left, right = plan.ordered(x.tile, w.tile)
        if (factor := _factor(plan, x.sum_scales, w.sum_scales)) is None:
            total = multiply_add(left, right.T, total, tf32=tf32)
            return awaited(total, plan.device) if plan.waits_in_each_step and is_last else total
        own = multiply_add(left, right.T, tf32=tf32)
        if plan.bands_take_turns and not is_last:
            return scale_add_at_once(own, factor, total, plan.config.warps, plan.device)
        return scale_add(own, factor, total)

    def early(step: Scalar) -> _Scales:
        step = jnp.minimum(step, plan.steps - 1)
        return [strip.sum_scales(step) if plan.bands_take_turns else strip.early_scales(step) for strip in strips]

    def operand(strip: Strip, step: Scalar, scales: jax.Array | None) -> _Operand:
        if plan.bands_take_turns:
            return _Operand(strip.tile(step), scales)
        return _Operand(strip.tile(step, scales), strip.sum_scales(step))

    def add_step(step: Scalar, state: tuple[_Sums, _Scales]) -> tuple[_Sums, _Scales]:
        totals, scales = state
        operands = [operand(strip, step, own) for strip, own in zip(strips, scales, strict=True)]
        pairs = zip(itertools.product(operands[: len(rows)], operands[len(rows) :]), totals, strict=True)
        return [add(*pair, total, total is totals[-1]) for pair, total in pairs], early(step + 1)

    return lax.fori_loop(first, end, add_step, (zeros, early(first)))[0]


def products(plan: Plan, x: Strip, weights: list[Strip], totals: Sequence[jax.Array]) -> list[jax.Array]:
    """Applies the factors that wait for the sums over all of K. The results are `[rows, columns]`."""
    if (unit := x.unit * weights[0].unit) > 1:
        totals = [unit * total for total in totals]
    factors = [_factors(plan.ordered(x.total_scales(), w.total_scales())) for w in weights]
    totals = [math.prod(each, start=total) for total, each in zip(totals, factors, strict=True)]
    return [total.T if plan.config.swap_operands else total for total in totals]
