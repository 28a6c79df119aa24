"""Brings checked arguments into the form of the product's primitive, with the epilogue inside it or after it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._api import epilogues
from pallas_gemm._core import Arrays, Groups, grouping
from pallas_gemm._core.problem import OperandKind
from pallas_gemm._epilogue import Epilogue, Index, PerExpert
from pallas_gemm._epilogue.program import IDENTITY, Program
from pallas_gemm._formats import qarray
from pallas_gemm._primitives import array_types, bilinear
from pallas_gemm._primitives.operation import launches
from pallas_gemm._primitives.product import Product
from pallas_gemm._primitives.traced_epilogue import TracedEpilogue


class Inputs(NamedTuple):
    """The caller's arrays, in the caller's shapes."""

    x: Any
    w: tuple[Any, ...]
    bias: tuple[Any, ...]
    groups: Groups | None
    fill: Any  # An array, None, or `()` for zero, which then costs an eager call no transfer to the device.


def evaluate(product: Product, inputs: Inputs, epilogue: Epilogue | None) -> jax.Array:
    if epilogue is None:
        return _compiled(product, IDENTITY, inputs, ())
    rows = inputs.x.shape[:-1] if inputs.groups is None else inputs.x.shape[:1]
    shape = (*rows, product.columns(inputs) // (2 if epilogue.gated else 1))
    is_traced = grouping.is_traced((inputs, epilogue.operands))
    traced, program = epilogues.read(epilogue, shape, may_reuse=not is_traced)
    if epilogue.gated and product.plane_splits:
        program = "gate and up may come from different planes"
    if isinstance(program, str):
        product, arrays = in_form(dataclasses.replace(product, unfused=program), inputs, epilogue.operands)
        return bilinear.finish(
            product, product.sums(arrays, checked), arrays, epilogue.fn, product.epilogue_type(arrays)
        )
    operands = (*epilogue.operands, *traced.consts)
    if not (is_traced or (traced.consts and grouping.is_traced(traced.consts))):
        return _compiled(product, program, inputs, operands)
    # A derivative may follow, and needs the jaxpr. No two of those are equal, so this way goes through no cache.
    product, arrays = in_form(dataclasses.replace(product, program=program), inputs, operands)
    if not (like := product.epilogue_type(arrays)).sharding.mesh.empty:
        traced = epilogues.retrace(epilogue, like)
    return checked(dataclasses.replace(product, traced=TracedEpilogue.of(traced)), arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(product: Product, program: Program, inputs: Inputs, operands: tuple[Any, ...]) -> jax.Array:
    return checked(*in_form(dataclasses.replace(product, program=program), inputs, operands))


def checked(product: Product, arrays: Arrays) -> jax.Array:
    if product.backend is not None:  # Refuses a backend or config now, while the caller's line is on the stack.
        leaves, tree = jax.tree.flatten(arrays)
        launches(product, tree, list(map(jax.typeof, leaves)))
    return bilinear.multiply(product, arrays)


def operand_kind(operand: Any) -> OperandKind:
    if isinstance(operand, Index):
        return "row" if operand is Index.ROW else "column"
    return "per_expert" if isinstance(operand, PerExpert) else "array"


def in_form(product: Product, inputs: Inputs, operands: tuple[Any, ...]) -> tuple[Product, Arrays]:
    """Only adds axes of size 1, which leaves every array's sharding as it is."""
    (x, weights, biases, groups, fill), operands = jax.tree.map(array_types.guard_reduced, (inputs, operands))
    rank = x.ndim + 1 if groups is None else 3

    def widened(array: Any, before_last: int | None = None) -> jax.Array:
        """Gives it the full rank. The first new axis goes before the last so many."""
        if before_last is not None and array.ndim >= before_last:
            array = jnp.expand_dims(array, array.ndim - before_last)
        return lax.expand_dims(array, range(rank - array.ndim))

    def side(operand: Any) -> Any:
        if isinstance(operand, PerExpert):
            return lax.expand_dims(operand.array, range(1, 4 - operand.array.ndim))
        return None if isinstance(operand, Index) else widened(operand, 2)

    arrays = Arrays(
        x=with_planes(x, has_planes=groups is not None and x.ndim == 3),
        w=jax.tree.map(lambda leaf: widened(leaf, 2 if groups is None else None), weights),
        bias=tuple(widened(bias, 1) for bias in biases),
        operands=tuple(map(side, operands)),
        groups=None if groups is None else grouping.as_int32(groups),
        fill=None if fill is None else widened(np.zeros((), np.float32) if isinstance(fill, tuple) else fill),
    )
    return dataclasses.replace(product, operand_kinds=tuple(map(operand_kind, operands))), arrays


def with_planes(x: Any, has_planes: bool = False) -> Any:
    """`[..., m, planes, k]`, where each row of a `QArray` has scales of its own."""
    if isinstance(x, qarray.QArray):
        values = jax.typeof(x.values)

        def like_values(repeat: Any, leaf: Any) -> jax.Array:
            along_k = array_types.spec_of(jax.typeof(leaf))[-1] if leaf.ndim else None
            spec = (*array_types.spec_of(values)[:-1], along_k)
            return array_types.automatically(repeat, leaf, mesh=values.sharding.mesh, spec=spec)

        x = qarray.by_row(x, like_values)
    return x if has_planes else jax.tree.map(lambda leaf: jnp.expand_dims(leaf, -2), x)
