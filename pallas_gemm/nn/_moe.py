"""The mixture-of-experts layer."""

import os
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import pallas_gemm as pg
from pallas_gemm._checkpoint.moe import read_block
from pallas_gemm._core import checks
from pallas_gemm._moe.block import SWIGLU
from pallas_gemm.nn import _initializers, _routing, _weights
from pallas_gemm.nn._experts import Activation, FeedForward, SharedExpert, columns_for
from pallas_gemm.nn._linear import Linear


class MoE(FeedForward):
    """A router in float32, and `pg.moe` over each token's `top_k` best experts.

    Args:
      features: H, the width of a token.
      hidden_features: I, the width inside an expert, after any gating.
      num_experts: E.
      top_k: How many experts a token gets.
      activation: As in `pg.moe`.
      use_bias: Whether the experts have `bias_in` and `bias_out`.
      use_router_bias: Whether the logits have `router.bias`.
      scoring: "softmax" or "sigmoid". It turns the logits into scores, which weight the experts.
      use_selection_bias: Adds `selection_bias` to the scores by which experts are chosen, but not to their weights.
      num_groups: Of neighbouring experts. A group is as good as the sum of its two best.
      top_groups: A token's experts come from so many of its best groups. Defaults to all.
      normalize: Scale a token's weights to a sum of 1. With `top_k=1` that leaves the router no gradient.
      routed_scale: Multiplies the weights after that.
      weight_inputs: Weight each expert's input, and not its output.
      shared_features: The width inside `shared`, an expert that every token gets with weight 1. 0 means none.
      activation_format: The `quantize` of `pg.moe`.
      recipe: As in `pg.moe`, for the shared expert too, but not for the router.
      dtype: Of the experts' products. Defaults to one that holds the input and the parameters.
      param_dtype: Of the parameters.
      kernel_init: Draws the router, and each matrix of each expert. A partitioning applies to the experts.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        activation: Activation = SWIGLU,
        use_bias: bool = False,
        use_router_bias: bool = False,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        use_selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        normalize: bool = True,
        routed_scale: float = 1.0,
        weight_inputs: bool = False,
        shared_features: int = 0,
        activation_format: str | None = None,
        recipe: str | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: jax.nn.initializers.Initializer = nnx.nn.linear.default_kernel_init,
        rngs: nnx.Rngs,
    ) -> None:
        top_groups = num_groups if top_groups is None else top_groups
        _routing.check(num_experts, top_k, scoring, num_groups, top_groups)
        if shared_features < 0:
            raise ValueError(f"shared_features: got {shared_features}, expected a width, or 0 for no shared expert")
        self.recipe = None if recipe is None else checks.recipe(recipe)
        if recipe is not None and activation_format is not None:
            raise ValueError(f"activation_format: got {activation_format!r}, expected None, since a recipe has its own")
        self.router = Linear(
            features,
            num_experts,
            use_bias=use_router_bias,
            param_dtype=param_dtype,
            kernel_init=_initializers.unpartitioned(kernel_init),
            precision=lax.Precision.HIGHEST,  # TensorFloat-32 would round close scores to a tie.
            preferred_element_type=jnp.float32,
            rngs=rngs,
        )
        columns = columns_for(hidden_features, activation)
        shapes = (num_experts, features, columns), (num_experts, hidden_features, features)
        stacks = [_initializers.stacked(kernel_init, rngs.params(), shape, param_dtype) for shape in shapes]
        self.w_in, self.w_out = map(nnx.Param, stacks)
        self.bias_in, self.bias_out = (
            nnx.Param(_initializers.biases_of(stack, param_dtype)) if use_bias else nnx.data(None) for stack in stacks
        )
        # It has no gradient, and as a parameter it would still decay.
        self.selection_bias: Any = nnx.data(
            nnx.Variable(jnp.zeros(num_experts, jnp.float32)) if use_selection_bias else None
        )
        self.shared: Any = nnx.data(
            SharedExpert(features, shared_features, activation, use_bias, dtype, param_dtype, kernel_init, rngs)
            if shared_features
            else None
        )
        # As a pytree, an Epilogue compares by its function, and its operands belong to the layer's state.
        self.activation = nnx.data(activation) if isinstance(activation, pg.Epilogue) else activation
        self.features, self.num_experts, self.top_k, self.normalize = features, num_experts, top_k, normalize
        self.scoring, self.num_groups, self.top_groups = scoring, num_groups, top_groups
        self.routed_scale, self.weight_inputs = float(routed_scale), weight_inputs
        self.activation_format, self.dtype, self.param_dtype = activation_format, dtype, param_dtype

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        layer: int,
        *,
        dtype: Any = None,
        sharding: jax.sharding.Sharding | jax.P | None = None,
    ) -> Self:
        """Reads a decoder layer's router, experts and shared expert. Quantized weights stay quantized.

        Args:
          path: A Hugging Face folder of Qwen3-MoE, Mixtral, OLMoE, Granite-MoE, gpt-oss, DeepSeek-V3 or Llama 4.
          layer: The decoder layer's number, from 0.
          dtype: Of the experts' products, and of their parameters that are not quantized. Those default to their
            stored type, which the router always keeps.
          sharding: Of the experts' axis. The router and the shared expert go whole to each of its devices.
        """
        block = read_block(path, layer, sharding)
        experts, features, width = block.experts[1].shape
        options: dict[str, Any] = block.keywords | {
            "shared_features": block.shared[1].shape[-1] if block.shared else 0,
            "dtype": dtype,
            "kernel_init": nnx.initializers.zeros,
        }
        moe = nnx.eval_shape(lambda: cls(features, width, experts, block.top_k, **options, rngs=nnx.Rngs(0)))
        moe.router._hold(block.router, None)
        moe._hold(*block.experts, dtype)
        if block.shared:
            moe.shared._hold(*block.shared, dtype)
        if block.selection_bias is not None:
            moe.selection_bias = nnx.Variable(block.selection_bias.astype(jnp.float32))
        return moe

    def quantize(self, format: str) -> None:
        """Replaces `w_in` and `w_out` with `Quantized` ones, transposed, in `shared` too.

        The router stays as it is, and any `recipe` ends.
        """
        parts: list[FeedForward] = [self] if self.shared is None else [self, self.shared]
        # The format may refuse any of them, and then none must have changed.
        quantized = [[_weights.quantized(w, format) for w in part._matrices()] for part in parts]
        for part, matrices in zip(parts, quantized, strict=True):
            part.w_in, part.w_out = matrices
        self.recipe = None

    def _logits(self, x: jax.Array) -> jax.Array:
        _weights.require_features(x, self.features)
        with jax.numpy_dtype_promotion("standard"):  # `dtype` is not the router's, so a caller cannot match the two.
            return self.router(x)

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's expert ids and weights, `[..., top_k]`. Override it for another kind of router."""
        logits = self._logits(x)
        scores, has_groups = _routing.scores(logits, self.scoring), self.top_groups < self.num_groups
        # Logits have the order of their scores, and still differ where those have rounded to 0 or 1.
        ranks = lax.stop_gradient(scores if has_groups or self.selection_bias is not None else logits)
        if self.selection_bias is not None:
            ranks += lax.expand_dims(self.selection_bias[...], range(ranks.ndim - 1))
        if has_groups:
            ranks = _routing.within_best_groups(ranks, self.num_groups, self.top_groups)
        ids = lax.top_k(ranks, self.top_k)[1]
        # The gradient of top_k's own values is a scatter with atomic adds.
        weights = jnp.where(self._is_chosen(ids), scores[..., None, :], 0).sum(axis=-1)
        return ids, (_routing.normalized(weights) if self.normalize else weights) * self.routed_scale

    def _is_chosen(self, ids: jax.Array) -> jax.Array:
        return jax.nn.one_hot(ids, self.num_experts, dtype=bool)

    def balance_loss(self, x: jax.Array) -> jax.Array:
        """The Switch Transformer's auxiliary loss: 1 if the experts are used evenly, and E / top_k at worst.

        It counts the choices of `route`, and scales each token's scores to a sum of 1, as DeepSeek-V3 does.
        """
        tokens = tuple(range(x.ndim - 1))
        shares = self._is_chosen(self.route(x)[0]).mean(axis=(*tokens, -2), dtype=jnp.float32)
        probabilities = _routing.normalized(_routing.scores(self._logits(x), self.scoring))
        return self.num_experts * jnp.sum(shares * probabilities.mean(axis=tokens))

    def __call__(self, x: jax.Array, *, expert_axis: str | None = None) -> jax.Array:
        """`[..., H]` to `[..., H]`.

        Under `shard_map`, `expert_axis` names the mesh axis that shards the experts. All its devices get the same `x`.
        """
        result = self._routed(x, expert_axis)
        if self.shared is None:
            return result
        with jax.numpy_dtype_promotion("standard"):
            return result + self.shared(x, self.activation, self.recipe)

    def _routed(self, x: jax.Array, expert_axis: str | None) -> jax.Array:
        ids, weights = self.route(x)
        x_dtype, out_dtype, w_in, w_out, transposed = self._operands(x)
        shards = 1 if expert_axis is None else lax.axis_size(expert_axis)
        if len(w_in) * shards != self.num_experts:
            raise ValueError(
                f"expert_axis: got {expert_axis!r} with {shards} shard(s) of {len(w_in)} experts,"
                f" expected the axis that shards all {self.num_experts}"
            )
        if self.weight_inputs:  # Each of a token's choices becomes a token with one expert.
            x = x[..., None, :].astype(jnp.float32) * weights[..., None]
            ids, weights = ids[..., None], jnp.ones_like(weights[..., None])
        result = pg.moe(
            x.astype(x_dtype),
            w_in,
            w_out,
            ids if expert_axis is None else ids - lax.axis_index(expert_axis) * len(w_in),
            weights,
            activation=self.activation,
            bias_in=_weights.value_of(self.bias_in),
            bias_out=_weights.value_of(self.bias_out),
            quantize=self.activation_format,
            recipe=self.recipe,
            out_dtype=None if x_dtype == out_dtype else out_dtype,
            transpose_rhs=transposed,
        )
        if self.weight_inputs:
            result = result.sum(axis=-2)
        return result if expert_axis is None else lax.psum(result, expert_axis)
