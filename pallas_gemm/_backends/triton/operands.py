"""Loads tiles of `x` and `w`, and decodes them for the matrix instruction."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_gemm._backends.operands import fp8_meets_fp8, scale_of_sums
from pallas_gemm._backends.triton import decoders, ptx_decoders
from pallas_gemm._backends.triton.arithmetic import Stored
from pallas_gemm._backends.triton.chips import computes_in_pairs
from pallas_gemm._backends.triton.memory import Run, load
from pallas_gemm._backends.triton.plan import Plan, can_be_packed, shifts_columns
from pallas_gemm._core import Ref, Scalar, ceil_div, quotient
from pallas_gemm._formats import E4M3, E8M0, FNUZ, FORMATS, Format
from pallas_gemm._formats.encodings import FP4, INT4_ZERO
from pallas_gemm._formats.qarray import format_of, values_of


@dataclasses.dataclass(frozen=True)
class Strip:
    """Some rows of `x`, or columns of `w`, along all of K."""

    plan: Plan
    refs: Any  # A ref, or a QArray of them.
    lead: tuple[Scalar | Run, ...]  # The index before K: rows and a plane, or an expert and columns.
    k_is_last: bool = True

    @property
    def _format(self) -> Format | None:
        return format_of(self.refs)

    def _along_k(self, step: Scalar, per_element: int) -> Run:
        """A step's elements, of an array that has one for every `per_element` terms."""
        k, terms = self.plan.problem.k, self.plan.config.tile_k
        if per_element > terms:
            return Run(quotient(step, per_element // terms), 1)
        size = terms // per_element
        return Run(step * size, size, ceil_div(k, per_element) if k % terms else None)

    def _side(self, ref: Ref, blocks: Scalar | Run, view: DTypeLike | None = None) -> jax.Array:
        assert self._format is not None
        sharing = self._format.block_rows
        lead = [item._replace(sharing=sharing) if isinstance(item, Run) else item for item in self.lead]
        return load(ref, *lead, blocks, view=view)

    @property
    def size(self) -> int:
        [size] = [item.size for item in self.lead if isinstance(item, Run)]
        return size

    @property
    def _becomes_fnuz(self) -> bool:
        return self.plan.dtype == FNUZ and values_of(self.refs).dtype == E4M3

    @property
    def _becomes_e4m3(self) -> bool:
        return self.plan.widens_e2m1 and self._format == FORMATS["mxfp4"]

    @property
    def unit(self) -> int:
        """The matrix instruction gets each number divided by this."""
        return 2 if self._becomes_fnuz else 64 if self._becomes_e4m3 else 1

    @property
    def _is_packed(self) -> bool:
        return self.plan.config.packed_decode and can_be_packed(self._format, self.plan.problem, self.plan.device)

    @property
    def _scales_the_sums(self) -> bool:
        """A scale that is applied in float32 costs less on a step's sums than on its terms, if the sums are fewer."""
        format, config = self._format, self.plan.config
        if format is None or format.block_k is None:
            return False
        has_few_sums = config.tile_m * config.tile_n < self.size * config.tile_k
        are_pairs = self.refs.scales.dtype == self.plan.dtype and computes_in_pairs(self.plan.dtype, self.plan.device)
        is_wide = self._is_packed and format.encoding != FP4 and not are_pairs
        return fp8_meets_fp8(self.plan.problem) or (is_wide and has_few_sums and format.block_k >= config.tile_k)

    @property
    def _lies_in_one_block(self) -> bool:
        """Whether the columns share their scales. The rows of `x` never do."""
        assert self._format is not None
        is_shifted = shifts_columns(self.plan.problem, self.size) or len(self.plan.column_bands) > 1
        return self._format.block_rows >= self.size and not is_shifted

    def sum_scales(self, step: Scalar) -> jax.Array | None:
        """The factor of each row's sum in a step, unless the scales are in the tile or wait for the total."""
        if self._format is None or self._format.block_k is None or not self._scales_the_sums:
            return None
        block = quotient(step, self._format.block_k // self.plan.config.tile_k)
        if self._lies_in_one_block:
            expert, columns = self.lead
            assert isinstance(columns, Run)
            scale = load(self.refs.scales, expert, quotient(columns.start, self._format.block_rows), block)
            return scale.astype(jnp.float32)[None]
        return self._side(self.refs.scales, block).astype(jnp.float32)

    def total_scales(self) -> jax.Array | None:
        """The factor of each row's sum over all of K."""
        if (ref := scale_of_sums(self.refs)) is None:
            return None
        scale = load(ref, *(0 if size == 1 else item for size, item in zip(ref.shape, self.lead, strict=False)), 0)
        return jnp.broadcast_to(scale.astype(jnp.float32), [self.size])

    def stored(self, step: Scalar) -> Stored:
        if (format := self._format) is None:
            return Stored(self.tile(step))
        scales = self._scales(step)
        if self._becomes_e4m3:
            words = load(self.refs.values, *self.lead, self._along_k(step, 8), view=jnp.uint32)
            return Stored(decoders.e2m1_as_e4m3(words), scales, FORMATS["mxfp8"])
        values = load(self.refs.values, *self.lead, self._along_k(step, format.values_per_byte), view=jnp.uint8)
        return Stored(values, scales, format)

    def early_scales(self, step: Scalar) -> jax.Array | None:
        """The scales that `tile` takes, if any. They are too few bytes for Triton's own pipeline to fetch ahead."""
        is_early = self._is_packed and self._format is not None and self._format.encoding == FP4
        return self._scales(step) if is_early else None

    def _scales(self, step: Scalar) -> jax.Array:
        """`[rows, blocks]`, as bytes if the format fixes their type."""
        assert self._format is not None and self._format.block_k is not None
        blocks = self._along_k(step, self._format.block_k)
        return self._side(self.refs.scales, blocks, view=self._format.scale_dtype and jnp.uint8)

    def tile(self, step: Scalar, scales: jax.Array | None = None) -> jax.Array:
        """`[rows, terms]` in the instruction's type."""
        format, ref, dtype, device = self._format, values_of(self.refs), self.plan.dtype, self.plan.device
        if format is not None and scales is not None and not device.simulated:  # No interpreter runs PTX.
            codes = load(ref, *self.lead, self._along_k(step, 2), view=jnp.uint8)
            return ptx_decoders.scaled_e2m1(codes, ptx_decoders.scales_as_bfloat16(scales, format.scale_dtype, device))
        per_byte = format.values_per_byte if format else 1
        prefers_words = per_byte > 1 or self._is_packed or (self._becomes_fnuz and self.k_is_last)
        in_words = prefers_words and self.plan.problem.k % (4 * per_byte) == 0
        terms = self._along_k(step, per_byte * (4 if in_words else 1))
        index = (*self.lead, terms) if self.k_is_last else (self.lead[0], terms, self.lead[1])
        is_decoded = ref.dtype.itemsize == 1 and ref.dtype != dtype
        values = load(ref, *index, view=jnp.uint32 if in_words else jnp.uint8 if is_decoded else None)
        if self._becomes_fnuz:
            values = decoders.as_fnuz(values)
        elif format is not None and self._is_packed and scales is None:
            values = self._decoded_in_pairs(values, format, step)
        elif format is not None and not fp8_meets_fp8(self.plan.problem):
            values = self._decoded(values, format, step, scales)
        elif is_decoded:
            values = decoders.fp8_as_float16(values, ref.dtype, device)
        return values.astype(dtype) if self.k_is_last else values.astype(dtype).T

    def _decoded(self, codes: jax.Array, format: Format, step: Scalar, scales: jax.Array | None) -> jax.Array:
        """Applies the zero points, and every scale but one for all of K."""
        tile_k, device = self.plan.config.tile_k, self.plan.device
        decoder = decoders.DECODERS[format.encoding.name]
        along_k = self._along_k(step, format.block_k) if format.block_k else Run(0, 1)
        blocks = self._centred(decoder.widen(codes, device).astype(jnp.float32), decoder.offset, along_k)
        if format.block_k:
            for factor in self._factors(format, self._scales(step) if scales is None else scales, decoder.unit):
                blocks *= factor[:, :, None]
        values = blocks.reshape(len(codes), tile_k)
        if format.block_k is None and decoder.offset:
            values = self._cut_at_k(values, step)
        is_exact = format.scale_dtype == E8M0 or format.block_k is None
        if is_exact and self.plan.dtype == jnp.bfloat16 and device.arch in ("gfx90a", "gfx942"):
            return decoders.cut_to_bfloat16(values)
        return values

    def _decoded_in_pairs(self, words: jax.Array, format: Format, step: Scalar) -> jax.Array:
        """Like `_decoded`. The integers are exact in 16 bits, so a scale of their type rounds them only once."""
        dtype, along_k = self.plan.dtype, self._along_k(step, format.block_k) if format.block_k else Run(0, 1)
        values, offset = decoders.packed_integers(words, format.bits, dtype)
        blocks = self._centred(values, offset, along_k)
        if format.block_k and not self._scales_the_sums:
            scales = self._scales(step)
            common = dtype if scales.dtype == dtype else jnp.float32
            blocks = blocks.astype(common) * scales.astype(common)[:, :, None]
        values = blocks.reshape(self.size, -1)
        return values if format.block_k else self._cut_at_k(values, step)

    def _centred(self, values: jax.Array, offset: float, along_k: Run) -> jax.Array:
        """`[rows, blocks, terms]`, less the decoder's offset. A zero point takes the place of its `INT4_ZERO`."""
        blocks = values.reshape(self.size, along_k.size, -1)
        if self.refs.zeros is None:
            return blocks - offset if offset else blocks
        zeros = self._side(self.refs.zeros, along_k).astype(jnp.int32).astype(jnp.float32)
        return blocks - (zeros + (offset - INT4_ZERO)).astype(values.dtype)[:, :, None]

    def _cut_at_k(self, values: jax.Array, step: Scalar) -> jax.Array:
        """Past the end of K, a code of 0 is no zero."""
        k, tile_k = self.plan.problem.k, self.plan.config.tile_k
        if k % tile_k == 0:
            return values
        return jnp.where(lax.broadcasted_iota(jnp.int32, (1, tile_k), 1) < k - step * tile_k, values, 0)

    def _factors(self, format: Format, scales: jax.Array, unit: float) -> list[jax.Array]:
        """Their product is each block's scale times `unit`."""
        if format.scale_dtype == E8M0:
            # Two factors, because 2^-127 is subnormal and `unit` times 2^127 is not finite.
            exponent = scales.astype(jnp.int32)
            power = lax.bitcast_convert_type(jnp.maximum(exponent, 1) << 23, jnp.float32)
            return [jnp.where(exponent == 0, unit / 2, jnp.where(exponent == 255, jnp.nan, unit)), power]
        if format.scale_dtype == E4M3:
            scales = decoders.fp8_as_float16(scales, E4M3, self.plan.device)
        return [scales.astype(jnp.float32) * unit]
