"""From a router's logits to each token's experts and their weights."""

import jax
import jax.numpy as jnp
from jax import lax

_SCORINGS = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}
_BEST_OF_A_GROUP = 2  # DeepSeek-V3 ranks a group by the sum of so many of its experts.
_TINY = 1e-20  # Sigmoids may all be zero.


def scores(logits: jax.Array, scoring: str) -> jax.Array:
    return _SCORINGS[scoring](logits)


def normalized(weights: jax.Array) -> jax.Array:
    return weights / (weights.sum(axis=-1, keepdims=True) + _TINY)


def check(experts: int, top_k: int, scoring: str, groups: int, top_groups: int) -> None:
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k: got {top_k}, expected 1 to num_experts = {experts}")
    if scoring not in _SCORINGS:
        raise ValueError(f"scoring: got {scoring!r}, expected {' or '.join(map(repr, _SCORINGS))}")
    if groups < 1 or experts % groups:
        raise ValueError(f"num_groups: got {groups}, expected a divisor of num_experts = {experts}")
    if not top_k / (experts // groups) <= top_groups <= groups:
        raise ValueError(
            f"top_groups: got {top_groups}, expected at most num_groups = {groups}, and enough groups of"
            f" {experts // groups} experts for top_k = {top_k}"
        )


def within_best_groups(ranks: jax.Array, groups: int, top_groups: int) -> jax.Array:
    """Puts the experts of all other groups last."""
    grouped = ranks.reshape(*ranks.shape[:-1], groups, ranks.shape[-1] // groups)
    merits = lax.top_k(grouped, min(_BEST_OF_A_GROUP, grouped.shape[-1]))[0].sum(axis=-1)
    is_kept = jax.nn.one_hot(lax.top_k(merits, top_groups)[1], groups, dtype=bool).any(axis=-2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ranks.shape)
