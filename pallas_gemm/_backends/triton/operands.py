"""Loads tiles of `x` and `w`, and decodes them for the matrix instruction."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_gemm._backends.operands import fp8_meets_fp8, scale_of_sums
from pallas_gemm._backends.triton import decoders
from pallas_gemm._backends.triton.memory import Run, load
from pallas_gemm._backends.triton.plan import FNUZ, Plan
from pallas_gemm._core import Ref, Scalar, ceil_div, quotient
from pallas_gemm._formats import E4M3, E8M0, Format
from pallas_gemm._formats.encodings import INT4_ZERO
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
        k, tile_k = self.plan.problem.k, self.plan.config.tile_k
        if per_element > tile_k:
            return Run(quotient(step, per_element // tile_k), 1)
        size = tile_k // per_element
        return Run(step * size, size, ceil_div(k, per_element) if k % tile_k else None)

    def _side(self, ref: Ref, blocks: Scalar | Run, view: DTypeLike | None = None) -> jax.Array:
        assert self._format is not None
        sharing = self._format.block_rows
        lead = [item._replace(sharing=sharing) if isinstance(item, Run) else item for item in self.lead]
        return load(ref, *lead, blocks, view=view)

    def sum_scales(self, step: Scalar) -> jax.Array | None:
        """The factor of each row's sum in a step, unless the scales are in the tile or wait for the total."""
        if self._format is None or self._format.block_k is None or not fp8_meets_fp8(self.plan.problem):
            return None
        block = quotient(step, self._format.block_k // self.plan.config.tile_k)
        return self._side(self.refs.scales, block).astype(jnp.float32)

    def total_scales(self) -> jax.Array | None:
        """The factor of each row's sum over all of K."""
        if (ref := scale_of_sums(self.refs)) is None:
            return None
        scale = load(ref, *(0 if size == 1 else item for size, item in zip(ref.shape, self.lead, strict=False)), 0)
        return jnp.broadcast_to(scale.astype(jnp.float32), [item.size for item in self.lead if isinstance(item, Run)])

    def tile(self, step: Scalar) -> jax.Array:
        """`[rows, tile_k]` in the instruction's type."""
        format, ref, dtype = self._format, values_of(self.refs), self.plan.dtype
        per_byte = format.values_per_byte if format else 1
        in_words = (per_byte > 1 or (dtype == FNUZ and self.k_is_last)) and self.plan.problem.k % (4 * per_byte) == 0
        terms = self._along_k(step, per_byte * (4 if in_words else 1))
        index = (*self.lead, terms) if self.k_is_last else (self.lead[0], terms, self.lead[1])
        is_decoded = ref.dtype.itemsize == 1 and ref.dtype != dtype
        values = load(ref, *index, view=jnp.uint32 if in_words else jnp.uint8 if is_decoded else None)
        if dtype == FNUZ:
            values = decoders.as_fnuz(values)
        elif format is not None and not fp8_meets_fp8(self.plan.problem):
            values = self._decoded(values, format, step)
        elif is_decoded:
            values = decoders.fp8_as_float16(values, ref.dtype, self.plan.device)
        return values.astype(dtype) if self.k_is_last else values.astype(dtype).T

    def _decoded(self, codes: jax.Array, format: Format, step: Scalar) -> jax.Array:
        """Applies the zero points, and every scale but one for all of K."""
        k, tile_k, device = self.plan.problem.k, self.plan.config.tile_k, self.plan.device
        decoder = decoders.DECODERS[format.encoding.name]
        along_k = self._along_k(step, format.block_k) if format.block_k else Run(0, 1)
        blocks = decoder.widen(codes, device).astype(jnp.float32).reshape(len(codes), along_k.size, -1)
        if self.refs.zeros is not None:
            zeros = self._side(self.refs.zeros, along_k).astype(jnp.int32).astype(jnp.float32)
            blocks -= (zeros + (decoder.offset - INT4_ZERO))[:, :, None]
        elif decoder.offset:
            blocks -= decoder.offset
        for factor in self._factors(format, along_k, decoder.unit) if format.block_k else ():
            blocks *= factor[:, :, None]
        values = blocks.reshape(len(codes), tile_k)
        if format.block_k is None and decoder.offset and k % tile_k:  # Past the end of K, a code of 0 is no zero.
            values = jnp.where(lax.broadcasted_iota(jnp.int32, (1, tile_k), 1) < k - step * tile_k, values, 0)
        is_exact = format.scale_dtype == E8M0 or format.block_k is None
        if is_exact and self.plan.dtype == jnp.bfloat16 and device.arch in ("gfx90a", "gfx942"):
            return decoders.cut_to_bfloat16(values)
        return values

    def _factors(self, format: Format, along_k: Run, unit: float) -> list[jax.Array]:
        """Their product is each block's scale times `unit`."""
        scales = self._side(self.refs.scales, along_k, view=format.scale_dtype and jnp.uint8)
        if format.scale_dtype == E8M0:
            # Two factors, because 2^-127 is subnormal and `unit` times 2^127 is not finite.
            exponent = scales.astype(jnp.int32)
            power = lax.bitcast_convert_type(jnp.maximum(exponent, 1) << 23, jnp.float32)
            return [jnp.where(exponent == 0, unit / 2, jnp.where(exponent == 255, jnp.nan, unit)), power]
        if format.scale_dtype == E4M3:
            scales = decoders.fp8_as_float16(scales, E4M3, self.plan.device)
        return [scales.astype(jnp.float32) * unit]
