"""A quicker way to a result, which gives way to the general one under every transformation.

A function that is traced cannot know whether a derivative, a batch or a mesh will follow. So the primitive holds both.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_gemm._compat import jax_tracing
from pallas_gemm._core import Device
from pallas_gemm._primitives import array_types
from pallas_gemm._primitives.operation import Launch


class Shortcut(Protocol):
    """It is hashable, and runs on one device."""

    @property
    def device(self) -> Device: ...

    def launches(self) -> list[Launch]: ...

    def run(self, arrays: Any) -> jax.Array: ...


def take_shortcut(shortcut: Shortcut, arrays: Any, general: Callable[[], jax.Array]) -> jax.Array:
    """`shortcut.run(arrays)`, which must mean the same as `general()`."""
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, arrays))
    mesh = array_types.mesh_of(map(jax.typeof, leaves))
    if mesh.explicit_axes or mesh.auto_axes:
        return general()
    traced, inputs = jax_tracing.separate_consts(jax.make_jaxpr(general)())
    return _primitive.bind(*inputs, *leaves, general=traced, shortcut=shortcut, tree=tree)


def _generally(general: core.ClosedJaxpr, *operands: jax.Array) -> jax.Array:
    return core.jaxpr_as_fun(general)(*operands[: len(general.in_avals)])[0]


def _of_some(general: core.ClosedJaxpr, operands: Sequence[Any]) -> Callable[[dict[int, jax.Array]], jax.Array]:
    """As a function of some of the operands, by their positions."""
    return lambda some: _generally(general, *(some.get(at, each) for at, each in enumerate(operands)))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, general: core.ClosedJaxpr, **_: Any) -> Any:
    changes = {at: each for at, each in enumerate(tangents) if not isinstance(each, ad.Zero)}
    return jax.jvp(_of_some(general, primals), [{at: primals[at] for at in changes}], [changes])


def _transpose(cotangent: Any, *operands: Any, general: core.ClosedJaxpr, **_: Any) -> list[Any]:
    linear = {at: each.aval for at, each in enumerate(operands) if ad.is_undefined_primal(each)}
    [cotangents] = jax.linear_transpose(_of_some(general, operands), linear)(ad.instantiate_zeros(cotangent))
    return list(map(cotangents.get, range(len(operands))))


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, general: core.ClosedJaxpr, **_: Any) -> Any:
    return jax.vmap(functools.partial(_generally, general), tuple(axes))(*operands), 0


@functools.partial(jax.jit, static_argnums=0)
def _run(shortcut: Shortcut, arrays: Any) -> jax.Array:
    return shortcut.run(arrays)


def _lower(platform: str | None, ctx: Any, *values: Any, general: Any, shortcut: Shortcut, tree: Any) -> Any:
    mesh = array_types.mesh_of(ctx.avals_in)
    if platform != shortcut.device.platform or jax_tracing.has_automatic_axes(ctx, mesh):
        return mlir.lower_fun(functools.partial(_generally, general), multiple_results=False)(ctx, *values)

    def run(*operands: jax.Array) -> list[jax.Array]:
        return [_run(shortcut, tree.unflatten(operands[len(general.in_avals) :]))]

    return jax_tracing.lower_untyped(run, ctx, values, mesh)


_primitive = core.Primitive("pallas_gemm_shortcut")
_primitive.def_impl(lambda *operands, general, **_: _generally(general, *operands))
_primitive.def_abstract_eval(lambda *_, general, **__: general.out_avals[0])
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
for _platform in (None, "cpu", "cuda", "rocm"):
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
