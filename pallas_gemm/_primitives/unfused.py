"""A product's bias, epilogue and fill, applied to its sums in jax.numpy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core import SKIPPED, Arrays, Groups, grouping
from pallas_gemm._core.problem import OperandKind, Settings, indices
from pallas_gemm._epilogue import Gating
from pallas_gemm._primitives import array_types
from pallas_gemm._primitives.folding import leading_shape, over_leading_axes


def _for_each_row(function: Callable[..., jax.Array], like: Any, columns: int, *args: Any) -> jax.Array:
    """Maps a `function` that returns `[m, columns]`, and shards the outcome as far as it can like the result."""
    shape = (*leading_shape(args, like.ndim - 2), like.shape[-2], columns)
    spec = [names if size != 1 else None for names, size in zip(array_types.spec_of(like), shape, strict=True)]
    mapped = functools.partial(over_leading_axes, function, like.ndim - 2)
    return array_types.automatically(mapped, *args, mesh=like.sharding.mesh, spec=spec)


def of_each_row(array: jax.Array, groups: Groups, like: Any) -> jax.Array:
    """From `[*lead, experts, 1, n]` to `[*lead, m, n]`. Rows without an expert hold anything."""

    def of_entry(array: jax.Array, groups: Groups) -> jax.Array:
        if not len(array):
            return jnp.zeros((like.shape[-2], array.shape[-1]), array.dtype)
        return array[:, 0][grouping.expert_of_each_row(groups, like.shape[-2], len(array))]

    return _for_each_row(of_entry, like, array.shape[-1], array, groups)


def gate_and_up(parts: Sequence[Any], gating: Gating | None) -> list[Any]:
    """A tangent that is None counts as an array."""
    if gating is None or len(parts) != 1:
        return list(parts)
    if (array := parts[0]) is None:
        return [None, None]
    if gating == "halves":
        return jnp.split(array_types.gathered(array, -1), 2, axis=-1)
    aval, spec = jax.typeof(array), array_types.spec_of(jax.typeof(array))

    def pairs(array: jax.Array) -> jax.Array:
        return array.reshape(*aval.shape[:-1], aval.shape[-1] // 2, 2)

    return [*jnp.unstack(array_types.automatically(pairs, array, mesh=aval.sharding.mesh, spec=(*spec, None)), axis=-1)]


def finish(
    product: Settings,
    sums: Sequence[Any],
    arrays: Arrays,
    epilogue: Callable[..., Any],
    like: Any,
    of_each_row: Callable[..., jax.Array] = of_each_row,
) -> jax.Array:
    """`like` is the type of the result before `transpose_out`. The epilogue gets arrays of its shape."""
    groups, gating, kinds, transpose_out = arrays.groups, product.gating, product.operand_kinds, product.transpose_out

    def has_expert(groups: Groups) -> jax.Array:
        return grouping.expert_of_each_row(groups, like.shape[-2], arrays.w[0].shape[-3])[:, None] != SKIPPED

    live = None if groups is None else _for_each_row(has_expert, like, 1, groups)

    def side(array: jax.Array) -> jax.Array:
        return array.squeeze(-3) if array.shape[-3] == 1 else of_each_row(array, groups, like)

    def operand(kind: OperandKind, array: Any) -> jax.Array:
        return indices(kind, *like.shape[-2:]) if array is None else side(array)

    def masked(value: jax.Array, elsewhere: Any) -> jax.Array:
        if live is None:
            return value
        return lax.select(*(array_types.spread(each, like) for each in (live, value, elsewhere)))

    values = [array_types.spread(each, like) for each in gate_and_up(sums, gating)]
    for position, bias in enumerate(gate_and_up(arrays.bias, gating)):
        values[position] += array_types.spread(side(bias).astype(jnp.float32), like)
    values += [array_types.spread(operand(*each), like) for each in zip(kinds, arrays.operands, strict=True)]
    # Masking the inputs too keeps a NaN, or an infinite slope, in a skipped row out of every gradient.
    result = epilogue(*(masked(value, jnp.ones((), value.dtype)) for value in values))
    result = array_types.spread(result, like).astype(like.dtype)
    fill = jnp.zeros((1, 1)) if arrays.fill is None else arrays.fill.squeeze(-3)
    result = masked(result, (fill.mT if transpose_out else fill).astype(like.dtype))
    return result.mT if transpose_out else result
