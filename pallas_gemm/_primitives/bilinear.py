"""The product and the weight gradient as primitives, with the derivatives that each makes from both.

A plain product is bilinear in `x` and `w`, and so is the weight gradient in its two factors; the transposes of each
are made of the two. A product with an epilogue is differentiated as a plain one followed by the epilogue.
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
from pallas_gemm._primitives import array_types, extended, unfused
from pallas_gemm._primitives.changes import is_change, jvp_where, with_leaves
from pallas_gemm._primitives.operation import Contraction, define
from pallas_gemm._primitives.placement import placed_like
from pallas_gemm._primitives.product import Product, leading_rank, zero_fill
from pallas_gemm._primitives.weight_gradient import Factors, OuterSum


def _settings(source: Contraction, dtype: np.dtype, out_dtype: np.dtype) -> dict[str, Any]:
    """Returns the settings of an operation on factors of `dtype` in the derivative of `source`."""
    # Without a precision, float32 is where bfloat16 and float16 meet, and must lose nothing.
    precision = source.precision or (lax.Precision.HIGHEST,) * 2 if dtype == jnp.float32 else None
    shared = {
        name: getattr(source, name) for name in ("device", "backend", "traced_groups", "recipe", "gradient_config")
    }
    return {"out_dtype": out_dtype, "precision": precision, **shared}


def _derived_product(
    source: Contraction, x: Any, w: Any, groups: Groups | None, out_dtype: Any, transpose_rhs: bool
) -> tuple[Product, Arrays]:
    """`[*lead, m, k]` times `[*lead, experts, k, n]`. Rows without an expert are 0."""
    settings = _settings(source, common_dtype(x.dtype, qarray.values_of(w).dtype), out_dtype)
    fill = None if groups is None else zero_fill(x.ndim - 2)
    product = Product(**settings, transpose_rhs=transpose_rhs, derived=True)
    return product, Arrays(jnp.expand_dims(x, -2), (w,), (), (), groups, fill)


def times_transposed(product: Product, cotangent: jax.Array, w: Any, groups: Any, dtype: Any) -> tuple[Product, Arrays]:
    """The product that gives `dx`."""
    if isinstance(w, qarray.QArray):  # Prepared scales serve only sums over K.
        w = qarray.with_leaves(w, scales=w.scales)
    return _derived_product(product, cotangent, w, groups, dtype, not product.transpose_rhs)


def outer_sum_for(
    product: Product, w: Any, x: jax.Array, cotangent: jax.Array, groups: Any
) -> tuple[OuterSum, Factors]:
    """The operation that gives `dw`, for weights of the type `w`."""
    dtype = common_dtype(x.dtype, w.dtype)
    left, right = (each.astype(dtype) for each in ((cotangent, x) if product.transpose_rhs else (x, cotangent)))
    return OuterSum.of_weights(w, **_settings(product, dtype, w.dtype)), Factors(left, right, groups)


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
        exact = dataclasses.replace(source, precision=None, recipe=None, gradient_config=None)
        change = multiply(*_derived_product(exact, ones, tangents[0], primals[1], rows.dtype, transpose_rhs=False))
        return rows, array_types.spread(change, jax.typeof(rows))

    # The copies, because JAX fails on a NumPy array that reaches a custom_jvp through vmap.
    return lookup(*jax.tree.map(jnp.copy, (array, groups)))


def finish(product: Product, sums: Sequence[Any], arrays: Arrays, epilogue: Callable[..., Any], like: Any) -> jax.Array:
    return unfused.finish(product, sums, arrays, epilogue, like, functools.partial(of_each_row, product))


def _is_linear(product: Product) -> bool:
    return product.traced is None and product.gating is None and product.program == IDENTITY


def _derived(product: Product) -> Product:
    return dataclasses.replace(product, derived=True, config=None)


def tangent(product: Product, arrays: Arrays, of_x: Any, of_w: Any) -> jax.Array | None:
    """Of a product without an epilogue, leaving out its bias and its fill. None if neither operand changes."""
    fill = None if arrays.groups is None else zero_fill(leading_rank(arrays))
    plain, terms = arrays._replace(bias=(), fill=fill), []
    if is_change(of_x):
        terms.append(multiply(_derived(product), plain._replace(x=of_x)))
    if is_change(of_w):
        terms.append(multiply(_derived(product), plain._replace(w=(placed_like(of_w, arrays.w[0], product.device),))))
    return total(terms, product.result_type(arrays)) if terms else None


def _product_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: Product, tree: Any) -> Any:
    arrays, changes = (jax.tree.unflatten(tree, leaves) for leaves in (primals, tangents))
    if not _is_linear(operation):
        result, change = _jvp_with_epilogue(operation, arrays, changes)
        return [result], [total([change], jax.typeof(result))]
    result, terms = multiply(operation, arrays), [tangent(operation, arrays, changes.x, changes.w[0])]
    bias, fill = tuple(filter(is_change, changes.bias)), changes.fill if is_change(changes.fill) else None
    if bias or fill is not None:
        sides, like = arrays._replace(bias=bias, fill=fill), operation.epilogue_type(arrays)
        terms.append(finish(operation, [jnp.zeros((), jnp.float32)], sides, lambda sums: sums, like))
    return [result], [total(terms, jax.typeof(result))]


def total(terms: Sequence[jax.Array | None], like: Any) -> Any:
    typed = [term if jax.typeof(term) == like else array_types.spread(term, like) for term in terms if term is not None]
    return functools.reduce(operator.add, typed) if typed else ad.Zero(like.to_tangent_aval())


def _jvp_with_epilogue(product: Product, arrays: Arrays, changes: Arrays) -> tuple[jax.Array, jax.Array | None]:
    count, like = len(arrays.operands) - product.traced.scalars, product.epilogue_type(arrays)
    own = dataclasses.replace(product, operand_kinds=product.operand_kinds[:count])
    shapes, float32 = jax.tree.map(jax.typeof, arrays.w), np.dtype(np.float32)

    # Only the sums are kept for the backward pass, which computes the epilogue's steps again.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def after_sums(sums: Sequence[jax.Array], sides: Arrays) -> jax.Array:
        epilogue = functools.partial(product.traced, sides.operands[count:])
        return finish(own, sums, sides._replace(w=shapes, operands=sides.operands[:count]), epilogue, like)

    parts = _derived(product).parts(arrays, float32)
    of_sums = [tangent(*part, changes.x, of_w) for part, of_w in zip(parts, changes.w, strict=True)]
    sides, of_sides = (each._replace(x=None, w=()) for each in (arrays, changes))
    if not (fused := extended.keeping_sums(product, arrays, float32)):
        return jvp_where(after_sums, ([multiply(*part) for part in parts], sides), (of_sums, of_sides))

    def apart() -> list[jax.Array]:
        sums = [multiply(*part) for part in parts]
        return [after_sums(sums, sides), *unfused.gate_and_up(sums, product.gating)]

    result, *sums = fused(apart)
    return result, jvp_where(after_sums, (sums, sides), (unfused.gate_and_up(of_sums, product.gating), of_sides))[1]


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
        _, pull_back = jax.vjp(lambda values: multiply(operation, with_leaves(tree, leaves, values)), zeros)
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
    if isinstance(w, qarray.QArray) and product.plane_splits:  # A plane may end inside a block.
        w = as_plain(w, dtype)
    w_parts = _plane_parts(product, w, -2 if product.transpose_rhs else -1)
    planes = [
        multiply(*times_transposed(product, part, w_part, arrays.groups, x.dtype))
        for part, w_part in zip(_plane_parts(product, cotangent.astype(dtype), -1), w_parts, strict=True)
    ]
    return array_types.summed(jnp.stack(planes, axis=-2), x)


def _w_cotangent(product: Product, arrays: Arrays, cotangent: jax.Array) -> jax.Array:
    w = arrays.w[0].aval
    planes = jnp.unstack(as_plain(arrays.x, common_dtype(qarray.values_of(arrays.x).dtype, w.dtype)), axis=-2)
    pairs = zip(planes, _plane_parts(product, cotangent, -1), strict=True)
    parts = [outer_sum(*outer_sum_for(product, w, *pair, arrays.groups)) for pair in pairs]
    return array_types.summed(jnp.concatenate(parts, axis=-2 if product.transpose_rhs else -1), w)


def _outer_sum_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: OuterSum, tree: Any) -> Any:
    result = outer_sum(operation, jax.tree.unflatten(tree, primals))
    terms = [
        outer_sum(operation, with_leaves(tree, primals, {side: tangents[side]}))
        for side in (0, 1)
        if is_change(tangents[side])
    ]
    return [result], [total(terms, jax.typeof(result))]


def _outer_sum_transpose(of_results: Any, *leaves: Any, operation: OuterSum, tree: Any) -> list[Any]:
    cotangents: list[Any] = [None] * len(leaves)
    if not isinstance(cotangent := of_results[0], ad.Zero):
        side = int(ad.is_undefined_primal(leaves[1]))
        linear, other, groups = leaves[side].aval, leaves[1 - side], jax.tree.unflatten(tree, leaves).groups
        product = _derived_product(operation, other, cotangent.astype(other.dtype), groups, linear.dtype, side == 0)
        cotangents[side] = array_types.summed(multiply(*product), linear)
    return cotangents


multiply = define("pallas_gemm_product", _product_jvp, _product_transpose)
outer_sum = define("pallas_gemm_weight_gradient", _outer_sum_jvp, _outer_sum_transpose)
