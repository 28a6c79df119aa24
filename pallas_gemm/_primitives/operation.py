"""What the product and the weight gradient share: their types, batching and lowering.

Each array of an operation has the same number of leading axes, which broadcast, and then axes of its own. So
`vmap` only adds a leading axis, and no axis is merged with another before the operation has been cut across devices.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import AxisType

from pallas_gemm import _dispatch
from pallas_gemm._compat import jax_tracing
from pallas_gemm._core.device import Device
from pallas_gemm._primitives import array_types, partitioner
from pallas_gemm._primitives.splits import Signature, Split, choose_split


class Launch(NamedTuple):
    """One call of a backend."""

    problem: Any  # A Problem or a WeightGradient.
    choice: _dispatch.Choice
    run: Callable[[], jax.Array]


type Launcher = Callable[[Launch], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """The static half of a call. Its methods take the other half, a pytree of arrays or of their types."""

    primitive: ClassVar[core.Primitive]

    out_dtype: np.dtype
    precision: Any
    device: Device  # The default device at the time of tracing.
    backend: str | None
    traced_groups: bool = False  # Concrete ones have been checked already.

    def __call__(self, arrays: Any) -> jax.Array:
        leaves, tree = jax.tree.flatten(arrays)
        return self.primitive.bind(*map(jnp.asarray, leaves), operation=self, tree=tree)

    def out_shape(self, arrays: Any) -> tuple[int, ...]:
        raise NotImplementedError

    def signature(self, arrays: Any) -> Signature:
        raise NotImplementedError

    def run(self, arrays: Any, launch: Launcher) -> jax.Array:
        """Computes the result on one device."""
        raise NotImplementedError

    def run_shard(self, arrays: Any, split: Split, launch: Launcher) -> jax.Array:
        """Computes one device's shard of the result from its shards of the arrays."""
        raise NotImplementedError

    def check(self, arrays: Any) -> None:
        """What `checkify` reports. A check in the caller's program would be an effect, which slows every dispatch."""

    def batched(self) -> Self:
        """For arrays with one more leading axis."""
        return self

    def for_running(self) -> Self:
        """Without what only differentiation needs, so that equal calls compile once."""
        return self

    def out_type(self, arrays: Any) -> Any:
        leaves, tree = jax.tree.flatten(arrays)
        return _abstract_eval(*map(jax.typeof, leaves), operation=self, tree=tree)


def define(name: str) -> core.Primitive:
    """A primitive with the parameters `operation` and `tree`, and with all its rules but the derivatives."""
    primitive = core.Primitive(name)
    primitive.def_impl(_eager)
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    jax_tracing.on_checkify(primitive, lambda *leaves, operation, tree: operation.check(tree.unflatten(leaves)))
    mlir.register_lowering(primitive, functools.partial(_lower, "other"))
    for platform in ("cpu", "cuda", "rocm"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive


def _explicit_split(avals: Sequence[Any], operation: Operation, tree: Any) -> tuple[Signature, Split]:
    signature = operation.signature(jax.tree.unflatten(tree, avals))
    return signature, choose_split(signature, array_types.mesh_of(avals), list(map(array_types.spec_of, avals)))


def _abstract_eval(*avals: Any, operation: Operation, tree: Any) -> Any:
    for aval in avals:
        if aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced:
            raise ValueError(f"operands: got the type {aval}, expected one with no unreduced axes")
    signature, split = _explicit_split(avals, operation, tree)
    shape, varying = operation.out_shape(jax.tree.unflatten(tree, avals)), array_types.varying_axes(avals)
    return array_types.array_type(shape, operation.out_dtype, split.mesh, split.spec(signature.out).partitions, varying)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(operation: Operation, arrays: Any) -> jax.Array:
    return operation(arrays)


def _eager(*leaves: jax.Array, operation: Operation, tree: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(operation.for_running(), jax.tree.unflatten(tree, leaves))


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, operation: Operation, tree: Any) -> Any:
    led = [
        jnp.expand_dims(leaf, 0) if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in zip(leaves, axes, strict=True)
    ]
    return operation.batched()(jax.tree.unflatten(tree, led)), 0


def _launch(launch: Launch) -> jax.Array:
    return launch.run()


@functools.partial(jax.jit, static_argnums=0)
def _run(operation: Operation, arrays: Any) -> jax.Array:
    return operation.run(arrays, _launch)


def _on_explicit_shards(operation: Operation, tree: Any, launch: Launcher, *leaves: Any) -> jax.Array:
    signature, split = _explicit_split(list(map(jax.typeof, leaves)), operation, tree)
    specs = tuple(map(split.spec, signature.inputs))
    with jax.sharding.use_abstract_mesh(split.mesh):
        return jax.shard_map(
            lambda *shards: operation.run_shard(jax.tree.unflatten(tree, shards), split, launch),
            in_specs=specs,
            out_specs=split.spec(signature.out),
            axis_names=set(split.mesh.explicit_axes),
            check_vma=False,
        )(*(array_types.resharded(leaf, split.mesh, spec.partitions) for leaf, spec in zip(leaves, specs, strict=True)))


def _lower(platform: str, ctx: Any, *values: Any, operation: Operation, tree: Any) -> Any:
    operation = operation.for_running()
    if platform != operation.device.platform and not operation.device.simulated:
        operation = dataclasses.replace(operation, device=Device(platform, platform))
    mesh = array_types.mesh_of(ctx.avals_in)

    def run(*leaves: jax.Array) -> jax.Array:
        return _run(operation, jax.tree.unflatten(tree, leaves))

    def run_shard(split: Split, *leaves: jax.Array) -> jax.Array:
        return operation.run_shard(jax.tree.unflatten(tree, leaves), split, _launch)

    # The interpreter is a callback, which the partitioner's own callback cannot hold.
    is_automatic = (mesh.auto_axes or not mesh.explicit_axes) and not operation.device.simulated
    if is_automatic and (partitioning := jax_tracing.for_custom_partitioning(ctx)):
        signature = operation.signature(jax.tree.unflatten(tree, ctx.avals_in))
        function = partitioner.partitioned(run, run_shard, signature, ctx.avals_in, ctx.avals_out[0])
        mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto)) if mesh.explicit_axes else mesh
        return jax_tracing.lower_untyped(function, partitioning, values, mesh)
    if mesh.explicit_axes:
        function = functools.partial(_on_explicit_shards, operation, tree, _launch)
        return mlir.lower_fun(function, multiple_results=False)(ctx, *values)
    return jax_tracing.lower_untyped(run, ctx, values, mesh)


def launches(operation: Operation, tree: Any, avals: Sequence[Any]) -> list[Launch]:
    """What one device would launch. Automatic axes are not yet decided, and count as uncut."""
    found = []

    def record(launch: Launch) -> jax.Array:
        found.append(launch)
        return jnp.zeros(launch.problem.out.shape, launch.problem.out_dtype)

    def run(*leaves: Any) -> jax.Array:
        if array_types.mesh_of(avals).explicit_axes:
            return _on_explicit_shards(operation, tree, record, *leaves)
        return operation.run(jax.tree.unflatten(tree, leaves), record)

    jax_tracing.trace_unchecked(run, avals)
    return found
