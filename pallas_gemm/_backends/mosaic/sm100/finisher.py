"""The epilogue warpgroups: from a tile's sums in tensor memory to the result, one fragment at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.decode.decoders import DECODERS
from pallas_gemm._backends.mosaic.epilogue import TileEpilogue
from pallas_gemm._backends.mosaic.epilogue.stores import StagedStore
from pallas_gemm._backends.mosaic.ops import fragments, launch
from pallas_gemm._backends.mosaic.sm100 import tensor_core
from pallas_gemm._backends.mosaic.sm100.plan import GATED_RUN, Plan
from pallas_gemm._backends.mosaic.sm100.stages import Stages
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Tile, ceil_div, quotient


def store_for(plan: Plan, refs: Arrays, out: Any, buffers: Any, index: Any) -> StagedStore:
    layout = tensor_core.layout(plan.config.swap, plan.config.out_width)
    if plan.config.swap and operands.gate_and_up_are_interleaved(plan.problem, refs.w):
        layout = tensor_core.DEINTERLEAVED
    swizzle = plan.swizzle("out_swizzle")
    return StagedStore(plan.problem.outputs[0], layout, out, buffers, index, swizzle, slides=False)


@dataclasses.dataclass(frozen=True)
class Finisher:
    """Fragments are numbered along the rows of a block's sums, and the warpgroups take them in turn."""

    stages: Stages
    store: StagedStore

    @property
    def plan(self) -> Plan:
        return self.stages.plan

    @property
    def layout(self) -> fragments.Layout:
        """Of sums, before gating."""
        return tensor_core.layout(self.plan.config.swap, self.plan.config.out_width)

    @property
    def _across(self) -> int:
        return self.plan.own_columns // self.layout.columns

    @property
    def most_fragments(self) -> int:
        return self.plan.own_rows // self.store.rows * self._across

    @property
    def turns(self) -> Any:
        """How many fragments with rows this warpgroup has."""
        count, finishers = ceil_div(self.stages.own.rows, self.store.rows) * self._across, self.plan.rings.finishers
        return quotient(count + (finishers - 1) - self.store.consumer, finishers)

    def corner(self, turn: Any) -> tuple[Any, Any]:
        """A fragment's first row and column, within the block's part of the tile."""
        finishers = self.plan.rings.finishers
        number = turn * finishers + self.store.consumer
        is_known = isinstance(turn, int) and self._across % finishers == 0
        down = turn * finishers // self._across if is_known else quotient(number, self._across)
        return down * self.store.rows, (number - down * self._across) * self.layout.columns

    def weights(self, turn: Any, part: int) -> tuple[Any, Any]:
        return self.stages.weights(self.stages.own.column + self.corner(turn)[1], part, self.layout.columns)

    def read(self, first_column: Any, turn: Any, part: int) -> jax.Array:
        plan, products, (top, left) = self.plan, self.plan.products, self.corner(turn)
        if plan.config.swap:
            column = (quotient(left, self.layout.columns) * plan.parts + part) * products.width + top
        else:
            is_interleaved = operands.gate_and_up_are_interleaved(plan.problem, self.stages.refs.w)
            run = self.layout.columns if is_interleaved else GATED_RUN
            column = quotient(top, self.store.rows) * products.width + left
            column += (quotient(left, run) + part) * run if plan.problem.gating else 0
        sums = self.stages.pipeline.memory.sums
        return tensor_core.read(sums, first_column + column, plan.config.out_width, plan.config.swap)

    def _tile(self, turn: Any) -> Tile:
        own, (top, left) = self.stages.own, self.corner(turn)
        return own._replace(
            row=own.row + top, rows=jnp.minimum(own.rows - top, self.store.rows), column=own.column + left
        )

    def write(self, turn: Any, read: Callable[[int], jax.Array], stored: Any) -> None:
        """`read(part)` gives the fragment's sums, and `stored` counts this warpgroup's fragments of earlier tiles."""
        finish = self._epilogue(turn)
        finish.write(lambda part, *_: read(part), self.store.rows, finish.load_ahead(), stored + turn)

    def _epilogue(self, turn: Any) -> TileEpilogue:
        plan, format = self.plan, self.plan.problem.w_format
        remainder = DECODERS[format.name].remainder if format and plan.mainloop == "decoding" else 1.0
        return TileEpilogue(plan.problem, self.stages.refs, [self.store], self._tile(turn), 1, remainder)

    def write_sums(self, position: Any, stored: Any) -> Any:
        """Finishes a tile whose sums are whole in tensor memory, and returns the next position in their ring."""

        def write_all(first_column: Any) -> None:
            launch.plain_loop(
                self.turns,
                lambda turn, _: self.write(turn, functools.partial(self.read, first_column, turn), stored),
                None,
            )

        self.stages.pipeline.with_sums(position, write_all)
        return position + 1

    def write_fill(self, stored: Any) -> None:
        @pl.loop(0, self.turns)
        def _(turn: Any) -> None:
            self._epilogue(turn).write_fill(stored + turn)

    def if_it_has_rows[T](self, turn: int, action: Callable[[], T], otherwise: T) -> T:
        if not self.plan.config.swap and (turn + 1) * self.plan.rings.finishers <= self.most_fragments:
            return action()  # Sums of rows that are not there do no harm, and branches would slow all others.
        return lax.cond(turn < self.turns, action, lambda: otherwise)
