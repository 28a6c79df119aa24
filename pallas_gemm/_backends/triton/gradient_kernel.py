"""The gradient of the weights: each block sums one tile of one expert over that expert's rows, in a fixed order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.operands import allows_tf32
from pallas_gemm._backends.triton.arithmetic import multiply_add
from pallas_gemm._backends.triton.chips import chiplets
from pallas_gemm._backends.triton.launch import launch
from pallas_gemm._backends.triton.memory import Run, load, store
from pallas_gemm._backends.triton.tiles import spread_over_chiplets
from pallas_gemm._core import Device, Groups, Ref, Scalar, WeightGradient, ceil_div, grouping, quotient
from pallas_gemm._core.spans import by_expert
from pallas_gemm.configs import TritonConfig


def run(
    problem: WeightGradient, left: jax.Array, right: jax.Array, groups: Groups, config: TritonConfig, device: Device
) -> jax.Array:
    """`tile_m` runs along P, `tile_n` along Q, and `tile_k` along the rows."""
    down, across = ceil_div(problem.p, config.tile_m), ceil_div(problem.q, config.tile_n)
    blocks, tf32 = problem.experts * down * across, bool(allows_tf32(problem.precision))

    def along(tile: Scalar, size: int, length: int) -> Run:
        return Run(tile * size, size, length if length % size else None)

    def body(block: Scalar, refs: tuple[Ref, Ref, Any], out: Ref) -> None:
        left, right, (ends, counts, bounds) = refs
        index = spread_over_chiplets(block, blocks, chiplets(device))
        expert, index = quotient(index, down * across), lax.rem(index, down * across)
        above = quotient(index, config.panel_m * across) * config.panel_m
        index, height = index - above * across, jnp.minimum(down - above, config.panel_m)
        p = along(above + lax.rem(index, height), config.tile_m, problem.p)
        q = along(quotient(index, height), config.tile_n, problem.q)

        def add_span(span: Scalar, total: jax.Array) -> jax.Array:
            end, count = load(ends, span), load(counts, span)

            def add_step(step: Scalar, total: jax.Array) -> jax.Array:
                rows = Run(end - count + step * config.tile_k, config.tile_k, end)
                return multiply_add(load(left, rows, p).T, load(right, rows, q), total, tf32=tf32)

            return lax.fori_loop(0, ceil_div(count, config.tile_k), add_step, total)

        total = jnp.zeros((config.tile_m, config.tile_n), jnp.float32)
        if bounds is None:
            total = add_span(expert, total)
        else:
            total = lax.fori_loop(load(bounds, expert), load(bounds, expert + 1), add_span, total)
        store(out, total, expert, p, q)

    inputs = left, right, by_expert(grouping.as_int32(groups), problem.m, problem.experts)
    return launch("pallas_gemm_triton_weight_gradient", body, inputs, problem.out, blocks, config, device)
