"""The loop of m16n8k16 instructions, for mainloops that bring both operands into registers themselves."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.fragments import SWAPPED, Layout
from pallas_gemm._backends.mosaic.types import Register


class Slice(NamedTuple):
    """It is 16 deep. One operand of `w` meets an operand of `x` for every four accumulators."""

    accumulators: range
    w: Sequence[Register]
    x: Sequence[Sequence[Register]]


def multiply(slices: Iterable[Slice], dtype: np.dtype, layout: Layout = SWAPPED) -> None:
    """While a kernel is lowered. A generator's loads and decoding land between the instructions."""
    for accumulators, w, rows in slices:
        for index, x in enumerate(rows):
            ptx.mma_sync(accumulators[4 * index : 4 * index + 4], ptx.type_name(dtype), *layout.a_and_b(x, w))
