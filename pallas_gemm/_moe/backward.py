"""The transpose of the block's tangent, written out so that its products gather their rows and hold its derivatives."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_gemm._core import Arrays
from pallas_gemm._core.checks import common_dtype
from pallas_gemm._core.problem import Result
from pallas_gemm._epilogue.tracing import programs_of
from pallas_gemm._formats import qarray
from pallas_gemm._moe import routing
from pallas_gemm._moe.experts import Block, Sides, Values
from pallas_gemm._primitives import array_types, bilinear, extended, unfused
from pallas_gemm._primitives.changes import vjp_where
from pallas_gemm._primitives.gathered_gradient import gathered_or
from pallas_gemm._primitives.placement import placed_like
from pallas_gemm._primitives.product import Product

type _Tokens = tuple[jax.Array | None, jax.Array | None]  # What each of two factors is a copy of, if anything.
type _Many = Sequence[jax.Array]


class Kept(NamedTuple):
    values: Values
    sums: list[jax.Array]  # One for each array of `w_in`, or the gate's and the up's.

    def reread(self, after: jax.Array | None = None) -> tuple["Kept", Any]:
        """Without a barrier XLA would reuse the forward pass's copy of the tokens and its activation, so keep them."""
        x, sums, after = lax.optimization_barrier((self.values.x, self.sums, after))
        return Kept(self.values._replace(x=x), sums), after


def weighted_hidden(
    block: Block, values: Values, sums: Sequence[jax.Array], sides: Sides, weight_of_row: jax.Array
) -> jax.Array:
    return block.rounded(block.activate(sums, sides, values)).astype(jnp.float32) * weight_of_row


def cotangents(block: Block, kept: Kept, wanted: Values, of_result: jax.Array) -> Values:
    """`wanted` has the type of each cotangent, or None."""
    kept, dy = kept.reread(after=of_result.astype(dtype := block.options.inner_dtype))
    values, routes = kept.values, kept.values.routes
    dy_rows = block.spread(dy, routes)
    hidden, of_rows_weights, of_sums, of_sides = _through_activation(block, kept, wanted.sides, dy, dy_rows)

    def of_x() -> jax.Array:
        pairs = zip(of_sums, values.w_in, strict=True)
        parts = (bilinear.multiply(*_times_transposed(block.first, *pair, routes, dtype)) for pair in pairs)
        return routing.by_slot(functools.reduce(operator.add, parts), routes).astype(jnp.float32).sum(axis=1)

    def of_w(
        product: Product, pair: tuple[jax.Array, jax.Array], tokens: _Tokens, w: Any, like: Any
    ) -> jax.Array | None:
        return like and placed_like(_outer_sum(product, like, pair, tokens, routes), w, product.device)

    of_w_in = wanted.w_in
    if jax.tree.leaves(wanted.w_in):
        x_rows = block.spread(x := block.rounded(values.x), routes)
        parts = zip(of_sums, values.w_in, wanted.w_in, strict=True)
        of_w_in = tuple(of_w(block.first, (x_rows, part), (x, None), w, like) for part, w, like in parts)
    return Values(
        x=wanted.x and of_x().astype(wanted.x.dtype),
        weights=wanted.weights and routing.by_slot(of_rows_weights, routes)[..., 0].astype(wanted.weights.dtype),
        w_in=of_w_in,
        sides=of_sides,
        w_out=of_w(block.second, (hidden, dy_rows), (None, dy), values.w_out, wanted.w_out),
        bias_out=None,
    )


def _outer_sum(
    product: Product, like: Any, pair: tuple[jax.Array, jax.Array], tokens: _Tokens, routes: routing.Routes
) -> jax.Array:
    """`dw` from a product's rows and their cotangent. Where a kernel gathers, nothing reads the tokens' copy."""
    operation, factors = bilinear.outer_sum_for(product, like, *pair, routes.groups)
    x, cotangent = (rows if its is None else its for rows, its in zip(pair, tokens, strict=True))
    _, sources = bilinear.outer_sum_for(product, like, x, cotangent, routes.groups)
    of_x, of_cotangent = (None if its is None else routes.token_of_row for its in tokens)
    rows = (of_cotangent, of_x) if product.transpose_rhs else (of_x, of_cotangent)
    return gathered_or(operation, sources, rows, lambda: bilinear.outer_sum(operation, factors))


def _times_transposed(
    product: Product, rows: jax.Array, w: Any, routes: routing.Routes, dtype: Any
) -> tuple[Product, Arrays]:
    """Rows of no slot are left as they are, since nothing reads them."""
    rows = rows.astype(common_dtype(rows.dtype, qarray.values_of(w).dtype))
    product, arrays = bilinear.times_transposed(product, rows, w, routes.groups, dtype)
    return product, arrays._replace(fill=None)


def _through_activation(
    block: Block, kept: Kept, wanted: Sides, dy: jax.Array, dy_rows: jax.Array
) -> tuple[jax.Array, jax.Array, list[jax.Array], Sides]:
    """The weighted activation, and the cotangents of the rows' weights, the sums of each `w_in`, and the sides."""
    (values, sums), dtype, gating = kept, block.options.inner_dtype, block.first.gating
    weight_of_row = routing.weight_of_row(values.weights, values.routes)
    # Until it has been weighted, this product may be out of float16's range.
    wide = jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype
    product, arrays = _times_transposed(block.second, dy_rows, values.w_out, values.routes, wide)
    gather = extended.Gather(dy[:, None].astype(arrays.x.dtype), values.routes.token_of_row)

    def apart(of_hidden: jax.Array) -> tuple[jax.Array, jax.Array, list[jax.Array], Sides]:
        function = functools.partial(weighted_hidden, block, values)
        hidden, (of_sums, of_sides, of_weights) = vjp_where(
            function, (sums, values.sides, weight_of_row), (sums, wanted, weight_of_row), of_hidden.astype(jnp.float32)
        )
        return hidden.astype(dtype), of_weights, _like_w_in(block, values, of_sums), of_sides

    of_copy = functools.partial(bilinear.multiply, product, arrays)
    is_elementwise = not (block.first.unfused or block.options.format or jax.tree.leaves(wanted))
    if is_elementwise and (fused := _fused(block, kept, weight_of_row, product, arrays, gather)):

        def general() -> list[jax.Array]:
            hidden, of_weights, of_sums, _ = apart(of_copy())
            return [hidden, of_weights, *unfused.gate_and_up(of_sums, gating if gating == "interleaved" else None)]

        hidden, of_weights, *of_sums = fused(general)
        return hidden, of_weights, _like_w_in(block, values, of_sums), wanted
    return apart(extended.gathering_or(of_copy, product, arrays, gather))


def _like_w_in(block: Block, values: Values, parts: Sequence[jax.Array]) -> list[jax.Array]:
    if len(parts) == len(values.w_in):
        return list(parts)
    if block.first.gating == "halves":
        return [jnp.concatenate(parts, axis=1)]
    return [jnp.stack(parts, axis=2).reshape(len(parts[0]), -1)]


def _fused(
    block: Block, kept: Kept, weight_of_row: jax.Array, product: Product, arrays: Arrays, gather: extended.Gather
) -> extended.Fused | None:
    """The product with the activation's derivative for an epilogue."""
    (values, sums), first, dtype = kept, block.first, block.options.inner_dtype
    if not extended.may_fuse(product):
        return None
    sums, sides = unfused.gate_and_up(sums, first.gating), values.sides
    biases = [each.astype(jnp.float32) for each in unfused.gate_and_up(sides.bias, first.gating)]

    def epilogue(
        of_hidden: jax.Array,
        weight: jax.Array,
        sums: _Many,
        biases: _Many,
        operands: _Many,
        scalars: _Many,
    ) -> list[jax.Array]:
        def activation(*pre: jax.Array) -> jax.Array:
            [hidden] = core.jaxpr_as_fun(block.activation)(*scalars, *pre, *operands)
            return array_types.spread(hidden, jax.typeof(weight)).astype(jnp.float32)

        pre = [each.astype(jnp.float32) for each in sums]
        hidden, pull_back = jax.vjp(activation, *(map(jnp.add, pre, biases) if biases else pre))
        return [weight * hidden, of_hidden * hidden, *pull_back(weight * of_hidden)]

    wide, types = block.hidden.update(dtype=jnp.dtype(jnp.float32)), block.activation.in_avals
    of_scalars, of_operands = types[: len(sides.closed_over)], types[len(sides.closed_over) + len(sums) :]
    inputs = wide, wide, [block.hidden] * len(sums), [wide] * len(biases), of_operands, of_scalars
    if not (programs := programs_of(epilogue, *inputs)):
        return None
    hidden, of_weights, *of_sums = programs
    is_one_array = first.gating == "halves" and len(values.w_in) == 1
    results = [Result((hidden,), dtype), Result((of_weights,), wide.dtype, is_summed=True)]
    results += [Result(tuple(of_sums), dtype)] if is_one_array else [Result((each,), dtype) for each in of_sums]
    whole = [each[None] for each in (weight_of_row, *sums)]
    operands = (*whole, *biases, *sides.operands, *(each.reshape(1, 1, 1) for each in sides.closed_over))
    kinds = (*map(extended.kind_of_side, (*whole, *biases)), *first.operand_kinds)
    product = dataclasses.replace(product, program=hidden, operand_kinds=kinds, out_dtype=dtype)
    return extended.fused(product, arrays._replace(operands=operands), results, gather)
