"""Many low-rank adapters in one batch."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_gemm._checkpoint import peft
from pallas_gemm._core import grouping
from pallas_gemm._primitives import array_types
from pallas_gemm.nn import _adapters, _initializers, _weights
from pallas_gemm.nn._linear import Linear

_KERNEL_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
_MOST_UNSORTED_IDS = 64  # Without a sort, an adapter is read again for each id that names it.


class MultiLoRA(nnx.Module):
    """Adds `scale * x @ lora_a[id] @ lora_b[id]` to `base_module(x)`, with an adapter id for each row.

    Args:
      in_features: The width of `x`.
      lora_rank: Of each adapter's each projection.
      out_features: The width of the result, or the widths of projections that lie side by side in it, such as
        Q, K and V. Each has a rank of its own, and one launch expands them all.
      num_adapters: An id outside `[0, num_adapters)`, such as -1, means no adapter.
      base_module: The shared projection. Without one, the layer returns only what the adapters add.
      scale: Often written `alpha / rank`. One number, one for each adapter, or one for each of an adapter's
        columns of `lora_a`.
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
        # Flax would take a traced array for a static attribute.
        self.scale = nnx.data(jnp.asarray(scale)) if isinstance(scale, Sequence | jax.Array) else scale
        _scales(self.scale, num_adapters, a_shape[-1])

    @classmethod
    def from_peft(
        cls,
        paths: Iterable[str | os.PathLike[str]],
        names: str | Sequence[str],
        *,
        base_module: Callable[[jax.Array], jax.Array] | None = None,
        dtype: Any = None,
    ) -> Self:
        """Reads LoRA adapters that PEFT saved. They may differ in rank, scale and the modules that they adapt.

        Args:
          paths: Their folders. Adapter i is the i-th.
          names: The base model's module, or several with one input, whose results then lie side by side.
          base_module: Those modules, as `Linear.from_checkpoint` reads them.
          dtype: Of the adapters' parameters and products. The parameters default to their stored type.
        """
        a, b, scale, widths = peft.read_adapters(paths, names, _described(base_module), dtype)
        zeros = nnx.initializers.zeros
        options = {"dtype": dtype, "param_dtype": a.dtype, "a_initializer": zeros, "b_initializer": zeros}
        shape = a.shape[1], b.shape[1], widths, len(a)
        layer = cls(*shape, base_module=base_module, scale=jnp.asarray(scale), **options, rngs=nnx.Rngs(0))
        layer.lora_a, layer.lora_b = nnx.LoRAParam(jnp.asarray(a)), nnx.LoRAParam(jnp.asarray(b))
        return layer

    def __call__(self, x: jax.Array, adapter_ids: Any) -> jax.Array:
        """`x` is `[..., in_features]`. `adapter_ids` has its leading axes, or the first few: one id a sequence."""
        _weights.require_features(x, self.in_features)
        ids = jnp.asarray(grouping.ids_as_int32("adapter_ids", adapter_ids))
        if ids.shape != x.shape[:-1][: ids.ndim]:
            raise ValueError(f"adapter_ids: got shape {ids.shape}, expected leading axes of x, of shape {x.shape}")
        factors, base = self._factors(x), None if self.base_module is None else self.base_module(x)
        width = factors.b.shape[-2 if factors.transposed else -1]  # Under `shard_map`, a part of `out_features`.
        if base is not None and jnp.shape(base)[-1:] not in ((), (width,)):
            raise ValueError(f"base_module: got a result of shape {base.shape}, expected the adapters' width, {width}")
        x = jnp.asarray(x).astype(factors.dtype)
        mesh = array_types.mesh_of(map(jax.typeof, jax.tree.leaves((x, ids, factors.a, factors.b, base))))
        if x.size == 0:
            added = jnp.zeros((*x.shape[:-1], width), x.dtype)
        elif ids.size > _MOST_UNSORTED_IDS or mesh.explicit_axes or mesh.auto_axes:
            added = _adapters.sorted_by_adapter(factors, x, ids)
        elif isinstance(base, jax.Array) and base.shape == (*x.shape[:-1], width) and base.dtype in _KERNEL_DTYPES:
            return _adapters.unsorted(factors, x, ids, base)
        else:
            added = _adapters.unsorted(factors, x, ids, None)
        with jax.numpy_dtype_promotion("standard"):
            return added if base is None else base + added

    def _factors(self, x: jax.Array) -> _adapters.Factors:
        plain = [w for w in map(_weights.value_of, (self.lora_a, self.lora_b)) if not _weights.is_narrow(w)]
        dtype = _weights.computation_dtype(self.dtype, x, *plain)
        held = _weights.oriented((self.lora_a, self.in_features, None), (self.lora_b, None, sum(self.out_features)))
        _weights.require_inputs("lora_a", held[0], self.in_features)
        transposed = any(map(_weights.is_transposed, held))
        a, b = (_weights.matrix(w, dtype, transposed) for w in held)
        scales = _scales(self.scale, len(a), a.shape[-2 if transposed else -1])
        return _adapters.Factors(a, b, scales, tuple(itertools.accumulate(self.out_features[:-1])), transposed, dtype)


def _described(base: Callable[[jax.Array], jax.Array] | None) -> peft.Base:
    if base is None:
        return peft.Base()
    if isinstance(base, nnx.Linear):
        return peft.Base(base.in_features, base.out_features, base._widths if isinstance(base, Linear) else None)
    return peft.Base(trace=lambda inputs: jax.eval_shape(lambda: base(jnp.zeros((1, inputs)))).shape[-1])


def _scales(scale: float | Sequence[float] | jax.Array, adapters: int, columns: int) -> jax.Array:
    scales = jnp.asarray(scale, jnp.float32)
    if scales.size != 1 and scales.shape not in ((adapters,), (adapters, columns)):
        raise ValueError(
            f"scale: got shape {scales.shape}, expected a number, or ({adapters},): one for each adapter,"
            f" or {(adapters, columns)}: one for each of its columns of lora_a"
        )
    return scales.squeeze() if scales.size == 1 else scales
