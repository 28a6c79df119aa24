"""Brings the operands of a general dot into the forms that the kernels take."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._api.products import grouped_matmul, matmul
from pallas_gemm._core import Groups, checks, grouping
from pallas_gemm._core.device import current_device
from pallas_gemm._primitives import array_types, bilinear
from pallas_gemm._primitives.weight_gradient import Factors, OuterSum


class Axes(NamedTuple):
    """What a dot does with each axis of one operand."""

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    group: tuple[int, ...]
    free: tuple[int, ...]

    @classmethod
    def of(cls, lhs_rank: int, rhs_rank: int, numbers: Any, rhs_group: Sequence[int] = ()) -> tuple["Axes", "Axes"]:
        def of_operand(rank: int, summed: Sequence[int], batch: Sequence[int], group: Sequence[int]) -> "Axes":
            free = tuple(axis for axis in range(rank) if axis not in (*summed, *batch, *group))
            return cls(tuple(batch), tuple(summed), tuple(group), free)

        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
        return of_operand(lhs_rank, lhs_summed, lhs_batch, ()), of_operand(rhs_rank, rhs_summed, rhs_batch, rhs_group)


def _arranged(array: jax.Array, lead: Sequence[int], *merged: Sequence[int]) -> jax.Array:
    """Puts the axes `lead` first, and then makes one axis of each list of axes."""
    parts, aval = [*((axis,) for axis in lead), *merged], jax.typeof(array)
    shape = [math.prod(aval.shape[axis] for axis in part) for part in parts]
    spec = [tuple(jax.tree.leaves([array_types.spec_of(aval)[axis] for axis in part])) or None for part in parts]
    sharding = aval.sharding.update(spec=aval.sharding.spec.update(partitions=spec)) if any(spec) else None
    return lax.reshape(lax.transpose(array, [axis for part in parts for axis in part]), shape, out_sharding=sharding)


def as_type(result: jax.Array, out: Any, has_sharding: bool) -> jax.Array:
    """Parts the axes that were merged. Without `has_sharding` the result keeps its own."""
    if not (has_sharding and out.sharding.mesh.explicit_axes):
        return result.reshape(out.shape)
    if result.shape == out.shape:
        return jax.sharding.reshard(result, out.sharding)
    return lax.reshape(result, out.shape, out_sharding=out.sharding)


def dense(left: Axes, right: Axes) -> Callable[[jax.Array, jax.Array, Any, Any], jax.Array] | None:
    """None if an operand would first be copied, which XLA's own dot may not need, or if `rhs` is no matrix."""
    if not (left.summed and right.free):
        return None
    left_summed, right_summed = zip(*sorted(zip(left.summed, right.summed, strict=True)), strict=True)

    def lies(*axes: int) -> bool:
        return list(axes) == sorted(axes)

    is_upright = lies(*right.batch, *right_summed, *right.free)

    def as_product(lhs: jax.Array, rhs: jax.Array, precision: Any, out: Any) -> jax.Array:
        # Rows that share weights keep their axes, any of which may be sharded.
        lead, rows = (left.batch, left.free) if left.batch else (left.free[:-1], left.free[-1:])
        w = _arranged(rhs, right.batch, *((right_summed, right.free) if is_upright else (right.free, right_summed)))
        x = _arranged(lhs, lead, rows, left_summed)
        return matmul(x, w, out_dtype=out.dtype, precision=precision, transpose_rhs=not is_upright)

    def as_outer_sum(lhs: jax.Array, rhs: jax.Array, precision: Any, out: Any) -> jax.Array:
        factors = (
            _arranged(array, (*axes.batch, *summed[:-1]), summed[-1:], axes.free)
            for array, axes, summed in ((lhs, left, left_summed), (rhs, right, right_summed))
        )
        return _outer_sum(Factors(next(factors), next(factors), None), len(left.batch), 1, precision, out.dtype, ())

    if lies(*left.batch, *left.free, *left_summed) and (is_upright or lies(*right.batch, *right.free, *right_summed)):
        return as_product
    return as_outer_sum if is_upright and lies(*left.batch, *left_summed, *left.free) else None


def _around(axes: tuple[int, ...], position: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return axes[:position], axes[position:]


def _sizes_of_rows(sizes: jax.Array, array: jax.Array, merged: Sequence[int]) -> jax.Array:
    """The sizes count along the first of the merged axes."""
    length, *inner = (array.shape[axis] for axis in merged)
    sizes = array_types.gathered(grouping.ids_as_int32("group_sizes", sizes), -1)
    return jnp.clip(sizes, 0, length) * math.prod(inner) if inner else sizes


def ragged_rows(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    ids: jax.Array | None,
    left: Axes,
    right: Axes,
    ragged: int,
    precision: Any,
    out: Any,
) -> jax.Array:
    """The ragged axis is a free one. Each entry of the free axes before it has groups of its own."""
    outer, rows = _around(left.free, left.free.index(ragged))
    transpose_rhs = max(right.summed, default=-1) > max(right.free, default=-1)
    matrix = (right.free, right.summed) if transpose_rhs else (right.summed, right.free)

    def product(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        groups = Groups.from_sizes(sizes, ids)
        return grouped_matmul(x, w, groups, out_dtype=out.dtype, precision=precision, transpose_rhs=transpose_rhs)

    x, w = (
        _arranged(lhs, (*left.batch, *outer), rows, left.summed),
        _arranged(rhs, (*right.batch, *right.group), *matrix),
    )
    sizes = _sizes_of_rows(sizes, lhs, rows)
    if sizes.ndim > 1:
        sizes = _led_like(sizes, x, sizes.ndim - 1)
    mapped: Callable[..., jax.Array] = product
    for w_axis in [None] * len(outer) + [0] * len(left.batch):
        mapped = jax.vmap(mapped, (0, w_axis, 0 if sizes.ndim > 1 else None))
    return mapped(x, _led_like(w, x, len(left.batch)), sizes)


def _led_like(array: jax.Array, like: jax.Array, rank: int) -> jax.Array:
    """`vmap` takes only axes that are sharded alike."""
    lead, own = array_types.spec_of(jax.typeof(like))[:rank], array_types.spec_of(jax.typeof(array))
    if lead == own[:rank]:
        return array
    rest = (None if set(jax.tree.leaves(names)) & set(jax.tree.leaves(lead)) else names for names in own[rank:])
    return array_types.resharded(array, array_types.mesh_of(map(jax.typeof, (like, array))), (*lead, *rest))


def ragged_sum(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    ids: jax.Array | None,
    left: Axes,
    right: Axes,
    ragged: int,
    precision: Any,
    out: Any,
) -> jax.Array:
    """The ragged axis is a summed one. Each entry of the summed axes before it has groups of its own."""
    position = left.summed.index(ragged)

    def factor(array: jax.Array, axes: Axes) -> jax.Array:
        outer, rows = _around(axes.summed, position)
        return _arranged(array, (*axes.batch, *outer), rows, axes.free)

    def led(leaf: jax.Array) -> jax.Array:
        return lax.expand_dims(leaf, range(len(left.batch) + position + 1 - leaf.ndim))

    groups = jax.tree.map(led, Groups(_sizes_of_rows(sizes, lhs, left.summed[position:]), None, ids, None))
    factors = Factors(factor(lhs, left), factor(rhs, right), groups)
    expert_axes = tuple(jax.tree.leaves(array_types.spec_of(out)[0]))
    result = _outer_sum(factors, len(left.batch), sizes.shape[-1], precision, out.dtype, expert_axes)
    return jnp.moveaxis(result, -3, 0)


def _outer_sum(
    factors: Factors, batch: int, experts: int, precision: Any, out_dtype: Any, expert_axes: tuple[Any, ...]
) -> jax.Array:
    """Returns `[*batch, experts, p, q]`. The factors' other leading axes are summed."""
    dtypes, rank = (factors.left.dtype, factors.right.dtype), factors.left.ndim - 2
    dtype = checks.common_dtype(*dtypes)
    # bfloat16 and float16 meet in float32, and must lose nothing there.
    precision = (precision or (lax.Precision.DEFAULT,) * 2) if jnp.float32 in dtypes else (lax.Precision.HIGHEST,) * 2
    operation = OuterSum(
        device=current_device(),
        out_dtype=out_dtype,
        precision=precision if dtype == jnp.float32 else None,
        traced_groups=True,
        experts=experts,
        kept=tuple(axis < batch for axis in range(rank)),
        expert_axes=expert_axes,
    )
    left, right = (array_types.guard_reduced(each).astype(dtype) for each in factors[:2])
    return lax.squeeze(bilinear.outer_sum(operation, Factors(left, right, factors.groups)), range(batch, rank))
