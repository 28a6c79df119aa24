"""What an array's type says about the mesh: its explicit axes, and the manual axes that it varies over."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, ManualAxisType


def spec_of(aval: Any) -> tuple[Any, ...]:
    """Returns the partition spec, with one entry for each axis."""
    spec = aval.sharding.spec.partitions
    return (*spec, *[None] * (aval.ndim - len(spec)))


def varying_axes(avals: Iterable[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    current = jax.sharding.get_abstract_mesh()
    meshes = (current, *(aval.sharding.mesh for aval in avals))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def array_type(
    shape: Sequence[int], dtype: Any, mesh: AbstractMesh, spec: Sequence[Any] | jax.P, varying: frozenset[Any]
) -> Any:
    sharding = jax.NamedSharding(mesh, spec if isinstance(spec, jax.P) else jax.P(*spec))
    return jax.core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=ManualAxisType(varying=varying))


def resharded(array: Any, mesh: AbstractMesh, spec: Sequence[Any]) -> Any:
    """It also drops a `reduced` tag, which most operations refuse beside a sharded array."""
    if spec_of(aval := jax.typeof(array)) == tuple(spec) and not aval.sharding.spec.reduced:
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P(*spec)))


def guard_reduced(array: Any) -> Any:
    """Beside automatic axes JAX counts an unreduced sum several times, in `jnp.matmul` too. So we make none there."""
    aval = jax.typeof(array)
    if aval.sharding.spec.reduced and aval.sharding.mesh.auto_axes:
        return resharded(_without_derivative(array), aval.sharding.mesh, spec_of(aval))
    return array


@jax.custom_jvp
def _without_derivative(array: jax.Array) -> jax.Array:
    return array


@_without_derivative.defjvp
def _refuse(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    raise ValueError(
        f"operands: got the type {jax.typeof(primals[0])} to differentiate by, expected no reduced axes on a mesh"
        " with automatic ones, where JAX miscounts unreduced sums. Make all its axes explicit."
    )


def gathered(array: Any, axis: int | None = None) -> Any:
    """Leaves no explicit mesh axis on `axis`, or on any if that is None."""
    if not isinstance(array, jax.Array) or (aval := jax.typeof(array)).sharding.mesh.empty:
        return array
    spec = [None if axis is None or index == axis % aval.ndim else names for index, names in enumerate(spec_of(aval))]
    return resharded(array, aval.sharding.mesh, spec)


def spread(array: Any, like: Any) -> jax.Array:
    """Broadcasts `array` to the shape and the mesh axes of the type `like`. It keeps its dtype."""
    array, mesh, spec = jnp.asarray(array), like.sharding.mesh, spec_of(like)
    array = lax.expand_dims(array, range(like.ndim - array.ndim))
    own_spec = [
        names if size == full else None for names, size, full in zip(spec, array.shape, like.shape, strict=True)
    ]
    sharding = jax.NamedSharding(mesh, jax.P(*spec)) if any(spec) else None
    array = jnp.broadcast_to(resharded(array, mesh, own_spec), like.shape, out_sharding=sharding)
    return varying_over(array, varying_axes([like]), mesh)


def varying_over(array: Any, axes: frozenset[Any], mesh: AbstractMesh) -> Any:
    missing = axes - varying_axes([jax.typeof(array)])
    return lax.pcast(array, _in_mesh_order(missing, mesh), to="varying") if missing else array


def summed(array: jax.Array, like: Any) -> jax.Array:
    """The transpose of `spread`, for an array of the same rank. `like` is the cotangent's type, unreduced axes too."""
    mesh, unreduced = mesh_of([like, jax.typeof(array)]), like.manual_axis_type.unreduced
    axes = tuple(axis for axis, size in enumerate(like.shape) if size != array.shape[axis])
    if axes:
        array = jnp.sum(array, axes, dtype=jnp.float32, keepdims=True)
    varying = varying_axes([jax.typeof(array)])
    if extra := varying - varying_axes([like]) - unreduced:
        array = lax.psum(array, _in_mesh_order(extra, mesh))
    if whole := unreduced - varying:  # Each device has all of the sum, so only one may count.
        array = jnp.where(lax.axis_index(_in_mesh_order(whole, mesh)) == 0, array, jnp.zeros_like(array))
    if like.sharding.spec.unreduced:
        array = jax.sharding.reshard(array.astype(like.dtype), like.sharding)
    else:
        array = spread(resharded(array, mesh, spec_of(like)), like).astype(like.dtype)
    return lax.pcast(array, _in_mesh_order(unreduced, mesh), to="unreduced")


def _in_mesh_order(names: frozenset[Any], mesh: AbstractMesh) -> tuple[Any, ...]:
    return tuple(name for name in mesh.axis_names if name in names)


def automatically(function: Callable[..., jax.Array], *args: Any, mesh: AbstractMesh, spec: Sequence[Any]) -> jax.Array:
    """Calls `function` with explicit axes left to the compiler, for operations whose sharding JAX will not infer."""
    if not mesh.explicit_axes:
        return function(*args)
    # Through `auto_axes`, the gradient of an array tagged `reduced` would count once for each device.
    args = jax.tree.map(lambda array: resharded(array, mesh, spec_of(jax.typeof(array))), args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=jax.P(*spec))(*args)
