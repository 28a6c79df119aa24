"""The sort and the copy of routing as primitives, which run a kernel where there is one. They have no derivative."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._dispatch import jax_changes
from pallas_gemm._primitives.folding import leading_shape, over_leading_axes
from pallas_gemm._primitives.operation import Launcher, Operation, define
from pallas_gemm._primitives.splits import Signature

ONE_TO_ONE: dict[str, Any] = {"mode": "fill", "unique_indices": True, "wrap_negative_indices": False}


def take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return rows.at[indices].get(mode="clip", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Step(Operation):
    """Its first array is a matrix for each entry of the leading axes."""

    def in_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        raise NotImplementedError

    def in_kernel(self, kernels: ModuleType, *arrays: jax.Array) -> list[jax.Array] | None:
        """None for sizes that the kernel leaves to XLA."""
        raise NotImplementedError

    def lead(self, arrays: Sequence[jax.Array]) -> dict[str, int]:
        return {f"lead{axis}": size for axis, size in enumerate(leading_shape(arrays, arrays[0].ndim - 2))}

    def run(self, arrays: Sequence[jax.Array], launch: Launcher) -> list[jax.Array]:
        lead = tuple(self.lead(arrays).values())
        has_kernel = self.backend != "xla" and self.device.capability >= 90 and not self.device.simulated
        if has_kernel and set(lead) <= {1} and not jax_changes.why_set_aside("skinny", self.device):
            from pallas_gemm._backends.mosaic.auxiliary import routing_kernels  # Late: importing Pallas is slow.

            if results := self.in_kernel(routing_kernels, *(a.reshape(a.shape[len(lead) :]) for a in arrays)):
                return [result.reshape(*lead, *result.shape) for result in results]
        return over_leading_axes(self.in_xla, len(lead), *arrays)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sort(_Step):
    """From the ids to the fields of `Routes`."""

    experts: int

    def signature(self, arrays: Sequence[jax.Array]) -> Signature:
        lead, (*_, tokens, top_k) = self.lead(arrays), arrays[0].shape
        shapes = (tokens, top_k), (tokens * top_k,), (self.experts + 1,)
        results = [((*lead.values(), *shape), jnp.dtype(jnp.int32), (*lead,)) for shape in shapes]
        return Signature.of([(arrays[0].shape, (*lead,))], results, lead, matrices=1)

    def in_kernel(self, kernels: ModuleType, *arrays: jax.Array) -> list[jax.Array] | None:
        return kernels.sort_slots(*arrays, experts=self.experts, device=self.device)

    def in_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        [ids], slots, experts = arrays, arrays[0].size, self.experts
        # A radix sort takes one pass for each byte of its keys.
        key_dtype = jnp.uint8 if experts < 2**8 else jnp.uint16 if experts < 2**16 else jnp.int32
        keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).astype(key_dtype).ravel()
        counting = jnp.arange(slots, dtype=jnp.int32)
        keys, order = lax.sort_key_val(keys, counting)
        slot_of_row = jnp.where(keys < experts, order, slots)
        row_of_slot = jnp.full(slots, slots, jnp.int32).at[slot_of_row].set(counting, **ONE_TO_ONE)
        offsets = jnp.searchsorted(keys, jnp.arange(experts + 1, dtype=key_dtype), method="scan_unrolled")
        return [row_of_slot.reshape(ids.shape), slot_of_row, offsets.astype(jnp.int32)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Copy(_Step):
    """From the tokens, `row_of_slot` and `slot_of_row` to the rows."""

    def signature(self, arrays: Sequence[jax.Array]) -> Signature:
        lead, (tokens, row_of_slot, slot_of_row) = self.lead(arrays), arrays
        width, labels = tokens.shape[-1], (*lead, None, "width")
        inputs = [(tokens.shape, labels), (row_of_slot.shape, (*lead,)), (slot_of_row.shape, (*lead,))]
        rows = (*lead.values(), slot_of_row.shape[-1], width), tokens.dtype, labels
        return Signature.of(inputs, [rows], {**lead, "width": width}, matrices=1)

    def in_kernel(self, kernels: ModuleType, *arrays: jax.Array) -> list[jax.Array] | None:
        return kernels.copy_to_rows(*arrays, device=self.device)

    def in_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        tokens, row_of_slot, slot_of_row = arrays
        return [take(tokens, lax.div(slot_of_row, jnp.int32(row_of_slot.shape[1])))]


run_step = define("pallas_gemm_routing")
