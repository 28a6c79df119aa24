"""One stage's products with weights that are decoded in registers, by wgmma or by m16n8k16.

Both leave the sums in the same registers. Decoding does not overlap with either, so for few rows m16n8k16 is
quicker: it can take 8 of them, and leaves the order of k free.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Factors
from pallas_gemm._backends.mosaic.decode.pairings import Pair
from pallas_gemm._backends.mosaic.decode.scales import block_length
from pallas_gemm._backends.mosaic.ops import mma, tma, wgmma
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Mainloop
from pallas_gemm._backends.mosaic.types import Register

_QUAD = 4  # Threads that share columns.
_RUN = 32  # Elements of K. Each thread of a quad holds the scales of one run out of every four.
SPAN = _QUAD * _RUN
_HALVES = (0, 8)  # A thread's two columns of an MMA tile.


def _place_in_quad() -> Int:
    return ptx.steady_thread_in_warpgroup() % _QUAD


def held_scales(mainloop: Mainloop) -> list[tuple[int, int]]:
    """The scales that a quad's first thread holds of an MMA tile in a step, each as (column, first k)."""
    depths = range(0, mainloop.depth, block_length(mainloop.problem.w_format))
    return [(half, k) for k in depths if k % SPAN < _RUN for half in _HALVES]


def own_scales() -> tuple[Int, Int]:
    """The column and the k from which this thread's `held_scales` count."""
    return wgmma.own_line(), _place_in_quad() * _RUN


@dataclasses.dataclass(frozen=True)
class DecodedOperands:
    """It exists only while a kernel is lowered."""

    mainloop: Mainloop
    sums: Accumulators
    decoder: Decoder
    rows: int
    w: Int  # The address of this consumer's weights in the slot.
    x: Int
    factors: Sequence[dict[tuple[int, int], Factors]]  # For each MMA tile, by `held_scales`.

    def _decode(self, pair: Pair, factors: Factors) -> Register:
        return self.decoder.decode(pair, factors).value

    def _own_factors(self, tile: int, half: int, k: int) -> Factors:
        """For `k` in the first run of four."""
        return self.factors[tile][half, k - k % block_length(self.mainloop.problem.w_format)]

    def _w_address(self, row: Int, byte: Int, rows_on: int, bytes_on: int) -> Int:
        """Written so that all a step's addresses follow from one register."""
        first = self.w + tma.swizzled(row, byte, self.mainloop.w_row_bytes)
        return (first ^ bytes_on // 16 * 16) + (rows_on * self.mainloop.w_row_bytes + bytes_on % 16)

    @property
    def _x_box_bytes(self) -> int:
        return self.mainloop.config.tile_m * tma.ROW_BYTES

    def by_wgmma(self, accumulate: Int) -> None:
        """Products start two at a time, and run while the next two are decoded."""
        mainloop, kind = self.mainloop, ptx.type_name(self.mainloop.x_dtype)
        sums, together = (
            [self.sums.registers(tile, 0, self.rows) for tile in range(mainloop.mma_tiles)],
            2 // mainloop.mma_tiles,
        )

        def fetch(k: int) -> list[list[list[tuple[Pair, Factors]]]]:
            return [self._fetch_run(tile, k) for tile in range(mainloop.mma_tiles)]

        run = fetch(0)
        for k in range(0, mainloop.depth, 16 * together):
            parts, following = slice(k % _RUN // 16, k % _RUN // 16 + together), k + 16 * together
            left = [[[self._decode(*each) for each in part] for part in tile[parts]] for tile in run]
            if following % _RUN == 0 and following < mainloop.depth:
                run = fetch(following)
            box, byte = divmod(2 * k, tma.ROW_BYTES)
            right = ptx.matrix_start(self.x) + (box * self._x_box_bytes + byte) // 16
            ptx.wgmma_mma_async(sums, (kind, kind), left, right, accumulate=Int.of(1) if k else accumulate)
            ptx.wgmma_wait_group(1)  # Frees the registers of the two before.

    def _fetch_run(self, tile: int, k: int) -> list[list[tuple[Pair, Factors]]]:
        """What goes into the four registers of each of a run's two instructions."""
        holder, is_own = k // _RUN % _QUAD, block_length(self.mainloop.problem.w_format) >= SPAN
        shuffled = functools.cache(lambda own: ptx.shfl_within(_QUAD, own, holder))

        def share(own: Factors) -> Factors:
            return own if is_own else tuple(map(shuffled, own))

        pairs = {half: self._pairs_in_order(tile * COLUMNS, half, k) for half in _HALVES}
        return [
            [
                (pairs[half][at // 8], share(self._own_factors(tile, half, k - holder * _RUN + at)))
                for at in (first, first + 8)
                for half in _HALVES
            ]
            for first in (0, 16)
        ]

    def _pairs_in_order(self, first_row: int, half: int, k: int) -> list[Pair]:
        """This thread's two values out of every 8 in a run, for one of its columns."""
        column, own, eights = wgmma.own_line(), _place_in_quad(), range(k, k + _RUN, 8)
        if self.mainloop.problem.w_bits == 4:
            words = ptx.ld_shared_v4(self._w_address(column, Int.of(0), first_row + half, k // 2))
            return self.decoder.pairing.in_byte(words, own)
        if self.mainloop.problem.transpose_rhs:
            addresses = [self._w_address(column, own * 2, first_row + half, at) for at in eights]
            return [Pair(ptx.ld_shared_unsigned(address, 16)) for address in addresses]

        def byte(at: int, second: int) -> Int:
            return ptx.ld_shared_unsigned(self._w_address(own * 2 + second, column, first_row + at, half), 8)

        return [Pair(byte(at, 0) + byte(at, 1) * 256) for at in eights]

    def by_mma(self, start: int) -> None:
        """Takes one span. Each thread of a quad has a whole run, in the order cheapest to decode, and x follows it."""
        mma.multiply(self._slices(start), self.mainloop.x_dtype)

    def _slices(self, start: int) -> Iterator[mma.Slice]:
        runs = [
            [self._own_run(tile * COLUMNS + half, start) for half in _HALVES] for tile in range(self.mainloop.mma_tiles)
        ]
        for eight, k in enumerate(range(start, start + _RUN, 8)):
            rows = [self._own_x(top, k) for top in range(0, self.rows, 8)]
            for part, (tile, run) in itertools.product((0, 2), enumerate(runs)):
                weights = [
                    self._decode(pairs[4 * eight + at], self._own_factors(tile, half, k))
                    for at in (part, part + 1)
                    for half, pairs in zip(_HALVES, run, strict=True)
                ]
                yield mma.Slice(self.sums.registers(tile, 0, self.rows), weights, [x[part : part + 2] for x in rows])

    def _own_run(self, rows_on: int, k: int) -> list[Pair]:
        """Four pairs for every 8 values."""
        run_bytes = _RUN * self.mainloop.problem.w_bits // 8
        words = [
            word
            for byte in range(0, run_bytes, 16)
            for word in ptx.ld_shared_v4(
                self._w_address(
                    wgmma.own_line(),
                    _place_in_quad() * run_bytes,
                    rows_on,
                    k * self.mainloop.problem.w_bits // 8 + byte,
                )
            )
        ]
        return [pair for word in words for pair in self.decoder.pairing.pairs_in(word)]

    def _own_x(self, top: int, k: int) -> list[Register]:
        """Four registers of one of 8 rows, paired as `_own_run` pairs the weights."""
        own, (box, byte) = _place_in_quad(), divmod(2 * k, tma.ROW_BYTES)
        row = ptx.steady_thread_in_warpgroup() % 32 // _QUAD
        first = self.x + own // 2 * self._x_box_bytes + tma.swizzled(row, own % 2 * (2 * _RUN))
        words = ptx.ld_shared_v4((first ^ byte) + (box * self._x_box_bytes + top * tma.ROW_BYTES))
        return self.decoder.pairing.paired_alike(words)
