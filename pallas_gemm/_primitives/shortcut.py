"""A quicker way to a result or to its transpose, which gives way to the general one under other transformations.

A function that is traced cannot know whether a derivative, a batch or a mesh will follow. So the primitive holds both.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_gemm._compat import jax_tracing, remat
from pallas_gemm._core import Device
from pallas_gemm._primitives import array_types
from pallas_gemm._primitives.operation import Launch


class Shortcut(Protocol):
    """It is hashable, and runs on one device."""

    @property
    def device(self) -> Device: ...

    def launches(self) -> list[Launch]: ...

    def as_dot(self, arrays: Any) -> remat.Dot | None:
        """As for an `Operation`."""

    def run(self, arrays: Any) -> Any: ...


def is_on_one_device(arrays: Any) -> bool:
    mesh = array_types.mesh_of(map(jax.typeof, jax.tree.leaves(arrays)))
    return not (mesh.explicit_axes or mesh.auto_axes)


def take_shortcut[T](shortcut: Shortcut, arrays: Any, general: Callable[[], T]) -> T:
    """`shortcut.run(arrays)`, which must mean the same as `general()`."""
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, arrays))
    if not is_on_one_device(leaves):
        return general()
    traced, results = jax.make_jaxpr(general, return_shape=True)()
    closed, inputs = jax_tracing.separate_consts(traced)
    outputs = _to_result.bind(*inputs, *leaves, general=closed, shortcut=shortcut, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def already_made(value: jax.Array, general: Callable[[], jax.Array], name: str) -> jax.Array:
    """`value`, which must mean the same as `general()`. A checkpoint that keeps `name` makes it again by `general`."""
    closed, inputs = jax_tracing.separate_consts(jax.make_jaxpr(general)())
    return _made.bind(*inputs, value, general=closed, name=name)[0]


def with_transpose[K, T](
    linear: Callable[[K, T], jax.Array], transpose: Callable[[K, T, jax.Array], T], known: K, changes: T
) -> jax.Array:
    """`linear(known, changes)`, whose transpose is `transpose(known, types of the changes, cotangent)`."""
    leaves, tree = jax.tree.flatten((known, changes))
    if array_types.mesh_of(map(jax.typeof, leaves)).explicit_axes:
        return linear(known, changes)
    closed, consts = jax_tracing.separate_consts(jax.make_jaxpr(linear)(known, changes))
    return _to_transpose.bind(*consts, *leaves, general=closed, transpose=transpose, tree=tree)[0]


def _generally(*operands: jax.Array, general: core.ClosedJaxpr, **_: Any) -> list[jax.Array]:
    return core.jaxpr_as_fun(general)(*operands[: len(general.in_avals)])


def _of_some(general: core.ClosedJaxpr, operands: Sequence[Any]) -> Callable[[dict[int, jax.Array]], list[jax.Array]]:
    """As a function of some of the operands, by their positions."""
    return lambda some: _generally(*(some.get(at, each) for at, each in enumerate(operands)), general=general)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, general: core.ClosedJaxpr, **_: Any) -> Any:
    changes = {at: each for at, each in enumerate(tangents) if not isinstance(each, ad.Zero)}
    return jax.jvp(_of_some(general, primals), [{at: primals[at] for at in changes}], [changes])


def _transpose(of_results: Any, *operands: Any, general: core.ClosedJaxpr, **_: Any) -> list[Any]:
    linear = {at: each.aval for at, each in enumerate(operands) if ad.is_undefined_primal(each)}
    pull_back = jax.linear_transpose(_of_some(general, operands), linear)
    [cotangents] = pull_back(list(map(ad.instantiate_zeros, of_results)))
    return list(map(cotangents.get, range(len(operands))))


def _own_transpose(of_results: Any, *operands: Any, transpose: Callable[..., Any], tree: Any, **_: Any) -> list[Any]:
    if isinstance(of_results[0], ad.Zero):
        return [None] * len(operands)
    known_tree, changes_tree = tree.children()
    first = len(operands) - changes_tree.num_leaves
    known, changes = known_tree.unflatten(operands[first - known_tree.num_leaves : first]), operands[first:]
    types = [each.aval if ad.is_undefined_primal(each) else jax.typeof(each) for each in changes]
    cotangents = changes_tree.flatten_up_to(transpose(known, changes_tree.unflatten(types), of_results[0]))
    wanted = zip(cotangents, map(ad.is_undefined_primal, changes), strict=True)
    return [None] * first + [each if is_wanted else None for each, is_wanted in wanted]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, general: core.ClosedJaxpr, **_: Any) -> Any:
    results = jax.vmap(functools.partial(_generally, general=general), tuple(axes))(*operands)
    return results, [0] * len(results)


@functools.partial(jax.jit, static_argnums=0)
def _run(shortcut: Shortcut, arrays: Any) -> list[jax.Array]:
    return jax.tree.leaves(shortcut.run(arrays))


@jax_tracing.without_leak_checks()
def _lower(platform: str, ctx: Any, *values: Any, general: Any, shortcut: Shortcut, tree: Any) -> Any:
    mesh, device = array_types.mesh_of(ctx.avals_in), shortcut.device
    if (platform != device.platform and not device.simulated) or jax_tracing.has_automatic_axes(ctx, mesh):
        return mlir.lower_fun(_generally)(ctx, *values, general=general)

    def run(*operands: jax.Array) -> list[jax.Array]:
        return _run(shortcut, tree.unflatten(operands[len(general.in_avals) :]))

    return jax_tracing.lower_untyped(run, ctx, values, mesh)


def _as_dot(*avals: Any, general: core.ClosedJaxpr, shortcut: Shortcut, tree: Any) -> remat.Dot | None:
    return shortcut.as_dot(tree.unflatten(avals[len(general.in_avals) :]))


def _define(name: str, transpose: Callable[..., list[Any]]) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    jax_tracing.expand_before_lowering(primitive, lambda *_, **__: False)  # Whatever `general` holds.
    primitive.def_impl(_generally)
    primitive.def_abstract_eval(lambda *_, general, **__: general.out_avals)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = _jvp, transpose
    batching.primitive_batchers[primitive] = _batch
    mlir.register_lowering(primitive, mlir.lower_fun(_generally))
    return primitive


_to_result = _define("pallas_gemm_shortcut", _transpose)
_to_transpose = _define("pallas_gemm_linear", _own_transpose)
_made = _define("pallas_gemm_made", _transpose)
remat.count_as_dot(_to_result, _as_dot)
remat.repeat_generally_if_named(_made)
mlir.register_lowering(_made, lambda _, *values, **__: values[-1:])
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(_to_result, functools.partial(_lower, _platform), platform=_platform)
