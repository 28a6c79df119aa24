"""Merges an operation's leading axes into the experts and the rows, which is all that a backend knows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._core import SKIPPED, Groups, grouping


def leading_shape(tree: Any, rank: int) -> tuple[int, ...]:
    return np.broadcast_shapes(*(leaf.shape[:rank] for leaf in jax.tree.leaves(tree)))


def over_leading_axes(function: Callable[..., Any], rank: int, *args: Any) -> Any:
    lead = leading_shape(args, rank)
    for _ in lead:
        function = jax.vmap(function)
    return function(*jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, lead + leaf.shape[rank:]), args))


def groups_of_shard(groups: Groups, rank: int, experts: int, m: int, shard: Any, shards: int) -> Groups:
    """The groups as they look from one of several shards of `m` rows. `shard` may follow the first leading axis."""

    def of_entry(groups: Groups, shard: jax.Array) -> Groups:
        offsets, ids = grouping.resolve(groups, m * shards, experts)
        return Groups(None, jnp.clip(offsets - shard * m, 0, m), ids, None)

    return over_leading_axes(of_entry, rank, groups, jnp.expand_dims(shard, range(shard.ndim, rank)))


@dataclasses.dataclass(frozen=True)
class Folding:
    """Along some leading axes each entry has weights of its own. Along the others, entries share them."""

    lead: tuple[int, ...]
    weights_lead: tuple[int, ...]  # It is 1 along the axes whose entries share weights.

    @property
    def _order(self) -> list[int]:
        """The leading axes, with those last along which entries share weights."""
        return sorted(range(len(self.lead)), key=lambda axis: self.weights_lead[axis] == 1)

    @property
    def own(self) -> int:
        return math.prod(self.weights_lead)

    @property
    def shared(self) -> int:
        return math.prod(size for size, weights in zip(self.lead, self.weights_lead, strict=True) if weights == 1)

    def varies(self, array: Any) -> bool:
        return math.prod(array.shape[: len(self.lead)]) != 1

    def varies_with_shared_weights(self, array: Any) -> bool:
        return any(size != 1 and weights == 1 for size, weights in zip(array.shape, self.weights_lead, strict=False))

    def entries(self, array: jax.Array) -> jax.Array:
        """Makes one leading axis of `own * shared` entries, where those that share weights are neighbours."""
        rest = array.shape[len(self.lead) :]
        array = jnp.broadcast_to(array, (*self.lead, *rest))
        return array.transpose(*self._order, *range(len(self.lead), array.ndim)).reshape(math.prod(self.lead), *rest)

    def rows(self, array: jax.Array) -> jax.Array:
        """From `[*lead, m, ...]` to `[own * shared * m, ...]`."""
        count, m, *rest = (array := self.entries(array)).shape
        return array.reshape(count * m, *rest)

    def experts(self, array: jax.Array, experts: int, broadcasts: bool) -> jax.Array:
        """From `[*lead, experts or 1, ...]` to `[own * experts, ...]`, or to `[1, ...]` if that will do."""
        count, *rest = array.shape[len(self.lead) :]
        if broadcasts and count == 1 and not self.varies(array):
            return array.reshape(1, *rest)
        return jnp.broadcast_to(array, (*self.weights_lead, experts, *rest)).reshape(self.own * experts, *rest)

    def groups(self, groups: Groups, m: int, experts: int) -> Groups:
        """The groups of all entries in a row, with a skipped group for the rows between two entries."""
        groups = jax.tree.map(self.entries, groups)
        if math.prod(self.lead) == 1:
            return jax.tree.map(lambda leaf: leaf[0], groups)
        offsets, ids = jax.vmap(functools.partial(grouping.resolve, rows=m, experts=experts))(groups)
        entry = jnp.arange(len(ids), dtype=jnp.int32)[:, None]
        ids = jnp.where(ids == SKIPPED, SKIPPED, ids + entry // self.shared * experts)
        ids = jnp.pad(ids, [(0, 0), (0, 1)], constant_values=SKIPPED)
        return Groups(None, (offsets + entry * m).ravel(), ids.ravel()[:-1], None)

    def unfolded(self, result: jax.Array, *matrix: int) -> jax.Array:
        result = result.reshape(*(self.lead[axis] for axis in self._order), *matrix)
        return result.transpose(*np.argsort(self._order), -2, -1)
