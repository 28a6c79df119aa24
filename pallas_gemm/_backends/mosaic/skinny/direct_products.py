"""Products whose operands go from global memory straight to registers, 16 bytes a thread."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import INT
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.skinny.direct_plan import LINE, UNIT, DirectPlan
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.schedule import LANES


class Lines(NamedTuple):
    """The lines of `array[lead]` from `first` on, while lowering."""

    array: Any
    lead: Any
    first: Any

    def load(self, line: Int | int, k: Int, is_inside: bool, once: bool) -> list[Int]:
        """Lines past the last repeat it, and what lies past K is zeros."""
        _, height, width = ir.MemRefType(self.array.type).shape
        row = Int.of(self.lead).widened() * height + (Int.of(self.first) + line).at_most(height - 1).widened()
        address = ptx.global_address(self.array, row * width + k.widened())
        return ptx.ld_global_v4(address, when=None if is_inside else k < width, once=once)


def _is_inside(plan: DirectPlan, stage: int, end: int) -> bool:
    """Whether the first `end` elements of a stage lie within K in every round."""
    return ((plan.rounds - 1) * plan.stages + stage) * plan.config.tile_k + end <= plan.problem.k


@dataclasses.dataclass(frozen=True)
class Dots:
    """All threads lie along K, and multiply on CUDA cores. Each has a sum for every column and row."""

    plan: DirectPlan
    places: Any  # In shared memory: each warp's part of each sum.

    @property
    def registers(self) -> int:
        return self.plan.config.tile_n * self.plan.x_rows

    @property
    def _warps(self) -> int:
        return 4 * self.plan.warpgroups

    def emit_round(self, weights: Sequence[Lines], x: Lines, first_k: Int) -> None:
        plan, tile_k = self.plan, self.plan.config.tile_k
        widen = ptx.widen_bfloat16_pair if plan.problem.w_dtype == jnp.bfloat16 else ptx.cvt_f16_pair
        stages = [
            (first_k + ptx.thread_in_cta() * UNIT + stage * tile_k, _is_inside(plan, stage, tile_k))
            for stage in range(plan.stages)
        ]

        def load(lines: Lines, line: int, once: bool) -> list[Int]:
            return [word for k, is_inside in stages for word in lines.load(line, k, is_inside, once)]

        columns = [load(part, column, once=True) for part in weights for column in range(plan.part_width)]
        rows = [load(x, row, once=False) for row in range(plan.x_rows)]
        floats = ([[*itertools.chain(*map(widen, words))] for words in lines] for lines in (columns, rows))
        for number, (column, row) in enumerate(itertools.product(*floats)):
            units = map(_dot, itertools.batched(column, UNIT), itertools.batched(row, UNIT))
            ptx.add_to_accumulator(number, ptx.add_floats([*units]))

    def finish(self, write: Callable[[], None]) -> None:
        """Only the first warp holds columns of the fragments."""

        def emit(_: Any, places: Any) -> mgpu.FragmentedArray:
            thread = ptx.thread_in_cta()
            for number, total in enumerate(ptx.read_accumulators(range(self.registers))):
                for distance in (16, 8, 4, 2, 1):
                    total = arith.addf(total, ptx.shfl("bfly", total, distance))
                address = Int.of(places) + (thread // LANES + number * self._warps) * 4
                ptx.st_shared(address, total, when=thread % LANES < 1)
            ptx.bar_sync()
            return (thread // LANES).as_scalar()

        pl.when(native(emit, self.places, results=INT, writes=[self.places]) == 0)(write)

    def read(self, block: int, top: int, rows: int) -> jax.Array:
        """Columns and rows that the tile lacks repeat its last."""
        plan = self.plan

        def emit(_: Any, places: Any) -> mgpu.FragmentedArray:
            column, row = fragments.PLAIN.origin()
            column = column.at_most(plan.part_width - 1) + block % plan.parts * plan.part_width

            def total(down: int) -> ir.Value:
                number = column * plan.x_rows + (row + down).at_most(plan.x_rows - 1)
                first = Int.of(places) + number * (4 * self._warps)
                parts = [ptx.ld_shared_floats(first + 4 * warp) for warp in range(0, self._warps, 4)]
                return ptx.add_floats([*itertools.chain(*parts)])

            totals = [total(down) for down in range(min(plan.x_rows, 2))]
            return fragments.from_registers(totals * (4 // len(totals)))

        return native(emit, self.places, results=fragments.shape_of(rows))


def _dot(left: Sequence[ir.Value], right: Sequence[ir.Value]) -> ir.Value:
    total = arith.mulf(left[0], right[0])
    for pair in zip(left[1:], right[1:], strict=True):
        total = ptx.float_instruction("fma.rn", *pair, total)
    return total


@dataclasses.dataclass(frozen=True)
class ShortProducts:
    """Each warp takes 16 columns of every 64, and all of K, by m16n8k16.

    A thread's 8 elements of K are not where the instruction expects them, but both operands' are moved alike.
    """

    plan: DirectPlan

    @property
    def _sums(self) -> wgmma.Accumulators:
        return wgmma.Accumulators(self.plan.config.tile_n // COLUMNS, self.plan.tile_m)

    @property
    def registers(self) -> int:
        return self._sums.count

    def emit_round(self, weights: Sequence[Lines], x: Lines, first_k: Int) -> None:
        plan, thread = self.plan, ptx.steady_thread_in_warpgroup()
        lane, kind = thread % LANES, ptx.type_name(plan.problem.w_dtype)
        starts = [
            (first_k + (stage * plan.config.tile_k + k), _is_inside(plan, stage, k + LINE))
            for stage in range(plan.stages)
            for k in range(0, plan.config.tile_k, LINE)
        ]

        def load_weights(block: int, down: int, k: Int, is_inside: bool) -> list[list[Int]]:
            """Eight lanes take a whole line of the cache, which is faster than the half that a quad needs."""
            strip, part = divmod(block, plan.parts)
            line = thread // LANES * 16 + lane // 8 * 2 + (strip * COLUMNS + down)
            return [weights[part].load(line + odd, k + (lane % 8 ^ 4 * odd) * UNIT, is_inside, True) for odd in (0, 1)]

        def halves_of_own_line(of_even: list[Int], of_odd: list[Int]) -> list[list[ir.Value]]:
            is_even, pairs = lane % 8 < 4, [(even.value, odd.value) for even, odd in zip(of_even, of_odd, strict=True)]
            return [
                [is_even.choose(even, odd) for even, odd in pairs],
                [ptx.shfl("bfly", is_even.choose(odd, even), 4) for even, odd in pairs],
            ]

        blocks, tops = range(self._sums.blocks), range(0, plan.tile_m, 8)
        loaded = [[[load_weights(block, down, *start) for down in (0, 8)] for start in starts] for block in blocks]
        rows = [
            [
                [x.load(lane // 4 + top, k + (lane % 4 + 4 * half) * UNIT, is_inside, False) for half in (0, 1)]
                for k, is_inside in starts
            ]
            for top in tops
        ]
        for block, line in itertools.product(blocks, range(len(starts))):
            near, far = (halves_of_own_line(*pair) for pair in loaded[block][line])
            for half, word, top in itertools.product((0, 1), (0, 2), tops):
                left = [each[half][word + after] for after in (0, 1) for each in (near, far)]
                right = [each.value for each in rows[top // 8][line][half][word : word + 2]]
                ptx.mma_sync(self._sums.registers(block, top, 8), kind, left, right)

    def finish(self, write: Callable[[], None]) -> None:
        write()

    def read(self, block: int, top: int, rows: int) -> jax.Array:
        return self._sums.read(None, block, top, rows)
