"""One stage's products with weights that are decoded in registers, by wgmma or by m16n8k16.

Both leave the sums in the same registers. Decoding does not overlap with either, so for few rows m16n8k16 is
quicker: it can take 8 of them, and leaves the order of k free.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from jaxlib.mlir import ir

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Pair
from pallas_gemm._backends.mosaic.ops import tma, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.plan import Plan

_QUAD = 4  # Threads that share columns.
_RUN = 32  # Elements of K. Each thread of a quad holds the scales of one run out of every four.
SPAN = _QUAD * _RUN
_HALVES = (0, 8)  # A thread's two columns of a block.


def _place_in_quad() -> Int:
    return ptx.steady_thread_in_warpgroup() % _QUAD


def held_scales(plan: Plan) -> list[tuple[int, int]]:
    """The scales that a quad's first thread holds of a block in a step, each as (column, first k)."""
    format = plan.problem.w_format
    depths = range(0, plan.depth, format.block_k) if format else ()
    return [(half, k) for k in depths if k % SPAN < _RUN for half in _HALVES]


def scale_places(plan: Plan) -> list[tuple[Int, Int]]:
    """This thread's own, each as (column, scale within the step)."""
    assert plan.problem.w_format is not None
    block_k = plan.problem.w_format.block_k
    return [(wgmma.own_line() + half, (_place_in_quad() * _RUN + k) // block_k) for half, k in held_scales(plan)]


@dataclasses.dataclass(frozen=True)
class DecodedProducts:
    """Exists only while a kernel is lowered."""

    plan: Plan
    decoder: Decoder
    rows: int
    w: Int  # The address of this consumer's weights in the slot.
    x: Int
    multipliers: Sequence[dict[tuple[int, int], Int]]  # For each block, by `held_scales`.

    def _decode(self, pair: Pair, multiplier: Int | None) -> ir.Value:
        return self.decoder.decode(pair, multiplier, ptx.type_name(self.plan.x_dtype)).value

    def _own_multiplier(self, block: int, half: int, k: int) -> Int | None:
        """For `k` in the first run of four."""
        format = self.plan.problem.w_format
        return self.multipliers[block][half, k - k % format.block_k] if format else None

    def _w_address(self, row: Int, byte: Int, rows_on: int, bytes_on: int) -> Int:
        """Written so that all a step's addresses follow from one register."""
        first = self.w + tma.swizzled(row, byte, self.plan.w_row_bytes)
        return (first ^ bytes_on // 16 * 16) + (rows_on * self.plan.w_row_bytes + bytes_on % 16)

    @property
    def _x_box_bytes(self) -> int:
        return self.plan.config.tile_m * tma.ROW_BYTES

    def by_wgmma(self, accumulate: Int) -> None:
        """Products start two at a time, and run while the next two are decoded."""
        plan, kind = self.plan, ptx.type_name(self.plan.x_dtype)
        sums, together = wgmma.Accumulators.of(plan).first_rows(self.rows), 2 // plan.blocks

        def fetch(k: int) -> list[list[list[tuple[Pair, Int | None]]]]:
            return [self._fetch_run(block, k) for block in range(plan.blocks)]

        run = fetch(0)
        for k in range(0, plan.depth, 16 * together):
            parts, following = slice(k % _RUN // 16, k % _RUN // 16 + together), k + 16 * together
            left = [[[self._decode(*each) for each in part] for part in block[parts]] for block in run]
            if following % _RUN == 0 and following < plan.depth:
                run = fetch(following)
            box, byte = divmod(2 * k, tma.ROW_BYTES)
            right = ptx.matrix_start(self.x) + (box * self._x_box_bytes + byte) // 16
            ptx.wgmma_mma_async(sums, (kind, kind), left, right, accumulate=Int.of(1) if k else accumulate)
            ptx.wgmma_wait_group(1)  # Frees the registers of the two before.

    def _fetch_run(self, block: int, k: int) -> list[list[tuple[Pair, Int | None]]]:
        """What goes into the four registers of each of a run's two instructions."""
        format, holder = self.plan.problem.w_format, k // _RUN % _QUAD
        share = functools.cache(
            lambda own: ptx.shfl_from_quad(own, holder) if format and format.block_k <= _RUN else own
        )
        pairs = {half: self._pairs_in_order(block * COLUMNS, half, k) for half in _HALVES}
        return [
            [
                (pairs[half][at // 8], share(self._own_multiplier(block, half, k - holder * _RUN + at)))
                for at in (first, first + 8)
                for half in _HALVES
            ]
            for first in (0, 16)
        ]

    def _pairs_in_order(self, first_row: int, half: int, k: int) -> list[Pair]:
        """This thread's two values out of every 8 in a run, for one of its columns."""
        column, own, eights = wgmma.own_line(), _place_in_quad(), range(k, k + _RUN, 8)
        if self.plan.w_bits == 4:
            words = ptx.ld_shared_v4(self._w_address(column, Int.of(0), first_row + half, k // 2))
            return [Pair(ptx.mul_lo(ptx.prmt_byte(word, own), 0x1001)) for word in words]
        if self.plan.problem.transpose_rhs:
            addresses = [self._w_address(column, own * 2, first_row + half, at) for at in eights]
            return [Pair(ptx.ld_shared_unsigned(address, 16)) for address in addresses]

        def byte(at: int, second: int) -> Int:
            return ptx.ld_shared_unsigned(self._w_address(own * 2 + second, column, first_row + at, half), 8)

        return [Pair(byte(at, 0) + byte(at, 1) * 256) for at in eights]

    def by_mma(self, start: int) -> None:
        """One span. Each thread of a quad takes a whole run, in the order cheapest to decode, and x follows it."""
        plan, kind = self.plan, ptx.type_name(self.plan.x_dtype)
        sums = wgmma.Accumulators.of(plan).first_rows(self.rows)
        runs = [[self._own_run(block * COLUMNS + half, start) for half in _HALVES] for block in range(plan.blocks)]
        for eight, k in enumerate(range(start, start + _RUN, 8)):
            rights = [self._own_x(top, k) for top in range(0, self.rows, 8)]
            for part, (block, run) in itertools.product((0, 2), enumerate(runs)):
                left = [
                    self._decode(pairs[4 * eight + at], self._own_multiplier(block, half, k))
                    for at in (part, part + 1)
                    for half, pairs in zip(_HALVES, run, strict=True)
                ]
                for group, right in enumerate(rights):
                    ptx.mma_sync(sums[block][4 * group : 4 * group + 4], kind, left, right[part : part + 2])

    def _own_run(self, rows_on: int, k: int) -> list[Pair]:
        """Four pairs for every 8 values: neighbours if they are bytes, and otherwise values 4 apart."""
        run_bytes = _RUN * self.plan.w_bits // 8
        words = [
            word
            for byte in range(0, run_bytes, 16)
            for word in ptx.ld_shared_v4(
                self._w_address(
                    wgmma.own_line(), _place_in_quad() * run_bytes, rows_on, k * self.plan.w_bits // 8 + byte
                )
            )
        ]
        if self.plan.w_bits == 8:
            return [Pair(word, shift) for word in words for shift in (0, 16)]
        return [Pair(bits, shift) for word in words for bits in (word, word // 256) for shift in (0, 4)]

    def _own_x(self, top: int, k: int) -> list[ir.Value]:
        """Four registers of one of 8 rows, paired as `_own_run` pairs the weights."""
        own, (box, byte) = _place_in_quad(), divmod(2 * k, tma.ROW_BYTES)
        row = ptx.steady_thread_in_warpgroup() % 32 // _QUAD
        first = self.x + own // 2 * self._x_box_bytes + tma.swizzled(row, own % 2 * (2 * _RUN))
        words = ptx.ld_shared_v4((first ^ byte) + (box * self._x_box_bytes + top * tma.ROW_BYTES))
        if self.plan.w_bits == 4:
            words = [half for at in (0, 1) for half in ptx.prmt_zip(words[at], words[at + 2])]
        return [word.value for word in words]
