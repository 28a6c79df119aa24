"""What the quantizing kernels share. A thread works on runs of 16 elements, whose FP8 values make one store."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import rounding
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import MemRef, Register

RUN = 16


def place_for_columns(thread: Int) -> tuple[Int, Int]:
    """Where among 128 rows a thread's runs start, and which 16 bytes of those rows it takes.

    A warp has all the rows, a run in each of its quads. So loads and transposed stores both take whole sectors, with
    no shared memory.
    """
    return thread % 32 // 4 * RUN, thread // 32 * 4 + thread % 4


def down(rows: Sequence[Sequence[Int]], dtype: np.dtype) -> Iterator[Sequence[Register]]:
    """The run down each column of these rows' words."""
    for words in zip(*rows, strict=True):
        yield from zip(*(rounding.floats(word, dtype) for word in words), strict=True)


def store(values: MemRef, element: Int, run: Sequence[Register], scale: Register) -> None:
    packed = [*map(ptx.cvt_to_e4m3, itertools.batched(rounding.divided(run, scale), 4))]
    ptx.st_global_v4(ptx.global_address(values, element), packed)
