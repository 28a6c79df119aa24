"""The uses of JAX's private modules that tracing and lowering need. It imports no Pallas."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import checkify, config, sharding_impls, util
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

trace_cache = util.cache  # Like jit's, its keys hold JAX's settings, and `jax.clear_caches` empties it.
separate_consts = partial_eval.separate_consts  # They become the jaxpr's first inputs, so that it holds no tracer.
canonical_precision = lax.canonicalize_precision  # It reads `jax.default_matmul_precision`.


def lower_untyped(function: Callable[..., Any], ctx: Any, values: Sequence[Any], mesh: AbstractMesh) -> Any:
    """Lowers `function` under `mesh`, on arguments whose types name no sharded or varying axes."""
    with config._check_vma(False), jax.sharding.use_abstract_mesh(mesh):
        avals = [
            jax.core.ShapedArray(aval.shape, aval.dtype, sharding=jax.NamedSharding(mesh, jax.P()))
            for aval in ctx.avals_in
        ]
        return mlir.lower_fun(function)(ctx.replace(avals_in=avals), *values)


def has_automatic_axes(ctx: Any, mesh: AbstractMesh) -> bool:
    """Whether XLA may yet shard what is lowered. Shardings that only `jit` was given name no mesh."""
    if mesh.empty:
        return getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def for_custom_partitioning(ctx: Any) -> Any | None:
    """A context in which `custom_partitioning` lowers, or None if there is no need or no way to partition.

    It asks for devices, but only counts them. A primitive that declared the need could not be lowered for an
    abstract mesh at all.
    """
    module = ctx.module_context
    axes, backend = module.axis_context, module.backend
    if not isinstance(axes, sharding_impls.ShardingContext) or axes.num_devices == 1:
        return None
    # The partitioner calls back into this process, so an exported program cannot use it.
    if module.lowering_parameters.for_export or backend is None or backend.device_count() < axes.num_devices:
        return None
    axes = dataclasses.replace(axes, device_assignment=tuple(backend.devices()[: axes.num_devices]))
    return ctx.replace(module_context=module.replace(axis_context=axes))


def spec_on(mesh: AbstractMesh, array: jax.ShapeDtypeStruct) -> jax.P | None:
    """The spec of an array that the partitioner describes, or None if `mesh` has none for it."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    try:
        [spec] = sharding_impls.parse_flatten_op_sharding(sharding, mesh)
    except (AssertionError, NotImplementedError, StopIteration, ValueError):
        return None
    return spec if jax.NamedSharding(mesh, spec)._to_xla_hlo_sharding(array.ndim) == sharding else None


def on_checkify(primitive: core.Primitive, check: Callable[..., None]) -> None:
    """Has `checkify` run `check(*operands, **params)` before `primitive`. Any other program never sees it."""

    def rule(context: Any, error: Any, enabled: Any, *operands: Any, **params: Any) -> Any:
        checks = jax.make_jaxpr(lambda: check(*operands, **params))()
        error, _ = checkify.checkify_jaxpr(context, checks, enabled, error)
        return error, primitive.bind(*operands, **params)

    checkify.error_checks[primitive] = rule


def expand_before_lowering(
    primitive: core.Primitive, condition: Callable[..., bool], expansion: Callable[..., Any] | None = None
) -> None:
    """Where `condition(*avals, **params)` holds, and only there, `expansion(*operands, **params)` replaces it."""
    vars(primitive).update(is_high=condition, to_lojax=expansion)


@contextlib.contextmanager
def without_leak_checks() -> Iterator[None]:
    """For lowering. Any Mosaic GPU kernel fails JAX's check, and the user's functions have already passed it."""
    with jax.check_tracer_leaks(False):
        yield


def trace_unchecked(function: Callable[..., Any], avals: Sequence[Any]) -> None:
    """Traces `function` as it would be lowered: with no regard for varying axes."""
    with config._check_vma(False):
        jax.eval_shape(
            function, *(jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=aval.sharding) for aval in avals)
        )
