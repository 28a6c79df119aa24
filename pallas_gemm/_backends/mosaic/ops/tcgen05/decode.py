"""Decodes a stage's weights from shared memory into TMEM, where they are operand A."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import DECODERS, Pair
from pallas_gemm._backends.mosaic.decode.scales import as_float, first_element
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, Operand, Slot, own_lanes
from pallas_gemm._backends.mosaic.ops.weight_scales import Held, interpret_gather
from pallas_gemm._backends.mosaic.ptx import Int, tcgen05
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core.types import Ref, Scalar
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.codec import decode
from pallas_gemm._formats.qarray import QArray

_RUN_COLUMNS = 16  # One store fills so many.


@dataclasses.dataclass(frozen=True)
class Decode:
    """One warpgroup takes `depth` elements of a stage's K from `first_k` on, and a thread one line of each 128."""

    stored: Operand
    decoded: Operand
    w_type: str
    depth: int
    first_k: Scalar

    def _scale_loads(self, w: QArray) -> tuple[int, int]:
        """Returns how many scales a thread needs in a step, and the bytes of one aligned load of them."""
        count, size = max(self.depth // FORMATS[w.format].k_unit, 1), w.scales.dtype.itemsize
        return count, math.gcd(count * size, w.scales.shape[2] * size, 8)

    def load_scales(self, w: QArray | Ref, expert: Scalar, line: Scalar, step: Scalar) -> Held:
        """Past the end of K the weights are zeros, and take the row's last scales."""
        if not isinstance(w, QArray):
            return []
        (count, unit), size = self._scale_loads(w), w.scales.dtype.itemsize
        first = lax.div(jnp.int32(step * self.decoded.depth + self.first_k), jnp.int32(FORMATS[w.format].k_unit))
        if interpreting():
            return [interpret_gather(w, (expert, line, first), (LANES, count))]

        def emit(_: Lowering, ref: MemRef, *start: Lowered) -> list[Lowered]:
            expert, line, first = map(Int.of, start)
            row, words = first_element(w, expert, line + ptx.steady_thread_in_warpgroup()), []
            for along in range(0, count, unit // size):
                index = (first + along).at_most(w.scales.shape[2] - unit // size)
                address = ptx.global_address(ref, row + index.widened())
                words += tcgen05.ld_global_v2(address) if unit == 8 else [ptx.ld_global_unsigned(address, 8 * unit)]
            return [word.as_scalar() for word in words]

        return native(emit, w.scales, expert, line, first, results=[INT] * (count * size // min(unit, 4)))

    def store(self, weights: Sequence[QArray | Ref], scales: Sequence[Held], source: Slot, target: Slot) -> None:
        """There are weights and scales for each tile of 128 lines."""
        if interpreting():
            self._interpret(scales, source, target)
            return
        per_column = 4 // self.decoded.dtype.itemsize

        def emit(_: Lowering, scales: list[list[Lowered]], source: Slot, target: Slot, first_k: Lowered) -> None:
            slot = Int.of(source.buffer) + Int.of(source.number) * self.stored.stage.bytes
            for tile, (w, bits) in enumerate(zip(weights, scales, strict=True)):
                multipliers = self._multipliers(w, [*map(Int.of, bits)]) if isinstance(w, QArray) else [None]
                line = ptx.steady_thread_in_warpgroup() + tile * LANES
                first_column = (Int.of(target.number) * len(weights) + tile) * (self.decoded.depth // per_column)
                for at in range(0, self.depth, _RUN_COLUMNS * per_column):
                    k, halves = Int.of(first_k) + at, (at, at + _RUN_COLUMNS // 2 * per_column)
                    of_halves = [multipliers[half * len(multipliers) // self.depth] for half in halves]
                    words = self._decode_run(slot, line, k, of_halves)
                    tcgen05.st(own_lanes(target.buffer) + (first_column + k // per_column), words)
            tcgen05.wait_st()

        native(emit, scales, source, target, self.first_k, writes=[target.buffer])

    def _multipliers(self, w: QArray, words: list[Int]) -> Sequence[Int | None]:
        word_bytes = min(self._scale_loads(w)[1], 4)
        if w.scales.dtype.itemsize == 1 and word_bytes > 1:
            words = [ptx.prmt_byte(word, Int.of(byte)) for word in words for byte in range(word_bytes)]
        return [DECODERS[self.w_type].multiplier(as_float(w, bits)) for bits in words]

    def _decode_run(self, slot: Int, line: Int, k: Int, multipliers: list[Int | None]) -> list[Int]:
        """Returns the words for 16 columns of TMEM, in the order of k. Each half has its own multiplier."""
        stored, is_packed = self.stored, self.stored.depth < self.decoded.depth

        def address(stored_k: Int) -> Int:
            return slot + tma.swizzled(*stored.locate(line, stored_k), stored.swizzle)

        if stored.dtype == jnp.float32:
            return [Int(ptx.ld_shared(address(k + at), 32)) for at in range(_RUN_COLUMNS)]
        if not stored.k_major:
            singles = [ptx.ld_shared_unsigned(address(k + at), 8) for at in range(2 * _RUN_COLUMNS)]
            pairs = [Pair(low + high * 256) for low, high in zip(singles[::2], singles[1::2], strict=True)]
        elif is_packed:
            words = ptx.ld_shared_v4(address(k // 2))
            pairs = [Pair(bits, shift) for word in words for bits in (word, word // 256) for shift in (0, 4)]
        else:
            words = [word for at in (0, 16) for word in ptx.ld_shared_v4(address(k + at))]
            pairs = [Pair(word, shift) for word in words for shift in (0, 16)]
        decoder, kind = DECODERS[self.w_type], ptx.type_name(self.decoded.dtype)
        decoded = [decoder.decode(pair, multipliers[at // 8], kind) for at, pair in enumerate(pairs)]
        if not is_packed:
            return decoded
        # A decoded word holds values 4 apart, so two words give their low halves, and later their high ones.
        zipped = [ptx.prmt_zip(*decoded[at : at + 2]) for at in range(0, len(decoded), 2)]
        return [zipped[at + second][high] for at in range(0, len(zipped), 2) for high in (0, 1) for second in (0, 1)]

    def _interpret(self, scales: Sequence[Held], source: Slot, target: Slot) -> None:
        rows, packing, lines = self.stored.stage.height, self.decoded.depth // self.stored.depth, self.stored.lines
        matrix = self.stored.matrix(source.buffer[pl.ds(source.number * rows, rows)])
        values: jax.Array = lax.dynamic_slice_in_dim(matrix, self.first_k // packing, self.depth // packing, axis=1)
        if format := FORMATS.get(self.w_type):
            lacking = 1 / DECODERS[self.w_type].remainder if format.has_global_scale else None
            q = QArray(values, jnp.concatenate([held for [held] in scales]), format.by_row.name, lacking)
            values = decode(q, self.decoded.dtype)
        place = pl.ds(target.number * lines, lines), pl.ds(self.first_k, self.depth)
        target.buffer[place] = values.astype(self.decoded.dtype)
