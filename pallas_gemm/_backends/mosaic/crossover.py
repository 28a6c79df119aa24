"""Where a dense product passes from one kernel to the next. Measured on Hopper; see docs/performance.md."""

from pallas_gemm._core import Device, Problem, ceil_div
from pallas_gemm._epilogue.program import IDENTITY


def why_xla_is_faster(problem: Problem) -> str | None:
    one_row = problem.groups is None and problem.batch == problem.m == 1 and problem.transpose_rhs
    is_small = problem.k >= 1024 and (problem.n <= 1024 or problem.n * problem.k < 8 * 2**20)
    if one_row and is_small and problem.gating is None and problem.w_dtype.itemsize > 1:
        return "for one row and small weights, XLA's reduction starts sooner"
    is_bare = problem.groups is None and problem.gating is None and problem.program == IDENTITY
    if is_bare and problem.k < 64 and problem.w_dtype.itemsize > 1 and problem.k * problem.w_dtype.itemsize % 16:
        return "padding this short K would take as long as XLA's whole product"
    return None


def why_skinny_is_slower(problem: Problem, device: Device) -> str | None:
    if problem.w_bits < 16:
        return _why_decoding_is_slower(problem, device)
    if device.capability >= 120:  # It has neither wgmma nor tcgen05.
        return None if problem.m <= 64 else f"{problem.m} rows are past its crossover"
    tiles = problem.batch * ceil_div(problem.m, 64) * ceil_div(problem.n, 64)
    if problem.k <= 256 and tiles >= 4 * device.cores and not (problem.m <= 16 and problem.transpose_rhs):
        return "with many tiles and a short K, storing takes the time, and its stores are not staged"
    if problem.m <= 32:
        return None
    # The other kernels multiply faster, but their tiles are wider, so they need more columns.
    most_rows = 256 if problem.k >= 2048 else 64
    if device.capability == 90:  # Its other kernel splits K too, which fills the GPU unless the tiles are very few.
        most_rows = 64 if 12 * tiles <= device.cores else 48
    if 2 * tiles <= device.cores and problem.m <= most_rows:
        return None
    return f"{problem.m} rows of this width are past its crossover"


def _why_decoding_is_slower(problem: Problem, device: Device) -> str | None:
    if problem.x_dtype.itemsize == 1:
        return "it would dequantize x first"
    return None if problem.m <= 16 else f"{problem.m} rows are past its crossover"
