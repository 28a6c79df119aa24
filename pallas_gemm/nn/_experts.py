"""Two products with an activation between them: what the routed experts and the shared one have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer

import pallas_gemm as pg
from pallas_gemm._checkpoint.linear import Affine
from pallas_gemm.nn import _initializers, _weights

type Activation = Callable[..., Any] | pg.Epilogue | None


class Operands(NamedTuple):
    x_dtype: Any
    out_dtype: Any
    w_in: jax.Array | pg.QArray
    w_out: jax.Array | pg.QArray
    transposed: bool


class FeedForward(nnx.Module):
    features: int
    dtype: Any
    param_dtype: Any
    w_in: Any
    w_out: Any
    bias_in: Any
    bias_out: Any

    def _hold(self, first: Affine, second: Affine, dtype: Any) -> None:
        self.w_in, self.bias_in, self.w_out, self.bias_out = (_weights.loaded(w, dtype) for w in (*first, *second))
        self.param_dtype = _weights.loaded_dtype(dtype, *first, *second)

    def _matrices(self) -> list[nnx.Variable]:
        return _weights.oriented((self.w_in, self.features, None), (self.w_out, None, self.features))

    def _operands(self, x: jax.Array) -> Operands:
        held, out_dtype = self._matrices(), _weights.computation_dtype(self.dtype, x, self.param_dtype)
        _weights.require_inputs("w_in", held[0], self.features)
        transposed = any(map(_weights.is_transposed, held))
        stays = _weights.stays_bfloat16(self.dtype, out_dtype, x, *map(_weights.value_of, held))
        x_dtype = x.dtype if stays else out_dtype
        w_in, w_out = (_weights.matrix(w, x_dtype, transposed) for w in held)
        return Operands(x_dtype, out_dtype, w_in, w_out, transposed)


def columns_for(hidden_features: int, activation: Activation) -> int:
    return hidden_features * (2 if isinstance(activation, pg.Epilogue) and activation.gated else 1)


class SharedExpert(FeedForward):
    """The expert that every token gets. Its parameters are those of `MoE`, without their first axis."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        activation: Activation,
        use_bias: bool,
        dtype: Any,
        param_dtype: Any,
        kernel_init: Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        shapes = (features, columns_for(hidden_features, activation)), (hidden_features, features)
        self.w_in, self.w_out = (
            nnx.Param(_initializers.single(kernel_init, rngs.params(), shape, param_dtype)) for shape in shapes
        )
        self.bias_in, self.bias_out = (
            nnx.Param(jnp.zeros(width, param_dtype)) if use_bias else nnx.data(None) for _, width in shapes
        )
        self.features, self.dtype, self.param_dtype = features, dtype, param_dtype

    def __call__(self, x: jax.Array, activation: Activation, recipe: str | None) -> jax.Array:
        x_dtype, out_dtype, w_in, w_out, transposed = self._operands(x)
        bias_in, bias_out = map(_weights.value_of, (self.bias_in, self.bias_out))
        rows = jnp.atleast_2d(x).astype(x_dtype)
        rows = pg.matmul(rows, w_in, bias=bias_in, epilogue=activation, recipe=recipe, transpose_rhs=transposed)
        rows = pg.matmul(rows, w_out, bias=bias_out, out_dtype=out_dtype, recipe=recipe, transpose_rhs=transposed)
        return rows[0] if x.ndim == 1 else rows
