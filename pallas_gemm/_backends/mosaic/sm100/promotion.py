"""Blockwise FP8: each stage's sums are scaled in float32 as they leave tensor memory, and added up in registers."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, launch
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int, ptx_sm100
from pallas_gemm._backends.mosaic.sm100.finisher import Finisher
from pallas_gemm._backends.mosaic.sm100.plan import STRIP_WORDS
from pallas_gemm._backends.mosaic.sm100.shapes import LANES
from pallas_gemm._backends.mosaic.sm100.stages import lead_in
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.schedule import ceil_div, quotient


@dataclasses.dataclass(frozen=True)
class Promotion:
    """Totals and scales of weights are lists by turn, then by gate and up."""

    finisher: Finisher

    @property
    def _turns(self) -> range:
        return range(ceil_div(self.finisher.most_fragments, self.finisher.plan.rings.finishers))

    def write_sums(self, position: Any, stored: Any) -> Any:
        """Finishes a tile, and returns the next position in the rings of stages and of sums."""
        finisher, plan, pipeline = self.finisher, self.finisher.plan, self.finisher.stages.pipeline

        def step(index: Any, carry: Any) -> Any:
            totals, w_scales = carry
            following = self._w_scales(index + 1)

            x_scales = pipeline.with_stage(position + index, self._x_scales)

            def add(first_column: Any, turn: int) -> Any:
                scales = x_scales[turn], w_scales[turn]
                action = functools.partial(self._add, first_column, turn, totals[turn], *scales)
                return finisher.if_it_has_rows(turn, action, totals[turn])

            return pipeline.with_sums(position + index, lambda at: [add(at, turn) for turn in self._turns]), following

        zeros = [[self._zeros()] * plan.parts for _ in self._turns]
        totals, _ = launch.plain_loop(plan.steps, step, (zeros, self._w_scales(0)))
        for turn in self._turns:
            pl.when(turn < finisher.turns)(functools.partial(finisher.write, turn, totals[turn].__getitem__, stored))
        return position + plan.steps

    def _zeros(self) -> jax.Array:
        layout, rows = self.finisher.layout, self.finisher.store.rows
        if interpreting():
            return jnp.zeros((layout.columns, rows), jnp.float32)
        count = len(layout.places(rows))
        return native(
            lambda _: layout.fragment([ptx.constant(ir.F32Type.get(), 0.0)] * count), results=layout.shape(rows)
        )

    def _w_scales(self, step: Any) -> list[list[Any]]:
        """A fragment's lines of weights share one scale. It is loaded a step ahead, to hide a miss."""
        finisher = self.finisher

        def load(turn: int, part: int) -> Any:
            if finisher.plan.problem.w_format is None:
                return jnp.float32(1)
            w, line = finisher.weights(turn, part)
            _, rows, count = w.scales.shape
            row = jnp.minimum(quotient(line, LANES), rows - 1)
            return w.scales[finisher.stages.tile.expert, row, jnp.minimum(step, count - 1)]

        return [[load(turn, part) for part in range(finisher.plan.parts)] for turn in self._turns]

    def _x_scales(self, slot: Any) -> list[Any]:
        """For each turn, a fragment of the scales of its rows. Turns with the same rows share one."""
        finisher, stages = self.finisher, self.finisher.stages
        if stages.strips.x is None:
            return [None for _ in self._turns]
        layout, rows = finisher.layout, finisher.store.rows

        def emit(_: Any, strips: Any, first: Any) -> Any:
            own, places = Int.of(strips) + (Int.of(first) + layout.origin()[1]) * 4, layout.places(rows)
            loaded = {
                row: Int(ptx.ld_shared(own + 4 * row, 32)).as_float() for row in sorted({row for _, row in places})
            }
            return layout.fragment([loaded[row] for _, row in places])

        def load(top: Any) -> jax.Array:
            top = jnp.minimum(top, finisher.plan.own_rows - rows)
            strip = quotient(top, LANES)
            row, first = slot * finisher.plan.x_strips + strip, lead_in(stages.first_row) + top - strip * LANES
            if interpreting():
                return stages.strips.x[row, pl.ds(first, rows)][None]
            return native(emit, stages.strips.x, row * STRIP_WORDS + first, results=layout.shape(rows))

        shared = functools.cache(load)
        tops = [finisher.corner(turn)[0] for turn in self._turns]
        return [(shared if isinstance(top, int) else load)(top) for top in tops]

    def _add(self, first_column: Any, turn: int, totals: Any, x_scales: Any, w_scales: Any) -> list[jax.Array]:
        finisher, layout = self.finisher, self.finisher.layout

        def emit(_: Any, total: Any, partial: Any, x_scales: Any, w_scale: Any) -> Any:
            scales = [Int.of(w_scale).value] * len(layout.places(finisher.store.rows))
            if x_scales is not None:  # LLVM merges the many equal products.
                scales = [*map(arith.mulf, scales, fragments.registers(x_scales))]
            columns = fragments.registers(partial), scales, fragments.registers(total)
            pairs = zip(*(itertools.batched(values, 2) for values in columns), strict=True)
            return layout.fragment([value for pair in pairs for value in ptx_sm100.multiply_add_pair(*pair)])

        def add(part: int) -> jax.Array:
            partial, w_scale = finisher.read(first_column, turn, part), w_scales[part].astype(jnp.float32)
            if interpreting():
                return totals[part] + partial * (w_scale if x_scales is None else x_scales * w_scale)
            return native(emit, totals[part], partial, x_scales, w_scale, results=layout.shape(finisher.store.rows))

        return [add(part) for part in range(len(totals))]
