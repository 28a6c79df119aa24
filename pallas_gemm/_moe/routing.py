"""Moves tokens to rows sorted by expert, and back.

A slot is one of a token's `top_k` choices. No two slots share a row, so every move and its transpose is a gather,
and nothing is ever added in an order that the device picks.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core.grouping import Groups
from pallas_gemm._formats import qarray
from pallas_gemm._moe.kernel_choice import with_kernel


class Routes(NamedTuple):
    """The number of slots stands for "none" in both directions. Each expert's rows keep the order of their slots."""

    row_of_slot: jax.Array  # [tokens, top_k]
    slot_of_row: jax.Array  # [tokens * top_k]
    offsets: jax.Array  # [experts + 1]

    @property
    def groups(self) -> Groups:
        return Groups.from_offsets(self.offsets)


@with_kernel("sort_slots")
def _sort_slots(ids: jax.Array, *, experts: int) -> list[jax.Array]:
    slots = ids.size
    # A radix sort takes one pass for each byte of its keys.
    key_dtype = jnp.uint8 if experts < 2**8 else jnp.uint16 if experts < 2**16 else jnp.int32
    keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).astype(key_dtype).ravel()
    counting = jnp.arange(slots, dtype=jnp.int32)
    keys, order = lax.sort_key_val(keys, counting)
    slot_of_row = jnp.where(keys < experts, order, slots)
    row_of_slot = jnp.full(slots, slots, jnp.int32).at[slot_of_row].set(counting, **_ONE_TO_ONE)
    offsets = jnp.searchsorted(keys, jnp.arange(experts + 1, dtype=key_dtype), method="scan_unrolled")
    return [row_of_slot.reshape(ids.shape), slot_of_row, offsets.astype(jnp.int32)]


_ONE_TO_ONE: dict[str, Any] = {"mode": "fill", "unique_indices": True, "wrap_negative_indices": False}


@functools.partial(jax.jit, static_argnames=("experts", "use_kernel"))
def route(ids: jax.Array, experts: int, use_kernel: bool) -> Routes:
    return Routes(*_sort_slots(use_kernel, ids, experts=experts))


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return rows.at[indices].get(mode="clip", wrap_negative_indices=False)


def _placed(rows: jax.Array, places: jax.Array) -> jax.Array:
    """A scatter. It serves as the tangent of the inverse gather, because its transpose is a gather too."""
    return jnp.zeros_like(rows).at[places].add(rows, **_ONE_TO_ONE)


@with_kernel("copy_to_rows")
def _copy_to_rows(tokens: jax.Array, row_of_slot: jax.Array, slot_of_row: jax.Array) -> list[jax.Array]:
    return [_take(tokens, lax.div(slot_of_row, jnp.int32(row_of_slot.shape[1])))]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _spread(use_kernel: bool, tokens: jax.Array, routes: Routes) -> jax.Array:
    return _copy_to_rows(use_kernel, tokens, routes.row_of_slot, routes.slot_of_row)[0]


@_spread.defjvp
def _spread_jvp(use_kernel: bool, primals: Any, tangents: Any) -> Any:
    (_, routes), (change, _) = primals, tangents
    (tokens, top_k), dtype = routes.row_of_slot.shape, change.dtype
    # Widened, so that the transpose adds a token's slots in float32.
    slots = lax.broadcast_in_dim(change.astype(jnp.float32), (tokens, top_k, change.shape[1]), (0, 2)).astype(dtype)
    return _spread(use_kernel, *primals), _placed(slots.reshape(tokens * top_k, -1), routes.row_of_slot.ravel())


@functools.partial(jax.jit, static_argnames="use_kernel")
def spread(tokens: Any, routes: Routes, use_kernel: bool) -> Any:
    """Copies each token, plain or quantized, to its rows. Rows of no slot hold anything."""
    if not isinstance(tokens, qarray.QArray):
        return _spread(use_kernel, tokens, routes)
    return jax.tree.map(lambda leaf: _spread(use_kernel and leaf is tokens.values, leaf, routes), tokens)


@jax.custom_jvp
def _by_slot(rows: jax.Array, routes: Routes) -> jax.Array:
    """`[tokens, top_k, width]`, with zeros for slots that have no row."""
    places = routes.row_of_slot
    return jnp.where(places[..., None] < places.size, _take(rows, places), jnp.zeros((), rows.dtype))


@_by_slot.defjvp
def _by_slot_jvp(primals: Any, tangents: Any) -> Any:
    result = _by_slot(*primals)
    return result, _placed(tangents[0], primals[1].slot_of_row).reshape(result.shape)


@functools.partial(jax.jit, static_argnames="dtype")
@functools.partial(jax.checkpoint, static_argnums=3, prevent_cse=False)  # Or a gradient keeps a float32 copy of rows.
def weighted_sum(rows: jax.Array, weights: jax.Array, routes: Routes, dtype: Any) -> jax.Array:
    weights = jnp.where(routes.row_of_slot < weights.size, weights.astype(jnp.float32), 0)
    return (_by_slot(rows, routes).astype(jnp.float32) * weights[..., None]).sum(axis=1).astype(dtype)
