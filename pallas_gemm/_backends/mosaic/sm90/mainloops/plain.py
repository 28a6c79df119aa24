"""wgmma straight from shared memory, with weights on its fixed 64-row side and rows of x on the flexible one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, tma, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.mainloops import Step
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._backends.mosaic.sm90.stages import Stages
from pallas_gemm._compat.mosaic_lowering import native

_BLOCK_BYTES = COLUMNS * tma.ROW_BYTES


@dataclasses.dataclass(frozen=True)
class PlainMainloop:
    stages: Stages
    waits_ahead: ClassVar[bool] = False

    @staticmethod
    def registers(plan: Plan) -> int:
        return wgmma.Accumulators.of(plan).count

    def start(self) -> Any:
        return wgmma.Accumulators.of(self.stages.plan).unset()

    def multiply(self, state: Any, step: Step) -> Any:
        """Each block takes the next 64 rows of the slot: 64 columns if K-major, or square boxes with a row a k."""
        stages, plan = self.stages, self.stages.plan
        (w, x, _), w_row, x_row = stages.buffers, stages.w_row(step.slot), stages.x_row(step.slot)
        if interpreting():
            boxes = w[pl.ds(w_row, plan.blocks * COLUMNS)].astype(jnp.float32)
            left = boxes if plan.problem.transpose_rhs else boxes.reshape(-1, plan.depth, plan.depth).mT
            state = wgmma.interpret_product(state, left.reshape(-1, plan.depth), x[pl.ds(x_row, step.rows)], step.index)
        else:
            native(functools.partial(self._emit, step.rows), w, w_row, x, x_row, step.index)
        wgmma.wait(pending=1)
        step.release_previous()
        return state

    def _emit(self, rows: int, _: Any, w: Any, w_row: Any, x: Any, x_row: Any, index: Any) -> None:
        plan = self.stages.plan
        kind, k_major = ptx.type_name(plan.x_dtype), plan.problem.transpose_rhs
        if kind == "tf32" and not k_major:  # wgmma transposes 16-bit operands only.
            ptx.wgmma_wait_group(0)  # The last step may still be reading the registers that these loads take.
            first = Int.of(w) + Int.of(w_row) * tma.ROW_BYTES
            left: Any = [_transposed_tf32(first + block * _BLOCK_BYTES) for block in range(plan.blocks)]
        else:
            left = wgmma.start_of_row(w, w_row)
        right = wgmma.start_of_row(x, x_row)
        registers = wgmma.Accumulators.of(plan).first_rows(rows)
        ptx.wgmma_mma_async(registers, (kind, kind), left, right, accumulate=Int.of(index), left_is_k_major=k_major)

    def finish(self) -> None:
        wgmma.wait(pending=0)

    def reader(self, state: Any) -> Callable[[int, int, int], jax.Array]:
        return functools.partial(wgmma.Accumulators.of(self.stages.plan).read, state)


def _transposed_tf32(block: Int) -> list[list[Any]]:
    """A thread's left-operand registers for each slice of 8 k, from two boxes of [32 k, 32 columns]."""
    column, _ = fragments.PLAIN.origin()
    own_k = ptx.thread_in_warpgroup() % 4
    box = block + column // 32 * (_BLOCK_BYTES // 2)
    places = [tma.swizzled(own_k + k, (column % 32 + across) * 4) for k in (0, 4) for across in (0, 8)]
    return [[ptx.ld_shared(box + place + k * tma.ROW_BYTES, 32) for place in places] for k in (0, 8, 16, 24)]
