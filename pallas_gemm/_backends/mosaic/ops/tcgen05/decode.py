"""Decodes a stage's weights from shared memory into TMEM, where they are operand A."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Factors, decoder_for
from pallas_gemm._backends.mosaic.decode.pairings import Pair
from pallas_gemm._backends.mosaic.decode.scales import block_length, first_element
from pallas_gemm._backends.mosaic.ops import tma, weight_scales
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, Operand, Slot, own_lanes
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int, tcgen05
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar
from pallas_gemm._formats.qarray import QArray, format_of

_RUN_COLUMNS = 16  # One store fills so many.


@dataclasses.dataclass(frozen=True)
class Decode:
    """One warpgroup takes `depth` elements of a stage's K from `first_k` on, and a thread one line of each 128."""

    stored: Operand
    decoded: Operand
    depth: int
    first_k: Scalar

    def _count(self, w: QArray | Ref) -> int:
        """A thread needs so many entries of each side array in a step."""
        return max(self.depth // block_length(format_of(w)), 1)

    def _load_bytes(self, w: QArray | Ref, side: Ref) -> int:
        """Those of one aligned load of them."""
        return math.gcd(math.gcd(self._count(w), side.shape[2]) * side.dtype.itemsize, 8)

    def load_scales(self, w: QArray | Ref, expert: Scalar, line: Scalar, step: Scalar) -> Held[jax.Array]:
        """Past the end of K, x is zeros and the weights take the row's last scales."""
        if not isinstance(w, QArray):
            return {}
        count, sides = self._count(w), weight_scales.sides_of(w).items()
        start = (
            expert,
            line,
            lax.div(jnp.int32(step * self.decoded.depth + self.first_k), jnp.int32(block_length(format_of(w)))),
        )
        if interpreting():
            return {name: [weight_scales.interpret_gather(w, side, start, (LANES, count))] for name, side in sides}

        def emit(side: Ref, _: Lowering, ref: MemRef, *start: Lowered) -> list[Lowered]:
            (expert, line, first), unit = map(Int.of, start), self._load_bytes(w, side)
            row, words = first_element(w, expert, line + ptx.steady_thread_in_warpgroup()), []
            for along in range(0, count, unit // side.dtype.itemsize):
                index = (first + along).at_most(side.shape[2] - unit // side.dtype.itemsize)
                address = ptx.global_address(ref, row + index.widened())
                words += tcgen05.ld_global_v2(address) if unit == 8 else [ptx.ld_global_unsigned(address, 8 * unit)]
            return [word.as_scalar() for word in words]

        def load(side: Ref) -> list[jax.Array]:
            words = count * side.dtype.itemsize // min(self._load_bytes(w, side), 4)
            return native(functools.partial(emit, side), side, *start, results=[INT] * words)

        return {name: load(side) for name, side in sides}

    def store(
        self, weights: Sequence[QArray | Ref], scales: Sequence[Held[jax.Array]], source: Slot, target: Slot
    ) -> None:
        """There are weights and scales for each tile of 128 lines."""
        if interpreting():
            lines, decoded = self.decoded.lines, self._twin(weights[0], scales, source)
            place = pl.ds(target.number * lines, lines), pl.ds(self.first_k, self.depth)
            target.buffer[place] = decoded.astype(self.decoded.dtype)
            return
        per_column = 4 // self.decoded.dtype.itemsize

        def emit(_: Lowering, scales: list[Held[Lowered]], source: Slot, target: Slot, first_k: Lowered) -> None:
            slot = Int.of(source.buffer) + Int.of(source.number) * self.stored.stage.bytes
            for tile, (w, bits) in enumerate(zip(weights, scales, strict=True)):
                decoder, factors = self._decoder_and_factors(w, bits)
                line = ptx.steady_thread_in_warpgroup() + tile * LANES
                first_column = (Int.of(target.number) * len(weights) + tile) * (self.decoded.depth // per_column)
                for at in range(0, self.depth, _RUN_COLUMNS * per_column):
                    k, halves = Int.of(first_k) + at, (at, at + _RUN_COLUMNS // 2 * per_column)
                    of_halves = [factors[half * len(factors) // self.depth] for half in halves]
                    words = self._decode_run(decoder, slot, line, k, of_halves)
                    tcgen05.st(own_lanes(target.buffer) + (first_column + k // per_column), words)
            tcgen05.wait_st()

        native(emit, scales, source, target, self.first_k, writes=[target.buffer])

    def _decoder_and_factors(self, w: QArray | Ref, held: Held[Lowered]) -> tuple[Decoder | None, list[Factors]]:
        if self.stored.dtype == jnp.float32:  # They are only transposed.
            return None, [()]

        def unpacked(side: Ref, words: list[Lowered]) -> list[Int]:
            size, in_word = side.dtype.itemsize, min(self._load_bytes(w, side), 4) // side.dtype.itemsize
            if size == 1 and in_word > 1:
                return [ptx.prmt_byte(Int.of(word), Int.of(byte)) for word in words for byte in range(in_word)]
            return [Int.of(word) // 2 ** (16 * half) for word in words for half in range(in_word)]

        decoder = decoder_for(w, self.decoded.dtype)
        entries = {name: unpacked(side, held[name]) for name, side in weight_scales.sides_of(w).items()}
        return decoder, [weight_scales.factors(w, decoder, entries, place) for place in range(self._count(w))]

    def _decode_run(self, decoder: Decoder | None, slot: Int, line: Int, k: Int, factors: list[Factors]) -> list[Int]:
        """Returns the words for 16 columns of TMEM, in the order of k. Each half has its own factors."""
        stored, is_packed = self.stored, self.stored.depth < self.decoded.depth

        def address(stored_k: Int) -> Int:
            return slot + tma.swizzled(*stored.locate(line, stored_k), stored.swizzle)

        if decoder is None:
            return [Int(ptx.ld_shared(address(k + at), 32)) for at in range(_RUN_COLUMNS)]
        if not stored.k_major:
            singles = [ptx.ld_shared_unsigned(address(k + at), 8) for at in range(2 * _RUN_COLUMNS)]
            pairs = [Pair(low + high * 256) for low, high in zip(singles[::2], singles[1::2], strict=True)]
        else:
            starts = [k // 2] if is_packed else [k, k + 16]
            words = [word for start in starts for word in ptx.ld_shared_v4(address(start))]
            pairs = [pair for word in words for pair in decoder.pairing.pairs_in(word)]
        return [decoder.decode(pair, factors[at // 8]) for at, pair in enumerate(pairs)]

    def _stored_matrix(self, source: Slot) -> jax.Array:
        rows = self.stored.stage.height
        return self.stored.matrix(source.buffer[pl.ds(source.number * rows, rows)])

    def _twin(self, w: Any, scales: Sequence[Held[jax.Array]], source: Slot) -> jax.Array:
        """Returns the warpgroup's `[lines, k]`."""
        matrix, packing = self._stored_matrix(source), self.decoded.depth // self.stored.depth
        values: jax.Array = lax.dynamic_slice_in_dim(matrix, self.first_k // packing, self.depth // packing, axis=1)
        held = {name: [jnp.concatenate([each[name][0] for each in scales])] for name in scales[0]}
        return weight_scales.decoded(w, values, held, self.decoded.dtype)
