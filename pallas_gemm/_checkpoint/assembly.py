"""Joins, stacks and splits modules, once it is clear that they and the sharding fit together."""

import itertools
from collections.abc import Sequence

import numpy as np
from jax.sharding import NamedSharding, Sharding

from pallas_gemm._checkpoint import views
from pallas_gemm._checkpoint.fitting import Module
from pallas_gemm._checkpoint.views import View
from pallas_gemm._formats import Format
from pallas_gemm._formats.encodings import INT4_ZERO

type Leaves = dict[str, View]
type Grid = Sequence[Sequence[Module]]  # For each expert, the modules that are joined.


def joined_axis(shape: Sequence[int]) -> int:
    """The axis N of a weight `[..., N, K]` or a bias `[N]`."""
    return -2 if len(shape) >= 2 else -1


def assemble(
    modules: Grid, stacked: bool, picked: Sequence[int] | None, split: int, axis: int, sharding: Sharding | None
) -> tuple[Format | None, list[Leaves]]:
    """The format, and the leaves of each of the `split` parts along `axis`."""
    _check_joinable(modules[0], axis)
    _check_stackable(modules)
    format = modules[0][0].format
    parts = _parts(modules, stacked, picked, split, axis)
    shard = _shard_shape(sharding, parts[0]["values"].shape, format)
    if format is None or format.block_rows == 1:
        return format, parts
    rows = [module.shape[-2] for module in modules[0]]
    cuts = [*rows[:-1], *([shard[-2]] if shard[-2] != sum(rows) else [])]
    if split > 1:
        cuts.append(sum(rows) // split)
    if not any(cut % format.block_rows for cut in cuts):
        return format, parts
    return format.by_row, _parts([[each.by_row() for each in row] for row in modules], stacked, picked, split, axis)


def _parts(modules: Grid, stacked: bool, picked: Sequence[int] | None, split: int, axis: int) -> list[Leaves]:
    leaves: Leaves = {}
    for field in dict.fromkeys(field for row in modules for module in row for field in module.leaves):
        rows = [_joined([_leaf(module, field) for module in row], axis) for row in modules]
        leaves[field] = views.Stacked(rows) if stacked else views.picked(rows[0], picked) if picked else rows[0]
    if split == 1:
        return [leaves]
    if not modules[0][0].shape or leaves["values"].shape[axis] % split:
        raise ValueError(f"split: got {split}, expected a divisor of N, for values of shape {leaves['values'].shape}")
    return [{field: _part(leaf, axis, index, split) for field, leaf in leaves.items()} for index in range(split)]


def _leaf(module: Module, field: str) -> View:
    if field == "zeros" and field not in module.leaves:
        return views.Held(np.broadcast_to(np.uint8(INT4_ZERO), module.leaves["scales"].shape))
    return module.leaves[field]


def _joined(parts: Sequence[View], axis: int) -> View:
    return parts[0] if len(parts) == 1 else views.Joined(parts, axis)


def _part(leaf: View, axis: int, index: int, count: int) -> View:
    size = leaf.shape[axis] // count
    return views.Sliced(leaf, axis, range(index * size, (index + 1) * size))


def _require_same_types(first: Module, other: Module, action: str) -> None:
    def types(module: Module) -> str:
        leaves = (module.leaves[field] for field in ("values", "scales") if field in module.leaves)
        dtypes = " and ".join(str(leaf.dtype) for leaf in leaves)
        return f"{module.format.name!r} in {dtypes}" if module.format else dtypes

    if types(first) != types(other):
        raise ValueError(
            f"cannot {action} {first.stored} and {other.stored}: their formats or dtypes differ, being {types(first)},"
            f" and {types(other)}"
        )


def _check_joinable(modules: Sequence[Module], axis: int) -> None:
    for before, after in itertools.pairwise(modules):
        _require_same_types(before, after, "join")
        ours, theirs = list(before.shape), list(after.shape)
        if ours and len(ours) == len(theirs):
            theirs[axis] = ours[axis]
        if not ours or ours != theirs:
            raise ValueError(f"cannot join {before.stored} and {after.stored}: expected shapes that differ only in N")


def _check_stackable(modules: Grid) -> None:
    for row in modules[1:]:
        for first, other in zip(modules[0], row, strict=True):
            _require_same_types(first, other, "stack")
            if first.shape != other.shape:
                raise ValueError(f"cannot stack {first.stored} and {other.stored}: their shapes differ")


def _shard_shape(sharding: Sharding | None, values_shape: tuple[int, ...], format: Format | None) -> tuple[int, ...]:
    shape = format.logical_shape(values_shape) if format else values_shape
    if sharding is None:
        return shape
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
        raise ValueError(f"sharding: got {sharding.spec}, expected at most the {len(shape)} axes of shape {shape}")
    try:
        shard = sharding.shard_shape(shape)
    except ValueError:
        raise ValueError(f"sharding: got {sharding}, expected one that divides shape {shape} evenly") from None
    if format and shard[-1] != shape[-1] and shard[-1] % format.k_unit:
        units = f"{format.block_rows} x {format.block_k} blocks" if format.block_k else "bytes"
        raise ValueError(
            f"sharding: got shards of {shard} from shape {shape}, expected shards of K that end on the boundaries"
            f" of the {units} of {format.name!r}"
        )
    return shard
