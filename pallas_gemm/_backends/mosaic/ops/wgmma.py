"""What mainloops on Hopper's tensor cores share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, tma
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._compat.mosaic_lowering import native


def own_line() -> Int:
    """On the side of 64 lines a thread holds this one, and the one 8 further. For addresses inside a mainloop."""
    thread = ptx.steady_thread_in_warpgroup()
    return thread // 32 * 16 + thread % 32 // 4


def start_of_row(buffer: Any, row: Any) -> Int:
    """For `ptx.wgmma_mma_async`, while lowering."""
    return ptx.matrix_start(Int.of(buffer)) + Int.of(row) * (tma.ROW_BYTES // 16)


@dataclasses.dataclass(frozen=True)
class Accumulators:
    """A consumer's `blocks` fragments of `height` rows, for weights on the left."""

    blocks: int
    height: int

    @classmethod
    def of(cls, plan: Plan) -> "Accumulators":
        return cls(plan.blocks, plan.tallest)

    @property
    def count(self) -> int:
        return self.blocks * self.height // 2

    def unset(self) -> Any:
        if interpreting():
            return jnp.full((self.blocks, fragments.COLUMNS, self.height), jnp.nan)
        return native(lambda _: ptx.forget_accumulators(self.count))

    def registers(self, block: int, top: int, rows: int) -> range:
        first = (block * self.height + top) // 2
        return range(first, first + rows // 2)

    def first_rows(self, rows: int) -> list[range]:
        return [self.registers(block, 0, rows) for block in range(self.blocks)]

    def read(self, state: Any, block: int, top: int, rows: int) -> jax.Array:
        if interpreting():
            return state[block, :, top : top + rows]
        return read_fragment(self.registers(block, top, rows))


def read_fragment(registers: range) -> jax.Array:
    return native(
        lambda _: fragments.from_registers(ptx.read_accumulators(registers)),
        results=fragments.shape_of(2 * len(registers)),
    )


def interpret_product(sums: Any, w: Any, x: Any, step: Any, scales: Any = 1.0) -> Any:
    """The interpreter's twin of adding `w [columns, k]` times `x [rows, k]` to `sums`. Step 0 sets them."""
    plgpu.commit_smem()  # wgmma reads through the same proxy as TMA writes; the twin's reads need the fence.
    product = scales * jnp.dot(w.astype(jnp.float32), x.astype(jnp.float32).T, precision=lax.Precision.HIGHEST)
    total = jnp.where(step == 0, 0, sums[..., : len(x)]) + product.reshape(len(sums), -1, len(x))
    return lax.dynamic_update_slice(sums, total, (0, 0, 0))


def wait(pending: int) -> None:
    """Waits until at most `pending` groups of products are unfinished."""
    if not interpreting():
        native(lambda _: ptx.wgmma_wait_group(pending))
