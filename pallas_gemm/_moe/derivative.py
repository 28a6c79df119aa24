"""The block's derivative, which keeps only the first product's sums beside the arguments.

The routing weight moves from a row of the second product to the activation that it is made of. Its gradient is then a
sum over the activation's columns, so no row of width H is needed twice. The backward pass makes the rest again.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_gemm._api import call
from pallas_gemm._compat.remat import transposable_checkpoint
from pallas_gemm._core import Arrays
from pallas_gemm._formats.qarray import QArray
from pallas_gemm._moe import backward, routing
from pallas_gemm._moe.backward import Kept, weighted_hidden
from pallas_gemm._moe.experts import Block, Values
from pallas_gemm._primitives import array_types, bilinear, extended, unfused
from pallas_gemm._primitives.changes import is_change, jvp_where
from pallas_gemm._primitives.shortcut import already_made, is_on_one_device, with_transpose

PRE_ACTIVATION = "pallas_gemm.moe.pre_activation"


def differentiable(block: Block, values: Values) -> jax.Array:
    forward = jax.custom_jvp(block.forward)
    forward.defjvp(functools.partial(_jvp, block), symbolic_zeros=True)
    return forward(values)


def _jvp(block: Block, primals: tuple[Values], tangents: tuple[Values]) -> tuple[jax.Array, jax.Array]:
    [values] = primals
    changes = jax.tree.map(_changing, tangents[0]._replace(routes=None), is_leaf=lambda each: isinstance(each, QArray))
    if block.options.format:  # The products now take dequantized rows, which a named backend need not.
        first, second = (dataclasses.replace(each, derived=True) for each in (block.first, block.second))
        block = dataclasses.replace(block, first=first, second=second)
    hidden, sums = _hidden_and_sums(block, values)
    result = block.combine(block.rounded(hidden), values)
    like = jax.typeof(result)

    @transposable_checkpoint
    def tangent(kept: Kept, changes: Values) -> jax.Array:
        changes, others = _together(changes), kept.values
        terms: list[jax.Array | None] = []
        if jax.tree.leaves(of_rows := changes._replace(bias_out=None)):
            linear, transpose = functools.partial(_tangent, block), functools.partial(backward.cotangents, block)
            terms.append(with_transpose(linear, transpose, kept, of_rows))
        if others.bias_out is not None:
            of_bias = functools.partial(_weighted_bias, block, others.routes)
            terms.append(jvp_where(of_bias, (others.weights, others.bias_out), (changes.weights, changes.bias_out))[1])
        return bilinear.total(terms, like.update(dtype=jnp.dtype(jnp.float32))).astype(like.dtype)

    if not jax.tree.leaves(changes):
        return result, jnp.zeros_like(result)
    # The copy is free. Without it, a caller's checkpoint keeps the sums once for itself and once for `tangent`.
    return result, tangent(Kept(values, list(map(jnp.copy, sums))), changes)


def _together(changes: Values) -> Values:
    """Transposed, this holds `dx` back until `dw` is done. XLA would put off every layer's `dw`, and keep its rows."""
    if not is_on_one_device(changes):  # There `dw` ends in an all-reduce, which should overlap the next layer.
        return changes
    x, w_in, w_out = lax.optimization_barrier((changes.x, changes.w_in, changes.w_out))
    return changes._replace(x=x, w_in=w_in, w_out=w_out)


def _changing(tangent: Any) -> jax.Array | None:
    return tangent if is_change(tangent) else None


def _hidden_and_sums(block: Block, values: Values) -> tuple[jax.Array, list[jax.Array]]:
    arrays, gather = block.first_arrays(block.rounded(values.x), values)
    dtype, gating = block.options.inner_dtype, block.first.gating

    def sums() -> list[jax.Array]:
        return [call.checked(part, its._replace(fill=None)) for part, its in block.first.parts(arrays, dtype)]

    def apart() -> list[jax.Array]:
        parts = sums()
        return [block.activate(parts, values.sides, values), *unfused.gate_and_up(parts, gating)]

    if not block.first.unfused and (fused := extended.keeping_sums(block.first, arrays, dtype, gather)):
        hidden, *kept = fused(apart)
        kept = checkpoint_name(kept, PRE_ACTIVATION)
        return already_made(hidden, lambda: block.activate(kept, values.sides, values), PRE_ACTIVATION), kept
    kept = checkpoint_name(sums(), PRE_ACTIVATION)
    return block.activate(kept, values.sides, values), kept


def _tangent(block: Block, kept: Kept, changes: Values) -> jax.Array:
    """In float32, without the second bias."""
    (values, sums), dtype = kept.reread()[0], block.options.inner_dtype
    routes, (arrays, _) = values.routes, block.first_arrays(block.rounded(values.x), values)
    of_rows = None if changes.x is None else routing.spread_change(changes.x.astype(dtype), routes)[:, None]
    of_sums = [
        bilinear.tangent(part, its, of_rows, of_w)
        for (part, its), of_w in zip(block.first.parts(arrays, dtype), changes.w_in, strict=True)
    ]
    if len(of_sums) < len(sums):
        of_sums = unfused.gate_and_up(of_sums, block.first.gating)
    of_weights = None if changes.weights is None else routing.weight_change(changes.weights, routes)
    hidden, of_hidden = jvp_where(
        lambda *inputs: weighted_hidden(block, values, *inputs).astype(dtype)[:, None],
        (sums, values.sides, routing.weight_of_row(values.weights, routes)),
        (of_sums, changes.sides, of_weights),
    )
    arrays = Arrays(hidden, (values.w_out,), (), (), routes.groups, None)
    of_results = bilinear.tangent(block.second, arrays, of_hidden, changes.w_out)
    assert of_results is not None
    return routing.by_slot_change(of_results, routes).astype(jnp.float32).sum(axis=1)


def _weighted_bias(block: Block, routes: routing.Routes, weights: jax.Array, bias: jax.Array) -> jax.Array:
    hidden, spec = block.hidden, (None, array_types.spec_of(jax.typeof(bias))[1])
    shape, varying = (weights.size, bias.shape[1]), array_types.varying_axes([hidden])
    like = array_types.array_type(shape, bias.dtype, hidden.sharding.mesh, spec, varying)
    rows = bilinear.of_each_row(block.second, bias[:, None], routes.groups, like)
    return routing.weighted_sum(rows, weights, routes, jnp.float32)
