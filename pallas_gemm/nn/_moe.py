"""The mixture-of-experts layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import pallas_gemm as pg
from pallas_gemm._moe.block import SWIGLU
from pallas_gemm.nn import _weights
from pallas_gemm.nn._linear import Linear


class MoE(nnx.Module):
    """A softmax router in float32, and `pg.moe` over each token's `top_k` likeliest experts.

    Args:
      features: H, the width of a token.
      hidden_features: I, the width inside an expert, after any gating.
      num_experts: E.
      top_k: How many experts a token gets.
      activation: As in `pg.moe`.
      use_bias: Whether the experts have `bias_in` and `bias_out`.
      normalize: Scale a token's weights to a sum of 1. With `top_k=1` that leaves the router no gradient.
      activation_format: The `quantize` of `pg.moe`.
      dtype: Of the experts' products. Defaults to one that holds the input and the parameters.
      param_dtype: Of the parameters.
      kernel_init: Draws the router, and each matrix of each expert.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        activation: Callable[..., Any] | pg.Epilogue | None = SWIGLU,
        use_bias: bool = False,
        normalize: bool = True,
        activation_format: str | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: jax.nn.initializers.Initializer = nnx.nn.linear.default_kernel_init,
        rngs: nnx.Rngs,
    ) -> None:
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k: got {top_k}, expected 1 to num_experts = {num_experts}")
        columns = hidden_features * (2 if isinstance(activation, pg.Epilogue) and activation.gated else 1)

        def matrices(*shape: int) -> Any:
            return nnx.Param(_weights.stacked(kernel_init, rngs.params(), (num_experts, *shape), param_dtype))

        def biases(width: int) -> Any:
            return nnx.Param(jnp.zeros((num_experts, width), param_dtype)) if use_bias else nnx.data(None)

        self.router = Linear(
            features,
            num_experts,
            use_bias=False,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            precision=lax.Precision.HIGHEST,  # TensorFloat-32 would round close scores to a tie.
            preferred_element_type=jnp.float32,
            rngs=rngs,
        )
        self.w_in, self.w_out = matrices(features, columns), matrices(hidden_features, features)
        self.bias_in, self.bias_out = biases(columns), biases(features)
        # As a pytree, an Epilogue compares by its function, and its operands belong to the layer's state.
        self.activation = nnx.data(activation) if isinstance(activation, pg.Epilogue) else activation
        self.features, self.num_experts, self.top_k, self.normalize = features, num_experts, top_k, normalize
        self.activation_format, self.dtype, self.param_dtype = activation_format, dtype, param_dtype

    def quantize(self, format: str) -> None:
        """Replaces `w_in` and `w_out` with `Quantized` ones, transposed. The router stays as it is."""
        self.w_in, self.w_out = (_weights.quantized(w, format) for w in self._matrices())

    def _matrices(self) -> list[nnx.Variable]:
        return _weights.oriented((self.w_in, self.features, None), (self.w_out, None, self.features))

    def _probabilities(self, x: jax.Array) -> jax.Array:
        _weights.require_features(x, self.features)
        with jax.numpy_dtype_promotion("standard"):  # `dtype` is not the router's, so a caller cannot match the two.
            return jax.nn.softmax(self.router(x))

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's expert ids and weights, `[..., top_k]`. Override it for another kind of router."""
        probabilities = self._probabilities(x)
        ids = lax.top_k(lax.stop_gradient(probabilities), self.top_k)[1]
        # The gradient of top_k's own values is a scatter with atomic adds.
        weights = jnp.where(self._is_chosen(ids), probabilities[..., None, :], 0).sum(axis=-1)
        return ids, weights / weights.sum(axis=-1, keepdims=True) if self.normalize else weights

    def _is_chosen(self, ids: jax.Array) -> jax.Array:
        return jax.nn.one_hot(ids, self.num_experts, dtype=bool)

    def balance_loss(self, x: jax.Array) -> jax.Array:
        """The Switch Transformer's auxiliary loss: 1 if the experts are used evenly, and E / top_k at worst."""
        tokens = tuple(range(x.ndim - 1))
        shares = self._is_chosen(self.route(x)[0]).mean(axis=(*tokens, -2), dtype=jnp.float32)
        return self.num_experts * jnp.sum(shares * self._probabilities(x).mean(axis=tokens))

    def __call__(self, x: jax.Array, *, expert_axis: str | None = None) -> jax.Array:
        """`[..., H]` to `[..., H]`.

        Under `shard_map`, `expert_axis` names the mesh axis that shards the experts. All its devices get the same `x`.
        """
        ids, weights = self.route(x)
        dtype = _weights.computation_dtype(self.dtype, x, self.param_dtype)
        held = self._matrices()
        _weights.require_inputs("w_in", held[0], self.features)
        transposed = any(map(_weights.is_transposed, held))
        w_in, w_out = (_weights.matrix(w, dtype, transposed) for w in held)
        shards = 1 if expert_axis is None else lax.axis_size(expert_axis)
        if len(w_in) * shards != self.num_experts:
            raise ValueError(
                f"expert_axis: got {expert_axis!r} with {shards} shard(s) of {len(w_in)} experts,"
                f" expected the axis that shards all {self.num_experts}"
            )
        result = pg.moe(
            x.astype(dtype),
            w_in,
            w_out,
            ids if expert_axis is None else ids - lax.axis_index(expert_axis) * len(w_in),
            weights,
            activation=self.activation,
            bias_in=_weights.value_of(self.bias_in),
            bias_out=_weights.value_of(self.bias_out),
            quantize=self.activation_format,
            transpose_rhs=transposed,
        )
        return result if expert_axis is None else lax.psum(result, expert_axis)
