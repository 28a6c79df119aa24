"""`load_weight`: its arguments, and the checks that modules can be stacked, joined and sharded."""

import itertools
import math
import operator
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from pallas_gemm._checkpoint import placement
from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.layouts import Module, find_module
from pallas_gemm._checkpoint.placement import Assembly, Constant
from pallas_gemm._formats import Format
from pallas_gemm._formats.qarray import QArray

_EXPERT = "{}"
_ROUTED_EXPERTS = re.compile(r"\b(?!shared)\w*(expert|moe)\w*\.?$", re.IGNORECASE)
_SECONDS_BEFORE_PROGRESS_BAR = 2.0


def load_weight(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    *,
    experts: Iterable[int] | None = None,
    sharding: Sharding | PartitionSpec | None = None,
) -> jax.Array | QArray:
    """Reads one weight as it is stored, usually `[..., N, K]`: an array, or a `QArray` if it is quantized.

    Args:
      path: a `.safetensors` file, or a Hugging Face model folder.
      name: a module's prefix, or a plain tensor's name. A `{}` stands for the expert's number, and the
        experts are stacked on a new first axis. Several names are joined along N.
      experts: the numbers to put for `{}`, in order. Defaults to all.
      sharding: of the result. This process reads only its own shards, which must end on block boundaries.
    """
    import tqdm

    names = _checked_names(name)
    stacked = _EXPERT in names[0]
    numbers = None if experts is None else _checked_experts(experts, names[0])
    sharding = _checked_sharding(sharding)
    checkpoint = Checkpoint(path)
    if numbers is None:
        numbers = range(max(_count_experts(checkpoint, pattern) for pattern in names) if stacked else 1)
    modules = [
        [find_module(checkpoint, pattern.replace(_EXPERT, str(number))) for pattern in names] for number in numbers
    ]
    _check_joinable(modules[0])
    _check_stackable(modules)

    format = modules[0][0].format
    values = Assembly([[module.values for module in row] for row in modules], stacked)
    _check_shards(sharding, values.shape, format)
    leaves = {"values": (values, sharding)}
    if format is not None:
        leaves["scales"] = Assembly([[module.scales for module in row] for row in modules], stacked), sharding
    if format is not None and format.has_global_scale:
        global_scale = Assembly([[_global_scale_of_rows(module) for module in row] for row in modules], stacked)
        leaves["global_scale"] = global_scale, placement.without_last_axis(sharding, len(values.shape))

    total = sum(placement.local_bytes(*leaf) for leaf in leaves.values())
    with tqdm.tqdm(
        desc=names[0], total=total, unit="B", unit_scale=True, leave=False, delay=_SECONDS_BEFORE_PROGRESS_BAR
    ) as bar:
        arrays = {field: placement.place(*leaf, bar.update) for field, leaf in leaves.items()}
    return arrays["values"] if format is None else QArray(format=format.name, **arrays)


def _checked_names(name: Any) -> Sequence[str]:
    names = [name] if isinstance(name, str) else name
    if not isinstance(names, Sequence) or not names or not all(isinstance(item, str) for item in names):
        raise TypeError(f"name: got {name!r}, expected a string or a sequence of at least one string")
    if {item.count(_EXPERT) for item in names} not in ({0}, {1}):
        raise ValueError(f"name: got {name!r}, expected one {_EXPERT} in every name, or none in any")
    return names


def _checked_experts(experts: Any, name: str) -> Sequence[int]:
    if _EXPERT not in name:
        raise ValueError(f"experts: got {experts!r}, expected None, because the name {name!r} has no {_EXPERT}")
    try:
        numbers = [operator.index(number) for number in experts]
    except TypeError:
        raise TypeError(f"experts: got {experts!r}, expected a sequence of integers") from None
    if not numbers or min(numbers) < 0:
        raise ValueError(f"experts: got {numbers}, expected at least one number, and none below 0")
    return numbers


def _checked_sharding(sharding: Any) -> Sharding | None:
    if isinstance(sharding, PartitionSpec) and not jax.sharding.get_abstract_mesh().empty:
        return NamedSharding(jax.sharding.get_mesh(), sharding)
    if sharding is not None and not isinstance(sharding, Sharding):
        raise TypeError(f"sharding: got {sharding!r}, expected a Sharding, or a PartitionSpec under jax.set_mesh")
    return sharding


def _count_experts(checkpoint: Checkpoint, pattern: str) -> int:
    """Any tensor of an expert counts, so that one which lacks this module is reported and not left out."""
    head, tail = pattern.split(_EXPERT)
    numbered = re.compile(r"(\d+)" + re.escape(tail[:1]))
    matches = filter(None, map(numbered.match, checkpoint.suffixes(head)))
    found = 1 + max((int(match[1]) for match in matches), default=-1)
    if not found:
        raise checkpoint.missing(pattern.replace(_EXPERT, "0"))
    # The config's count says nothing of a `{}` that runs over layers, or over shared experts.
    declared = checkpoint.expert_counts if _ROUTED_EXPERTS.search(head) else set()
    doubt = f"{pattern!r} may have more than the {found} experts that were found. Pass `experts` to take only those"
    if found < max(declared, default=math.inf):
        checkpoint.require_every_shard(doubt)
    if found < max(declared, default=0) and found not in declared:
        counts = " or ".join(map(str, sorted(declared)))
        raise ValueError(f"{checkpoint.config_file} declares {counts} experts, so {doubt}")
    return found


def _global_scale_of_rows(module: Module) -> Constant:
    assert module.global_scale is not None
    return Constant(module.global_scale, (*module.values.shape[:-1], 1), np.dtype(np.float32))


def _require_same_types(first: Module, other: Module, action: str) -> None:
    for ours, theirs in ((first.values, other.values), (first.scales, other.scales)):
        if first.format != other.format or (ours and theirs and ours.dtype != theirs.dtype):
            raise ValueError(f"cannot {action} {ours} and {theirs}: their formats or dtypes differ")


def _check_joinable(modules: Sequence[Module]) -> None:
    for before, after in itertools.pairwise(modules):
        _require_same_types(before, after, "join")
        ours, theirs = before.values.shape, after.values.shape
        axis = placement.joined_axis(ours)
        if not ours or len(ours) != len(theirs) or ours[:axis] + ours[axis + 1 :] != theirs[:axis] + theirs[axis + 1 :]:
            raise ValueError(f"cannot join {before.values} and {after.values}: expected shapes that differ only in N")
        if before.format and ours[axis] % before.format.block_rows:
            raise ValueError(
                f"cannot join {before.values} and {after.values}: N = {ours[axis]} ends inside a partial block of"
                f" {before.format.block_rows} rows. Load them one by one, and pass them as a (gate, up) pair"
            )


def _check_stackable(modules: Sequence[Sequence[Module]]) -> None:
    for row in modules[1:]:
        for first, other in zip(modules[0], row, strict=True):
            _require_same_types(first, other, "stack")
            if first.values.shape != other.values.shape:
                raise ValueError(f"cannot stack {first.values} and {other.values}: their shapes differ")


def _check_shards(sharding: Sharding | None, values_shape: tuple[int, ...], format: Format | None) -> None:
    if sharding is None:
        return
    shape = format.logical_shape(values_shape) if format else values_shape
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
        raise ValueError(f"sharding: got {sharding.spec}, expected at most the {len(shape)} axes of shape {shape}")
    try:
        shard = sharding.shard_shape(shape)
    except ValueError:
        raise ValueError(f"sharding: got {sharding}, expected one that divides shape {shape} evenly") from None
    if format is None:
        return
    block = (format.block_rows, format.block_k)
    if any(part != whole and part % size for part, whole, size in zip(shard[-2:], shape[-2:], block, strict=True)):
        raise ValueError(
            f"sharding: got shards of {shard} from shape {shape}, expected shards that end on the boundaries"
            f" of the {block[0]} x {block[1]} blocks of {format.name!r}"
        )
