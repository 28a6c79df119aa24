"""Splits the rows of a weight gradient among more CTAs, by making more experts of them.

The live rows, taken expert by expert, are cut into equal shares. The rows that expert `e` has in share `s` go to part
`e + s`, which no other pair can have. So no tile is longer than a share, however uneven the groups are.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._core.grouping import SKIPPED, Groups, SafeGroups, resolve
from pallas_gemm._core.schedule import ceil_div, round_up
from pallas_gemm._core.spans import interval_of
from pallas_gemm._core.weight_gradient import BLOCK_ROWS, WeightGradient


def _share(live_rows: jax.Array, splits: int) -> jax.Array:
    return round_up(jnp.maximum(ceil_div(live_rows, splits), 1), BLOCK_ROWS)


def _share_of(positions: jax.Array, share: jax.Array, splits: int) -> jax.Array:
    """A row's position counts the live rows before it, in the order of the experts."""
    return jnp.minimum(lax.div(positions, share), splits - 1)


class RowSplits(NamedTuple):
    groups: Groups  # Those of `WeightGradient.split`, whose experts are the parts.
    shares: jax.Array  # Expert `e` lies in the shares from `shares[e]` to `shares[e + 1]`, both included.

    @classmethod
    def of(cls, problem: WeightGradient, groups: Groups, splits: int) -> Self:
        offsets, ids = resolve(groups, problem.m, problem.experts)
        if groups.expert_ids is not None:
            return cls._by_ids(offsets, ids, problem.experts, splits)
        # The live groups come first, so later experts start where those end.
        live = min(len(ids), problem.experts) if groups.num_active is None else jnp.sum(ids != SKIPPED, dtype=jnp.int32)
        edges = jnp.pad(offsets, (0, max(problem.experts - len(ids), 0)), mode="edge")[: problem.experts + 1]
        return cls._in_order(jnp.minimum(edges, offsets[live]), splits)

    @classmethod
    def _in_order(cls, edges: jax.Array, splits: int) -> Self:
        """Part `j` starts at the first row that is in or after some expert `e`, and in or after share `j - e`."""
        positions, share = edges - edges[0], _share(edges[-1] - edges[0], splits)
        part, expert = (jnp.arange(count, dtype=jnp.int32) for count in (len(edges) + splits - 1, len(edges)))
        cuts = jnp.clip(part[:, None] - expert[None], 0, splits) * share
        offsets = edges[0] + jnp.clip(cuts, positions[None], positions[-1]).min(axis=1)
        return cls(SafeGroups(None, offsets, None, None), _share_of(positions, share, splits))

    @classmethod
    def _by_ids(cls, offsets: jax.Array, ids: jax.Array, experts: int, splits: int) -> Self:
        sizes, order = jnp.where(ids == SKIPPED, 0, jnp.diff(offsets)), jnp.argsort(ids, stable=True)
        through = jnp.cumsum(sizes[order], dtype=jnp.int32)
        share = _share(through[-1], splits)
        cuts = jnp.minimum(share * jnp.arange(1, splits, dtype=jnp.int32), through[-1])
        ahead = offsets[1:] - through[jnp.argsort(order)]  # A group's rows lie so far past their positions.
        pieces = jnp.sort(jnp.concatenate([offsets, cuts + ahead[order[interval_of(cuts, through)]]]))
        group = interval_of(pieces[:-1], offsets[1:])
        parts = jnp.where(
            ids[group] == SKIPPED, SKIPPED, ids[group] + _share_of(pieces[:-1] - ahead[group], share, splits)
        )
        is_earlier = ids[None] < jnp.arange(experts + 1, dtype=jnp.int32)[:, None]
        starts = jnp.where(is_earlier, sizes[None], 0).sum(axis=1, dtype=jnp.int32)
        return cls(SafeGroups(None, pieces, parts, None), _share_of(starts, share, splits))

    def total(self, parts: jax.Array, dtype: np.dtype) -> jax.Array:
        """Adds up each expert's parts, in a fixed order. All but its first start at a cut between two shares."""

        def add(earlier: tuple[jax.Array, jax.Array], later: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

        first, last = self.shares[:-1], self.shares[1:]
        cuts = jnp.arange(len(parts) - len(first), dtype=jnp.int32)
        owners = interval_of(cuts, last)
        _, running = lax.associative_scan(add, (owners[:, None, None], parts[owners + cuts + 1]))
        further = jnp.where((last > first)[:, None, None], running[jnp.maximum(last - 1, 0)], 0)
        return (parts[jnp.arange(len(first), dtype=jnp.int32) + first] + further).astype(dtype)
