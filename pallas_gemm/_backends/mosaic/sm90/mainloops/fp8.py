"""FP8 times FP8 on the tensor cores, whose short sums are scaled and moved to float32 every 128 terms.

Here x is wgmma's left operand. A thread then holds two rows of each 64, and needs two scales of x a step;
on the right it would need one for every second accumulator.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.mainloops import Step
from pallas_gemm._backends.mosaic.sm90.mainloops.fp8_scales import ScaleBits, ScaleRing
from pallas_gemm._backends.mosaic.sm90.plan import LEFT_ROWS, Plan
from pallas_gemm._backends.mosaic.sm90.stages import Stages
from pallas_gemm._compat.mosaic_lowering import native

_FRAGMENT = LEFT_ROWS * COLUMNS // 128  # Registers of a thread.


class _State(NamedTuple):
    sums: Any  # In the interpreter.
    line: Any  # Of the coming step's scales in their ring, if there are any.
    scales: ScaleBits | None  # The coming step's, on the device.


@dataclasses.dataclass(frozen=True)
class Fp8Mainloop:
    """The accumulators are the partial sums of 64 rows, then the totals of each 64 rows."""

    stages: Stages
    waits_ahead: ClassVar[bool] = True

    @staticmethod
    def registers(plan: Plan) -> int:
        return (1 + plan.tallest // LEFT_ROWS) * plan.blocks * _FRAGMENT

    def _totals(self, block: int, top: int) -> range:
        first = ((1 + top // LEFT_ROWS) * self.stages.plan.blocks + block) * _FRAGMENT
        return range(first, first + _FRAGMENT)

    def start(self) -> _State:
        plan, ring = self.stages.plan, ScaleRing(self.stages)
        line = ring.first_line() if plan.scale_ring else None
        if interpreting():
            return _State(wgmma.Accumulators.of(plan).unset(), line, None)
        scales = ring.read(line, plan.tallest) if plan.scale_ring else None
        native(lambda _: ptx.zero_accumulators(range(self._totals(0, 0).start, self.registers(plan))))
        return _State((), line, scales)

    def multiply(self, state: _State, step: Step) -> _State:
        """The other consumer covers only a short gap between our products, so all else is done while they run."""
        stages, (w, x, _), ring = self.stages, self.stages.buffers, ScaleRing(self.stages)
        line, coming = state.line, state.scales
        if interpreting():
            step.release_previous()
            sums = self._interpret(state, step)
            step.wait_for_next()
            return _State(sums, None if line is None else ring.next_line(line, step.index), None)
        for turn, top in enumerate(range(0, step.rows, LEFT_ROWS)):
            native(self._emit_products, w, stages.w_row(step.slot), x, stages.x_row(step.slot) + top)
            if top == 0:
                step.release_previous()
            scales = ScaleBits([], []) if state.scales is None else state.scales
            factors = native(self._emit_factors, scales.x[turn : turn + 1], scales.w, results=self._factor_shapes)
            if top + LEFT_ROWS >= step.rows:
                step.wait_for_next()
                if coming is not None:  # After the last step they are rubbish, and unused.
                    line = ring.next_line(line, step.index)
                    read = ring.read(line, step.rows)
                    coming = read._replace(x=read.x + coming.x[len(read.x) :])
            native(functools.partial(self._emit_promotion, top), factors)
        return _State((), line, coming)

    def _emit_products(self, _: Any, w: Any, w_row: Any, x: Any, x_row: Any) -> None:
        plan = self.stages.plan
        left, right = wgmma.start_of_row(x, x_row), wgmma.start_of_row(w, w_row)
        kinds = ptx.type_name(plan.x_dtype), ptx.type_name(plan.problem.w_dtype)
        ptx.wgmma_mma_async([range(plan.blocks * _FRAGMENT)], kinds, left, right, accumulate=Int.of(0))

    @property
    def _factor_shapes(self) -> list[list[Any]]:
        return [[INT, INT] for _ in range(self.stages.plan.blocks)]

    def _emit_factors(self, _: Any, x_bits: Any, w_bits: Any) -> list[list[Any]]:
        """For each block, the bits of what multiplies the sums of a thread's two rows."""
        one = ptx.constant(ir.F32Type.get(), 1.0)
        of_rows = [Int.of(bits).as_float() for pair in x_bits for bits in pair] or [one, one]
        of_blocks = [Int.of(bits).as_float() for bits in w_bits]
        return [
            [Int.bits_of(arith.mulf(of_row, of_block)).as_scalar() for of_row in of_rows]
            for of_block in of_blocks or [one] * self.stages.plan.blocks
        ]

    def _emit_promotion(self, top: int, _: Any, factors: Any) -> None:
        ptx.wgmma_wait_group(0)
        for block, pair in enumerate(factors):
            upper, lower = (Int.of(bits).as_float() for bits in pair)
            partial = range(block * _FRAGMENT, (block + 1) * _FRAGMENT)
            ptx.add_scaled_accumulators(self._totals(block, top), partial, [upper, upper, lower, lower])

    def _interpret(self, state: _State, step: Step) -> Any:
        stages, plan, (w, x, _) = self.stages, self.stages.plan, self.stages.buffers
        scales = 1.0 if state.line is None else ScaleRing(stages).interpret_read(state.line, step.rows)
        weights = w[pl.ds(stages.w_row(step.slot), plan.blocks * COLUMNS)]
        rows = x[pl.ds(stages.x_row(step.slot), step.rows)]
        return wgmma.interpret_product(state.sums, weights, rows, step.index, scales)

    def finish(self) -> None:
        """Every step has waited for its own products."""
        if self.stages.plan.scale_ring:
            ScaleRing(self.stages).release_last()

    def reader(self, state: _State) -> Callable[[int, int, int], jax.Array]:
        if interpreting():
            return functools.partial(wgmma.Accumulators.of(self.stages.plan).read, state.sums)
        return lambda block, top, rows: wgmma.read_fragment(self._totals(block, top))
