"""The operands in the form that the Blackwell kernel loads."""

import jax
import jax.numpy as jnp

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.sm100.plan import Plan
from pallas_gemm._core.problem import Arrays
from pallas_gemm._formats.qarray import QArray, values_of, with_leaves
from pallas_gemm._formats.scale_words import scale_words


def prepared(plan: Plan, arrays: Arrays) -> Arrays:
    """Scales become `[experts or planes, words along K, lines]`, so that a tile's strip is one box."""
    if plan.mainloop != "block_scaled":
        arrays = operands.prepared(plan.problem, arrays, plan.x_dtype)
        if not isinstance(arrays.x, QArray):
            return arrays
        return arrays._replace(x=with_leaves(arrays.x, scales=operands.aligned(arrays.x.scales.transpose(1, 2, 0))))
    x = arrays.x
    plain = operands.prepared(plan.problem, arrays._replace(x=x.values), plan.x_dtype)
    x = with_leaves(x, scales=x.scales.swapaxes(0, 1))
    if x.global_scale is not None and x.global_scale.size:
        x = with_leaves(x, global_scale=x.global_scale.swapaxes(0, 1))
    return plain._replace(x=_with_words(x, plain.x), w=tuple(map(_with_words, arrays.w, map(values_of, plain.w))))


def _with_words(q: QArray, values: jax.Array) -> QArray:
    words = scale_words(q) if q.scales.size else jnp.zeros((1, 1, 1), jnp.int32)
    return with_leaves(q, values=values, scales=operands.aligned(words.mT))
