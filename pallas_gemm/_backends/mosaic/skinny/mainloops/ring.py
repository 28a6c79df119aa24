"""A producer warpgroup fills a ring by cp.async, and a consumer multiplies with its warps along N and K.

A cluster splits K between its CTAs, so that a narrow N still has enough loads in flight to keep memory busy.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends import refusal
from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.epilogue import ColumnInputs
from pallas_gemm._backends.mosaic.ops import cp_async, launch, mma, split_k, sync
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.ops.split_k import Addend, Reduction, SplitK
from pallas_gemm._backends.mosaic.pipeline.k_ranges import EqualSteps
from pallas_gemm._backends.mosaic.pipeline.ring import Ring, wrap
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.skinny.mainloops.base import MOST_STAGES, Mainloop, Work, is_power_of_two
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._backends.mosaic.types import Register
from pallas_gemm._core import Device, Ref, Scalar, ceil_div, quotient
from pallas_gemm._formats.qarray import values_of

WARPS = 4
_SLICE = 32  # A warp takes so many elements of K at a time, which is one ldmatrix of operand B.


class Scratch(NamedTuple):
    w: Ref
    x: Ref
    stages: Ring
    addends: split_k.Scratch


class RingMainloop(Mainloop[Scratch]):
    kernel_name = "pallas_gemm_skinny"
    x_unit_offset = staticmethod(cp_async.unit_offset)

    @staticmethod
    def accepts(plan: Plan) -> bool:
        return plan.config.method == "ring"

    @functools.cached_property
    def warps_n(self) -> int:
        """Warps side by side. Along K they read x once between them, but need more registers and adding up."""
        plan, config = self.plan, self.plan.config
        most = min(WARPS, config.tile_n // plan.mma_columns)
        registers = 64 if plan.tile_m > 32 else 32
        wanted = max(ceil_div(config.tile_n * plan.tile_m, 32 * registers), WARPS * _SLICE // config.tile_k)
        return most if plan.problem.k <= 256 else min(most, 1 << (wanted - 1).bit_length())

    @property
    def _reduction(self) -> Reduction:
        plan = self.plan
        return Reduction(
            ctas=plan.config.split_k,
            rows=plan.tile_m,
            columns=plan.config.tile_n,
            warps_along_k=WARPS // self.warps_n,
            strips=plan.strips,
            parts=plan.gate_parts,
            warps_across=min(ceil_div(plan.part_width, 16), 4),
        )

    @property
    def _stage_bytes(self) -> int:
        plan = self.plan
        return (plan.config.tile_n * plan.problem.w_bits // 8 + plan.x_rows * 2) * plan.config.tile_k

    def stages_that_fit(self, device: Device) -> int:
        # Mosaic starts each of three buffers at a multiple of 1 KiB, and the barriers follow.
        return min((device.shared_bytes - self._reduction.bytes - 4096) // self._stage_bytes, MOST_STAGES)

    def fault(self, device: Device) -> str | None:
        plan, config, refuse = self.plan, self.plan.config, functools.partial(refusal, self.plan.config)
        narrowest = plan.mma_columns * plan.gate_parts
        if not is_power_of_two(config.tile_n, narrowest, 256):
            return refuse("tile_n", f"a power of two from {narrowest} to 256, for this product with swap={config.swap}")
        shallowest = max(64, WARPS * _SLICE * plan.mma_columns // config.tile_n)
        if not is_power_of_two(config.tile_k, shallowest, 4096):
            return refuse("tile_k", f"a power of two from {shallowest} to 4096, so that every warp has work")
        if reason := self.shape_fault():
            return reason
        most = self.stages_that_fit(device)
        if most < 1:
            return refuse("tile_k", f"less: one stage of {self._stage_bytes} bytes does not fit shared memory")
        if plan.stages > most:
            return refuse("stages", f"at most {most}, which is what shared memory holds of this tile")
        return None

    def shape_fault(self) -> str | None:
        """What else a tile must satisfy, once its sizes are powers of two."""
        return None

    def threads(self, device: Device) -> int:
        return 2

    def _stored[T: (int, Scalar)](self, k: T) -> T:
        """So many stored elements hold `k` weights."""
        return k >> 1 if self.plan.problem.w_bits == 4 else k

    def scratch(self) -> Scratch:
        plan, tile_k, dtype = self.plan, self.plan.config.tile_k, self.plan.problem.w_dtype
        part = (plan.part_width, self._stored(tile_k)) if plan.problem.transpose_rhs else (tile_k, plan.part_width)
        return Scratch(
            w=shared_memory((plan.stages * plan.parts, *part), dtype),
            x=shared_memory((plan.stages, plan.x_rows, tile_k), plan.x_dtype),
            stages=Ring.scratch(plan.stages, writes=sync.arrivals_of(plan.parts + 1), readers=1),
            addends=self._reduction.scratch(plan.tiles),
        )

    @property
    def across(self) -> int:
        """A warp's instructions along N."""
        return self.plan.config.tile_n // self.plan.mma_columns // self.warps_n

    @property
    def _down(self) -> int:
        return self.plan.tile_m // self.plan.mma_rows

    @property
    def _copies(self) -> int:
        """A small tile's products go to several accumulators in turn, or each would wait for the last."""
        return max(4 // (self.across * self._down), 1)

    def sums(self, twin: Ref) -> Accumulators:
        return Accumulators(twin, self._copies * self.across, 4 * self._down)

    def run(self, work: Work, scratch: Scratch) -> None:
        # As two branches, the producer's code comes first, and is fetched with the kernel's start.
        pl.when(launch.warpgroup() == 0)(lambda: self._produce(work, scratch))
        pl.when(launch.warpgroup() != 0)(lambda: self._consume(work, scratch))

    def first_k(self, work: Work, index: Scalar) -> Scalar:
        """Where the CTA's step `index` starts."""
        plan, problem = self.plan, self.plan.problem
        # With this stride, equal steps would crowd a few banks. But CTAs apart in K no longer share their trips for x.
        if problem.m <= 16 and problem.transpose_rhs and problem.k % 4096 == 0 and problem.w_bits == 16:
            index = wrap(index + quotient(work.tile.column, plan.out_width), plan.steps)
        return EqualSteps(plan.steps, plan.config.split_k).of(work.tile).step(index) * plan.config.tile_k

    def _produce(self, work: Work, scratch: Scratch) -> None:
        plan, ring = self.plan, scratch.stages

        def load_stage(index: jax.Array, slot: jax.Array) -> jax.Array:
            if plan.steps > plan.stages:
                ring.wait_until_empty(slot, index)
            cp_async.load(self.copies_of(work, scratch, self.first_k(work, index), slot), ring.full, slot)
            return ring.after(slot)

        work.overlap.start()
        launch.plain_loop(plan.steps, load_stage, jnp.int32(0))
        work.overlap.end()
        ring.drain(plan.steps)

    def copies_of(self, work: Work, scratch: Scratch, k: Scalar, slot: Scalar) -> list[cp_async.Copy]:
        """The weights' parts, then x."""
        plan, problem, tile, copies = self.plan, self.plan.problem, work.tile, []
        whole_k = problem.k == plan.config.split_k * plan.steps * plan.config.tile_k
        inside = whole_k and problem.out_n % plan.out_width == 0
        for part, (w, column) in enumerate(self.sources(work)):
            source, (down, across) = values_of(w), (column, self._stored(k)) if problem.transpose_rhs else (k, column)
            copies.append(cp_async.Copy(source, tile.expert, down, across, scratch.w, slot * plan.parts + part, inside))
        inside = whole_k and problem.m % plan.x_rows == 0
        return [
            *copies,
            cp_async.Copy(work.refs.x, tile.batch, tile.row, k, scratch.x, slot, inside, self.x_unit_offset),
        ]

    def _consume(self, work: Work, scratch: Scratch) -> None:
        plan, ring = self.plan, scratch.stages

        def emit(*places: Int) -> None:
            mma.multiply(self._slices(work.sums, *places), plan.x_dtype, plan.layout)

        def step(_: jax.Array, slot: jax.Array) -> jax.Array:
            def factors() -> tuple[jax.Array, jax.Array]:
                parts = [scratch.w[slot * plan.parts + part] for part in range(plan.parts)]
                return self.in_mma_tiles([part if plan.problem.transpose_rhs else part.T for part in parts]), scratch.x[
                    slot
                ]

            ring.wait_until_full(slot)
            work.sums.add_product(lambda: launch.with_ints(emit, scratch.w, scratch.x, slot), factors)
            ring.release(slot)
            return ring.after(slot)

        work.overlap.start()
        ahead = work.finish.load_ahead()
        work.sums.zero()
        launch.plain_loop(plan.steps, step, jnp.int32(0))
        self.finish(work, scratch, ahead)

    def finish(self, work: Work, scratch: Scratch, ahead: list[ColumnInputs]) -> None:
        work.overlap.end()
        split = SplitK(self._reduction, scratch.addends, work.sums)
        write = functools.partial(
            work.finish.write, split.read, self.plan.tile_m, ahead, position=0, is_mine=split.owns
        )
        split.exchange(write, functools.partial(self._addends, work.sums))

    def own_columns(self) -> list[Int]:
        """Where in the tile each of this warp's instructions starts."""
        first = ptx.steady_thread_in_warpgroup() // 32 % self.warps_n * (self.plan.config.tile_n // self.warps_n)
        return [first + across * self.plan.mma_columns for across in range(self.across)]

    def place_along_k(self) -> Int:
        return ptx.steady_thread_in_warpgroup() // 32 // self.warps_n

    def accumulators(self, sums: Accumulators, turn: int, across: int) -> range:
        return sums.registers(turn % self._copies * self.across + across, 0, 8 * self._down)

    def _slices(self, sums: Accumulators, w: Int, x: Int, slot: Int) -> Iterator[mma.Slice]:
        plan, tile_k, warps_k = self.plan, self.plan.config.tile_k, WARPS // self.warps_n
        w, x = w + slot * (plan.config.tile_n * tile_k * 2), x + slot * (plan.x_rows * tile_k * 2)
        lane, columns, k_place = ptx.steady_thread_in_warpgroup() % 32, self.own_columns(), self.place_along_k()

        def load_x(first: Int, unit: Int) -> list[Register]:
            row = (first + lane % 8).at_most(plan.x_rows - 1)
            return ptx.ldmatrix(x + cp_async.unit_offset(row, unit, tile_k // 8), transposed=False)

        def load_w(first: Int, unit: Int) -> list[Register]:
            part, column = w + first // plan.part_width * (plan.part_width * tile_k * 2), first % plan.part_width
            if plan.problem.transpose_rhs:
                return ptx.ldmatrix(part + cp_async.unit_offset(column + lane % 8, unit, tile_k // 8), False)
            return ptx.ldmatrix(
                part + cp_async.unit_offset(unit * 8 + lane % 8, column // 8, plan.part_width // 8), True
            )

        def both_halves(
            load: Callable[[Int, Int], list[Register]], first: Int, unit: Int, lines: int
        ) -> list[list[Register]]:
            """The registers of 8 or 16 lines, for each half of a slice. Lanes name the rows of 4 matrices."""
            if lines == 8:
                registers = load(first, unit + lane // 8)
                return [registers[:2], registers[2:]]
            return [load(first + lane // 8 % 2 * 8, unit + lane // 16 + 2 * half) for half in (0, 1)]

        for turn in range(tile_k // _SLICE // warps_k):
            unit = (k_place + turn * warps_k) * (_SLICE // 8)
            xs = [both_halves(load_x, Int.of(down * plan.mma_rows), unit, plan.mma_rows) for down in range(self._down)]
            for across in range(self.across):
                ws = both_halves(load_w, columns[across], unit, plan.mma_columns)
                for half in (0, 1):
                    numbers = self.accumulators(sums, 2 * turn + half, across)
                    yield mma.Slice(numbers, ws[half], [each[half] for each in xs])

    def _addends(self, sums: Accumulators) -> Iterator[Addend]:
        plan, lane, k_place = self.plan, ptx.steady_thread_in_warpgroup() % 32, self.place_along_k()
        span = COLUMNS * (2 if plan.interleaved else 1)

        def addend(values: list[Register], column: Int, row_group: int, byte: Int) -> Addend:
            part, column = column // plan.part_width, column % plan.part_width
            piece = column // span + row_group * plan.strips
            return Addend(values, piece, part + column % span // COLUMNS, column % COLUMNS // 16, byte, k_place)

        for across, down in itertools.product(range(self.across), range(self._down)):
            tiles = range(across, sums.mma_tiles, self.across)
            copies = [ptx.read_accumulators(sums.registers(tile, 8 * down, 8)) for tile in tiles]
            values, column = [*map(ptx.add_floats, zip(*copies, strict=True))], self.own_columns()[across]
            if plan.layout.swap_ab:  # The instruction's layout is then a fragment's.
                yield addend(values, column, down, lane * 16)
                continue
            for index, value in enumerate(values):
                line, row = column % plan.part_width % 16 + lane % 4 * 2 + index % 2, lane // 4
                byte = (line % 8 * 4 + row // 2) * 16 + (line // 8 * 2 + row % 2) * 4
                yield addend([value], column, 2 * down + index // 2, byte)
