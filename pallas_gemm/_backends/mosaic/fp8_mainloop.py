"""FP8 times FP8 on the tensor cores, whose short sums are scaled and moved to float32 every 128 terms.

Here x is wgmma's left operand. A thread then holds two rows of each 64, and needs two scales of x a step;
on the right it would need one for every second accumulator.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx, tma, weight_scales, wgmma
from pallas_gemm._backends.mosaic.fragments import COLUMNS
from pallas_gemm._backends.mosaic.hopper_plan import LEFT_ROWS, Plan
from pallas_gemm._backends.mosaic.hopper_stages import Stages
from pallas_gemm._backends.mosaic.launch import INT, gather_warps, interpreting
from pallas_gemm._backends.mosaic.mainloop import Step
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._jax_private import native
from pallas_gemm._schedule import LANES

_FRAGMENT = LEFT_ROWS * COLUMNS // 128  # Registers of a thread.


@dataclasses.dataclass(frozen=True)
class Fp8Mainloop:
    """The accumulators are the partial sums of 64 rows, then the totals of each 64 rows."""

    stages: Stages

    @staticmethod
    def registers(plan: Plan) -> int:
        return (1 + plan.tallest // LEFT_ROWS) * plan.blocks * _FRAGMENT

    def _totals(self, block: int, top: int) -> range:
        first = ((1 + top // LEFT_ROWS) * self.stages.plan.blocks + block) * _FRAGMENT
        return range(first, first + _FRAGMENT)

    def _held_scales(self, step: Any) -> Any:
        """A block's columns share a scale, so each lane holds that of one of the next 32 steps."""
        return weight_scales.load(
            self.stages, step, lambda: [(Int.of(0), ptx.steady_thread_in_warpgroup() % LANES)], count=1
        )

    def _w_scales(self, held: Any, step: Any) -> tuple[Any, Any]:
        """This step's scales, and those to hold after it. A load in each step would often miss the cache."""

        def emit(_: Any, held: Any, step: Any) -> Any:
            return [[Int(ptx.shuffle("idx", Int.of(bits).value, Int.of(step))).as_scalar() for bits in b] for b in held]

        own = native(emit, held, step, results=jax.tree.map(lambda _: INT, held))
        if self.stages.plan.steps <= LANES:
            return own, held
        return own, lax.cond((step + 1) & (LANES - 1) == 0, lambda: self._held_scales(step + 1), lambda: held)

    def _x_scales(self, step: Step) -> list[list[Any]]:
        """For each 64 rows, those of a thread's two. Loaded later, they would hold up the products that follow."""
        stages, tops = self.stages, range(0, step.rows, LEFT_ROWS)
        if stages.buffers.x_scales is None:
            return [[] for _ in tops]

        def emit(_: Any, strips: Any, first: Any) -> Any:
            thread = ptx.steady_thread_in_warpgroup()
            own = Int.of(strips) + (Int.of(first) + thread // 32 * 16 + thread % 32 // 4) * 4
            return [[Int(ptx.load_shared(own + 4 * (top + down), 32)).as_scalar() for down in (0, 8)] for top in tops]

        first = step.slot * stages.plan.x_scales + stages.first_x_scale
        return native(emit, stages.buffers.x_scales, first, results=[[INT, INT] for _ in tops])

    def start(self) -> Any:
        plan = self.stages.plan
        if interpreting():
            return wgmma.Accumulators.of(plan).unset()
        native(lambda _: ptx.zero_accumulators(range(self._totals(0, 0).start, self.registers(plan))))
        return self._held_scales(0)

    def multiply(self, state: Any, step: Step) -> Any:
        if interpreting():
            step.release_previous()
            return self._interpret(state, step)
        stages, (w, x, _) = self.stages, self.stages.buffers
        for top in range(0, step.rows, LEFT_ROWS):
            native(self._emit_products, w, stages.w_row(step.slot), x, stages.x_row(step.slot) + top)
            if top == 0:  # While the products run.
                gather_warps()  # Each reads its own scales of x.
                step.release_previous()
                w_scales, state = self._w_scales(state, step.index)
                x_scales = self._x_scales(step)
            native(functools.partial(self._emit_promotion, top), x_scales[top // LEFT_ROWS], w_scales)
        return state

    def _emit_products(self, _: Any, w: Any, w_row: Any, x: Any, x_row: Any) -> None:
        plan = self.stages.plan
        left, right = (Int.of(buffer) + Int.of(row) * tma.ROW_BYTES for buffer, row in ((x, x_row), (w, w_row)))
        kinds = wgmma.kind_of(plan.x_dtype), wgmma.kind_of(plan.problem.w_dtype)
        ptx.wgmma_group([range(plan.blocks * _FRAGMENT)], kinds, left, right, accumulate=Int.of(0))

    def _emit_promotion(self, top: int, _: Any, x_bits: Any, w_bits: Any) -> None:
        one = ptx.constant(ir.F32Type.get(), 1.0)
        of_rows = [Int.of(bits).as_float() for bits in x_bits] or [one, one]
        of_blocks = [
            weight_scales.as_float(self.stages.source(block), Int.of(bits[0])) if bits else one
            for block, bits in enumerate(w_bits)
        ]
        scales = [[arith.mulf(of_row, of_block) for of_row in of_rows] for of_block in of_blocks]
        ptx.wgmma_wait(0)
        for block, (upper, lower) in enumerate(scales):
            partial = range(block * _FRAGMENT, (block + 1) * _FRAGMENT)
            ptx.add_scaled_accumulators(self._totals(block, top), partial, [upper, upper, lower, lower])

    def _interpret(self, sums: Any, step: Step) -> Any:
        stages, plan, (w, x, x_scales) = self.stages, self.stages.plan, self.stages.buffers
        scales: Any = 1.0
        if x_scales is not None:
            scales = x_scales[step.slot, pl.ds(stages.first_x_scale, step.rows)][None]
        if plan.problem.w_format:
            firsts = [weight_scales.interpret_load(stages, block, step.index)[0] for block in range(plan.blocks)]
            scales *= jnp.repeat(jnp.stack(firsts).astype(jnp.float32), COLUMNS, axis=0)
        weights = w[pl.ds(stages.w_row(step.slot), plan.blocks * COLUMNS)]
        return wgmma.interpret_product(sums, weights, x[pl.ds(stages.x_row(step.slot), step.rows)], step.index, scales)

    def finish(self) -> None:
        gather_warps()

    def reader(self, state: Any) -> Callable[[int, int, int], jax.Array]:
        if interpreting():
            return functools.partial(wgmma.Accumulators.of(self.stages.plan).read, state)
        return lambda block, top, rows: wgmma.read_fragment(self._totals(block, top))
