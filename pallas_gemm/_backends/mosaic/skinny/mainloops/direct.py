"""Operands that go from global memory straight to registers, 16 bytes a thread.

For one row or a short K, filling a ring would take much of the time. Here the CTAs are small and many. Each asks
for all its operands at once, and the GPU deals them as they finish.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends import refusal
from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.epilogue import Reader
from pallas_gemm._backends.mosaic.ops import launch, mma, thread_sums
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.skinny.mainloops.base import Mainloop, Work, is_power_of_two
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._backends.mosaic.types import MemRef, Register
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core import LANES, Device, Ref, Scalar, ceil_div
from pallas_gemm._formats.qarray import values_of

_UNIT = 8  # A thread loads so many elements of K at once.
_LINE = 64  # A line of the cache holds so many.
WARPGROUP_K = 128 * _UNIT


class _Lines(NamedTuple):
    """The lines of `array[lead]` from `first` on. Lines past the last repeat it, and what lies past K is zeros."""

    array: Ref
    lead: Scalar
    first: Scalar

    def load(self, line: Int | int, k: Int, is_inside: bool, once: bool) -> list[Int]:
        array = cast(MemRef, self.array)
        _, height, width = ir.MemRefType(array.type).shape
        row = Int.of(self.lead).widened() * height + (Int.of(self.first) + line).at_most(height - 1).widened()
        address = ptx.global_address(array, row * width + k.widened())
        return ptx.ld_global_v4(address, when=None if is_inside else k < width, once=once)

    def matrix(self, lines: int, first_k: Scalar, depth: int) -> jax.Array:
        """It is `[lines, depth]`, for a twin."""
        whole = self.array[self.lead]
        rows = whole[jnp.minimum(self.first + lax.iota(jnp.int32, lines), len(whole) - 1)]
        return lax.dynamic_slice_in_dim(jnp.pad(rows, ((0, 0), (0, depth))), first_k, depth, axis=1)


class _DirectMainloop(Mainloop[Ref | None]):
    """A round loads `stages` steps, and then multiplies them."""

    kernel_name = "pallas_gemm_skinny_direct"
    k_multiple: ClassVar[int]
    tile_widths: ClassVar[tuple[int, int]]  # The narrowest for each of gate and up, and the widest.

    @property
    def warpgroups(self) -> int:
        return 1

    @property
    @abc.abstractmethod
    def _loaded_registers(self) -> int:
        """Those of a thread in one round."""

    @abc.abstractmethod
    def _emit_round(self, sums: Accumulators, weights: Sequence[_Lines], x: _Lines, first_k: Int) -> None: ...

    def _with_totals(self, sums: Accumulators, scratch: Ref | None, write: Callable[[Reader], None]) -> None:
        write(sums.read)

    @property
    def rounds(self) -> int:
        return ceil_div(self.plan.steps, self.plan.stages)

    def _is_inside(self, stage: int, end: int) -> bool:
        """Whether the first `end` elements of a stage lie within K in every round."""
        return ((self.rounds - 1) * self.plan.stages + stage) * self.plan.config.tile_k + end <= self.plan.problem.k

    def fault(self, device: Device) -> str | None:
        plan, config, refuse = self.plan, self.plan.config, functools.partial(refusal, self.plan.config)
        if not plan.problem.transpose_rhs:
            return refuse("method", "'ring' unless the weights are [N, K]")
        if plan.problem.w_bits != 16:
            return refuse("method", "'ring' for 8-bit and 4-bit weights")
        for field, value in (("swap", True), ("split_k", 1)):
            if getattr(config, field) != value:
                return refuse(field, f"{value} with method={config.method!r}")
        narrowest, widest, step = self.tile_widths[0] * plan.gate_parts, self.tile_widths[1], self.k_multiple
        if not is_power_of_two(config.tile_n, narrowest, widest):
            return refuse("tile_n", f"a power of two from {narrowest} to {widest}, for this product and method")
        if type(config.tile_k) is not int or config.tile_k % step or not 0 < config.tile_k <= 8 * step:
            return refuse("tile_k", f"a multiple of {step}, up to {8 * step}, with method={config.method!r}")
        most = min(256 // self.warpgroups, 128)  # It is half of what a thread can have.
        if self._loaded_registers > most:
            field = "stages" if plan.stages > 1 else "tile_k"
            return refuse(field, f"less: the loads take {self._loaded_registers} of {most} registers")
        return None

    def threads(self, device: Device) -> int:
        return 1 if device.simulated else self.warpgroups

    def scratch(self) -> Ref | None:
        return None

    def run(self, work: Work, scratch: Ref | None) -> None:
        plan, tile, depth = self.plan, work.tile, self.plan.stages * self.plan.config.tile_k
        weights = [_Lines(values_of(w), jnp.int32(tile.expert), column) for w, column in self.sources(work)]
        x = _Lines(work.refs.x, jnp.int32(tile.batch), tile.row)

        def take_round(index: Scalar, _: None) -> None:
            k = jnp.int32(index * depth)
            work.sums.add_product(
                lambda: native(lambda _, w, x, k: self._emit_round(work.sums, w, x, Int.of(k)), weights, x, k),
                lambda: (
                    self.in_mma_tiles([w.matrix(plan.part_width, k, depth) for w in weights]),
                    x.matrix(plan.x_rows, k, depth),
                ),
            )

        work.overlap.start()
        ahead = work.finish.load_ahead()
        work.sums.zero()
        if self.rounds == 1:
            take_round(0, None)
        else:
            launch.plain_loop(self.rounds, take_round, None)
        work.overlap.end()
        self._with_totals(work.sums, scratch, lambda read: work.finish.write(read, plan.tile_m, ahead, position=0))


class DotMainloop(_DirectMainloop):
    """All threads lie along K, and multiply on CUDA cores. Each has a sum for every column and row."""

    k_multiple = WARPGROUP_K
    tile_widths = 1, 8
    _MOST_ROWS = 4

    @staticmethod
    def accepts(plan: Plan) -> bool:
        return plan.config.method == "dot"

    @property
    def warpgroups(self) -> int:
        return self.plan.config.tile_k // WARPGROUP_K

    @property
    def _loaded_registers(self) -> int:
        return 4 * self.plan.stages * (self.plan.config.tile_n + self.plan.x_rows)

    def fault(self, device: Device) -> str | None:
        if self.plan.problem.transpose_rhs and self.plan.problem.m > self._MOST_ROWS:
            return refusal(self.plan.config, "method", f"'ring' or 'short' for more than {self._MOST_ROWS} rows")
        return super().fault(device)

    def scratch(self) -> Ref:
        return thread_sums.scratch(self.plan.config.tile_n * self.plan.x_rows, self.warpgroups)

    def sums(self, twin: Ref) -> Accumulators:
        return Accumulators(twin, self.plan.config.tile_n, self.plan.x_rows)

    def _emit_round(self, sums: Accumulators, weights: Sequence[_Lines], x: _Lines, first_k: Int) -> None:
        plan, tile_k = self.plan, self.plan.config.tile_k
        widen = ptx.widen_bfloat16_pair if plan.problem.w_dtype == jnp.bfloat16 else ptx.cvt_f16_pair
        stages = [
            (first_k + ptx.thread_in_cta() * _UNIT + stage * tile_k, self._is_inside(stage, tile_k))
            for stage in range(plan.stages)
        ]

        def load(lines: _Lines, line: int, once: bool) -> list[Int]:
            return [word for k, is_inside in stages for word in lines.load(line, k, is_inside, once)]

        columns = [load(part, column, once=True) for part in weights for column in range(plan.part_width)]
        rows = [load(x, row, once=False) for row in range(plan.x_rows)]
        floats = ([[*itertools.chain(*map(widen, words))] for words in lines] for lines in (columns, rows))
        for number, (column, row) in zip(sums.numbers, itertools.product(*floats), strict=True):
            units = map(_dot, itertools.batched(column, _UNIT), itertools.batched(row, _UNIT))
            ptx.add_to_accumulator(number, ptx.add_floats([*units]))

    def _with_totals(self, sums: Accumulators, scratch: Ref | None, write: Callable[[Reader], None]) -> None:
        assert scratch is not None
        thread_sums.add_up(sums, scratch, self.plan.part_width, write)


def _dot(left: Sequence[Register], right: Sequence[Register]) -> Register:
    total = arith.mulf(left[0], right[0])
    for pair in zip(left[1:], right[1:], strict=True):
        total = ptx.float_instruction("fma.rn", *pair, total)
    return total


class ShortMainloop(_DirectMainloop):
    """Each warp takes 16 columns of every 64, and all of K, by m16n8k16.

    A thread's 8 elements of K are not where the instruction expects them, but both operands' are moved alike.
    """

    k_multiple = _LINE
    tile_widths = 64, 128

    @staticmethod
    def accepts(plan: Plan) -> bool:
        return plan.config.method == "short"

    @property
    def _loaded_registers(self) -> int:
        return self.plan.stages * self.plan.config.tile_k * (self.plan.config.tile_n // 4 + self.plan.tile_m) // 64

    def sums(self, twin: Ref) -> Accumulators:
        return Accumulators(twin, self.plan.mma_tiles, self.plan.tile_m // 2)

    def _emit_round(self, sums: Accumulators, weights: Sequence[_Lines], x: _Lines, first_k: Int) -> None:
        mma.multiply(self._slices(sums, weights, x, first_k), self.plan.problem.w_dtype)

    def _slices(self, sums: Accumulators, weights: Sequence[_Lines], x: _Lines, first_k: Int) -> Iterator[mma.Slice]:
        plan, thread = self.plan, ptx.steady_thread_in_warpgroup()
        lane, tiles = thread % LANES, range(plan.mma_tiles)
        starts = [
            (first_k + (stage * plan.config.tile_k + k), self._is_inside(stage, k + _LINE))
            for stage in range(plan.stages)
            for k in range(0, plan.config.tile_k, _LINE)
        ]

        def load_weights(tile: int, down: int, k: Int, is_inside: bool) -> list[list[Int]]:
            """Eight lanes take a whole line of the cache, which is faster than the half that a quad needs."""
            strip, part = divmod(tile, plan.parts)
            line = thread // LANES * 16 + lane // 8 * 2 + (strip * COLUMNS + down)
            return [weights[part].load(line + odd, k + (lane % 8 ^ 4 * odd) * _UNIT, is_inside, True) for odd in (0, 1)]

        def load_x(top: int, k: Int, is_inside: bool) -> list[list[Int]]:
            return [x.load(lane // 4 + top, k + (lane % 4 + 4 * half) * _UNIT, is_inside, False) for half in (0, 1)]

        def halves_of_own_line(of_even: list[Int], of_odd: list[Int]) -> list[list[Register]]:
            is_even, pairs = lane % 8 < 4, [(even.value, odd.value) for even, odd in zip(of_even, of_odd, strict=True)]
            return [
                [is_even.choose(even, odd) for even, odd in pairs],
                [ptx.shfl("bfly", is_even.choose(odd, even), 4) for even, odd in pairs],
            ]

        loaded = [[[load_weights(tile, down, *start) for down in (0, 8)] for start in starts] for tile in tiles]
        rows = [[load_x(top, *start) for start in starts] for top in range(0, plan.tile_m, 8)]
        for tile, line in itertools.product(tiles, range(len(starts))):
            near, far = (halves_of_own_line(*pair) for pair in loaded[tile][line])
            for half, word in itertools.product((0, 1), (0, 2)):
                w = [each[half][word + after] for after in (0, 1) for each in (near, far)]
                xs = [[each.value for each in row[line][half][word : word + 2]] for row in rows]
                yield mma.Slice(sums.registers(tile, 0, plan.tile_m), w, xs)
