"""Products of quantized activations, differentiated as if quantizing changed nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from pallas_gemm._api.quantize import dequantize, quantize
from pallas_gemm._compat.jax_tracing import separate_consts
from pallas_gemm._formats import Format


def on_quantized(
    multiply: Callable[[Any, str | None], jax.Array], x: jax.Array, format: Format, backend: str | None, dtype: Any
) -> jax.Array:
    """`multiply(quantize(x), backend)`. Under differentiation it gets the dequantized values instead, as `dtype`."""
    quantized, wide = quantize(lax.stop_gradient(x), format.name), x.astype(dtype)

    def through_plain_values() -> jax.Array:
        # A backend that takes the quantized values need not take these.
        values = wide - lax.stop_gradient(wide) + dequantize(quantized, dtype)
        return multiply(values, backend if backend == "xla" else None)

    # Tracing turns all that the two close over into arguments, which a custom derivative needs.
    exact, exact_inputs = separate_consts(jax.make_jaxpr(lambda: multiply(quantized, backend))())
    smooth, smooth_inputs = separate_consts(jax.make_jaxpr(through_plain_values)())

    @jax.custom_jvp
    def product(exact_inputs: list[Any], smooth_inputs: list[Any]) -> jax.Array:
        return core.jaxpr_as_fun(exact)(*exact_inputs)[0]

    @functools.partial(product.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        inputs = primals[1]
        changes = {index: each for index, each in enumerate(tangents[1]) if not isinstance(each, SymbolicZero)}

        def of_changing(values: dict[int, Any]) -> jax.Array:
            return core.jaxpr_as_fun(smooth)(*(values.get(index, each) for index, each in enumerate(inputs)))[0]

        return jax.jvp(of_changing, [{index: inputs[index] for index in changes}], [changes])

    return product(list(exact_inputs), list(smooth_inputs))
