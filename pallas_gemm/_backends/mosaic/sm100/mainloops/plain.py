"""Operands of 32, 16 or 8 bits without block scales, which the tensor core reads straight from shared memory."""

import jax.numpy as jnp

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.ops.tcgen05 import Slot
from pallas_gemm._backends.mosaic.ops.tcgen05.mma import Mma, Target
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Mainloop, Work
from pallas_gemm._backends.mosaic.sm100.pipeline import Slots
from pallas_gemm._core import Problem


class PlainMainloop(Mainloop):
    description = "plain operands"
    widest_fragment = 64

    @staticmethod
    def accepts(problem: Problem) -> bool:
        if problem.w_dtype.itemsize > 1:  # TMA cannot make the swizzle that transposed TensorFloat-32 needs.
            return problem.transpose_rhs or problem.w_dtype != jnp.float32
        return operands.multiplies_in_fp8(problem) and not any(
            map(operands.has_block_scales, (problem.x_format, problem.w_format))
        )

    def step(self, work: Work, slots: Slots, target: Target) -> None:
        w, x, *_ = (Slot(buffer, slots.stage) for buffer in work.stages)
        mma = Mma(*self.layout.a_and_b(self.x, self.w), self.cta_group, self.pieces)
        mma.issue(target, *self.layout.a_and_b(x, w))
