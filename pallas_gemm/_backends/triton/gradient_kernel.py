"""The gradient of the weights: each block sums one tile of one expert over that expert's rows, in a fixed order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.operands import allows_tf32
from pallas_gemm._backends.triton.arithmetic import multiply_add
from pallas_gemm._backends.triton.launch import launch
from pallas_gemm._backends.triton.memory import Run, load, store
from pallas_gemm._backends.triton.plan import chiplets
from pallas_gemm._backends.triton.tiles import spread_over_chiplets
from pallas_gemm._core import grouping
from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import Groups
from pallas_gemm._core.problem import WeightGradient
from pallas_gemm._core.schedule import ceil_div, quotient
from pallas_gemm.configs import TritonConfig


def _spans_by_expert(problem: WeightGradient, groups: Groups) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """First rows and ends of spans, and where each expert's spans begin; None if expert e has span e alone."""
    offsets, experts = grouping.resolve(groups, problem.m, problem.experts)
    starts, ends = offsets[:-1], offsets[1:]
    if groups.expert_ids is None and problem.groups >= problem.experts:
        return starts, jnp.where(experts == grouping.SKIPPED, starts, ends), None
    experts, starts, ends = lax.sort((experts, starts, ends))
    return starts, ends, jnp.searchsorted(experts, jnp.arange(problem.experts + 1, dtype=jnp.int32)).astype(jnp.int32)


def run(
    problem: WeightGradient, left: jax.Array, right: jax.Array, groups: Groups, config: TritonConfig, device: Device
) -> jax.Array:
    """`tile_m` runs along P, `tile_n` along Q, and `tile_k` along the rows."""
    down, across = ceil_div(problem.p, config.tile_m), ceil_div(problem.q, config.tile_n)
    blocks, tf32 = problem.experts * down * across, bool(allows_tf32(problem.precision))

    def along(tile: Any, size: int, length: int) -> Run:
        return Run(tile * size, size, length if length % size else None)

    def body(block: Any, refs: Any, out: Any) -> None:
        left, right, (starts, ends, bounds) = refs
        index = spread_over_chiplets(block, blocks, chiplets(device))
        expert, index = quotient(index, down * across), lax.rem(index, down * across)
        above = quotient(index, config.panel_m * across) * config.panel_m
        index, height = index - above * across, jnp.minimum(down - above, config.panel_m)
        p = along(above + lax.rem(index, height), config.tile_m, problem.p)
        q = along(quotient(index, height), config.tile_n, problem.q)

        def add_span(span: Any, total: jax.Array) -> jax.Array:
            start, end = load(starts, span), load(ends, span)

            def add_step(step: Any, total: jax.Array) -> jax.Array:
                rows = Run(start + step * config.tile_k, config.tile_k, end)
                return multiply_add(load(left, rows, p).T, load(right, rows, q), total, tf32=tf32)

            return lax.fori_loop(0, ceil_div(end - start, config.tile_k), add_step, total)

        total = jnp.zeros((config.tile_m, config.tile_n), jnp.float32)
        if bounds is None:
            total = add_span(expert, total)
        else:
            total = lax.fori_loop(load(bounds, expert), load(bounds, expert + 1), add_span, total)
        store(out, total, expert, p, q)

    return launch(
        body,
        (left, right, _spans_by_expert(problem, grouping.as_int32(groups))),
        problem.out,
        blocks=blocks,
        warps=config.warps,
        stages=config.stages,
        name="pallas_gemm_triton_weight_gradient",
        device=device,
    )
