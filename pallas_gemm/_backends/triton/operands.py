"""Loads tiles of `x` and `w`, and decodes them for the matrix instruction."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.triton import decoders
from pallas_gemm._backends.triton.memory import Run, load
from pallas_gemm._backends.triton.plan import FNUZ, Plan, fp8_meets_fp8, has_standard_fp8
from pallas_gemm._core.schedule import ceil_div, quotient
from pallas_gemm._formats import E4M3, E8M0, Format
from pallas_gemm._formats.encodings import FP4
from pallas_gemm._formats.qarray import format_of, values_of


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
        return load(self.refs.scales, *lead, blocks, view=self._format.scale_dtype and jnp.uint8)

    def sum_scales(self, step: Any) -> jax.Array | None:
        """The factor of each row's sum in a step, unless the scales are already in the tile."""
        if self._format is None or not fp8_meets_fp8(self.plan.problem):
            return None
        return self._scales(quotient(step, self._format.block_k // self.plan.config.tile_k)).astype(jnp.float32)

    def tile(self, step: Any) -> jax.Array:
        """`[rows, tile_k]` in the instruction's type."""
        format, ref, dtype = self._format, values_of(self.refs), self.plan.dtype
        is_e2m1 = format is not None and format.encoding == FP4
        in_words = is_e2m1 or (dtype == FNUZ and self.k_is_last and self.plan.problem.k % 4 == 0)
        terms = self._along_k(step, 8 if is_e2m1 else 4 if in_words else 1)
        index = (*self.lead, terms) if self.k_is_last else (self.lead[0], terms, self.lead[1])
        is_decoded = ref.dtype.itemsize == 1 and ref.dtype != dtype
        values = load(ref, *index, view=jnp.uint32 if in_words else jnp.uint8 if is_decoded else None)
        if dtype == FNUZ:
            values = decoders.as_fnuz(values)
        elif is_decoded:
            values = decoders.e2m1_as_float32(values) if is_e2m1 else self._widened(values, ref.dtype)
        if format is not None and not fp8_meets_fp8(self.plan.problem):
            values = self._scaled(values, format, step)
            if format.scale_dtype == E8M0 and dtype == jnp.bfloat16 and self.plan.device.arch in ("gfx90a", "gfx942"):
                values = decoders.cut_to_bfloat16(values)
        return values.astype(dtype) if self.k_is_last else values.astype(dtype).T

    def _widened(self, codes: jax.Array, dtype: np.dtype) -> jax.Array:
        return decoders.fp8_as_float16(codes, dtype, by_instruction=has_standard_fp8(self.plan.device))

    def _scaled(self, values: jax.Array, format: Format, step: Any) -> jax.Array:
        scales = self._scales(self._along_k(step, format.block_k))
        unit = decoders.E2M1_UNIT if format.encoding == FP4 else 1.0
        if format.scale_dtype == E8M0:
            # Two factors, because 2^-127 is subnormal and `unit` times 2^127 is not finite.
            exponent = scales.astype(jnp.int32)
            power = lax.bitcast_convert_type(jnp.maximum(exponent, 1) << 23, jnp.float32)
            factors = [jnp.where(exponent == 0, unit / 2, jnp.where(exponent == 255, jnp.nan, unit)), power]
        elif format.scale_dtype == E4M3:
            factors = [self._widened(scales, E4M3).astype(jnp.float32) * unit]
        else:
            factors = [scales.astype(jnp.float32)]
        blocks = values.astype(jnp.float32).reshape(*scales.shape, -1)
        for factor in factors:
            blocks *= factor[:, :, None]
        return blocks.reshape(values.shape)

    def total_scales(self) -> jax.Array | None:
        """The factor of each row's sum over all of K."""
        if (ref := getattr(self.refs, "global_scale", None)) is None:
            return None
        scale = load(ref, *(0 if size == 1 else item for size, item in zip(ref.shape, self.lead, strict=False)), 0)
        return jnp.broadcast_to(scale, (self._rows.size,))
