"""The product and the weight gradient as primitives, with the derivatives that each makes from both.

A plain product is bilinear in `x` and `w`, and so is the weight gradient in its two factors; the transposes of each
are made of the two. A product with an epilogue is differentiated as a plain one, followed by the epilogue unfused.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from pallas_gemm._core import Arrays, Groups
from pallas_gemm._core.checks import common_dtype
from pallas_gemm._epilogue.program import IDENTITY
from pallas_gemm._formats import qarray
from pallas_gemm._formats.codec import as_plain
from pallas_gemm._primitives import array_types, unfused
from pallas_gemm._primitives.operation import Contraction, define
from pallas_gemm._primitives.placement import placed_like
from pallas_gemm._primitives.product import Product, leading_rank, zero_fill
from pallas_gemm._primitives.weight_gradient import Factors, OuterSum


def _settings(source: Contraction, dtype: np.dtype, out_dtype: np.dtype) -> dict[str, Any]:
    """Returns the settings of an operation on factors of `dtype` in the derivative of `source`."""
    # Without a precision, float32 is where bfloat16 and float16 meet, and must lose nothing.
    precision = source.precision or (lax.Precision.HIGHEST,) * 2 if dtype == jnp.float32 else None
    shared = {name: getattr(source, name) for name in ("device", "backend", "traced_groups", "recipe")}
    return {"out_dtype": out_dtype, "precision": precision, **shared}


def _multiply(source: Contraction, x: Any, w: Any, groups: Groups | None, out_dtype: Any, transpose_rhs: bool) -> Any:
    """`[*lead, m, k]` times `[*lead, experts, k, n]`. Rows without an expert are 0."""
    settings = _settings(source, common_dtype(x.dtype, qarray.values_of(w).dtype), out_dtype)
    fill = None if groups is None else zero_fill(x.ndim - 2)
    product = Product(**settings, transpose_rhs=transpose_rhs, derived=True)
    return multiply(product, Arrays(jnp.expand_dims(x, -2), (w,), (), (), groups, fill))


def of_each_row(source: Contraction, array: jax.Array, groups: Groups, like: Any) -> jax.Array:
    """`unfused.of_each_row`, with a tangent whose transpose adds each expert's rows in a fixed order, in float32."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return unfused.of_each_row(array, groups, like)
    lookup = jax.custom_jvp(functools.partial(unfused.of_each_row, like=like))

    @lookup.defjvp
    def as_product(primals: Any, tangents: Any) -> Any:
        rows = lookup(*primals)
        ones = jnp.ones((*rows.shape[:-1], 1), rows.dtype)
        ones = array_types.resharded(ones, like.sharding.mesh, (*array_types.spec_of(jax.typeof(rows))[:-1], None))
        exact = dataclasses.replace(source, precision=None, recipe=None)
        tangent = _multiply(exact, ones, tangents[0], primals[1], rows.dtype, transpose_rhs=False)
        return rows, array_types.spread(tangent, jax.typeof(rows))

    # The copies, because JAX fails on a NumPy array that reaches a custom_jvp through vmap.
    return lookup(*jax.tree.map(jnp.copy, (array, groups)))


def finish(product: Product, sums: Sequence[Any], arrays: Arrays, epilogue: Callable[..., Any], like: Any) -> jax.Array:
    return unfused.finish(product, sums, arrays, epilogue, like, functools.partial(of_each_row, product))


def _is_linear(product: Product) -> bool:
    return product.traced is None and product.gating is None and product.program == IDENTITY


def _derived(product: Product) -> Product:
    return dataclasses.replace(product, derived=True, config=None)


def _product_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: Product, tree: Any) -> Any:
    arrays, changes = (jax.tree.unflatten(tree, leaves) for leaves in (primals, tangents))
    if not _is_linear(operation):
        return _jvp_through(functools.partial(_unfused, _derived(operation)), primals, tangents, tree)
    result = multiply(operation, arrays)
    fill = None if arrays.groups is None else zero_fill(leading_rank(arrays))
    plain, terms = arrays._replace(bias=(), fill=fill), []
    if _changes(changes.x):
        terms.append(multiply(_derived(operation), plain._replace(x=changes.x)))
    if _changes(changes.w[0]):
        dw = placed_like(changes.w[0], arrays.w[0], operation.device)
        terms.append(multiply(_derived(operation), plain._replace(w=(dw,))))
    bias, fill = tuple(filter(_changes, changes.bias)), changes.fill if _changes(changes.fill) else None
    if bias or fill is not None:
        sides, like = arrays._replace(bias=bias, fill=fill), operation.epilogue_type(arrays)
        terms.append(finish(operation, [jnp.zeros((), jnp.float32)], sides, lambda sums: sums, like))
    return [result], [_total(terms, jax.typeof(result))]


def _changes(tangent: Any) -> bool:
    """A `QArray` is a constant, whatever the tangents of its scales."""
    return not isinstance(tangent, ad.Zero | qarray.QArray | None) and tangent.dtype != jax.dtypes.float0


def _total(terms: Sequence[jax.Array], like: Any) -> Any:
    if not terms:
        return ad.Zero(like.to_tangent_aval())
    typed = (term if jax.typeof(term) == like else array_types.spread(term, like) for term in terms)
    return functools.reduce(operator.add, typed)


def _unfused(product: Product, arrays: Arrays) -> jax.Array:
    count, like = len(arrays.operands) - product.traced.scalars, product.epilogue_type(arrays)
    own = dataclasses.replace(product, operand_kinds=product.operand_kinds[:count])
    shapes = jax.tree.map(jax.typeof, arrays.w)

    # Only the sums are kept for the backward pass, which computes the epilogue's steps again.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def after_sums(sums: Sequence[jax.Array], sides: Arrays) -> jax.Array:
        epilogue = functools.partial(product.traced, sides.operands[count:])
        return finish(own, sums, sides._replace(w=shapes, operands=sides.operands[:count]), epilogue, like)

    return after_sums(product.sums(arrays, multiply), arrays._replace(x=None, w=()))


def _jvp_through(
    function: Callable[[Any], jax.Array], primals: Sequence[Any], tangents: Sequence[Any], tree: Any
) -> Any:
    """Differentiates by only the leaves that change, so that no product is spent on zeros."""
    changing = [index for index, tangent in enumerate(tangents) if _changes(tangent)]

    def of_changing(*values: Any) -> list[jax.Array]:
        return [function(_with_leaves(tree, primals, dict(zip(changing, values, strict=True))))]

    return jax.jvp(of_changing, [primals[index] for index in changing], [tangents[index] for index in changing])


def _with_leaves(tree: Any, leaves: Sequence[Any], replaced: dict[int, Any]) -> Any:
    return jax.tree.unflatten(tree, [replaced.get(index, leaf) for index, leaf in enumerate(leaves)])


def _product_transpose(of_results: Any, *leaves: Any, operation: Product, tree: Any) -> list[Any]:
    linear = {index: leaf.aval for index, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)}
    arrays: Arrays = jax.tree.unflatten(tree, leaves)
    if isinstance(cotangent := of_results[0], ad.Zero):
        return [None] * len(leaves)
    if _is_linear(operation) and len(linear) == 1 and any(map(ad.is_undefined_primal, (arrays.x, *arrays.w))):
        rule = _x_cotangent if ad.is_undefined_primal(arrays.x) else _w_cotangent
        cotangents = [rule(operation, arrays, cotangent.mT if operation.transpose_out else cotangent)]
    else:  # Only `jax.linear_transpose` comes here. The transpose of a linear function is its VJP anywhere.
        zeros = {index: array_types.spread(jnp.zeros((), aval.dtype), aval) for index, aval in linear.items()}
        _, pull_back = jax.vjp(lambda values: multiply(operation, _with_leaves(tree, leaves, values)), zeros)
        cotangents = jax.tree.leaves(pull_back(cotangent))
    return list(map(dict(zip(linear, cotangents, strict=True)).get, range(len(leaves))))


def _plane_parts(product: Product, array: jax.Array, axis: int) -> Sequence[jax.Array]:
    if not product.plane_splits:
        return [array]
    bounds = itertools.pairwise((0, *product.plane_splits, array.shape[axis]))
    return lax.split(array_types.gathered(array, axis), [end - start for start, end in bounds], axis % array.ndim)


def _x_cotangent(product: Product, arrays: Arrays, cotangent: jax.Array) -> jax.Array:
    x, [w] = arrays.x.aval, arrays.w
    dtype = common_dtype(x.dtype, qarray.values_of(w).dtype)
    if isinstance(w, qarray.QArray):  # Planes may end inside a block, and prepared scales serve only sums over K.
        w = as_plain(w, dtype) if product.plane_splits else qarray.with_leaves(w, scales=w.scales)
    w_parts = _plane_parts(product, w, -2 if product.transpose_rhs else -1)
    planes = [
        _multiply(product, part, w_part, arrays.groups, x.dtype, not product.transpose_rhs)
        for part, w_part in zip(_plane_parts(product, cotangent.astype(dtype), -1), w_parts, strict=True)
    ]
    return array_types.summed(jnp.stack(planes, axis=-2), x)


def _w_cotangent(product: Product, arrays: Arrays, cotangent: jax.Array) -> jax.Array:
    w = arrays.w[0].aval
    dtype = common_dtype(qarray.values_of(arrays.x).dtype, w.dtype)
    operation = OuterSum.of_weights(w, **_settings(product, dtype, w.dtype))
    planes = jnp.unstack(as_plain(arrays.x, dtype), axis=-2)
    pairs = zip(planes, _plane_parts(product, cotangent.astype(dtype), -1), strict=True)
    parts = [
        outer_sum(operation, Factors(*(pair[::-1] if product.transpose_rhs else pair), arrays.groups)) for pair in pairs
    ]
    return array_types.summed(jnp.concatenate(parts, axis=-2 if product.transpose_rhs else -1), w)


def _outer_sum_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: OuterSum, tree: Any) -> Any:
    result = outer_sum(operation, jax.tree.unflatten(tree, primals))
    terms = [
        outer_sum(operation, _with_leaves(tree, primals, {side: tangents[side]}))
        for side in (0, 1)
        if _changes(tangents[side])
    ]
    return [result], [_total(terms, jax.typeof(result))]


def _outer_sum_transpose(of_results: Any, *leaves: Any, operation: OuterSum, tree: Any) -> list[Any]:
    cotangents: list[Any] = [None] * len(leaves)
    if not isinstance(cotangent := of_results[0], ad.Zero):
        side = int(ad.is_undefined_primal(leaves[1]))
        linear, other, groups = leaves[side].aval, leaves[1 - side], jax.tree.unflatten(tree, leaves).groups
        rows = _multiply(operation, other, cotangent.astype(other.dtype), groups, linear.dtype, transpose_rhs=side == 0)
        cotangents[side] = array_types.summed(rows, linear)
    return cotangents


multiply = define("pallas_gemm_product", _product_jvp, _product_transpose)
outer_sum = define("pallas_gemm_weight_gradient", _outer_sum_jvp, _outer_sum_transpose)
