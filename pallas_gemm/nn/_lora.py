"""Many low-rank adapters in one batch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_gemm as pg
from pallas_gemm._core import grouping
from pallas_gemm._moe import routing
from pallas_gemm._moe.parts import map_over_parts
from pallas_gemm._primitives import array_types
from pallas_gemm.nn import _initializers, _weights


class MultiLoRA(nnx.Module):
    """Adds `scale * x @ lora_a[id] @ lora_b[id]` to `base_module(x)`, with an adapter id for each row.

    Args:
      in_features: The width of `x`.
      lora_rank: Of each adapter's each projection.
      out_features: The width of the result, or the widths of projections that lie side by side in it, such as
        Q, K and V. Each has a rank of its own, and one launch expands them all.
      num_adapters: An id outside `[0, num_adapters)`, such as -1, means no adapter.
      base_module: The shared projection. Without one, the layer returns only what the adapters add.
      scale: Often written `alpha / rank`. One number, or one for each adapter.
      dtype: Of the adapters' products. Defaults to one that holds the input and the parameters.
      param_dtype: Of `lora_a` `[num_adapters, in_features, projections * lora_rank]` and of `lora_b`
        `[num_adapters, lora_rank, sum of out_features]`, which are `nnx.LoRAParam`s.
      a_initializer: Draws each adapter's `lora_a`.
      b_initializer: Draws each adapter's `lora_b`.
    """

    def __init__(
        self,
        in_features: int,
        lora_rank: int,
        out_features: int | Sequence[int],
        num_adapters: int,
        *,
        base_module: Callable[[jax.Array], jax.Array] | None = None,
        scale: float | Sequence[float] | jax.Array = 1.0,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        a_initializer: jax.nn.initializers.Initializer = nnx.nn.lora.default_a_initializer,
        b_initializer: jax.nn.initializers.Initializer = nnx.nn.lora.default_b_initializer,
        rngs: nnx.Rngs,
    ) -> None:
        widths = tuple(out_features) if isinstance(out_features, Sequence) else (out_features,)
        if not widths or min(widths) < 1:
            raise ValueError(f"out_features: got {out_features}, expected one or more positive widths")
        a_shape, b_shape = (num_adapters, in_features, len(widths) * lora_rank), (num_adapters, lora_rank, sum(widths))
        self.lora_a = nnx.LoRAParam(_initializers.stacked(a_initializer, rngs.params(), a_shape, param_dtype))
        self.lora_b = nnx.LoRAParam(_initializers.stacked(b_initializer, rngs.params(), b_shape, param_dtype))
        self.base_module = base_module
        self.in_features, self.out_features, self.dtype = in_features, widths, dtype
        self.scale = jnp.asarray(scale) if isinstance(scale, Sequence) else scale
        _scales(self.scale, num_adapters)

    def __call__(self, x: jax.Array, adapter_ids: Any) -> jax.Array:
        """`x` is `[..., in_features]`. `adapter_ids` has its leading axes, or the first few: one id a sequence."""
        _weights.require_features(x, self.in_features)
        ids = jnp.asarray(grouping.ids_as_int32("adapter_ids", adapter_ids))
        if ids.shape != x.shape[:-1][: ids.ndim]:
            raise ValueError(f"adapter_ids: got shape {ids.shape}, expected leading axes of x, of shape {x.shape}")
        ids = jnp.broadcast_to(ids[(..., *[None] * (x.ndim - ids.ndim))], (*x.shape[:-1], 1))
        added = self._added(jnp.asarray(x), ids)
        if self.base_module is None:
            return added
        base = self.base_module(x)
        if jnp.shape(base)[-1:] not in ((), added.shape[-1:]):
            raise ValueError(
                f"base_module: got a result of shape {base.shape}, expected the adapters' width, {added.shape[-1]}"
            )
        with jax.numpy_dtype_promotion("standard"):
            return base + added

    def _added(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        plain = [w for w in map(_weights.value_of, (self.lora_a, self.lora_b)) if not _weights.is_narrow(w)]
        dtype = _weights.computation_dtype(self.dtype, x, *plain)
        held = _weights.oriented((self.lora_a, self.in_features, None), (self.lora_b, None, sum(self.out_features)))
        _weights.require_inputs("lora_a", held[0], self.in_features)
        transposed = any(map(_weights.is_transposed, held))
        a, b = (_weights.matrix(w, dtype, transposed) for w in held)
        rank, width = b.shape[:0:-1] if transposed else b.shape[1:]
        splits, scales = tuple(itertools.accumulate(self.out_features[:-1])), _scales(self.scale, len(a))
        if x.size == 0:
            return jnp.zeros((*x.shape[:-1], width), dtype)
        product = functools.partial(pg.grouped_matmul, fill=None, transpose_rhs=transposed)

        def of_part(x: jax.Array, ids: jax.Array) -> jax.Array:
            routes = routing.route(ids, len(a), use_kernel=True)
            shrunk = product(routing.spread(x, routes, use_kernel=True), a, routes.groups)
            planes = array_types.gathered(shrunk, -1).reshape(len(x), len(splits) + 1, rank)
            rows = product(planes, b, routes.groups, plane_splits=splits)
            return routing.weighted_sum(rows, _of_rows(scales, ids), routes, dtype)

        return map_over_parts(of_part, x.astype(dtype), ids)


def _scales(scale: float | Sequence[float] | jax.Array, adapters: int) -> jax.Array:
    scales = jnp.asarray(scale, jnp.float32)
    if scales.size != 1 and scales.shape != (adapters,):
        raise ValueError(f"scale: got shape {scales.shape}, expected a number, or ({adapters},): one for each adapter")
    return scales.squeeze()


def _of_rows(scales: jax.Array, ids: jax.Array) -> jax.Array:
    """It selects and sums, because JAX cannot tell how to shard a gather by sharded ids."""
    if not scales.ndim:
        return jnp.full(ids.shape, scales)
    return jnp.where(jax.nn.one_hot(ids, len(scales), dtype=bool), scales[None, None], 0).sum(axis=-1)
