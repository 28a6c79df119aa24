"""Gives the gradient of the experts their sharding along automatic mesh axes.

No operand of a weight gradient has the experts' axis. So XLA would have every device compute all of it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from pallas_gemm._core import Device
from pallas_gemm._primitives import array_types
from pallas_gemm._primitives.folding import leading_shape
from pallas_gemm._primitives.operation import Launcher, Operation, define
from pallas_gemm._primitives.splits import EXPERT, Signature


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Place(Operation):
    """It returns the first of two `[*lead, experts, rows, columns]`, and reads only the sharding of the second."""

    def signature(self, arrays: Sequence[Any]) -> Signature:
        shape = leading_shape(arrays, arrays[0].ndim)
        labels = (*(f"lead{axis}" for axis in range(len(shape) - 3)), EXPERT, "rows", "columns")
        inputs, pieces = [(each.shape, labels) for each in arrays], dict(zip(labels, shape, strict=True))
        return Signature.of(inputs, [(shape, arrays[0].dtype, labels)], pieces, matrices=2)

    def run(self, arrays: Sequence[jax.Array], launch: Launcher) -> jax.Array:
        return jnp.broadcast_to(arrays[0], leading_shape(arrays, arrays[0].ndim))


def placed_like(tangent: jax.Array, w: jax.Array, device: Device) -> jax.Array:
    """Returns the tangent of `w`. Its cotangent will be sharded as `w` turns out to be."""
    mesh = array_types.mesh_of([jax.typeof(w)])
    # Shardings that only `jit` was given name no mesh.
    may_be_cut = jax.device_count() > 1 if mesh.empty else mesh.auto_axes and not mesh.manual_axes
    if not may_be_cut or not isinstance(w, jax.core.Tracer) or w.shape[-3] == 1:
        return tangent
    return _place(_Place(device=device), (tangent, w))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: _Place, tree: Any) -> Any:
    result = _place(operation, tuple(primals))
    if isinstance(tangents[0], ad.Zero):
        return [result], [ad.Zero(jax.typeof(result).to_tangent_aval())]
    return [result], [_place(operation, (tangents[0], primals[1]))]


def _transpose(of_results: Any, tangent: Any, w: jax.Array, *, operation: _Place, tree: Any) -> list[Any]:
    if isinstance(cotangent := of_results[0], ad.Zero):
        return [None, None]
    return [array_types.summed(_place(operation, (cotangent, w)), tangent.aval), None]


_place = define("pallas_gemm_place", _jvp, _transpose)
