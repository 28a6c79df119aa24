"""Chooses the backend of a weight gradient, and runs it there."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm import _dispatch
from pallas_gemm._core import Arrays, Device, Groups, Problem, WeightGradient, factor_blocks
from pallas_gemm._dispatch import BACKENDS, Choice, load_backend

_GRADIENT_TILE = 128 * 256  # The elements of a weight gradient that keep one multiprocessor busy.


def _seen_by(backend: str, problem: WeightGradient) -> WeightGradient:
    """Without an FP8 kernel, a backend multiplies the values that the recipe has rounded the factors to."""
    if problem.recipe is None:
        return problem
    return problem.decoded(np.dtype(jnp.float32 if backend == "xla" else jnp.float16))


def _why_not(backend: str, problem: WeightGradient, device: Device) -> str | None:
    if not hasattr(load_backend(backend), "weight_gradient"):
        return "it has no kernel for the gradient of the weights"
    return load_backend(backend).why_no_weight_gradient(_seen_by(backend, problem), device)


def choose(problem: WeightGradient, device: Device, preferred: str | None, is_dense: bool) -> Choice:
    """The backend of the product if that can run its weight gradient, and otherwise the fastest that can."""
    reasons = {name: _why_not(name, problem, device) for name in BACKENDS}
    if preferred is not None and reasons[preferred] is None:
        backend = preferred
    else:
        if is_dense and problem.out.size < device.cores * _GRADIENT_TILE:
            few_tiles = "the gradient has too few tiles for the GPU, and only XLA splits the rows"
            reasons.update({name: reason or few_tiles for name, reason in reasons.items() if name != "xla"})
        if is_dense and device.platform == "cuda":
            reasons["triton"] = reasons["triton"] or "cuBLAS is faster at dense products"
        backend = next(name for name in BACKENDS if reasons[name] is None)
    return Choice(backend, None, {name: reason for name, reason in reasons.items() if reason is not None})


def run(
    problem: WeightGradient, choice: Choice, left: jax.Array, right: jax.Array, groups: Groups, device: Device
) -> jax.Array:
    seen, backend = _seen_by(choice.backend, problem), load_backend(choice.backend)
    if problem.recipe is None:
        return backend.weight_gradient(problem, left, right, groups, device)
    blocks = factor_blocks.Blocks.of(problem, groups)
    (left, left_units), (right, right_units) = (
        blocks.decoded(blocks.quantized(each), seen.dtype) for each in (left, right)
    )
    sums = backend.weight_gradient(seen, left, right, blocks.groups, device)
    return factor_blocks.rescaled(sums, left_units, right_units).astype(problem.out_dtype)


def choose_dense_fp8(problem: WeightGradient, device: Device, preferred: str | None) -> tuple[Problem, Choice]:
    """Without groups the quantized factors are the operands of an ordinary product, which every FP8 kernel takes."""
    product = dataclasses.replace(problem.quantized, m=problem.m).as_product
    if preferred is not None and load_backend(preferred).why_not(product, device):
        preferred = None
    return product, _dispatch.choose(product, device, preferred, None)


def run_dense_fp8(product: Problem, choice: Choice, left: jax.Array, right: jax.Array, device: Device) -> jax.Array:
    x, w = (factor_blocks.encode(each.reshape(product.batch, product.k, -1).mT) for each in (left, right))
    x = jax.tree.map(lambda leaf: leaf.reshape(product.batch * product.m, 1, -1), x)
    return load_backend(choice.backend).run(product, Arrays(x, (w,), (), (), None, None), choice.config, device)
