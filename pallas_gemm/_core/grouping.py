"""Row groups: the public pytree, its checks, and its meaning as offsets and experts."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

SKIPPED = -1  # The expert of rows that no product is computed for.
_INT32_MAX = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """Says which expert multiplies which rows. Build one with `from_sizes` or `from_offsets`."""

    sizes: Any
    offsets: Any
    expert_ids: Any
    num_active: Any

    @classmethod
    def from_sizes(cls, sizes: Any, expert_ids: Any = None) -> Self:
        """Groups that follow one another from row 0; group `g` has `sizes[g]` rows."""
        sizes = _integers("sizes", sizes, ndim=1)
        groups = cls(sizes, None, _ids(expert_ids, len(sizes)), None)
        check_values(groups, rows=None)
        return groups

    @classmethod
    def from_offsets(cls, offsets: Any, expert_ids: Any = None, num_active: Any = None) -> Self:
        """Group `g < num_active` has the rows `offsets[g] <= m < offsets[g + 1]`."""
        offsets = _integers("offsets", offsets, ndim=1)
        if len(offsets) == 0:
            raise ValueError("offsets: got shape (0,), expected [G + 1], which is at least one entry")
        if num_active is not None:
            num_active = _integers("num_active", num_active, ndim=0)
        groups = cls(None, offsets, _ids(expert_ids, len(offsets) - 1), num_active)
        check_values(groups, rows=None)
        return groups


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SafeGroups(Groups):
    """We made their offsets, which never fall or pass the rows. That spares `resolve` its launches."""


def ids_as_int32(name: str, value: Any) -> Any:
    """Expert ids of any shape. One that int32 cannot hold stays out of range."""
    return _saturate(_integers(name, value, ndim=None))


def _integers(name: str, value: Any, ndim: int | None) -> Any:
    if not isinstance(value, jax.Array):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        if value.size == 0:
            value = value.astype(np.int32)
    if value.dtype != np.int32 and not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name}: got dtype {value.dtype}, expected integers")
    if ndim not in (None, value.ndim):
        raise ValueError(f"{name}: got shape {value.shape}, expected {'a vector' if ndim else 'a scalar'}")
    # JAX would wrap NumPy's 64-bit integers, and so turn a bad id into a good one.
    return _saturate(value) if isinstance(value, np.ndarray) else value


def _ids(expert_ids: Any, count: int) -> Any:
    if expert_ids is None:
        return None
    expert_ids = _integers("expert_ids", expert_ids, ndim=1)
    if len(expert_ids) != count:
        raise ValueError(f"expert_ids: got shape {expert_ids.shape}, expected ({count},), one id a group")
    return expert_ids


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _saturate(values: Any) -> Any:
    if values.dtype == np.int32:
        return values
    limits = jnp.iinfo(values.dtype)
    if limits.max > _INT32_MAX:
        low, high = (values.dtype.type(bound) for bound in (max(limits.min, -_INT32_MAX), _INT32_MAX))
        values = values.clip(low, high)
    return values.astype(np.int32)


def as_groups(groups: Any, experts: int) -> Groups:
    if isinstance(groups, Groups):
        return groups
    sizes = _integers("groups", groups, ndim=1)
    if len(sizes) != experts:
        raise ValueError(f"groups: got shape {sizes.shape}, expected ({experts},), one size for each expert of w")
    return Groups(sizes, None, None, None)


def group_count(groups: Groups) -> int:
    return len(groups.sizes) if groups.offsets is None else len(groups.offsets) - 1


def as_int32(groups: Groups) -> Groups:
    return jax.tree.map(_saturate, groups)


def has_traced_bounds(groups: Groups) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in (groups.sizes, groups.offsets, groups.num_active))


def check_values(groups: Groups, rows: int | None) -> None:
    """Raises on bad concrete values. `check_traced` is for the others."""
    if has_traced_bounds(groups):
        return
    if groups.offsets is None:
        sizes = np.asarray(groups.sizes).tolist()
        if min(sizes, default=0) < 0:
            bad = np.argmax(np.less(sizes, 0))
            raise ValueError(f"groups: got sizes[{bad}] = {sizes[bad]}, expected no negative size")
        end = sum(sizes)
    else:
        count = group_count(groups)
        active = count if groups.num_active is None else int(groups.num_active)
        if not 0 <= active <= count:
            raise ValueError(f"num_active: got {active}, expected 0 to {count}, the number of groups")
        offsets = np.asarray(groups.offsets, np.int64)[: active + 1]
        if offsets[0] < 0:
            raise ValueError(f"groups: got offsets[0] = {offsets[0]}, expected no negative offset")
        if (np.diff(offsets) < 0).any():
            bad = np.argmax(np.diff(offsets) < 0) + 1
            raise ValueError(
                f"groups: got offsets[{bad}] = {offsets[bad]} after {offsets[bad - 1]},"
                " expected offsets that never fall"
            )
        end = offsets[-1] if active else 0
    if rows is not None and end > rows:
        raise ValueError(f"groups: got groups that end at row {end}, expected at most the {rows} rows of x")


def check_traced(groups: Groups, rows: int) -> None:
    """The checks of int32 groups, with any leading axes. They leave an effect, so only `checkify` may trace them."""
    offsets = _raw_offsets(groups, rows)
    starts, ends = offsets[..., :-1], offsets[..., 1:]
    count, ignored = starts.shape[-1], jnp.bool(False)
    if (active := groups.num_active) is not None:
        in_range = jnp.all((active >= 0) & (active <= count))
        checkify.check(in_range, f"num_active: expected 0 to {count}, the number of groups")
        ignored = lax.expand_dims(jnp.arange(count, dtype=jnp.int32), range(active.ndim)) >= active[..., None]
    rising = jnp.all(ignored | ((starts >= 0) & (starts <= ends)))
    checkify.check(rising, "groups: got a negative size, or offsets that are negative or fall")
    checkify.check(jnp.all(ignored | (ends <= rows)), f"groups: got sizes or offsets that pass the {rows} rows of x")


def size_cap(rows: int) -> int:
    """Sizes are cut to this, so that their sum passes the last row before it can wrap."""
    return min(max(2**30, rows + 1), _INT32_MAX)


def _raw_offsets(groups: Groups, rows: int) -> jax.Array:
    if groups.offsets is not None:
        return jnp.asarray(groups.offsets)
    ends = jnp.cumsum(jnp.minimum(groups.sizes, size_cap(rows)), axis=-1, dtype=jnp.int32)
    return jnp.pad(ends, [(0, 0)] * (ends.ndim - 1) + [(1, 0)])


def resolve(groups: Groups, rows: int, experts: int) -> tuple[jax.Array, jax.Array]:
    """Safe offsets `[G + 1]`, and each group's expert or `SKIPPED` `[G]`, from int32 groups."""
    offsets = _raw_offsets(groups, rows)
    offsets = offsets if isinstance(groups, SafeGroups) else jnp.clip(lax.cummax(offsets), 0, rows)
    index = jnp.arange(group_count(groups), dtype=jnp.int32)
    ids = index if groups.expert_ids is None else groups.expert_ids
    live = (ids >= 0) & (ids < experts)
    if groups.num_active is not None:
        live &= index < groups.num_active
    return offsets, jnp.where(live, ids, SKIPPED)


def expert_of_each_row(groups: Groups, rows: int, experts: int) -> jax.Array:
    offsets, ids = resolve(groups, rows, experts)
    # A binary search. Before jax 0.12.2, `jnp.searchsorted` fails in a `shard_map` that leaves axes automatic.
    row, segment = jnp.arange(rows, dtype=jnp.int32), jnp.zeros(rows, jnp.int32)
    for bit in reversed(range(len(offsets).bit_length())):
        further = jnp.minimum(segment + 2**bit, len(offsets))
        segment = jnp.where(offsets[further - 1] <= row, further, segment)
    return jnp.pad(ids, 1, constant_values=SKIPPED)[segment]
