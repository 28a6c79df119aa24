"""Makes the primitive of an operation, whose lowering cuts it across devices and then chooses a kernel or XLA.

Each array of an operation has the same number of leading axes, which broadcast, and then axes of its own. So
`vmap` only adds a leading axis, and no axis is merged with another before the operation has been cut across devices.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType

from pallas_gemm import _dispatch
from pallas_gemm._compat import jax_tracing, remat
from pallas_gemm._core import Device
from pallas_gemm._primitives import array_types, partitioner
from pallas_gemm._primitives.splits import Signature, Split, choose_split
from pallas_gemm.configs import GradientConfig


class Launch(NamedTuple):
    """One call of a backend."""

    problem: Any  # A Problem, a WeightGradient or Slots.
    choice: _dispatch.Choice


type Launcher = Callable[[Launch, Callable[[], jax.Array]], jax.Array]  # It makes the call, or only notes it.
type Rule = Callable[..., Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """The static half of a call. Its methods take the other half, a pytree of arrays or of their types."""

    device: Device  # The default device at the time of tracing.
    backend: str | None = None

    def signature(self, arrays: Any) -> Signature:
        raise NotImplementedError

    def run(self, arrays: Any, launch: Launcher) -> Any:
        """Computes a pytree of the results on one device."""
        raise NotImplementedError

    def run_shard(self, arrays: Any, split: Split, launch: Launcher) -> Any:
        """Computes one device's shards of the results from its shards of the arrays."""
        return self.run(arrays, launch)

    def check(self, arrays: Any) -> None:
        """What `checkify` reports. A check in the caller's program would be an effect, which slows every dispatch."""

    def as_dot(self, arrays: Any) -> remat.Dot | None:
        """What the policy of a `jax.checkpoint` is asked about, if not the operation itself."""

    def batched(self) -> Self:
        """Returns the operation for arrays with one more leading axis."""
        return self

    def for_running(self) -> Self:
        """Drops what only transformations need, so that equal calls compile once."""
        return self

    def uncut(self) -> Self:
        """Adapts it to automatic axes that the partitioner cannot cut. XLA would gather a kernel's operands."""
        return dataclasses.replace(self, backend="xla")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contraction(Operation):
    """What the product and the weight gradient share."""

    out_dtype: np.dtype
    precision: Any
    traced_groups: bool = False  # Concrete ones have been checked already.
    recipe: str | None = None  # With "fp8", plain operands are quantized in blocks along the sum before they meet.
    gradient_config: GradientConfig | None = None  # For the gradient of the weights.

    def uncut(self) -> Self:
        """XLA's loop over groups would gather its operands too, so the backend stays."""
        return self


def define(name: str, jvp: Rule | None = None, transpose: Rule | None = None) -> Callable[[Operation, Any], Any]:
    """Returns the function that binds a new primitive. That gives the only result, or a list of several."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def bind(operation: Operation, arrays: Any) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(arrays)
        return primitive.bind(*map(jnp.asarray, leaves), operation=operation, tree=tree)

    compiled = jax.jit(bind, static_argnums=0)

    def eager(*leaves: jax.Array, operation: Operation, tree: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return compiled(operation.for_running(), tree.unflatten(leaves))

    def batch(leaves: Sequence[Any], axes: Sequence[int | None], *, operation: Operation, tree: Any) -> Any:
        led = [
            jnp.expand_dims(leaf, 0) if axis is None else jnp.moveaxis(leaf, axis, 0)
            for leaf, axis in zip(leaves, axes, strict=True)
        ]
        results = bind(operation.batched(), tree.unflatten(led))
        return results, [0] * len(results)

    primitive.def_impl(eager)
    jax_tracing.expand_before_lowering(primitive, _has_unreduced_result, _expanded)
    primitive.def_abstract_eval(result_types)
    batching.primitive_batchers[primitive] = batch
    jax_tracing.on_checkify(primitive, lambda *leaves, operation, tree: operation.check(tree.unflatten(leaves)))
    remat.count_as_dot(primitive, lambda *avals, operation, tree: operation.as_dot(tree.unflatten(avals)))
    for rules, rule in ((ad.primitive_jvps, jvp), (ad.primitive_transposes, transpose)):
        if rule:
            rules[primitive] = rule
    for platform in (None, "cpu", "cuda", "rocm"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform or "other"), platform=platform)
    return lambda operation, arrays: results if len(results := bind(operation, arrays)) > 1 else results[0]


def _explicit_split(avals: Sequence[Any], operation: Operation, tree: Any) -> tuple[Signature, Split]:
    signature = operation.signature(tree.unflatten(avals))
    return signature, choose_split(signature, array_types.mesh_of(avals), list(map(array_types.spec_of, avals)))


def result_types(*avals: Any, operation: Operation, tree: Any) -> list[jax.core.ShapedArray]:
    for aval in avals:
        if aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced:
            raise ValueError(f"operands: got the type {aval}, expected one with no unreduced axes")
    (signature, split), varying = _explicit_split(avals, operation, tree), array_types.varying_axes(avals)
    return [
        array_types.array_type(each.shape, each.dtype, split.mesh, spec, varying)
        for each, spec in zip(signature.types, split.result_specs(signature), strict=True)
    ]


def _launch(launch: Launch, call: Callable[[], jax.Array]) -> jax.Array:
    return call()


@functools.partial(jax.jit, static_argnums=0)
def _run(operation: Operation, arrays: Any) -> list[jax.Array]:
    return jax.tree.leaves(operation.run(arrays, _launch))


@jax_tracing.without_leak_checks()  # The partitioner calls it after lowering.
def _run_shard(operation: Operation, tree: Any, launch: Launcher, split: Split, *shards: jax.Array) -> list[jax.Array]:
    return jax.tree.leaves(operation.run_shard(tree.unflatten(shards), split, launch))


def _on_explicit_shards(operation: Operation, tree: Any, launch: Launcher, *leaves: jax.Array) -> list[jax.Array]:
    signature, split = _explicit_split(list(map(jax.typeof, leaves)), operation, tree)
    specs = tuple(map(split.spec, signature.inputs))
    with jax.sharding.use_abstract_mesh(split.mesh):
        return jax.shard_map(
            functools.partial(_run_shard, operation, tree, launch, split),
            in_specs=specs,
            out_specs=split.result_specs(signature),
            axis_names=set(split.mesh.explicit_axes),
            check_vma=False,
        )(*(array_types.resharded(leaf, split.mesh, spec.partitions) for leaf, spec in zip(leaves, specs, strict=True)))


def _has_unreduced_result(*avals: Any, operation: Operation, tree: Any) -> bool:
    return bool(array_types.mesh_of(avals).explicit_axes and _explicit_split(avals, operation, tree)[1].unreduced)


def _expanded(*leaves: jax.Array, operation: Operation, tree: Any) -> list[jax.Array]:
    """From 0.12.1 on, JAX takes unreduced arrays apart early, and must see the `shard_map` that makes one."""
    return _on_explicit_shards(operation.for_running(), tree, _launch, *leaves)


@jax_tracing.without_leak_checks()
def _lower(platform: str, ctx: Any, *values: Any, operation: Operation, tree: Any) -> Any:
    operation = operation.for_running()
    if platform != operation.device.platform and not operation.device.simulated:
        operation = dataclasses.replace(operation, device=Device(platform, platform))
    mesh = array_types.mesh_of(ctx.avals_in)

    def run(*leaves: jax.Array) -> list[jax.Array]:
        return _run(operation, tree.unflatten(leaves))

    if jax_tracing.has_automatic_axes(ctx, mesh):
        # The interpreter is a callback, which the partitioner's own callback cannot hold.
        if not operation.device.simulated and (partitioning := jax_tracing.for_custom_partitioning(ctx)):
            run_shard = functools.partial(_run_shard, operation, tree, _launch)
            signature = operation.signature(tree.unflatten(ctx.avals_in))
            function = partitioner.partitioned(run, run_shard, signature, ctx.avals_in)
            if mesh.explicit_axes:
                mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
            return jax_tracing.lower_untyped(function, partitioning, values, mesh)
        operation = operation.uncut()
    if mesh.explicit_axes:
        return mlir.lower_fun(functools.partial(_on_explicit_shards, operation, tree, _launch))(ctx, *values)
    return jax_tracing.lower_untyped(run, ctx, values, mesh)


def launches(operation: Operation, tree: Any, avals: Sequence[Any]) -> list[Launch]:
    """What one device would launch. Automatic axes are not yet decided, and count as uncut."""
    found = []

    def record(launch: Launch, call: Callable[[], jax.Array]) -> jax.Array:
        found.append(launch)
        return jnp.zeros(launch.problem.out.shape, launch.problem.out_dtype)

    def run(*leaves: Any) -> Any:
        if array_types.mesh_of(avals).explicit_axes:
            return _on_explicit_shards(operation, tree, record, *leaves)
        return operation.run(tree.unflatten(leaves), record)

    jax_tracing.trace_unchecked(run, avals)
    return found
