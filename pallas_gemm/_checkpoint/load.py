"""`load_weight`: its arguments, and the steps from names to arrays."""

import math
import operator
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from pallas_gemm._checkpoint import assembly, fused, placement
from pallas_gemm._checkpoint.fitting import Module
from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.modules import WAY_OUT, find_module, find_tensor
from pallas_gemm._checkpoint.schemes import Misfit
from pallas_gemm._checkpoint.views import View
from pallas_gemm._formats import Format
from pallas_gemm._formats.qarray import QArray, with_leaves

type Weight = jax.Array | QArray
type Placement = Sharding | PartitionSpec | QArray | None

_EXPERT = "{}"
_ROUTED_EXPERTS = re.compile(r"\b(?!shared)\w*(expert|moe)\w*\.?$", re.IGNORECASE)
_SECONDS_BEFORE_PROGRESS_BAR = 2.0


@overload
def load_weight(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    *,
    experts: Iterable[int] | None = None,
    sharding: Placement = None,
    split: Literal[1] = 1,
    raw: bool = False,
) -> Weight: ...


@overload
def load_weight(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    *,
    experts: Iterable[int] | None = None,
    sharding: Placement = None,
    split: int,
    raw: bool = False,
) -> Any: ...  # A tuple, unless `split` is 1.


def load_weight(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    *,
    experts: Iterable[int] | None = None,
    sharding: Placement = None,
    split: int = 1,
    raw: bool = False,
) -> Weight | tuple[Weight, ...]:
    """Reads one weight: a `QArray` of shape `[..., N, K]` if it is quantized, and else an array as it is stored.

    Args:
      path: a `.safetensors` file, or a Hugging Face model folder.
      name: a module's prefix, or a plain tensor's name. A `{}` stands for the expert's number, and the
        experts are stacked on a new first axis. Several names are joined along N.
      experts: the numbers to put for `{}`, or to pick from a tensor that holds all experts. Defaults to all.
      sharding: of the result. This process reads only its own shards, which must not cut a block along K.
        A `QArray` of shardings gives each leaf its own, and zero points that it leaves out go with the scales.
      split: if above 1, returns a tuple of so many equal parts along N, each with that sharding.
      raw: reads the tensor of exactly this name, of any type, and interprets nothing.
    """
    names, split = checked_names(name), _checked_split(split)
    numbers = None if experts is None else _checked_experts(experts)
    shardings = _checked_shardings(sharding)
    weights = _weights(Checkpoint(path), names, shardings, numbers, split, raw)
    return weights if split > 1 else weights[0]


def read_weight(checkpoint: Checkpoint, names: Sequence[str], sharding: Placement) -> Weight:
    """`load_weight` from a checkpoint that is already open."""
    return _weights(checkpoint, names, _checked_shardings(sharding), numbers=None, split=1, raw=False)[0]


def _weights(
    checkpoint: Checkpoint,
    names: Sequence[str],
    shardings: dict[str, Sharding | None],
    numbers: Sequence[int] | None,
    split: int,
    raw: bool,
) -> tuple[Weight, ...]:
    stacked = _EXPERT in names[0]
    find = find_tensor if raw else find_module
    if stacked:
        numbers = numbers or range(max(_count_experts(checkpoint, pattern) for pattern in names))
        modules = [[find(checkpoint, each.replace(_EXPERT, str(number))) for each in names] for number in numbers]
    else:
        modules = [[find(checkpoint, each) for each in names]]
        if numbers:
            _check_fused(modules[0], numbers, raw)

    first = modules[0][0]
    axis = assembly.joined_axis(first.shape) if raw or first.format else fused.axis_of_n(checkpoint, first.stored)
    if split > 1 and not raw and len(names) == 1:
        fused.warn_if_interleaved(checkpoint, first.stored)
    format, parts = assembly.assemble(modules, stacked, numbers, split, axis, shardings["values"])
    symmetric = all(module.symmetric for row in modules for module in row)
    return tuple(_weight(format, leaves, symmetric) for leaves in _read(names[0], format, parts, shardings))


def _read(
    title: str, format: Format | None, parts: list[assembly.Leaves], shardings: dict[str, Sharding | None]
) -> list[dict[str, jax.Array]]:
    import tqdm

    def placed(field: str, view: View) -> tuple[View, Sharding | None]:
        sharding = shardings[field]
        spans_k = field == "global_scale" or (field != "values" and format and format.block_k is None)
        return view, placement.without_last_axis(sharding, len(view.shape)) if spans_k else sharding

    total = sum(placement.local_bytes(*placed(*leaf)) for leaves in parts for leaf in leaves.items())
    with tqdm.tqdm(
        desc=title, total=total, unit="B", unit_scale=True, leave=False, delay=_SECONDS_BEFORE_PROGRESS_BAR
    ) as bar:
        try:
            return [
                {field: placement.place(*placed(field, view), bar.update) for field, view in leaves.items()}
                for leaves in parts
            ]
        except Misfit as cause:
            raise ValueError(f"{cause}. {WAY_OUT}") from None


def _weight(format: Format | None, leaves: dict[str, jax.Array], symmetric: bool) -> Weight:
    if format is None:
        return leaves["values"]
    q = QArray(leaves["values"], leaves["scales"], format.name, leaves.get("global_scale"))
    # The constructor would check the zeros on the devices of every process, though they came from 4 bits.
    return q if symmetric else with_leaves(q, zeros=leaves["zeros"])


def checked_names(name: Any) -> Sequence[str]:
    names = [name] if isinstance(name, str) else name
    if not isinstance(names, Sequence) or not names or not all(isinstance(item, str) for item in names):
        raise TypeError(f"name: got {name!r}, expected a string or a sequence of at least one string")
    if {item.count(_EXPERT) for item in names} not in ({0}, {1}):
        raise ValueError(f"name: got {name!r}, expected one {_EXPERT} in every name, or none in any")
    return names


def _checked_split(split: Any) -> int:
    if isinstance(split, bool) or not hasattr(split, "__index__"):
        raise TypeError(f"split: got {split!r}, expected an integer")
    if split < 1:
        raise ValueError(f"split: got {split}, expected at least 1")
    return operator.index(split)


def _checked_experts(experts: Any) -> Sequence[int]:
    try:
        given = list(experts)
        numbers = [operator.index(number) for number in given]
    except TypeError:
        raise TypeError(f"experts: got {experts!r}, expected a sequence of integers") from None
    if any(isinstance(number, bool) for number in given):
        raise TypeError(f"experts: got the mask {given}, expected the experts' numbers")
    if not numbers or min(numbers) < 0:
        raise ValueError(f"experts: got {numbers}, expected at least one number, and none below 0")
    return numbers


def _check_fused(modules: Sequence[Module], numbers: Sequence[int], raw: bool) -> None:
    for module in modules:
        # The first axis must be neither N nor the one along which several names are joined.
        axes = 1 if raw and len(modules) == 1 else 2 if not raw and fused.is_bias(module.stored) else 3
        if len(module.shape) < axes:
            raise ValueError(
                f"experts: got {numbers}, expected None, because the name has no {_EXPERT}, and {module.stored} has"
                " no axis of experts"
            )
        if max(numbers) >= module.shape[0]:
            raise ValueError(f"experts: got {max(numbers)}, expected one of the {module.shape[0]} in {module.stored}")


def _checked_shardings(sharding: Placement) -> dict[str, Sharding | None]:
    """For each leaf of a `QArray`. One that has none takes that of the leaf before."""
    shardings, last = {}, None if isinstance(sharding, QArray) else sharding
    for field in ("values", "scales", "zeros", "global_scale"):
        own = getattr(sharding, field, None) if isinstance(sharding, QArray) else None
        shardings[field] = checked_sharding(last := last if own is None else own)
    return shardings


def checked_sharding(sharding: Any) -> Sharding | None:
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
