"""The products with `jax.lax`'s arguments. JAX checks those and types the result, so its rules are not repeated."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._compat.jax_tracing import canonical_precision
from pallas_gemm._core import checks, grouping
from pallas_gemm.lax import _forms
from pallas_gemm.lax._forms import Axes

_ROWS_BY_EXPERTS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))


def _with_newer_keywords[**P](ours: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    """A call goes to `jax.lax` if it sets a keyword that only a later JAX has, such as `reduction_order`."""
    theirs = getattr(lax, ours.__name__)
    newer = inspect.signature(theirs).parameters.keys() - inspect.signature(ours).parameters.keys()

    @functools.wraps(ours)
    def either(*args: P.args, **keywords: P.kwargs) -> jax.Array:
        given = {name: value for name in newer if (value := keywords.pop(name, None)) is not None}
        return theirs(*args, **keywords, **given) if given else ours(*args, **keywords)

    return either


@_with_newer_keywords
def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.dot_general`, on our kernels if they can read both operands in place."""
    numbers = _hashable(dimension_numbers)
    return _dot(lhs, rhs, numbers, canonical_precision(precision), preferred_element_type, out_sharding)


@_with_newer_keywords
def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    group_offset: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: `[m, k]` times `[g, k, n]`, with `group_sizes[i]` rows for `rhs[i]`.

    With `group_offset`, `rhs[i]` takes the rows of group `group_offset + i`, and `group_sizes` may list more groups
    than `rhs` has. The rows of all other groups are 0.
    """
    return ragged_dot_general(
        lhs, rhs, group_sizes, _ROWS_BY_EXPERTS, precision, preferred_element_type, group_offset, out_sharding
    )


@_with_newer_keywords
def ragged_dot_general(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    group_offset: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.ragged_dot_general`. A ragged contracting dimension runs on the kernel of the weight gradient.

    There, entry `i` of the result is that of group `group_offset + i`, or 0 if there is no such group.
    """
    if group_offset is not None:
        group_offset = grouping.ids_as_int32("group_offset", group_offset)
        checks.require_shape("group_offset", group_offset, [(), (1,)], "the index of one group")
    settings = canonical_precision(precision), preferred_element_type, out_sharding
    return _ragged(lhs, rhs, group_sizes, group_offset, ragged_dot_dimension_numbers, *settings)


def _hashable(numbers: Any) -> Any:
    """JAX takes any sequence of integers for a list of axes, or one integer."""
    return tuple(tuple(tuple(map(operator.index, np.atleast_1d(axes))) for axes in pair) for pair in numbers)


def _has_kernel(lhs: jax.Array, rhs: jax.Array, out: Any, precision: Any) -> bool:
    return (
        all(each.dtype in checks.FLOATS for each in (lhs, rhs, out))
        and not any(map(jax.export.is_symbolic_dim, (*lhs.shape, *rhs.shape)))
        and not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and not (out.weak_type or out.sharding.spec.unreduced)
    )


@functools.partial(jax.jit, static_argnums=range(2, 6))
def _dot(lhs: jax.Array, rhs: jax.Array, numbers: Any, precision: Any, dtype: Any, out_sharding: Any) -> jax.Array:
    def theirs() -> jax.Array:
        return lax.dot_general(lhs, rhs, numbers, precision, dtype, out_sharding=out_sharding)

    [out] = jax.make_jaxpr(theirs)().out_avals
    if _has_kernel(lhs, rhs, out, precision) and (form := _forms.dense(*Axes.of(lhs.ndim, rhs.ndim, numbers))):
        return _forms.as_type(form(lhs, rhs, precision, out), out, has_sharding=True)
    return theirs()


@functools.partial(jax.jit, static_argnums=range(4, 8))
def _ragged(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    numbers: lax.RaggedDotDimensionNumbers,
    precision: Any,
    dtype: Any,
    out_sharding: Any,
) -> jax.Array:
    def theirs(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers, precision, dtype, out_sharding=out_sharding)

    def with_own_sizes(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        """JAX expects no more sizes than `rhs` has groups."""
        counts = [size for axis, size in enumerate(rhs.shape) if axis in numbers.rhs_group_dimensions]
        if offset is not None and counts and sizes.ndim:
            sizes = jnp.zeros((*sizes.shape[:-1], min(counts[0], sizes.shape[-1])), sizes.dtype)
        return theirs(lhs, rhs, sizes)

    avals = list(map(jax.typeof, (lhs, rhs, sizes)))
    if out_sharding is None:  # JAX would refuse sharded operands, but the primitives can infer the result's sharding.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            types = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals)
            [out] = jax.make_jaxpr(with_own_sizes)(*types).out_avals
    else:
        [out] = jax.make_jaxpr(with_own_sizes)(lhs, rhs, sizes).out_avals
    left, right = Axes.of(lhs.ndim, rhs.ndim, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    [ragged] = numbers.lhs_ragged_dimensions
    if ragged in left.batch:  # Groups of a batch change nothing, so no offset can either.
        return _dot(lhs, rhs, numbers.dot_dimension_numbers, precision, dtype, out_sharding)
    if _has_kernel(lhs, rhs, out, precision):
        ids = None if offset is None else _counted(sizes) - offset.reshape(())
        form = _forms.ragged_rows if ragged in left.free else _forms.ragged_sum
        result = form(lhs, rhs, sizes, ids, left, right, ragged, precision, out)
        return _forms.as_type(result, out, has_sharding=out_sharding is not None)
    if offset is None:
        return theirs(lhs, rhs, sizes)
    if right.group:  # JAX implements no offset.
        return theirs(lhs, _picked(rhs, _counted(sizes) - offset.reshape(()), *right.group), sizes)
    return _picked(theirs(lhs, rhs, sizes), _counted(sizes) + offset.reshape(()), 0)


def _counted(sizes: jax.Array) -> jax.Array:
    return jnp.arange(sizes.shape[-1], dtype=jnp.int32)


def _picked(array: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """An index out of range gives zeros."""
    return array.at[*[slice(None)] * axis, indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
