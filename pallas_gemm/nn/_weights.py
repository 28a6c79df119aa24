"""How a layer holds and reads a weight, plain or quantized."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_gemm as pg


class Quantized(nnx.Variable):
    """Holds a `pg.QArray`, which is `[..., out, in]`. It is no `nnx.Param`, so training leaves it alone."""


def value_of(variable: nnx.Variable | None) -> Any:
    if variable is None:
        return None
    return value if isinstance(value := variable.get_value(), pg.QArray) else variable[...]


def quantized(variable: nnx.Variable, format: str) -> Quantized:
    weight = value_of(variable)
    return Quantized(pg.quantize(pg.dequantize(weight) if isinstance(weight, pg.QArray) else weight.mT, format))


def computation_dtype(dtype: Any, x: jax.Array, *parameters: Any) -> Any:
    """As in Flax: `dtype`, or else one that holds the input and the parameters."""
    return jnp.result_type(x, *parameters) if dtype is None else dtype


def stacked(init: jax.nn.initializers.Initializer, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> Any:
    """Draws each matrix by itself, so that their number does not count towards the fan-in."""
    return jax.vmap(lambda key: init(key, shape[1:], dtype))(jax.random.split(key, shape[0]))


def require_features(x: jax.Array, features: int) -> None:
    if x.shape[-1:] != (features,):
        raise ValueError(f"x: got shape {x.shape}, expected (..., {features}), the layer's input features")
