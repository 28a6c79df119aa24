"""What one block's stage holds, and where in the operands that comes from."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.sm100.pipeline import Pipeline
from pallas_gemm._backends.mosaic.sm100.plan import STRIP_WORDS, Plan
from pallas_gemm._backends.mosaic.sm100.shapes import LANES
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Tile
from pallas_gemm._formats.qarray import values_of

_WORDS_IN_A_UNIT = operands.ALIGNMENT_BYTES // 4


class Strips(NamedTuple):
    """Scales, with a row for each slot, strip of 128 lines, and word along K."""

    x: Any
    w: Any

    @classmethod
    def scratch(cls, plan: Plan) -> "Strips":
        dtype = jnp.float32 if plan.mainloop == "blockwise" else jnp.int32
        rows = [plan.rings.stages * strips * plan.words for strips in (plan.x_strips, plan.w_strips)]
        return cls(*(plgpu.SMEM((count, STRIP_WORDS), dtype) if count else None for count in rows))


def lead_in(line: Any) -> Any:
    """TMA starts a strip at a whole unit, so up to three words of earlier lines come before this line's."""
    return line & (_WORDS_IN_A_UNIT - 1)


def box_count(plan: Plan) -> int:
    w_boxes = plan.w.rows // (plan.w_run if plan.w.k_major else plan.w.depth)
    x_boxes = plan.x.depth // plan.x.row_elements * (plan.products.pieces if plan.config.swap else 1)
    return w_boxes + x_boxes + plan.x_strips + plan.w_strips


@dataclasses.dataclass(frozen=True)
class Stages:
    """The stages of one tile."""

    plan: Plan
    refs: Arrays
    pipeline: Pipeline
    strips: Strips
    tile: Tile

    @property
    def own(self) -> Tile:
        """The part of the tile whose sums this block holds."""
        plan, tile, place = self.plan, self.tile, self.pipeline.place_in_pair
        if plan.config.swap:
            return tile._replace(column=tile.column + place * plan.own_columns)
        above = place * plan.own_rows
        return tile._replace(row=tile.row + above, rows=jnp.clip(tile.rows - above, 0, plan.own_rows))

    @property
    def first_row(self) -> Any:
        """Of `own`, among the rows of all batch entries."""
        return self.tile.batch * self.plan.problem.m + self.own.row

    def weights(self, column: Any, part: int, width: int) -> tuple[Any, Any]:
        """The operand and the first of `width` lines in it, for gate (or part 1, up) from a column of the result."""
        source, line = operands.weight_source(self.plan.problem, self.refs.w, column, part)
        is_interleaved = operands.gate_and_up_are_interleaved(self.plan.problem, self.refs.w)
        return source, line + (part * width if is_interleaved else 0)

    def weight_runs(self) -> Iterator[tuple[Any, Any]]:
        """The operand and the first line of each run of weights that this block loads, in the order of its slot."""
        plan, products = self.plan, self.plan.products
        pieces = 1 if plan.config.swap else products.pieces
        share = plan.w.lines // pieces // plan.parts
        for piece in range(pieces):
            first = self.tile.column + (piece * plan.ctas + self.pipeline.place_in_pair) * share
            for column in range(0, share, plan.w_run):
                yield from (self.weights(first + column, part, plan.w_run) for part in range(plan.parts))

    def boxes(self, height: int, slot: Any, step: Any) -> list[tma.Box]:
        config, ctas = self.plan.config, self.plan.ctas
        return [
            *(box._replace(multicast=config.cluster_m, rank_step=ctas) for box in self._w_boxes(slot, step)),
            *(
                box._replace(multicast=config.cluster_n, rank_step=ctas * config.cluster_m)
                for box in self._x_boxes(height, slot, step)
            ),
        ]

    def _strip(self, scales: Any, lead: Any, line: Any, step: Any, target: Any, index: Any) -> tma.Box:
        words = self.plan.words
        return tma.Box(scales, (lead, step * words, line - lead_in(line)), 1, words, target, index * words)

    def _w_boxes(self, slot: Any, step: Any) -> Iterator[tma.Box]:
        plan, side, expert, memory = self.plan, self.plan.w, self.tile.expert, self.pipeline.memory
        target, k = memory.left if plan.config.swap else memory.right, step * side.depth
        for run, (w, line) in enumerate(self.weight_runs()):
            for minor in range(0, side.depth if side.k_major else plan.w_run, side.row_elements):
                across, along = (0, minor) if side.k_major else (minor, 0)
                start = (line, k + along) if side.k_major else (k, line + across)
                row = slot * side.rows + side.locate(run * plan.w_run + across, along)[0]
                yield tma.Box(
                    values_of(w), (expert, *start), 1, plan.w_run if side.k_major else side.depth, target, row
                )
            if plan.w_strips:
                yield self._strip(w.scales, expert, line, step, self.strips.w, slot * plan.w_strips + run)

    def _x_boxes(self, height: int, slot: Any, step: Any) -> Iterator[tma.Box]:
        plan, side, x, memory = self.plan, self.plan.x, self.refs.x, self.pipeline.memory
        target, pieces = (memory.right, plan.products.pieces) if plan.config.swap else (memory.left, 1)
        share = height // pieces // plan.ctas
        for piece in range(pieces):
            above = (piece * plan.ctas + self.pipeline.place_in_pair) * share if plan.config.swap else 0
            for k in range(0, side.depth, side.row_elements):
                start = self.first_row + above, self.tile.plane, step * side.depth + k
                row = slot * side.rows + side.locate(piece * side.lines // pieces, k)[0]
                yield tma.Box(values_of(x), start, 0, share, target, row)
        for strip in range(plan.x_strips):
            line, index = self.first_row + strip * LANES, slot * plan.x_strips + strip
            yield self._strip(x.scales, self.tile.plane, line, step, self.strips.x, index)
