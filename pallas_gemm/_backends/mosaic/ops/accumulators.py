"""A warpgroup's float32 sums: named PTX registers on the device, and a matrix in the interpreter."""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import interpreting, warpgroup, with_ints
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._core import Ref, Scalar


def scratch(warpgroups: int, mma_tiles: int, rows: int) -> Ref:
    """What the interpreter keeps in the place of the registers. The device has no such memory."""
    return shared_memory((warpgroups, mma_tiles * COLUMNS, rows), jnp.float32) if interpreting() else cast(Ref, None)


def declare(registers: int) -> None:
    """Call it before the kernel's first branch."""
    if not interpreting():
        with_ints(lambda: ptx.declare_accumulators(registers))


@dataclasses.dataclass(frozen=True)
class Accumulators:
    """An MMA tile is the sums of one instruction: as a rule 64 columns of `w`, with a register for every two rows."""

    twin: Ref  # It comes from `scratch`.
    mma_tiles: int
    tile_registers: int
    first: int = 0  # The number of the first register.

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.mma_tiles * self.tile_registers)

    def registers(self, mma_tile: int, top: int, rows: int) -> range:
        first = self.first + mma_tile * self.tile_registers + top // 2
        return range(first, first + rows // 2)

    def forget(self) -> None:
        """The next product must set them."""
        self._fill(jnp.nan, ptx.forget_accumulators)

    def zero(self) -> None:
        self._fill(0.0, ptx.zero_accumulators)

    def _fill(self, value: float, emit: Callable[[range], None]) -> None:
        if interpreting():
            self.twin[warpgroup()] = jnp.full(self.twin.shape[1:], value, jnp.float32)
        else:
            with_ints(lambda: emit(self.numbers))

    def add_product(
        self, emit: Callable[[], None], factors: Callable[[], tuple[jax.Array, jax.Array]], accumulate: Scalar = 1
    ) -> None:
        """`emit` traces the instructions, and `factors` reads what they multiply: `w [columns, k]` and `x [rows, k]`.

        If `accumulate` is 0, the instructions overwrite the sums.
        """
        if not interpreting():
            emit()
            return
        w, x = (each.astype(jnp.float32) for each in factors())
        plgpu.commit_smem()  # Unlike the tensor core's reads, the twin's need a fence before the next copy.
        product = jnp.dot(w, x.T, precision=lax.Precision.HIGHEST)
        self.twin[warpgroup(), :, : len(x)] = product + jnp.where(accumulate, self.twin[warpgroup(), :, : len(x)], 0)

    def read(self, mma_tile: int, top: int, rows: int) -> Fragment:
        if interpreting():
            return self.twin[warpgroup(), mma_tile * COLUMNS : (mma_tile + 1) * COLUMNS, top : top + rows]
        numbers = self.registers(mma_tile, top, rows)
        return with_ints(
            lambda: fragments.from_registers(ptx.read_accumulators(numbers)), results=fragments.shape_of(rows)
        )
