"""Runs a grouped operation on one device's share of the experts. The rows come to the experts, which never move."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core import Groups, grouping
from pallas_gemm._primitives.folding import over_leading_axes
from pallas_gemm._primitives.splits import EXPERT, Split


def with_rows_of_peers[T](arrays: T, split: Split) -> T:
    """Adds a leading axis, with an entry for each device along the mesh axes that cut both rows and experts."""
    leaves, tree = jax.tree.flatten(arrays)
    pairs = zip(leaves, map(split.travels, split.inputs), strict=True)
    led = [lax.all_gather(leaf, split.shared) if travels else leaf[None] for leaf, travels in pairs]
    return jax.tree.unflatten(tree, led)


def own_groups(groups: Groups, rank: int, experts: int, split: Split) -> Groups:
    """The groups as a device with `experts` of its own sees them. The ids of the others fall out of range."""
    if (ids := groups.expert_ids) is None:
        count = groups.sizes.shape[-1] if groups.offsets is None else groups.offsets.shape[-1] - 1
        ids = lax.broadcasted_iota(jnp.int32, (*[1] * rank, count), rank)
    return dataclasses.replace(groups, expert_ids=ids - split.index(EXPERT) * experts)


def own_rows(groups: Groups, rank: int, m: int, experts: int, split: Split) -> jax.Array:
    """`[*lead, m, 1]`: the rows that this device answers for. The first one takes those that have no expert."""

    def owners(groups: Groups) -> jax.Array:
        return jnp.maximum(grouping.expert_of_each_row(groups, m, experts * split.shards(EXPERT)), 0) // experts

    return (over_leading_axes(owners, rank, groups) == split.index(EXPERT))[..., None]


def from_owners(result: jax.Array, owned: jax.Array, split: Split) -> jax.Array:
    """Gives each device its rows as their owners computed them. It undoes `with_rows_of_peers`."""
    # Only one term of each sum counts, so nothing is rounded.
    terms = result.view(jnp.uint8) if result.dtype.itemsize == 1 else result
    terms = jnp.where(owned, terms, jnp.zeros((), terms.dtype))
    if split.shared:
        terms = lax.psum_scatter(terms, split.shared)
    return split.total(terms, [EXPERT]).view(result.dtype)
