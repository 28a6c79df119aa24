"""Splits the rows of a weight gradient among more CTAs, by making more experts of them.

The live rows, taken expert by expert, are cut into equal shares. From a cut to the end of that expert's rows or of the
share, the rows go to an extra expert. So no tile is longer than a share, however uneven the groups are.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core.grouping import SKIPPED, Groups, resolve
from pallas_gemm._core.schedule import ceil_div, round_up
from pallas_gemm._core.spans import interval_of
from pallas_gemm._core.weight_gradient import BLOCK_ROWS, WeightGradient


class RowSplits(NamedTuple):
    groups: Groups  # Those of `WeightGradient.split`.
    owners: jax.Array  # The expert whose rows each extra one has, or `SKIPPED`.

    @classmethod
    def of(cls, problem: WeightGradient, groups: Groups, splits: int) -> Self:
        offsets, ids = resolve(groups, problem.m, problem.experts)
        sizes = jnp.where(ids == SKIPPED, 0, jnp.diff(offsets))
        order = jnp.arange(len(ids)) if groups.expert_ids is None else jnp.argsort(ids, stable=True)
        # A row's position counts the live rows before it, in the order of the experts.
        through = jnp.cumsum(sizes[order], dtype=jnp.int32)
        position_of_end = through if groups.expert_ids is None else through[jnp.argsort(order)]
        share = round_up(jnp.maximum(ceil_div(through[-1], splits), 1), BLOCK_ROWS)
        cuts = share * jnp.arange(1, splits, dtype=jnp.int32)
        cut_group = order[interval_of(cuts, through)]
        owners = jnp.where(cuts < through[-1], ids[cut_group], SKIPPED)
        cut_rows = offsets[1:][cut_group] - jnp.maximum(position_of_end[cut_group] - cuts, 0)

        pieces = jnp.sort(jnp.concatenate([offsets, cut_rows]))
        group = interval_of(pieces[:-1], offsets[1:])
        last_cut = (position_of_end[group] - (offsets[1:][group] - pieces[:-1])) // share - 1
        last_cut, expert = jnp.minimum(last_cut, splits - 2), ids[group]
        is_extra = (last_cut >= 0) & (expert != SKIPPED) & (owners[jnp.maximum(last_cut, 0)] == expert)
        return cls(Groups(None, pieces, jnp.where(is_extra, problem.experts + last_cut, expert), None), owners)

    def total(self, sums: jax.Array) -> jax.Array:
        """Adds each extra expert's sums to its owner's, in a fixed order. An owner's extras are neighbours."""

        def add(earlier: tuple[jax.Array, jax.Array], later: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

        own, extra = jnp.split(sums, [len(sums) - len(self.owners)])
        _, running = lax.associative_scan(add, (self.owners[:, None, None], extra))
        is_owner = jnp.arange(len(own), dtype=jnp.int32)[:, None] == self.owners[None]
        last = jnp.where(is_owner, jnp.arange(len(extra), dtype=jnp.int32)[None], -1).max(axis=1)
        return own + jnp.where(last[:, None, None] >= 0, running[jnp.maximum(last, 0)], 0)
