"""The weight gradient in plain XLA: a loop over blocks of the routed rows, expert by expert."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends import refusal
from pallas_gemm._backends.xla.row_blocks import HEIGHTS, dot, fold_blocks, height_for
from pallas_gemm._core import Device, Groups, WeightGradient, grouping
from pallas_gemm._core.weight_gradient import Gathered, rows_of
from pallas_gemm.configs import XlaConfig

type _Carry = tuple[jax.Array, jax.Array, jax.Array]


def _of_equal_groups(problem: WeightGradient, left: jax.Array, right: jax.Array, device: Device) -> jax.Array:
    """The experts take equal shares of the rows in turn."""
    left, right = (each.reshape(problem.experts, -1, each.shape[-1]) for each in (left, right))
    return dot("emp,emq->epq", left, right, problem.precision, device).astype(problem.out_dtype)


def _block(factor: jax.Array | Gathered, first_row: jax.Array, height: int) -> jax.Array:
    if isinstance(factor, Gathered):
        return rows_of(factor, first_row + jnp.arange(height, dtype=jnp.int32))
    return lax.dynamic_slice_in_dim(factor, first_row, height)


def gradient_configs(problem: WeightGradient, device: Device) -> list[XlaConfig]:
    heights = [height_for(problem.m, problem.groups), *(() if problem.is_dense else reversed(HEIGHTS))]
    return [XlaConfig(tile_m=rows) for rows in dict.fromkeys(heights)]


def gradient_fault(problem: WeightGradient, config: XlaConfig, device: Device) -> str | None:
    return None if type(config.tile_m) is int and config.tile_m > 0 else refusal(config, "tile_m", "a positive integer")


def weight_gradient(
    problem: WeightGradient,
    left: Any,
    right: Any,
    groups: Groups,
    device: Device,
    config: XlaConfig | None = None,
) -> jax.Array:
    if problem.is_dense:
        return _of_equal_groups(problem, left, right, device)
    height = min((config or gradient_configs(problem, device)[0]).tile_m, problem.m)
    offsets, experts = grouping.resolve(groups, problem.m, problem.experts)
    # With an expert's groups side by side, only one expert's sums are ever held in float32.
    order = jnp.argsort(experts, stable=True)
    spans = offsets[:-1][order], offsets[1:][order], experts[order]

    def add_block(expert: jax.Array, first_row: jax.Array, owned: jax.Array, carry: _Carry) -> _Carry:
        out, sums, previous = carry
        own_left, own_right = (jnp.where(owned[:, None], _block(each, first_row, height), 0) for each in (left, right))
        sums = jnp.where(expert == previous, sums, 0) + dot("mp,mq->pq", own_left, own_right, problem.precision, device)
        return lax.dynamic_update_index_in_dim(out, sums.astype(out.dtype), expert, 0), sums, expert

    shape = problem.out.shape
    start = jnp.zeros(shape, problem.out_dtype), jnp.zeros(shape[1:], jnp.float32), jnp.int32(grouping.SKIPPED)
    return fold_blocks(add_block, start, spans, problem.m, height)[0]
