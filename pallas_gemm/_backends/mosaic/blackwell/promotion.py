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

from pallas_gemm._backends.mosaic import fragments, launch, ptx, ptx_sm100
from pallas_gemm._backends.mosaic.blackwell.finisher import Finisher
from pallas_gemm._backends.mosaic.blackwell.plan import STRIP_WORDS
from pallas_gemm._backends.mosaic.blackwell.shapes import LANES
from pallas_gemm._backends.mosaic.blackwell.stages import lead_in
from pallas_gemm._backends.mosaic.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._jax_private import native
from pallas_gemm._schedule import ceil_div, quotient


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

            def add(slot: Any, first_column: Any) -> Any:
                def add_turn(turn: int) -> Any:
                    action = functools.partial(self._add, slot, first_column, turn, totals[turn], w_scales[turn])
                    return finisher.if_it_has_rows(turn, action, totals[turn])

                return [add_turn(turn) for turn in self._turns]

            def with_sums(slot: Any) -> Any:
                return pipeline.with_sums(position + index, functools.partial(add, slot))

            return pipeline.with_stage(position + index, with_sums), following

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

    def _add(self, slot: Any, first_column: Any, turn: int, totals: Any, w_scales: Any) -> list[jax.Array]:
        finisher, stages = self.finisher, self.finisher.stages
        top, _ = finisher.corner(turn)
        strip = quotient(top, LANES)
        row, first = slot * finisher.plan.x_strips + strip, lead_in(stages.first_row) + top - strip * LANES
        sums = [finisher.read(first_column, turn, part) for part in range(len(totals))]
        parts = list(zip(totals, sums, (scale.astype(jnp.float32) for scale in w_scales), strict=True))
        if not interpreting():
            results = [finisher.layout.shape(finisher.store.rows)] * len(parts)
            return native(self._emit, stages.strips.x, row * STRIP_WORDS + first, parts, results=results)
        x_scales = 1.0 if stages.strips.x is None else stages.strips.x[row, pl.ds(first, finisher.store.rows)][None]
        return [total + partial * (x_scales * w_scale) for total, partial, w_scale in parts]

    def _emit(self, _: Any, strips: Any, first: Any, parts: Any) -> list[Any]:
        layout = self.finisher.layout
        rows = [row for _, row in layout.places(self.finisher.store.rows)]
        x_scales = dict.fromkeys(rows, ptx.constant(ir.F32Type.get(), 1.0))
        if strips is not None:
            own = Int.of(strips) + (Int.of(first) + layout.origin()[1]) * 4
            x_scales = {row: Int(ptx.load_shared(own + 4 * row, 32)).as_float() for row in x_scales}

        def add(total: Any, partial: Any, w_scale: Any) -> Any:
            scales = {row: arith.mulf(scale, Int.of(w_scale).value) for row, scale in x_scales.items()}
            columns = fragments.registers(partial), [scales[row] for row in rows], fragments.registers(total)
            pairs = zip(*(itertools.batched(values, 2) for values in columns), strict=True)
            return layout.fragment([value for pair in pairs for value in ptx_sm100.multiply_add_pair(*pair)])

        return [add(*part) for part in parts]
