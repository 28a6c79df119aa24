"""Loads tiles of `x` and `w`, and decodes them for the matrix instruction."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.triton.memory import Run, load
from pallas_gemm._backends.triton.plan import FNUZ, Plan, fp8_meets_fp8, has_standard_fp8
from pallas_gemm._formats import E4M3, E8M0, Format
from pallas_gemm._qarray import format_of, values_of
from pallas_gemm._schedule import ceil_div, quotient

_E2M1_UNIT = 2.0**14  # What e2m1's bits lose when they are read as the top of a float16.


def as_fnuz(codes: jax.Array) -> jax.Array:
    """Half of each e4m3fn number, in the FP8 of gfx942. There 0x80 is NaN, not -0, and 0x7F is a number."""
    codes = jnp.where(codes == 0x80, 0, codes)
    return lax.bitcast_convert_type(jnp.where((codes & 0x7F) == 0x7F, 0x80, codes), FNUZ)


def fp8_as_float16(codes: jax.Array, dtype: np.dtype, *, by_instruction: bool) -> jax.Array:
    if by_instruction:
        return lax.bitcast_convert_type(codes, dtype).astype(jnp.float16)
    codes = codes.astype(jnp.uint16)
    if dtype != E4M3:
        return lax.bitcast_convert_type(codes << 8, jnp.float16)
    values = lax.bitcast_convert_type(((codes + (codes & 0x80)) << 7), jnp.float16) * 2.0**8
    return jnp.where((codes & 0x7F) == 0x7F, jnp.nan, values)


def _e2m1_as_float16(packed: jax.Array) -> jax.Array:
    """Each number over `_E2M1_UNIT`, with the last axis twice as long."""
    packed = packed.astype(jnp.uint16)
    low = ((packed & 0x07) << 9) | ((packed & 0x08) << 12)
    high = ((packed & 0x70) << 5) | ((packed & 0x80) << 8)
    return lax.bitcast_convert_type(jnp.stack([low, high], axis=-1).reshape(len(packed), -1), jnp.float16)


@dataclasses.dataclass(frozen=True)
class Strip:
    """Some rows of `x`, or columns of `w`, along all of K."""

    plan: Plan
    refs: Any  # A ref, or a QArray of them.
    lead: tuple[Any, Any]  # The index before K: a run of rows and a plane, or an expert and a run of columns.
    k_is_last: bool = True

    @property
    def _format(self) -> Format | None:
        return format_of(self.refs)

    @property
    def _rows(self) -> Run:
        return next(item for item in self.lead if isinstance(item, Run))

    def _along_k(self, step: Any, per_element: int) -> Run:
        """A step's elements, of an array that has one for every `per_element` terms."""
        k, tile_k = self.plan.problem.k, self.plan.config.tile_k
        if per_element > tile_k:
            return Run(quotient(step, per_element // tile_k), 1)
        size = tile_k // per_element
        return Run(step * size, size, ceil_div(k, per_element) if k % tile_k else None)

    def _scales(self, blocks: Any) -> jax.Array:
        assert self._format is not None
        sharing = self._format.block_rows
        lead = [item._replace(sharing=sharing) if isinstance(item, Run) else item for item in self.lead]
        return load(self.refs.scales, *lead, blocks, as_bytes=True)

    def sum_scales(self, step: Any) -> jax.Array | None:
        """The factor of each row's sum in a step, unless the scales are already in the tile."""
        if self._format is None or not fp8_meets_fp8(self.plan.problem):
            return None
        return self._scales(quotient(step, self._format.block_k // self.plan.config.tile_k)).astype(jnp.float32)

    def tile(self, step: Any) -> jax.Array:
        """`[rows, tile_k]` in the instruction's type."""
        format, ref, dtype = self._format, values_of(self.refs), self.plan.dtype
        terms = self._along_k(step, format.values_per_byte if format else 1)
        index = (*self.lead, terms) if self.k_is_last else (self.lead[0], terms, self.lead[1])
        values = load(ref, *index, as_bytes=ref.dtype != dtype)
        if dtype == FNUZ:
            values = as_fnuz(values)
        elif format is not None and format.bits == 4:
            values = _e2m1_as_float16(values)
        elif values.dtype == jnp.uint8:
            values = self._widened(values, ref.dtype)
        if format is not None and not fp8_meets_fp8(self.plan.problem):
            values = self._scaled(values, format, step)
        return values.astype(dtype) if self.k_is_last else values.astype(dtype).T

    def _widened(self, codes: jax.Array, dtype: np.dtype) -> jax.Array:
        return fp8_as_float16(codes, dtype, by_instruction=has_standard_fp8(self.plan.device))

    def _scaled(self, values: jax.Array, format: Format, step: Any) -> jax.Array:
        scales = self._scales(self._along_k(step, format.block_k))
        unit = _E2M1_UNIT if format.bits == 4 else 1.0
        if format.scale_dtype == E8M0:
            # Two factors, because 2^-127 is subnormal and `unit` times 2^127 is not finite.
            exponent = scales.astype(jnp.int32)
            power = lax.bitcast_convert_type(jnp.maximum(exponent, 1) << 23, jnp.float32)
            factors = [jnp.where(exponent == 0, unit / 2, jnp.where(exponent == 255, jnp.nan, unit)), power]
        elif format.scale_dtype == E4M3:
            factors = [self._widened(scales, E4M3).astype(jnp.float32) * unit, self._global_scale()]
        else:
            factors = [scales.astype(jnp.float32)]
        blocks = values.astype(jnp.float32).reshape(*scales.shape, -1)
        for factor in factors:
            blocks *= factor[:, :, None]
        return blocks.reshape(values.shape)

    def _global_scale(self) -> jax.Array:
        ref = self.refs.global_scale
        scale = load(ref, *(0 if size == 1 else item for size, item in zip(ref.shape, self.lead, strict=False)), 0)
        return jnp.broadcast_to(scale, (self._rows.size,))[:, None]
