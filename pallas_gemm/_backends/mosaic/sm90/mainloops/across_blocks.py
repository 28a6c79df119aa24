"""16-bit rows times quantized `[K, N]` weights, as `dx` meets them. movmatrix transposes what is decoded."""

import functools
from typing import Any

import jax

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Factors
from pallas_gemm._backends.mosaic.decode.pairings import Pair
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.scales_across import ScalesAcross
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Work
from pallas_gemm._backends.mosaic.sm90.mainloops.decoded_operands import DecodedOperands
from pallas_gemm._backends.mosaic.sm90.mainloops.decoding import DecodingMainloop
from pallas_gemm._backends.mosaic.types import Lowered, Register
from pallas_gemm._core import Problem, Scalar

# A stage is as deep as an MMA tile is wide, and a warp holds a scale for each k of a run.
_RUNS = range(0, COLUMNS, 32)


def _own_scales() -> tuple[Int, Int]:
    """A quad decodes one k of every 8, and its threads hold the scales of a run's four. A warp has one block."""
    thread = ptx.steady_thread_in_warpgroup()
    return thread % 32 // 4 + thread % 4 * 8, thread // 32 * 16


class _TransposedOperands(DecodedOperands):
    def _fetch_run(self, tile: int, k: int) -> list[list[tuple[Pair, Factors]]]:
        bits, row_bytes = self.mainloop.problem.w_bits, self.mainloop.w_row_bytes
        thread = ptx.steady_thread_in_warpgroup()

        @functools.cache
        def factors(at: int) -> Factors:
            return tuple(ptx.shfl_within(4, own, at // 8) for own in self.factors[tile][k, 0])

        def pair(at: int, half: int) -> Pair:
            byte = (thread // 32 * 16 + half + thread % 4 * 2) * bits // 8
            own = self.w + tma.swizzled(thread % 32 // 4, byte, row_bytes)
            return self.decoder.pairing.load(own + (tile * COLUMNS + k + at) * row_bytes)

        return [[(pair(at, half), factors(at)) for at in (first, first + 8) for half in (0, 8)] for first in (0, 16)]

    def _decode(self, pair: Pair, factors: Factors) -> Register:
        return ptx.movmatrix(super()._decode(pair, factors))


class AcrossBlocksMainloop(DecodingMainloop):
    _operands = _TransposedOperands

    @staticmethod
    def accepts(problem: Problem) -> bool:
        return problem.sums_across_blocks

    @property
    def w_row_bytes(self) -> int:
        return COLUMNS * self.problem.w_bits // 8

    def _decoder(self, w: Any) -> Decoder:
        return ScalesAcross(w, self.x_dtype).decoder

    def _factors(self, w: Any, decoder: Decoder, held: Held[Lowered]) -> dict[tuple[int, int], Factors]:
        return {(k, 0): ScalesAcross(w, self.x_dtype).factors(held, at) for at, k in enumerate(_RUNS)}

    def _decoded(self, w: Any, values: jax.Array, held: Held[jax.Array]) -> jax.Array:
        return ScalesAcross(w, self.x_dtype).decoded(values, held)

    def _load_scales(self, work: Work, step: Scalar) -> list[Held[jax.Array]]:
        scales, tile = ScalesAcross(work.refs.w[0], self.x_dtype), work.tile
        k = tile.step(step) * self.depth
        starts = [(tile.expert, k, tile.column + at * COLUMNS) for at in range(self.mma_tiles)]
        return [scales.load(start, (self.depth, COLUMNS), _own_scales, _RUNS) for start in starts]
