"""Decodes a stage of quantized `[K, N]` weights into TMEM, where a thread needs two values of k for its one column.

Two neighbouring threads decode both their columns, one at an even k and one at the odd k after it, and trade halves.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Factors
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.scales_across import ScalesAcross
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, Slot
from pallas_gemm._backends.mosaic.ops.tcgen05.decode import Decode
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered
from pallas_gemm._core import Scalar

_HOLDERS = 16  # So many neighbouring threads are in one block, and each holds the scales of one k in so many.


def _own_scales() -> tuple[Int, Int]:
    thread = ptx.steady_thread_in_warpgroup()
    return thread % _HOLDERS, thread


class DecodeAcross(Decode):
    def load_scales(self, w: Any, expert: Scalar, line: Scalar, step: Scalar) -> Held[jax.Array]:
        start, places = (expert, step * self.decoded.depth + self.first_k, line), range(0, self.depth, _HOLDERS)
        return ScalesAcross(w, self.decoded.dtype).load(start, (self.depth, LANES), _own_scales, places)

    def _decoder_and_factors(self, w: Any, held: Held[Lowered]) -> tuple[Decoder, list[Factors]]:
        scales = ScalesAcross(w, self.decoded.dtype)
        return scales.decoder, [scales.factors(held, place) for place in range(self.depth // _HOLDERS)]

    def _decode_run(self, decoder: Decoder | None, slot: Int, line: Int, k: Int, factors: list[Factors]) -> list[Int]:
        assert decoder is not None
        bits, is_odd, words = 8 * self.stored.lines // self.decoded.lines, line % 2, []
        selector = Int((is_odd < 1).choose(Int.of(0x5410).value, Int.of(0x3276).value))
        for at in range(0, 2 * _HOLDERS, 2):
            place = self.stored.locate(line // 2 * (bits // 4), k + is_odd + at)
            own = tuple(ptx.shfl_within(_HOLDERS, each, is_odd + at % _HOLDERS) for each in factors[at // _HOLDERS])
            pair = decoder.decode(decoder.pairing.load(slot + tma.swizzled(*place, self.stored.swizzle)), own)
            words.append(ptx.prmt(pair, Int(ptx.shfl("bfly", pair.value, 1)), selector))
        return words

    def _twin(self, w: Any, scales: Sequence[Held[jax.Array]], source: Slot) -> jax.Array:
        values = lax.dynamic_slice_in_dim(self._stored_matrix(source).T, self.first_k, self.depth)
        tiles = zip(jnp.split(values, len(scales), axis=1), scales, strict=True)
        return jnp.concatenate([ScalesAcross(w, self.decoded.dtype).decoded(*tile) for tile in tiles])
