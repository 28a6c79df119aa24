"""8-bit and 4-bit weights, which are decoded in registers on their way to m16n8k16.

Decoding needs many warps to hide its latency. So a CTA is one warpgroup that fills its own ring, and several
CTAs share a multiprocessor. A warp takes a span of 128 bytes of each line at a time, and each thread of a quad
a run of 32 bytes, in the order cheapest to decode. The rows of x follow that order.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends import operands, refusal
from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, decoder_for
from pallas_gemm._backends.mosaic.decode.scales import block_length
from pallas_gemm._backends.mosaic.ops import cp_async, launch, mma, sync, weight_scales
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.skinny.mainloops.base import Work
from pallas_gemm._backends.mosaic.skinny.mainloops.ring import WARPS, RingMainloop, Scratch
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._backends.mosaic.types import Lowered
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Arrays, Device, Scalar

_SPAN_UNITS = 8  # Of 16 bytes.
_HALVES = (0, 8)  # A thread has these two of an instruction's 16 columns.
_MOST_ACROSS = 4  # More instructions side by side would spill registers.


def _x_unit_offset(row: Int, unit: Int, units_in_row: int) -> Int:
    """The four runs of a quad, in two neighbouring rows, fall in 8 different banks."""
    return (row * units_in_row + (unit ^ row % 2 ^ unit // 8 % 4 * 2)) * operands.ALIGNMENT_BYTES


class DecodingMainloop(RingMainloop):
    kernel_name = "pallas_gemm_skinny_decoding"
    x_unit_offset = staticmethod(_x_unit_offset)

    @staticmethod
    def accepts(plan: Plan) -> bool:
        return plan.config.method == "ring" and plan.problem.w_dtype.itemsize == 1

    @property
    def span(self) -> int:
        """Its elements of K."""
        return _SPAN_UNITS * 128 // self.plan.problem.w_bits

    @functools.cached_property
    def warps_n(self) -> int:
        """Along K they read x once between them."""
        return WARPS // min(self.plan.config.tile_k // self.span, WARPS)

    def shape_fault(self) -> str | None:
        plan, config, refuse = self.plan, self.plan.config, functools.partial(refusal, self.plan.config)
        if not config.swap:
            return refuse("swap", "True for 8-bit and 4-bit weights")
        if config.tile_k < self.span:
            return refuse("tile_k", f"at least {self.span}, which is 128 bytes of these weights")
        narrowest, widest = 16 * self.warps_n * plan.gate_parts, 16 * self.warps_n * _MOST_ACROSS
        if not narrowest <= config.tile_n <= widest:
            return refuse("tile_n", f"{narrowest} to {widest}, for this product and tile_k")
        return None

    def threads(self, device: Device) -> int:
        return 1

    def remainder(self, refs: Arrays) -> float:
        return decoder_for(refs.w[0], self.plan.x_dtype, any_order=True).remainder

    def own_columns(self) -> list[Int]:
        """A warp has a share of every part, so that it knows which array each scale comes from."""
        plan, share = self.plan, self.plan.part_width // self.warps_n
        first = ptx.steady_thread_in_warpgroup() // 32 % self.warps_n * share
        return [first + (part * plan.part_width + at) for part in range(plan.parts) for at in range(0, share, 16)]

    def own_span(self, turn: int) -> Int:
        return self.place_along_k() + turn * (WARPS // self.warps_n)

    @property
    def turns(self) -> range:
        return range(self.plan.config.tile_k // self.span * self.warps_n // WARPS)

    @property
    def places(self) -> list[tuple[int, int, int, int]]:
        """A thread needs a scale for each of these in a part: (turn, k within its run, instruction, half)."""
        blocks = range(0, self.span // 4, block_length(self.plan.problem.w_format))
        return list(itertools.product(self.turns, blocks, range(self.across // self.plan.parts), _HALVES))

    def _load_scales(self, work: Work, k: Scalar) -> list[Held[jax.Array]]:
        plan, tile = self.plan, work.tile

        def origin() -> tuple[Int, Int]:
            lane = ptx.steady_thread_in_warpgroup() % 32
            return self.own_columns()[0] + lane // 4, (self.own_span(0) * 4 + lane % 4) * (self.span // 4)

        turn_k = self.span * WARPS // self.warps_n
        places = [(16 * across + half, turn * turn_k + k) for turn, k, across, half in self.places]
        shape, is_inside = (plan.part_width, plan.config.tile_k), plan.problem.out_n % plan.out_width == 0
        return [
            weight_scales.load(w, (tile.expert, column, k), shape, origin, places, is_inside)
            for w, column in self.sources(work)
        ]

    def run(self, work: Work, scratch: Scratch) -> None:
        plan, ring = self.plan, scratch.stages

        def load_stage(index: Scalar, slot: Scalar) -> None:
            cp_async.load(self.copies_of(work, scratch, self.first_k(work, index), slot), ring.full, slot)

        def refill(index: jax.Array, slot: jax.Array) -> None:
            sync.sync_warpgroup()
            load_stage(index, slot)

        def step(
            index: jax.Array, state: tuple[jax.Array, list[Held[jax.Array]]]
        ) -> tuple[jax.Array, list[Held[jax.Array]]]:
            (slot, scales), following = state, self._load_scales(work, self.first_k(work, index + 1))
            ring.wait_until_full(slot)
            self.add_stage(work, scratch, index, slot, scales)
            if plan.steps > plan.stages:
                pl.when(index < plan.steps - plan.stages)(lambda: refill(index + plan.stages, slot))
            return ring.after(slot), following

        work.overlap.start()
        scales = self._load_scales(work, self.first_k(work, 0))
        launch.plain_loop(plan.stages, lambda index, _: load_stage(index, index), None)
        for w, column in self.sources(work) if plan.steps > 1 else ():
            weight_scales.prefetch(w, work.tile.expert, column, plan.part_width)
        ahead = work.finish.load_ahead()
        self.while_filling(work, scratch)
        work.sums.zero()
        launch.plain_loop(plan.steps, step, (jnp.int32(0), scales))
        self.finish(work, scratch, ahead)

    def while_filling(self, work: Work, scratch: Scratch) -> None:
        """Work that the first loads hide."""

    def add_stage(
        self, work: Work, scratch: Scratch, index: jax.Array, slot: jax.Array, scales: list[Held[jax.Array]]
    ) -> None:
        add = functools.partial(self._add, work, scratch, slot, scales)
        weight_scales.with_quickest_decoder(work.refs.w[0], self.plan.x_dtype, scales, add)

    def _add(
        self, work: Work, scratch: Scratch, slot: jax.Array, scales: list[Held[jax.Array]], decoder: Decoder
    ) -> None:
        plan, weights = self.plan, [w for w, _ in self.sources(work)]

        def emit(_: Lowering, held: list[Held[Lowered]], *places: Lowered) -> None:
            mma.multiply(self._decoded_slices(work, decoder, held, *map(Int.of, places)), plan.x_dtype)

        def factors() -> tuple[jax.Array, jax.Array]:
            parts = [
                weight_scales.decoded(
                    w, scratch.w[slot * plan.parts + part], scales[part], plan.x_dtype, any_order=True
                )
                for part, w in enumerate(weights)
            ]
            return self.in_mma_tiles(parts), scratch.x[slot]

        work.sums.add_product(lambda: native(emit, scales, scratch.w, scratch.x, slot), factors)

    def _decoded_slices(
        self, work: Work, decoder: Decoder, held: Sequence[Held[Lowered]], w: Int, x: Int, slot: Int
    ) -> Iterator[mma.Slice]:
        plan, bits, lane = self.plan, self.plan.problem.w_bits, ptx.steady_thread_in_warpgroup() % 32
        w_units, x_units, eights = plan.config.tile_k * bits // 128, plan.config.tile_k // 8, 16 // bits
        w, x = w + slot * (plan.config.tile_n * w_units * 16), x + slot * (plan.x_rows * x_units * 16)
        length, in_part, columns = block_length(plan.problem.w_format), self.across // plan.parts, self.own_columns()

        @functools.cache
        def factors(turn: int, k: int, across: int, half: int) -> tuple[Int, ...]:
            part, across = divmod(across, in_part)
            source = work.refs.w[part % len(work.refs.w)]
            return weight_scales.factors(source, decoder, held[part], self.places.index((turn, k, across, half)))

        for turn, unit in itertools.product(self.turns, (0, 1)):
            run = self.own_span(turn) * 4 + lane % 4
            first = (w + cp_async.unit_offset(columns[0] + lane // 4, run * 2, w_units)) ^ 16 * unit
            lines = [across // in_part * plan.part_width + across % in_part * 16 for across in range(self.across)]
            words = [[ptx.ld_shared_v4(first + (line + half) * w_units * 16) for half in _HALVES] for line in lines]
            rows = [(lane // 4 + top).at_most(plan.x_rows - 1) for top in range(0, plan.tile_m, 8)]
            of_x = [x + _x_unit_offset(row, run * (2 * eights), x_units) for row in rows]
            for eight in range(eights):
                at = unit * eights + eight
                xs = [decoder.pairing.paired_alike(ptx.ld_shared_v4(each ^ 16 * at)) for each in of_x]
                for pair, across in itertools.product((0, 2), range(self.across)):
                    own = [words[across][side][eight * bits // 4 :][: bits // 4] for side in (0, 1)]
                    pairs = [[each for word in side for each in decoder.pairing.pairs_in(word)] for side in own]
                    weights = [
                        decoder.decode(pairs[side][index], factors(turn, 8 * at // length * length, across, half)).value
                        for index in (pair, pair + 1)
                        for side, half in enumerate(_HALVES)
                    ]
                    yield mma.Slice(
                        self.accumulators(work.sums, pair // 2, across), weights, [each[pair : pair + 2] for each in xs]
                    )
