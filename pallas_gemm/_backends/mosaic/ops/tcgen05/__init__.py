"""The operations of SM100's tensor core, and here how their operands lie in shared and tensor memory (TMEM).

Operand A has 128 lines in each CTA, one for each lane of TMEM. Operand B has a line for each column of the
accumulator, and the CTAs of a pair hold half of them each.
"""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu.tcgen05 import TMEMRef
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._core import Ref, Scalar

LANES = 128
LANE_STRIDE = 2**16  # An address in TMEM is a lane and a column.
SLICE_BYTES = 32  # One instruction takes so much of K.


class Slot(NamedTuple):
    """A ring's buffer has its slots one after another."""

    buffer: Ref
    number: Scalar


@dataclasses.dataclass(frozen=True)
class Operand:
    """One CTA's share of an operand in a stage is swizzled boxes, one after another along the minor axis."""

    lines: int
    depth: int  # It counts stored elements of K.
    dtype: np.dtype
    swizzle: int
    k_major: bool = True

    @property
    def stage(self) -> tma.Rows:
        elements = self.swizzle // self.dtype.itemsize
        return tma.Rows(self.lines * self.depth // elements, elements, self.dtype)

    @property
    def box_rows(self) -> int:
        return self.lines if self.k_major else self.depth

    def locate[T: (int, Int)](self, line: T, k: T) -> tuple[T, T]:
        """Returns an element's row in the slot, and its byte in that row before the swizzle."""
        (major, minor), elements = (line, k) if self.k_major else (k, line), self.stage.elements
        return minor // elements * self.box_rows + major, minor % elements * self.dtype.itemsize

    def matrix[T: (np.ndarray, jax.Array)](self, rows: T) -> T:
        """Turns a slot's rows into `[lines, depth]`, for the interpreter, which has no swizzle."""
        matrix = rows.reshape(-1, self.box_rows, self.stage.elements).transpose(1, 0, 2).reshape(self.box_rows, -1)
        return matrix if self.k_major else matrix.T


def tensor_memory(columns: int, cta_group: int, twin: tma.Rows) -> Ref:
    """Declares scratch in TMEM. The interpreter has shared memory of the shape of `twin` in its place."""
    if interpreting():
        return twin.scratch(1)
    return cast(Ref, plgpu.TMEM((LANES, columns), jnp.int32, collective=cta_group > 1))


def tmem_address(ref: Ref) -> Int:
    """It takes what a ref to TMEM has become when the kernel is lowered."""
    return Int(cast(TMEMRef, ref).address)


def own_lanes(ref: Ref) -> Int:
    """A warp reaches only its own quarter of the lanes."""
    return tmem_address(ref) + ptx.steady_thread_in_warpgroup() // 32 * (32 * LANE_STRIDE)
