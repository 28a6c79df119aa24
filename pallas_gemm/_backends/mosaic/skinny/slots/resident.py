"""8-bit weights with a scale for 128 elements or more, against a few rows of x that stay in shared memory.

A pair of FP8 weights becomes a pair of float16 in one instruction. So x is brought into float16 too, with a scale for
each span, and both scales apply to a span's sums. It is all PTX, and has no twin for the interpreter.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.scales import as_float, block_length
from pallas_gemm._backends.mosaic.ops import cp_async, mma, rounding, sync
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.skinny.mainloops.base import Work
from pallas_gemm._backends.mosaic.skinny.mainloops.decoding import DecodingMainloop
from pallas_gemm._backends.mosaic.skinny.mainloops.ring import Scratch
from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import LANES, Arrays, Problem, Ref, Scalar, round_up
from pallas_gemm._formats import Format

_SPAN = 128
_MOST_BYTES = 32 * 1024  # Of x. More would leave room for too few CTAs.


def rows_that_fit(problem: Problem) -> int:
    """It is 0 for weights that this mainloop does not take."""
    is_taken = problem.w_bits == 8 and block_length(problem.w_format) % _SPAN == 0
    return _MOST_BYTES // (2 * problem.k) if is_taken else 0


@dataclasses.dataclass(frozen=True)
class ResidentMainloop(DecodingMainloop):
    x_rounding: Format | None
    rows: int
    x_rows: Sequence[Scalar] = ()  # Which rows of x they are. All but the first may be -1, for none.

    kernel_name = "pallas_gemm_skinny_resident"

    @property
    def _depth(self) -> int:
        return self.plan.steps * self.plan.config.tile_k

    @property
    def _row_bytes(self) -> int:
        """Values, then scales. Neighbouring rows start in opposite halves of the banks."""
        return round_up(2 * self._depth + 4 * self._depth // _SPAN - 64, 128) + 64

    def scratch(self) -> Scratch:
        return super().scratch()._replace(x=shared_memory((self.rows, self._row_bytes), jnp.uint8))

    def copies_of(self, work: Work, scratch: Scratch, k: Scalar, slot: Scalar) -> list[cp_async.Copy]:
        return super().copies_of(work, scratch, k, slot)[: self.plan.parts]

    def remainder(self, refs: Arrays) -> float:
        return 1.0

    @property
    def places(self) -> list[tuple[int, int, int, int]]:
        """A part that lies within one block of rows has one scale for a span."""
        plan, format = self.plan, self.plan.problem.w_format
        is_shared = format and format.block_rows % plan.part_width == 0 == plan.problem.out_n % plan.out_width
        return [(turn, 0, 0, 0) for turn in self.turns] if is_shared else super().places

    def while_filling(self, work: Work, scratch: Scratch) -> None:
        def emit(index: int, _: Lowering, x: MemRef, target: MemRef, row: Lowered) -> None:
            target_row, depth = Int.of(target) + index * self._row_bytes, self._depth
            for k, numbers, scale in rounding.in_float16(work.refs.x, x, Int.of(row), self.x_rounding, depth):
                # The four threads of a quad each read a run of 32 elements, and then find their units side by side.
                unit, is_inside = k // _SPAN * 16 + k // 8 % 4 * 4 + k // 32 % 4, k < depth
                ptx.st_shared_v4(target_row + unit * 16, numbers, is_inside)
                ptx.st_shared(target_row + 2 * depth + k // _SPAN * 4, scale, is_inside & (k % _SPAN < 1))

        def bring(index: int, row: Scalar) -> None:
            native(functools.partial(emit, index), work.refs.x, scratch.x, jnp.int32(row), writes=[scratch.x])

        for index, row in enumerate(self.x_rows):
            pl.when(index == 0 or row >= 0)(functools.partial(bring, index, row))
        sync.sync_warpgroup()

    @property
    def _copies(self) -> int:
        return 1

    def sums(self, twin: Ref) -> Accumulators:
        """A span's own sums follow them."""
        return Accumulators(twin, self.across, 4)

    def registers(self, twin: Ref) -> int:
        return 2 * super().registers(twin)

    def add_stage(
        self, work: Work, scratch: Scratch, index: jax.Array, slot: jax.Array, scales: list[Held[jax.Array]]
    ) -> None:
        plan, totals = self.plan, work.sums
        partial = dataclasses.replace(totals, first=totals.numbers.stop)

        def emit(_: Lowering, held: list[Held[Lowered]], *places: Lowered) -> None:
            w, x, index, slot = map(Int.of, places)
            lane, stage = ptx.steady_thread_in_warpgroup() % LANES, w + slot * (plan.config.tile_n * plan.config.tile_k)
            for turn in self.turns:
                span = self.own_span(turn) + index * (plan.config.tile_k // _SPAN)
                values = x + (lane // 4).at_most(self.rows - 1) * self._row_bytes + span * (2 * _SPAN) + lane % 4 * 16
                rows = [(lane % 4 * 2 + down).at_most(self.rows - 1) for down in range(min(self.rows, 2))]
                of_x = [ptx.ld_shared(x + row * self._row_bytes + 2 * self._depth + span * 4, 32) for row in rows]
                ptx.zero_accumulators(partial.numbers)
                mma.multiply(self._span_slices(partial, stage, turn, values), np.dtype(jnp.float16))
                for across in range(self.across):
                    factors = [
                        self._times_scale(work, held, turn, across, half, Int(bits).as_float())
                        for half in (0, 8)
                        for bits in (of_x[0], of_x[-1])
                    ]
                    ptx.add_scaled_accumulators(
                        totals.registers(across, 0, 8), partial.registers(across, 0, 8), factors
                    )

        native(emit, scales, scratch.w, scratch.x, index, slot)

    def _times_scale(
        self, work: Work, held: Sequence[Held[Lowered]], turn: int, across: int, half: int, factor: Register
    ) -> Register:
        part, across = divmod(across, self.across // self.plan.parts)
        if "scales" not in held[part]:
            return factor
        place = (turn, 0, across, half) if (turn, 0, across, half) in self.places else (turn, 0, 0, 0)
        bits = Int.of(held[part]["scales"][self.places.index(place)])
        return arith.mulf(factor, as_float(work.refs.w[part % len(work.refs.w)], bits))

    def _span_slices(self, sums: Accumulators, stage: Int, turn: int, x: Int) -> Iterator[mma.Slice]:
        plan, lane = self.plan, ptx.steady_thread_in_warpgroup() % LANES
        units, in_part = plan.config.tile_k // 16, self.across // plan.parts
        lines = [across // in_part * plan.part_width + across % in_part * 16 for across in range(self.across)]
        run = cp_async.unit_offset(self.own_columns()[0] + lane // 4, (self.own_span(turn) * 4 + lane % 4) * 2, units)
        for unit in (0, 1):
            first = (stage + run) ^ 16 * unit
            words = [[ptx.ld_shared_v4(first + (line + half) * units * 16) for half in (0, 8)] for line in lines]
            xs = [word.value for eight in (0, 1) for word in ptx.ld_shared_v4(x + (2 * unit + eight) * 64)]
            for at, across in itertools.product(range(4), range(self.across)):
                weights = [self._widen(side[at], high).value for high in (False, True) for side in words[across]]
                yield mma.Slice(sums.registers(across, 0, 8), weights, [xs[2 * at : 2 * at + 2]])

    def _widen(self, word: Int, high: bool) -> Int:
        dtype = self.plan.problem.w_dtype
        return (
            ptx.widen_int8_pair(word, high)
            if dtype == jnp.int8
            else ptx.cvt_float8_pair(ptx.type_name(dtype), word, high)
        )
