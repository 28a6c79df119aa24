"""The "triton" backend, as dispatch sees it."""

from typing import Any

import jax

from pallas_gemm._backends.operands import allows_tf32, why_no_decoder, why_too_long
from pallas_gemm._backends.triton.chips import most_blocks, multiplies_on_cuda_cores
from pallas_gemm._backends.triton.decoders import DECODERS
from pallas_gemm._backends.triton.defaults import candidate_configs, default_config, gradient_config, gradient_configs
from pallas_gemm._backends.triton.plan import Plan, gradient_fault
from pallas_gemm._core import Arrays, Device, Groups, Problem, WeightGradient, ceil_div
from pallas_gemm.configs import TritonConfig

__all__ = ["candidate_configs", "default_config", "gradient_configs", "gradient_fault"]

_AMD_ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1250")
_TOO_MANY_TILES = "it has more tiles than one launch can hold"
_MOST_EXACT_ROWS = 512
_CUBLAS_IS_FASTER = f"cuBLAS is faster at exact float32 products of more than {_MOST_EXACT_ROWS} rows"


def _why_no_kernel(device: Device, precision: Any, *axes: int) -> str | None:
    if device.capability < 80 and device.arch not in _AMD_ARCHS:
        return f"it needs AMD {', '.join(_AMD_ARCHS)} or NVIDIA SM80 or later, and the device is {device.arch}"
    if allows_tf32(precision) is None:
        return f"its float32 products are TensorFloat-32 or exact, and the precision is {precision}"
    return why_too_long(*axes)


def why_not(problem: Problem, device: Device) -> str | None:
    axes = problem.batch * problem.m, problem.n, problem.k, problem.groups or 0
    if reason := _why_no_kernel(device, problem.precision, *axes):
        return reason
    if reason := why_no_decoder(problem, *DECODERS, "e4m3fnuz", scales_for_all_of_k=True):
        return reason
    config = default_config(problem, device)
    tiles = Plan(problem, config, device).tiles
    return _TOO_MANY_TILES if tiles > most_blocks(config.warps, device) else None


def why_slow(problem: Problem, device: Device) -> str | None:
    """Measured on Hopper; see docs/amd.md."""
    if device.platform != "cuda":
        return None
    if multiplies_on_cuda_cores(problem, device) and problem.rows_per_group > _MOST_EXACT_ROWS:
        return _CUBLAS_IS_FASTER
    if problem.groups is None and problem.w_dtype.itemsize > 1:
        return "cuBLAS is faster at dense products of plain weights"
    if problem.groups is None and problem.x_dtype.itemsize > 1 and problem.m > 1024:
        return "for this many rows, it is faster to decode the weights once and call cuBLAS"
    return None


def config_fault(problem: Problem, config: TritonConfig, device: Device) -> str | None:
    return Plan(problem, config, device).fault()


def run(problem: Problem, arrays: Arrays, config: TritonConfig, device: Device) -> jax.Array:
    # Imported late, because importing Pallas is slow and dispatch does not need it.
    from pallas_gemm._backends.triton import kernel

    return kernel.run(Plan(problem, config, device), arrays)


def why_no_weight_gradient(problem: WeightGradient, device: Device) -> str | None:
    if reason := _why_no_kernel(device, problem.precision, problem.m, problem.p, problem.q, problem.groups):
        return reason
    if 1 in (problem.dtype.itemsize, problem.out_dtype.itemsize):
        return "its gradients take and give bfloat16, float16 or float32, and not float8"
    if multiplies_on_cuda_cores(problem, device) and problem.m > _MOST_EXACT_ROWS * problem.groups:
        return _CUBLAS_IS_FASTER
    config = gradient_config(problem, device)
    tiles = problem.experts * ceil_div(problem.p, config.tile_m) * ceil_div(problem.q, config.tile_n)
    return _TOO_MANY_TILES if tiles > most_blocks(config.warps, device) else None


def weight_gradient(
    problem: WeightGradient,
    left: jax.Array,
    right: jax.Array,
    groups: Groups,
    device: Device,
    config: TritonConfig | None = None,
) -> jax.Array:
    from pallas_gemm._backends.triton import gradient_kernel

    return gradient_kernel.run(problem, left, right, groups, config or gradient_config(problem, device), device)
