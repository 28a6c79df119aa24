"""`dx` through quantized weights. It sums over their rows, across the blocks, which few kernels can decode."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm import _dispatch
from pallas_gemm._core import Arrays, Device, Groups, Problem, ceil_div, grouping
from pallas_gemm._core.problem import filled
from pallas_gemm._formats import qarray
from pallas_gemm._formats.codec import decode
from pallas_gemm._primitives.operation import Launch, Launcher

_COPY_BYTES = 256 * 2**20
_COPY_OVER_RESULT = 4  # Each turn rewrites the result, which must stay cheap beside its dequantizing.


def without(problem: Problem) -> Problem:
    """The product with such weights dequantized. Any other product comes back as it is."""
    if not problem.sums_across_blocks:
        return problem
    return dataclasses.replace(problem, w_dtype=problem.x_dtype, w_format=None, w_has_zeros=False)


def multiply(problem: Problem, arrays: Arrays, device: Device, backend: str | None, launch: Launcher) -> jax.Array:
    """No size is 0."""
    plain = without(problem)
    if as_stored := _dispatch.choose_extended(problem, plain, device, backend, None):
        extended, config = _dispatch.load_backend(as_stored.backend).run_extended, as_stored.config
        return launch(Launch(problem, as_stored), lambda: extended(problem, arrays, config, device)[0])
    choice = _dispatch.choose(plain, device, backend, None)
    run = _dispatch.load_backend(choice.backend).run
    if choice.backend == "xla":  # It dequantizes one expert at a time, whichever way the blocks lie.
        return launch(Launch(plain, choice), lambda: run(problem, arrays, choice.config, device))

    def on_copy(problem: Problem, arrays: Arrays) -> jax.Array:
        return run(problem, arrays._replace(w=(decode(arrays.w[0], plain.w_dtype),)), choice.config, device)

    def in_turns() -> jax.Array:
        if problem.groups is None or (count := _experts_in_a_turn(plain)) == problem.experts:
            return on_copy(plain, arrays)
        offsets, ids = grouping.resolve(arrays.groups, problem.m, problem.experts)

        def turn(index: jax.Array, result: jax.Array) -> jax.Array:
            first = jnp.minimum(index * count, problem.experts - count)  # The last may repeat some experts.

            def own(leaf: jax.Array) -> jax.Array:
                return leaf if len(leaf) == 1 else lax.dynamic_slice_in_dim(leaf, first, count)

            w = qarray.map_leaves(arrays.w[0], own, lambda _, leaf: own(leaf))
            some = arrays._replace(w=(w,), groups=Groups(None, offsets, ids - first, None), fill=result)
            return on_copy(dataclasses.replace(plain, experts=count), some)

        return lax.fori_loop(jnp.int32(0), ceil_div(problem.experts, count), turn, filled(problem, arrays))

    return launch(Launch(plain, choice), in_turns)


def _experts_in_a_turn(plain: Problem) -> int:
    room = max(_COPY_BYTES, _COPY_OVER_RESULT * plain.out.size * plain.out_dtype.itemsize)
    most = max(room // (plain.n * plain.k * plain.w_dtype.itemsize), 1)
    return ceil_div(plain.experts, ceil_div(plain.experts, most))
