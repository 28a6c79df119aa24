"""Moves tokens to rows sorted by expert, and back.

A slot is one of a token's `top_k` choices. No two slots share a row, so every move and its transpose is a gather,
and nothing is ever added in an order that the device picks.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core import Groups
from pallas_gemm._core.device import current_device
from pallas_gemm._formats import qarray
from pallas_gemm._moe.steps import ONE_TO_ONE, Copy, Sort, run_step, take


class Routes(NamedTuple):
    """The number of slots stands for "none" in both directions. Each expert's rows keep the order of their slots."""

    row_of_slot: jax.Array  # [tokens, top_k]
    slot_of_row: jax.Array  # [tokens * top_k]
    offsets: jax.Array  # [experts + 1]

    @property
    def groups(self) -> Groups:
        return Groups.from_offsets(self.offsets)

    @property
    def token_of_row(self) -> jax.Array:
        return lax.div(self.slot_of_row, jnp.int32(self.row_of_slot.shape[1]))


def _backend(use_kernel: bool) -> str | None:
    return None if use_kernel else "xla"


@functools.partial(jax.jit, static_argnames=("experts", "use_kernel"))
def route(ids: jax.Array, experts: int, use_kernel: bool) -> Routes:
    return Routes(*run_step(Sort(device=current_device(), backend=_backend(use_kernel), experts=experts), (ids,)))


def _placed(rows: jax.Array, places: jax.Array) -> jax.Array:
    """A scatter. It serves as the tangent of the inverse gather, because its transpose is a gather too."""
    return jnp.zeros_like(rows).at[places].add(rows, **ONE_TO_ONE)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _spread(use_kernel: bool, tokens: jax.Array, routes: Routes) -> jax.Array:
    return run_step(Copy(device=current_device(), backend=_backend(use_kernel)), (tokens, *routes[:2]))


@_spread.defjvp
def _spread_jvp(use_kernel: bool, primals: Any, tangents: Any) -> Any:
    return _spread(use_kernel, *primals), spread_change(tangents[0], primals[1])


def spread_change(change: jax.Array, routes: Routes) -> jax.Array:
    (tokens, top_k), dtype = routes.row_of_slot.shape, change.dtype
    # Widened, so that the transpose adds a token's slots in float32.
    slots = lax.broadcast_in_dim(change.astype(jnp.float32), (tokens, top_k, change.shape[1]), (0, 2)).astype(dtype)
    return _placed(slots.reshape(tokens * top_k, -1), routes.row_of_slot.ravel())


@functools.partial(jax.jit, static_argnames="use_kernel")
def spread(tokens: Any, routes: Routes, use_kernel: bool) -> Any:
    """Copies each token, plain or quantized, to its rows. Rows of no slot hold anything."""
    if not isinstance(tokens, qarray.QArray):
        return _spread(use_kernel, tokens, routes)
    return jax.tree.map(lambda leaf: _spread(use_kernel and leaf is tokens.values, leaf, routes), tokens)


@jax.custom_jvp
def by_slot(rows: jax.Array, routes: Routes) -> jax.Array:
    """`[tokens, top_k, width]`, with zeros for slots that have no row."""
    places = routes.row_of_slot
    return jnp.where(places[..., None] < places.size, take(rows, places), jnp.zeros((), rows.dtype))


@by_slot.defjvp
def _by_slot_jvp(primals: Any, tangents: Any) -> Any:
    return by_slot(*primals), by_slot_change(tangents[0], primals[1])


def by_slot_change(change: jax.Array, routes: Routes) -> jax.Array:
    return _placed(change, routes.slot_of_row).reshape(*routes.row_of_slot.shape, change.shape[1])


def weight_of_row(weights: jax.Array, routes: Routes) -> jax.Array:
    """Float32 `[rows, 1]`, with 0 for rows of no slot."""
    return weights.astype(jnp.float32).reshape(-1, 1).at[routes.slot_of_row].get(fill_value=0, **ONE_TO_ONE)


def weight_change(change: jax.Array, routes: Routes) -> jax.Array:
    return _placed(change.astype(jnp.float32).reshape(-1, 1), routes.row_of_slot.ravel())


@functools.partial(jax.jit, static_argnames="dtype")
def weighted_sum(rows: jax.Array, weights: jax.Array, routes: Routes, dtype: Any) -> jax.Array:
    weights = jnp.where(routes.row_of_slot < weights.size, weights.astype(jnp.float32), 0)
    return (by_slot(rows, routes).astype(jnp.float32) * weights[..., None]).sum(axis=1).astype(dtype)
