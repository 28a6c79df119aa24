"""Adds up the parts of a weight gradient whose rows were split, and reads each once.

An expert's count of parts is known only at run time, so XLA needs several passes. It is all PTX, and has no twin.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.auxiliary import launch_ptx
from pallas_gemm._backends.mosaic.ops import vectors
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register
from pallas_gemm._backends.operands import FLOATS
from pallas_gemm._compat.mosaic_lowering import Lowering
from pallas_gemm._core import Device, ceil_div
from pallas_gemm._core.row_splits import RowSplits

_OWN = 8  # Elements of a thread, which make whole stores.
_TURN = 4  # Parts that a thread loads before it adds them.


def total(splits: RowSplits, parts: jax.Array, dtype: np.dtype, device: Device) -> jax.Array:
    """The same as `splits.total(parts, dtype)`, but for the order of the sum, which is as fixed."""
    experts, size = len(splits.shares) - 1, parts.shape[1] * parts.shape[2]
    if device.simulated or dtype not in FLOATS or size % _OWN or size >= 2**30:
        return splits.total(parts, dtype)
    across = ceil_div(size, 128 * _OWN)

    def emit(_: Lowering, memory: MemRef, shares: MemRef, out: MemRef, cta: Lowered) -> None:
        expert = Int.of(cta) // across
        # Threads past the end repeat the work of the last one.
        element = ((Int.of(cta) % across * 128 + ptx.thread_in_cta()) * _OWN).at_most(size - _OWN).widened()
        bounds = ptx.global_address(shares, expert.widened())
        first, last = (expert + Int(ptx.ld_global(bounds + at, 32)) for at in (0, 4))

        def load(part: Int) -> list[Register]:
            return vectors.load(memory, part.widened() * size + element, _OWN, parts.dtype, when=last >= part)

        @mgpu.fori(((last - first) // _TURN + 1).value, [Int.of(0).as_float()] * _OWN)
        def loop(turn: Register, sums: Sequence[Register]) -> list[Register]:
            loaded = [load(first + Int(turn) * _TURN + at) for at in range(_TURN)]
            return [*map(ptx.add_floats, zip(sums, *loaded, strict=True))]

        vectors.store(out, expert.widened() * size + element, loop.results, dtype)

    out = jax.ShapeDtypeStruct((experts, *parts.shape[1:]), dtype)
    return launch_ptx(emit, "add_parts", [parts, splits.shares], [out], [], experts * across, 1)[0]
