"""Reads a linear module, or a stack of them, as a layer holds it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from pallas_gemm._checkpoint import fused
from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.load import Placement, Weight, checked_names, checked_sharding, read_weight
from pallas_gemm._checkpoint.modules import find_module
from pallas_gemm._formats.qarray import QArray, values_of

# These models' `Conv1D` is a linear layer that is stored as `[K, N]`.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


class Affine(NamedTuple):
    weight: Weight  # A `QArray` is `[..., N, K]`, and a plain one `[..., K, N]`, as in Flax.
    bias: jax.Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        """`[..., N, K]`, whichever way the weight lies."""
        *lead, rows, columns = self.weight.shape
        return (*lead, rows, columns) if isinstance(self.weight, QArray) else (*lead, columns, rows)


def read_linear(path: Any, name: Any, sharding: Placement) -> tuple[Affine, tuple[int, ...]]:
    """The joined modules, and the N of each. `sharding` is that of `[N, K]`."""
    names, checkpoint = checked_names(name), Checkpoint(path)
    modules = [find_module(checkpoint, each) for each in names]
    for module in modules:
        if len(module.shape) != 2:
            raise ValueError(f"name: got {module.stored}, expected the matrix of a linear layer")
    has_conv1d = any(each in _CONV1D_MODELS for each in checkpoint.config_values("model_type"))
    if not (has_conv1d and names[0].removesuffix(".weight").endswith(_CONV1D_MODULES) and modules[0].format is None):
        return read_affine(checkpoint, names, sharding), tuple(module.shape[0] for module in modules)
    parts = [values_of(read_weight(checkpoint, [each], None)).T for each in names]
    weight, widths = jax.device_put(jnp.concatenate(parts), checked_sharding(sharding)), tuple(map(len, parts))
    return Affine(weight.T, _bias(checkpoint, names, widths, weight)), widths


def read_affine(checkpoint: Checkpoint, names: Sequence[str], sharding: Placement) -> Affine:
    """Joins the modules along N. `sharding` is that of the weight as `load_weight` returns it."""
    weight = read_weight(checkpoint, names, sharding)
    modules = [find_module(checkpoint, name.replace("{}", "0")) for name in names]
    if not isinstance(weight, QArray) and fused.is_transposed(checkpoint, modules[0].stored, usually=False):
        return Affine(weight, _bias(checkpoint, names, [weight.shape[-1]], weight))
    bias = _bias(checkpoint, names, [module.shape[-2] for module in modules], values_of(weight))
    return Affine(weight if isinstance(weight, QArray) else weight.mT, bias)


def _bias(checkpoint: Checkpoint, names: Sequence[str], widths: Sequence[int], values: jax.Array) -> jax.Array | None:
    """Sharded like the leading axes of `values`. Among joined modules, one without a bias gets zeros."""
    parts = {}
    for name, width in zip(names, widths, strict=True):
        if (found := _bias_name(checkpoint, name.removesuffix(".weight"))) is None:
            checkpoint.require_every_shard(f"{name!r} may have a bias that was not found")
            continue
        parts[name] = values_of(read_weight(checkpoint, [found], None))
        if parts[name].shape != (shape := (*values.shape[:-2], width)):
            raise ValueError(f"{checkpoint.path} has {found!r} of shape {parts[name].shape}, expected {shape}")
    if not parts:
        return None
    dtype = next(iter(parts.values())).dtype
    joined = [
        parts[name] if name in parts else jnp.zeros((*values.shape[:-2], width), dtype)
        for name, width in zip(names, widths, strict=True)
    ]
    bias = jnp.concatenate(joined, axis=-1)
    return jax.device_put(bias, leading_axes(values.sharding, bias.ndim)) if values.committed else bias


def _bias_name(checkpoint: Checkpoint, module: str) -> str | None:
    return next((name for name in (f"{module}.bias", f"{module}_bias") if name.replace("{}", "0") in checkpoint), None)


def leading_axes[S: Sharding | None](sharding: S, count: int) -> S | NamedSharding:
    """The sharding of an array that has only the first `count` axes."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec(*sharding.spec[:count]))
    return sharding
