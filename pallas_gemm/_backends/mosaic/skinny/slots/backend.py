"""What dispatch asks of the products by slot. As in `sm90`, the rest of the folder is imported late."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.skinny import backend as dense
from pallas_gemm._core import Arrays, Device, Slots
from pallas_gemm.configs import SkinnyConfig

_MOST_TOP_K = 32  # Each has a row in shared memory.
_MOST_SLOTS = 256  # A warp may read all their ids, and each slot has CTAs of its own, however small the experts.


def why_sort(products: Sequence[Slots], device: Device) -> str | None:
    """Why the block should sort its tokens by expert instead, or None."""
    if device.simulated:
        return "its kernels have no twins for the interpreter"
    if products[0].problem.batch > _MOST_SLOTS or products[0].top_k > _MOST_TOP_K:
        return "there are too many slots"
    for problem in (each.problem for each in products):
        if problem.x_dtype.itemsize != 2:
            return f"x is {problem.x_dtype}, and must be bfloat16 or float16"
        if 0 in (problem.experts, problem.n, problem.k):
            return "the weights are empty"
        if reason := dense.why_not(problem, device):
            return reason
    from pallas_gemm._backends.mosaic.skinny.slots import heuristics

    return heuristics.why_sorting_is_faster(products, device)


def default_config(slots: Slots, device: Device) -> SkinnyConfig:
    from pallas_gemm._backends.mosaic.skinny.slots import heuristics

    return heuristics.default_config(slots, device)


def run(
    products: Sequence[Slots],
    arrays: Sequence[Arrays],
    configs: Sequence[SkinnyConfig],
    ids: jax.Array,
    weights: jax.Array,
    device: Device,
) -> jax.Array:
    """The result of the first product takes the place of the second's `x`."""
    from pallas_gemm._backends.mosaic.skinny.plan import Plan
    from pallas_gemm._backends.mosaic.skinny.slots import kernels

    def ready(index: int, x: jax.Array) -> tuple[Slots, Plan, Arrays]:
        problem, own = products[index].problem, arrays[index]._replace(x=x.reshape(-1, 1, x.shape[-1]))
        plan = Plan(problem, configs[index], operands.gate_and_up_are_interleaved(problem, own.w))
        return products[index], plan, operands.prepared(problem, own, x.dtype)

    ids = ids.ravel()
    hidden = kernels.first_product(*ready(0, arrays[0].x), ids, device)
    weights = operands.as_float(weights, jnp.float32).reshape(-1, 1, 1)
    return kernels.second_product(*ready(1, hidden), ids, weights, device)


def why_not_low_rank(products: Sequence[Slots]) -> str | None:
    from pallas_gemm._backends.mosaic.skinny.slots import low_rank

    return low_rank.why_not(*(each.problem for each in products))


def run_low_rank(products: Sequence[Slots], arrays: Sequence[Any], device: Device) -> jax.Array:
    from pallas_gemm._backends.mosaic.skinny.slots import low_rank

    (first, second), (x, a, b, ids, scales, base) = products, arrays
    return low_rank.expand(second.problem, low_rank.shrink(first.problem, x, a, ids, scales, device), b, ids, base)
