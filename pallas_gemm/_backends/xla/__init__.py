"""The backend that runs everywhere: plain XLA dots, with a loop over the routed rows for groups."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends import refusal
from pallas_gemm._backends.xla.gradient import gradient_configs, gradient_fault, weight_gradient
from pallas_gemm._backends.xla.row_blocks import HEIGHTS, dot, fold_blocks, height_for
from pallas_gemm._core import Arrays, Device, Problem, WeightGradient, grouping
from pallas_gemm._core.checks import common_dtype
from pallas_gemm._core.problem import filled, gate_and_up
from pallas_gemm._formats.codec import as_plain
from pallas_gemm.configs import XlaConfig

__all__ = ["gradient_configs", "gradient_fault", "weight_gradient"]


def why_not(problem: Problem | WeightGradient, device: Device) -> None:
    """There is never a reason, because this backend is the last resort."""


why_slow = why_no_weight_gradient = why_not


def default_config(problem: Problem, device: Device) -> XlaConfig:
    return XlaConfig(tile_m=height_for(problem.m, problem.groups or 1))


def candidate_configs(problem: Problem, device: Device) -> list[XlaConfig]:
    if problem.groups is None:
        return [default_config(problem, device)]
    return [XlaConfig(tile_m=rows) for rows in HEIGHTS]


def config_fault(problem: Problem, config: XlaConfig, device: Device) -> str | None:
    return None if type(config.tile_m) is int and config.tile_m > 0 else refusal(config, "tile_m", "a positive integer")


def run(problem: Problem, arrays: Arrays, config: XlaConfig, device: Device) -> jax.Array:
    if problem.groups is not None:
        return _grouped(problem, arrays, min(config.tile_m, problem.m), device)
    x = jax.tree.map(lambda leaf: leaf.reshape(problem.batch, problem.m, 1, leaf.shape[-1]), arrays.x)
    arrays = arrays._replace(x=x)
    if problem.w_dtype.itemsize > 1 or problem.experts == 1:
        return _block(problem, arrays, 0, device)

    def entry(index: jax.Array) -> jax.Array:  # Widens one matrix of the weights at a time.
        return _block(problem, jax.tree.map(lambda leaf: _take(leaf, index, 1, axis=0), arrays), 0, device)[0]

    return lax.map(entry, jnp.arange(problem.batch))


def _operand_dtype(problem: Problem) -> np.dtype:
    """A quantized operand is rounded to the other's type, if that has 16 bits or more."""
    dtypes = problem.x_dtype, problem.w_dtype
    if (problem.x_format or problem.w_format) and all(dtype.itemsize == 1 for dtype in dtypes):
        return np.dtype(jnp.float32)
    return common_dtype(*dtypes)


def _product(problem: Problem, x: jax.Array, w: jax.Array, device: Device) -> jax.Array:
    """`[b, m, planes, k]` times `[b or 1, ...]` weights, in float32."""
    w_axes = "nk" if problem.transpose_rhs else "kn"
    w, w_axes = (w[0], w_axes) if len(w) == 1 else (w, "b" + w_axes)
    n_axis, subscripts = w_axes.index("n"), f"bmk,{w_axes}->bmn"
    if not problem.plane_splits:
        return dot(subscripts, x[:, :, 0], w, problem.precision, device)
    parts = [
        dot(subscripts, x[:, :, plane], lax.slice_in_dim(w, start, end, axis=n_axis), problem.precision, device)
        for plane, start, end in problem.planes
    ]
    return jnp.concatenate(parts, axis=-1)


def _block(problem: Problem, arrays: Arrays, first_row: Any, device: Device) -> jax.Array:
    """The finished result for `x [b, m, planes, k]`, with the other arrays already cut to those rows."""
    x, *weights = (as_plain(operand, _operand_dtype(problem)) for operand in (arrays.x, *arrays.w))
    if problem.x_dtype.itemsize == problem.w_dtype.itemsize == 1:
        x = lax.optimization_barrier(x)  # Or XLA multiplies in FP8, and keeps short sums over all of K.
    accumulators = gate_and_up([_product(problem, x, w, device) for w in weights], problem.gating)
    if arrays.bias:
        biases = gate_and_up(arrays.bias, problem.gating)
        accumulators = [acc + bias.astype(jnp.float32) for acc, bias in zip(accumulators, biases, strict=True)]
    indices = {
        "row": first_row + jnp.arange(arrays.x.shape[1], dtype=jnp.int32)[None, :, None],
        "column": jnp.arange(problem.out_n, dtype=jnp.int32)[None, None, :],
    }
    operands = [indices.get(kind, array) for kind, array in zip(problem.operand_kinds, arrays.operands, strict=True)]
    result = problem.program(*accumulators, *operands).astype(problem.out_dtype)
    return result.mT if problem.transpose_out else result


def _take(array: jax.Array, start: Any, size: int, axis: int) -> jax.Array:
    """A dynamic slice that leaves a broadcast axis alone."""
    if array.shape[axis] == 1:
        return array
    if array.dtype.itemsize == 1 and jnp.issubdtype(array.dtype, jnp.floating):
        # XLA's CPU backend would widen the whole array to slice it, or copy it as bytes before the loop.
        array, start = lax.optimization_barrier((array, start))
        return _take(array.view(jnp.uint8), start, size, axis).view(array.dtype)
    return lax.dynamic_slice_in_dim(array, start, size, axis)


def _grouped(problem: Problem, arrays: Arrays, height: int, device: Device) -> jax.Array:
    assert arrays.groups is not None
    offsets, experts = grouping.resolve(arrays.groups, problem.m, problem.experts)
    row_axis = 2 if problem.transpose_out else 1

    def add_block(expert: jax.Array, first_row: jax.Array, owned: jax.Array, out: jax.Array) -> jax.Array:
        def of_expert(array: jax.Array) -> jax.Array:
            return _take(array, expert, 1, axis=0)

        def of_block(array: jax.Array) -> jax.Array:
            return _take(of_expert(array), first_row, height, axis=1)

        block = arrays._replace(
            x=jax.tree.map(lambda leaf: _take(leaf, first_row, height, axis=0)[None], arrays.x),
            w=jax.tree.map(of_expert, arrays.w),
            bias=jax.tree.map(of_expert, arrays.bias),
            operands=jax.tree.map(of_block, arrays.operands),
        )
        result = _block(problem, block, first_row, device)
        owned = lax.broadcast_in_dim(owned, result.shape, (row_axis,))
        result = jnp.where(owned, result, _take(out, first_row, height, row_axis))
        return lax.dynamic_update_slice_in_dim(out, result, first_row, row_axis)

    return fold_blocks(add_block, filled(problem, arrays), (offsets[:-1], offsets[1:], experts), problem.m, height)
