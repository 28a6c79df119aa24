"""The block on sorted rows: what it is made of, and its forward pass."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_gemm._api import call, epilogues, products
from pallas_gemm._api.quantize import dequantize, quantize
from pallas_gemm._compat.jax_tracing import separate_consts
from pallas_gemm._core import Arrays
from pallas_gemm._core.problem import Result
from pallas_gemm._epilogue import Epilogue
from pallas_gemm._epilogue.program import Program
from pallas_gemm._formats import Format, qarray
from pallas_gemm._moe import routing
from pallas_gemm._moe.arguments import Layer, parts
from pallas_gemm._primitives import array_types, bilinear, extended
from pallas_gemm._primitives.product import Product


class Options(NamedTuple):
    format: Format | None
    recipe: str | None
    inner_dtype: np.dtype
    out_dtype: np.dtype
    transpose_rhs: bool
    backend: str | None


class Sides(NamedTuple):
    """What the activation reads beside the sums."""

    bias: tuple[Any, ...]
    operands: tuple[Any, ...]
    closed_over: tuple[Any, ...]


class Values(NamedTuple):
    """The block's arrays. As tangents or cotangents they have None for what does not change."""

    x: Any
    weights: Any
    w_in: tuple[Any, ...]
    sides: Sides
    w_out: Any
    bias_out: Any
    routes: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """All else, as it was when `moe` was called. JAX may ask for the derivative much later."""

    first: Product
    second: Product
    options: Options
    activation: core.ClosedJaxpr  # Of what it closes over, the sums and its operands.
    hidden: jax.core.ShapedArray  # The type of its result.

    def spread(self, tokens: Any, routes: routing.Routes) -> Any:
        return routing.spread(tokens, routes, use_kernel=self.options.backend != "xla")

    def first_arrays(self, tokens: Any, values: Values) -> tuple[Arrays, extended.Gather]:
        sides, routes = values.sides, values.routes
        scalars = [] if self.first.unfused else [each.reshape(1, 1, 1) for each in sides.closed_over]
        rows = call.with_planes(self.spread(tokens, routes))
        arrays = Arrays(rows, values.w_in, sides.bias, (*sides.operands, *scalars), routes.groups, None)
        return arrays, extended.Gather(call.with_planes(tokens), routes.token_of_row)

    def activate(self, sums: Sequence[jax.Array], sides: Sides, values: Values) -> jax.Array:
        """The bias and the activation, in jax.numpy. Rows of no slot are 0."""
        own = dataclasses.replace(self.first, operand_kinds=self.first.operand_kinds[: len(sides.operands)])
        arrays = Arrays(None, values.w_in, sides.bias, sides.operands, values.routes.groups, None)

        def activation(*inputs: jax.Array) -> jax.Array:
            return core.jaxpr_as_fun(self.activation)(*sides.closed_over, *inputs)[0]

        return bilinear.finish(own, [each.astype(jnp.float32) for each in sums], arrays, activation, self.hidden)

    def quantized(self, array: jax.Array) -> Any:
        return array if self.options.format is None else quantize(array, self.options.format.name)

    def rounded(self, array: jax.Array) -> jax.Array:
        """The numbers that `quantized` holds, with the derivative of `array` itself."""
        if self.options.format is None:
            return array
        wide = array.astype(self.options.inner_dtype)
        return wide - lax.stop_gradient(wide) + dequantize(self.quantized(lax.stop_gradient(array)), wide.dtype)

    def forward(self, values: Values) -> jax.Array:
        arrays, gather = self.first_arrays(self.quantized(values.x), values)
        first, format = _for(self.first, arrays.x, values.w_in[0]), self.options.format
        if first.unfused:
            hidden = self.activate(first.sums(arrays, call.checked), values.sides, values)
            return self.combine(self.quantized(hidden), values)

        of_copy = functools.partial(call.checked, first, arrays)
        result = Result((first.program,), first.out_dtype, format=format)
        if format and (fused := extended.fused(first, arrays, [result], gather)):
            [hidden] = fused(lambda: [self.quantized(of_copy())])
        else:
            hidden = self.quantized(extended.gathering_or(of_copy, first, arrays, gather))
        return self.combine(hidden, values)

    def combine(self, hidden: Any, values: Values) -> jax.Array:
        """The second product and the weighted sum."""
        weights, routes, epilogue = values.weights, values.routes, None
        if self.options.inner_dtype == jnp.float16:  # A row may be in its range only once it has been weighted.
            weights, epilogue = jnp.ones_like(weights), Epilogue(jnp.multiply, routing.weight_of_row(weights, routes))
        inputs = call.Inputs(hidden, (values.w_out,), parts(values.bias_out), routes.groups, None)
        rows = call.evaluate(_for(self.second, hidden, values.w_out), inputs, epilogue)
        return routing.weighted_sum(rows, weights, routes, self.options.out_dtype)


def _for(product: Product, *operands: Any) -> Product:
    """A product has a precision only if an operand is float32, which a quantized one no longer is."""
    has_float32 = any(qarray.values_of(each).dtype == jnp.float32 for each in operands)
    return product if has_float32 else dataclasses.replace(product, precision=None)


def described(
    x: jax.Array, weights: jax.Array, routes: routing.Routes, layers: tuple[Layer, Layer], options: Options
) -> tuple[Block, Values]:
    activation = layers[0].epilogue or Epilogue(lambda sums: sums)
    settings = {"recipe": options.recipe, "transpose_rhs": options.transpose_rhs, "backend": options.backend}

    def in_form(layer: Layer, dtype: np.dtype) -> tuple[Product, Arrays]:
        inputs = call.Inputs(x, parts(layer.w), parts(layer.bias), routes.groups, None)
        typed = inputs._replace(x=jax.ShapeDtypeStruct((), dtype))
        product = products.described(typed, layer.epilogue, (), options.inner_dtype, **settings)
        return call.in_form(product, inputs, layer.epilogue.operands if layer.epilogue else ())

    first, arrays = in_form(layers[0], options.inner_dtype if options.format else x.dtype)
    second, last = in_form(layers[1], options.inner_dtype)
    of_tokens = first.epilogue_type(arrays)
    shape, mesh = (weights.size, of_tokens.shape[1]), of_tokens.sharding.mesh
    traced, program = epilogues.read(activation, shape, may_reuse=False)
    if isinstance(program, Program):
        kinds = (*first.operand_kinds, *map(call.operand_kind, traced.consts))
        first = dataclasses.replace(first, program=program, operand_kinds=kinds)
    else:
        first = dataclasses.replace(first, unfused=program)

    x, weights, bias_out = jax.tree.map(array_types.guard_reduced, (x, weights, layers[1].bias))
    values = Values(x, weights, arrays.w, Sides(arrays.bias, arrays.operands, ()), last.w[0], bias_out, routes)
    # If all arrays vary over the same manual axes, the backward pass needs no sums across devices of its own.
    varying = array_types.varying_axes(map(jax.typeof, jax.tree.leaves((values, traced.consts))))
    values = jax.tree.map(lambda each: array_types.varying_over(jnp.asarray(each), varying, mesh), values)
    hidden = array_types.array_type(shape, options.inner_dtype, mesh, array_types.spec_of(of_tokens), varying)
    if not mesh.empty:
        traced = epilogues.retrace(activation, hidden)
    closed, consts = separate_consts(traced)
    sides = values.sides._replace(closed_over=tuple(map(jnp.asarray, consts)))
    return Block(first, second, options, closed, hidden), values._replace(sides=sides)
