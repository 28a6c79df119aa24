"""Lets a kernel take the place of a step of routing, once lowering knows the platform and the devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from pallas_gemm._compat import jax_tracing
from pallas_gemm._core.device import Device, current_device
from pallas_gemm._primitives import array_types

type Step = Callable[..., list[jax.Array]]


def with_kernel(name: str) -> Callable[[Step], Step]:
    """The decorated step gains a first argument, which says whether `routing_kernels` may run it.

    That module's function `name` returns None for what it leaves to XLA. The step has no derivative.
    """

    def decorate(plain: Step) -> Step:
        primitive = core.Primitive(f"pallas_gemm_{name}")
        primitive.multiple_results = True

        def in_xla(*arrays: jax.Array, device: Device, **sizes: int) -> list[jax.Array]:
            return plain(*arrays, **sizes)

        def abstract_eval(*avals: Any, **params: Any) -> list[Any]:
            mesh, varying = array_types.mesh_of(avals), array_types.varying_axes(avals)
            shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
            results = jax.eval_shape(functools.partial(in_xla, **params), *shapes)
            return [array_types.array_type(each.shape, each.dtype, mesh, (), varying) for each in results]

        def batch(arrays: Any, axes: Any, **params: Any) -> Any:
            results = jax.vmap(functools.partial(in_xla, **params), tuple(axes))(*arrays)
            return results, [0] * len(results)

        def lower(ctx: Any, *values: Any, on_cuda: bool, **params: Any) -> Any:
            def run(*arrays: jax.Array) -> list[jax.Array]:
                if not on_cuda or not _is_on_one_device(ctx):
                    return in_xla(*arrays, **params)
                from pallas_gemm._backends.mosaic.auxiliary import (
                    routing_kernels,  # Late, because importing Pallas is slow.
                )

                return getattr(routing_kernels, name)(*arrays, **params) or in_xla(*arrays, **params)

            return jax_tracing.lower_untyped(run, ctx, values, array_types.mesh_of(ctx.avals_in), many=True)

        primitive.def_impl(in_xla)
        primitive.def_abstract_eval(abstract_eval)
        batching.primitive_batchers[primitive] = batch
        mlir.register_lowering(primitive, functools.partial(lower, on_cuda=False))
        mlir.register_lowering(primitive, functools.partial(lower, on_cuda=True), platform="cuda")

        def step(use_kernel: bool, *arrays: jax.Array, **sizes: int) -> list[jax.Array]:
            device, mesh = current_device(), array_types.mesh_of(map(jax.typeof, arrays))
            is_partitioned = any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))
            if not use_kernel or device.capability < 90 or device.simulated or is_partitioned:
                return plain(*arrays, **sizes)
            return primitive.bind(*arrays, device=device, **sizes)

        return step

    return decorate


def _is_on_one_device(ctx: Any) -> bool:
    """XLA cannot partition a kernel. Under `shard_map` it need not, and the context has no count."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1) == 1
