"""Where CUDA cores beat the tensor cores. Measured on Hopper; see docs/ffi.md."""

from pallas_gemm._backends.ffi.tiling import VECTOR_BYTES, why_no_strips
from pallas_gemm._core import Device, Problem
from pallas_gemm._epilogue.program import IDENTITY

_LARGE_OUTER_PRODUCT = 2**22  # In elements. At K = 1, XLA writes its result at less than half the speed.


def why_slow(problem: Problem, device: Device) -> str | None:
    if device.platform == "cpu":
        return "its CPU handler is not written for speed"
    if reason := why_no_strips(problem):
        return f"{reason}, so tensor cores are as fast or faster, even with padding"
    if problem.groups is None and problem.k * problem.x_dtype.itemsize % VECTOR_BYTES == 0:
        return f"the product is dense, and rows of K are multiples of {VECTOR_BYTES} bytes, which need no padding"
    is_bare = problem.groups is None and problem.program == IDENTITY and not problem.has_bias
    if is_bare and not (problem.k == 1 and problem.out.size >= _LARGE_OUTER_PRODUCT):
        return "XLA is as fast at a dense product with no bias or epilogue, and needs no build"
    return None
