"""Quantizing to "fp8_1x128" as a primitive, so that lowering can choose between a kernel and jax.numpy."""

from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from pallas_gemm._core.device import current_device
from pallas_gemm._formats import FLOAT_SCALES, FORMATS, codec
from pallas_gemm._formats.qarray import QArray

_FORMAT = FORMATS["fp8_1x128"]

_quantize_p = core.Primitive("pallas_gemm_quantize")
_quantize_p.multiple_results = True


@jax.jit
def quantize_activations(array: jax.Array) -> QArray:
    device, on_a_mesh = current_device(), not jax.typeof(array).sharding.mesh.empty
    if device.arch != "sm_90" or device.simulated or on_a_mesh or array.dtype not in FLOAT_SCALES:
        return codec.encode(array, None, _FORMAT, "exact")
    values, scales = _quantize_p.bind(array)
    return QArray(values, scales, _FORMAT.name)


def _plain(array: jax.Array) -> list[jax.Array]:
    return jax.tree.leaves(codec.encode(array, None, _FORMAT, "exact"))


def _abstract_eval(array: Any) -> list[Any]:
    scales = jax.core.ShapedArray(_FORMAT.scales_shape(array.shape), FLOAT_SCALES[0])
    return [jax.core.ShapedArray(array.shape, _FORMAT.values_dtype), scales]


def _lower_for_cuda(ctx: Any, array: Any) -> Any:
    from pallas_gemm._backends.mosaic.auxiliary import quantize_kernel  # Late, because importing Pallas is slow.

    # XLA cannot partition a kernel, and would gather its operand.
    alone = getattr(ctx.module_context.axis_context, "num_devices", None) == 1
    run = quantize_kernel.run if alone and quantize_kernel.takes(ctx.avals_in[0]) else _plain
    return mlir.lower_fun(run, multiple_results=True)(ctx, array)


def _batch(arrays: Any, axes: Any) -> Any:
    return _quantize_p.bind(jax.numpy.moveaxis(arrays[0], axes[0], 0)), (0, 0)


_quantize_p.def_impl(_plain)
_quantize_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[_quantize_p] = _batch
mlir.register_lowering(_quantize_p, mlir.lower_fun(_plain, multiple_results=True))
mlir.register_lowering(_quantize_p, _lower_for_cuda, platform="cuda")
