"""The warpgroups between TMA and the tensor core: they lay out block scales, or decode weights."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import DECODERS, Pair
from pallas_gemm._backends.mosaic.decode.scales import as_float, first_element
from pallas_gemm._backends.mosaic.ops import tma, weight_scales
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ptx import Int, ptx_sm100
from pallas_gemm._backends.mosaic.sm100 import tensor_core
from pallas_gemm._backends.mosaic.sm100.plan import ATOM_BYTES, STRIP_WORDS
from pallas_gemm._backends.mosaic.sm100.shapes import ATOM_COLUMNS, LANES
from pallas_gemm._backends.mosaic.sm100.stages import Stages, lead_in
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._formats.codec import decode
from pallas_gemm._formats.qarray import QArray

_RUN_COLUMNS = 16  # Of tensor memory, in one store.
_NARROW_COLUMNS = 2  # They hold a word for each of 64 lines.


@dataclasses.dataclass(frozen=True)
class ScaleFeeder:
    """Turns strips of scales into atoms for tcgen05.cp. A narrow side's go straight to tensor memory."""

    stages: Stages
    index: Any

    def start(self) -> Any:
        return ()

    def write(self, step: Any, slot: Any, fed_slot: Any, carry: Any) -> Any:
        stages, memory = self.stages, self.stages.pipeline.memory
        w_leads = [lead_in(line) for _, line in stages.weight_runs()]
        args = stages.strips, memory, slot, fed_slot, w_leads, lead_in(stages.first_row)
        if interpreting():
            self._interpret(*args)
        else:
            native(self._emit, *args, writes=[memory.atoms, memory.fed])
        return carry

    def _interpret(self, strips: Any, memory: Any, slot: Any, fed_slot: Any, w_leads: Any, x_lead: Any) -> None:
        plan, products = self.stages.plan, self.stages.plan.products

        def atoms(ref: Any, index: Any, lead: Any) -> jax.Array:
            return ref[pl.ds(index * plan.words, plan.words), pl.ds(lead, LANES)].reshape(-1, ATOM_COLUMNS, 32).mT

        copied = [atoms(strips.w, slot * plan.w_strips + strip, lead) for strip, lead in enumerate(w_leads)]
        right = [atoms(strips.x, slot * plan.x_strips + strip, x_lead) for strip in range(plan.x_strips)]
        if products.is_narrow:
            columns = pl.ds(products.right_scale_column(0, fed_slot), plan.words * ATOM_COLUMNS)
            memory.fed[:, columns] = jnp.tile(right.pop().swapaxes(0, 1).reshape(32, -1), (LANES // 32, 1))
        count = len(products.atom_columns)
        memory.atoms[pl.ds(fed_slot * count, count)] = jnp.concatenate(copied + right).reshape(count, LANES)

    def _emit(self, _: Any, strips: Any, memory: Any, slot: Any, fed_slot: Any, w_leads: Any, x_lead: Any) -> None:
        plan, products = self.stages.plan, self.stages.plan.products
        slot, fed_slot, x_lead, *w_leads = map(Int.of, (slot, fed_slot, x_lead, *w_leads))
        thread, w_rows, x_rows = (
            ptx.steady_thread_in_warpgroup(),
            plan.w_strips * plan.words,
            plan.x_strips * plan.words,
        )
        warp, lane = thread // 32, thread % 32
        own_atoms = Int.of(memory.atoms) + fed_slot * (len(products.atom_columns) * ATOM_BYTES) + lane * 16

        def words(ref: Any, row: Int, lead: Int, count: int) -> list[Int]:
            first = Int.of(ref) + (row * STRIP_WORDS + lead + lane) * 4
            return [Int(ptx.ld_shared(first + column * 32 * 4, 32)) for column in range(count)]

        def lay_out(ref: Any, rows: int, leads: list[Int], first_atom: int) -> None:
            for turn in range(0, rows, 4):  # Each warp takes a whole atom.
                row = warp + turn
                lead = Int((row < plan.words).choose(leads[0].value, leads[-1].value))
                with mgpu.when((row < rows).value):
                    atom = words(ref, slot * rows + row, lead, ATOM_COLUMNS)
                    ptx_sm100.store_shared_words(own_atoms + (row + first_atom) * ATOM_BYTES, atom)

        lay_out(strips.w, w_rows, w_leads, 0)
        if not products.is_narrow:
            lay_out(strips.x, x_rows, [x_lead], w_rows)
            return
        for word in range(plan.words):  # Each warp stores the same words into its own quarter of the lanes.
            own = words(strips.x, slot * x_rows + word, x_lead, _NARROW_COLUMNS)
            tensor_core.store_words(memory.fed, products.right_scale_column(word, fed_slot), own)
        ptx_sm100.wait_for_stores()


@dataclasses.dataclass(frozen=True)
class WeightFeeder:
    """Decodes its half of a stage's K into tensor memory. A thread takes one line of each block of 128.

    It carries the bits of the coming step's scales, which it loads as they are stored.
    """

    stages: Stages
    index: Any

    @property
    def _depth(self) -> int:
        return self.stages.plan.tile_k // self.stages.plan.rings.feeders

    def _scales(self, w: QArray) -> tuple[int, int]:
        """How many scales a thread needs in a step, and the bytes of one aligned load of them."""
        assert self.stages.plan.problem.w_format is not None
        count, size = max(self._depth // self.stages.plan.problem.w_format.block_k, 1), w.scales.dtype.itemsize
        return count, math.gcd(count * size, w.scales.shape[2] * size, 8)

    def _first_scale(self, step: Any) -> Any:
        assert self.stages.plan.problem.w_format is not None
        k = step * self.stages.plan.tile_k + self.index * self._depth
        return lax.div(jnp.int32(k), jnp.int32(self.stages.plan.problem.w_format.block_k))

    def _load_scales(self, step: Any) -> list[list[Any]]:
        def of_block(w: Any, line: Any) -> list[Any]:
            if not isinstance(w, QArray) or interpreting():
                return []
            (count, unit), size = self._scales(w), w.scales.dtype.itemsize

            def emit(_: Any, ref: Any, *start: Any) -> list[Any]:
                expert, line, first = map(Int.of, start)
                row, words = first_element(w, expert, line + ptx.steady_thread_in_warpgroup()), []
                for along in range(0, count, unit // size):
                    # Past the end of K the weights are zeros, and take the row's last scales.
                    address = ptx.global_address(
                        ref, row + (first + along).at_most(w.scales.shape[2] - unit // size).widened()
                    )
                    words += (
                        ptx_sm100.load_global_pair(address)
                        if unit == 8
                        else [ptx.ld_global_unsigned(address, 8 * unit)]
                    )
                return [word.as_scalar() for word in words]

            start = self.stages.tile.expert, line, self._first_scale(step)
            return native(emit, w.scales, *start, results=[INT] * (count * size // min(unit, 4)))

        return [of_block(*run) for run in self.stages.weight_runs()]

    def start(self) -> Any:
        return self._load_scales(0)

    def write(self, step: Any, slot: Any, fed_slot: Any, scale_bits: Any) -> Any:
        memory, following = self.stages.pipeline.memory, self._load_scales(step + 1)
        if interpreting():
            self._interpret(step, slot, fed_slot)
        else:
            sources = [w for w, _ in self.stages.weight_runs()]
            emit = functools.partial(self._emit, sources)
            native(emit, memory.left, memory.fed, scale_bits, slot, fed_slot, self.index, writes=[memory.fed])
        return following

    def _interpret(self, step: Any, slot: Any, fed_slot: Any) -> None:
        stages, plan, memory = self.stages, self.stages.plan, self.stages.pipeline.memory
        format, stored = plan.problem.w_format, plan.w.depth // plan.rings.feeders
        lines = plan.w.matrix(memory.left[pl.ds(slot * plan.w.rows, plan.w.rows)])
        for block, (w, line) in enumerate(stages.weight_runs()):
            values = lax.dynamic_slice(lines, (block * LANES, self.index * stored), (LANES, stored))
            if format:
                start = stages.tile.expert, line, self._first_scale(step)
                scales = weight_scales.interpret_gather(w, start, (LANES, self._scales(w)[0]))
                values = decode(
                    QArray(
                        values,
                        scales,
                        format.by_row.name,
                        1 / DECODERS[format.name].remainder if format.has_global_scale else None,
                    ),
                    plan.x_dtype,
                )
            first = (fed_slot * plan.products.blocks + block) * plan.tile_k + self.index * self._depth
            memory.fed[:, pl.ds(first, self._depth)] = values.astype(plan.x_dtype)

    def _multipliers(self, w: Any, words: list[Int]) -> list[Any]:
        if not words:
            return [None]
        size, word_bytes = w.scales.dtype.itemsize, min(self._scales(w)[1], 4)
        if size == 1 and word_bytes > 1:
            words = [ptx.prmt_byte(word, Int.of(byte)) for word in words for byte in range(word_bytes)]
        decoder = DECODERS[self.stages.plan.problem.w_type]
        return [decoder.multiplier(as_float(w, bits)) for bits in words]

    def _emit(self, sources: list[Any], _: Any, left: Any, fed: Any, scale_bits: Any, *scalars: Any) -> None:
        plan, products, (slot, fed_slot, index) = self.stages.plan, self.stages.plan.products, map(Int.of, scalars)
        per_column = 4 // plan.x_dtype.itemsize
        for block, (w, bits) in enumerate(zip(sources, scale_bits, strict=True)):
            multipliers = self._multipliers(w, [*map(Int.of, bits)])
            line = ptx.steady_thread_in_warpgroup() + block * LANES
            for k in range(0, self._depth, _RUN_COLUMNS * per_column):
                of_halves = [multipliers[(k + at) * len(multipliers) // self._depth] for at in (0, 8 * per_column)]
                words = self._decode_run(Int.of(left) + slot * plan.w.bytes, line, index * self._depth + k, of_halves)
                column = (fed_slot * products.blocks + block) * products.decoded_columns
                tensor_core.store_words(fed, column + (index * self._depth + k) // per_column, words)
        ptx_sm100.wait_for_stores()

    def _decode_run(self, slot: Int, line: Int, k: Int, multipliers: list[Any]) -> list[Int]:
        """The words for 16 columns of tensor memory, in the order of k. Each half has its own multiplier."""
        plan, side = self.stages.plan, self.stages.plan.w

        def address(stored_k: Int) -> Int:
            return slot + tma.swizzled(*side.locate(line, stored_k), side.swizzle)

        if plan.w_bits == 32:
            return [Int(ptx.ld_shared(address(k + at), 32)) for at in range(_RUN_COLUMNS)]
        if not side.k_major:
            singles = [ptx.ld_shared_unsigned(address(k + at), 8) for at in range(2 * _RUN_COLUMNS)]
            pairs = [Pair(low + high * 256) for low, high in zip(singles[::2], singles[1::2], strict=True)]
        elif plan.w_bits == 8:
            words = [word for at in (0, 16) for word in ptx.ld_shared_v4(address(k + at))]
            pairs = [Pair(word, shift) for word in words for shift in (0, 16)]
        else:
            words = ptx.ld_shared_v4(address(k // 2))
            pairs = [Pair(bits, shift) for word in words for bits in (word, word // 256) for shift in (0, 4)]
        decoder, kind = DECODERS[plan.problem.w_type], ptx.type_name(plan.x_dtype)
        decoded = [decoder.decode(pair, multipliers[at // 8], kind) for at, pair in enumerate(pairs)]
        if plan.w_bits == 8:
            return decoded
        # A decoded word holds values 4 apart, so two words give their low halves, and later their high ones.
        zipped = [ptx.prmt_zip(*decoded[at : at + 2]) for at in range(0, len(decoded), 2)]
        return [zipped[at + second][high] for at in range(0, len(zipped), 2) for high in (0, 1) for second in (0, 1)]
