"""What differs between the GPUs that the Triton kernels run on."""

import numpy as np

from pallas_gemm._backends.operands import allows_tf32
from pallas_gemm._core import Device, Problem, WeightGradient


def multiplies_on_cuda_cores(problem: Problem | WeightGradient, device: Device) -> bool:
    """NVIDIA has no matrix instruction for exact float32. Only a problem in float32 has a precision."""
    return device.platform == "cuda" and not allows_tf32(problem.precision)


def has_standard_fp8(device: Device) -> bool:
    return device.capability >= 89 or device.arch in ("gfx950", "gfx1250")


def uses_mma_sync(device: Device) -> bool:
    return 0 < device.capability < 90 or device.capability >= 120


def chiplets(device: Device) -> int:
    return 8 if device.arch in ("gfx942", "gfx950") else 1


def has_scaled_instructions(device: Device) -> bool:
    return device.arch in ("gfx950", "gfx1250") or device.capability >= 120


def computes_in_pairs(dtype: np.dtype, device: Device) -> bool:
    """Whether one instruction adds or multiplies two 16-bit numbers. CDNA has none for bfloat16."""
    return dtype == np.float16 or not device.arch.startswith("gfx9")


def most_blocks(warps: int, device: Device) -> int:
    """AMD counts a launch's threads in 32 bits."""
    return (2**32 - 1) // (warps * device.warp_threads) if device.platform == "rocm" else 2**31 - 2
