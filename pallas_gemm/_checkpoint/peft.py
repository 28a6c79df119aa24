"""Stacks the adapters of some modules, once it is clear that they all belong to one base."""

import difflib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_gemm._checkpoint import views
from pallas_gemm._checkpoint.adapter import Adapter, Factors
from pallas_gemm._checkpoint.load import checked_names
from pallas_gemm._core import round_up
from pallas_gemm._core.checks import common_dtype

_RANK_UNIT = 8  # With other ranks, the kernels would pad their operands in every call.
_OTHER_BASE = "So it was trained on another base model, or the names are not the base's"


class Base(NamedTuple):
    """What the base module shows of its shape."""

    inputs: int | None = None
    outputs: int | None = None
    widths: tuple[int, ...] | None = None  # Of the modules that it was joined from.
    trace: Callable[[int], int] | None = None  # Finds the outputs for so many inputs, if they must be known.


class Stack(NamedTuple):
    """As `nn.MultiLoRA` holds them."""

    a: np.ndarray
    b: np.ndarray
    scale: np.ndarray
    widths: tuple[int, ...]


def read_adapters(paths: Any, name: Any, base: Base, dtype: Any) -> Stack:
    names = [each.removesuffix(".weight") for each in checked_names(name)]
    adapters = [Adapter(path) for path in _checked_paths(paths)]
    grid = [[adapter.factors(each) for each in names] for adapter in adapters]
    for adapter, row in zip(adapters, grid, strict=True):
        if not any(row):
            _require_same_model(adapter, names)
    inputs, widths = _shape(adapters, grid, names, base)
    _warn_of_several_bases(adapters)
    found = [factors for row in grid for factors in row if factors]
    if dtype is None:
        dtype = common_dtype(*(tensor.dtype for factors in found for tensor in factors[:2]))
        dtype = jnp.float32 if dtype == np.float64 else dtype
    rank = round_up(max((factors.a.shape[0] for factors in found), default=1), _RANK_UNIT)
    a, b = np.zeros((len(grid), inputs, len(names) * rank), dtype), np.zeros((len(grid), rank, sum(widths)), dtype)
    scales, columns = np.empty((len(grid), len(names)), np.float32), np.cumsum([0, *widths])
    for number, row in enumerate(grid):
        scales[number] = next((factors.scale for factors in row if factors), 1)
        for plane, factors in enumerate(row):
            if factors:
                own, scales[number, plane] = factors.a.shape[0], factors.scale
                a[number, :, plane * rank : plane * rank + own] = views.fetch(factors.a).T
                b[number, :own, columns[plane] : columns[plane + 1]] = views.fetch(factors.b).T
    # Folding a scale into a 16-bit factor would round it again.
    return Stack(a, b, scales[:, 0] if (scales == scales[:, :1]).all() else scales.repeat(rank, axis=1), widths)


def _checked_paths(paths: Any) -> list[Any]:
    if isinstance(paths, set | frozenset) or not isinstance(paths, Iterable | os.PathLike):
        raise TypeError(f"paths: got {type(paths).__name__}, expected the adapters' folders, in the order of their ids")
    if not (listed := [paths] if isinstance(paths, str | os.PathLike) else list(paths)):
        raise ValueError("paths: got none, expected at least one adapter's folder")
    return listed


def _in_any_layer(module: str) -> str:
    return re.sub(r"\.\d+\.", ".{}.", module)


def _require_same_model(adapter: Adapter, names: Sequence[str]) -> None:
    """An adapter without any of these modules may be meant for others, or for another model."""

    def stacks(modules: Iterable[str]) -> set[str]:
        return {head for head, mark, _ in (_in_any_layer(each).partition("{}") for each in modules) if mark}

    ours, theirs = stacks(names), stacks(adapter.modules)
    if not adapter.modules or any(map(adapter.should_have, names)) or (ours and theirs and ours.isdisjoint(theirs)):
        raise ValueError(f"{adapter.path} has no factors for {names}. {_nearest([adapter], names)}. {_OTHER_BASE}")


def _nearest(adapters: Sequence[Adapter], names: Sequence[str]) -> str:
    modules = {module for adapter in adapters for module in adapter.modules}
    nearest = difflib.get_close_matches(names[0], modules, cutoff=0)
    return f"The nearest adapted modules are {nearest}" if nearest else "No tensor is named as PEFT names a lora_A"


def _shape(
    adapters: Sequence[Adapter], grid: Sequence[Sequence[Factors | None]], names: Sequence[str], base: Base
) -> tuple[int, tuple[int, ...]]:
    """The width of the input, and of each module's result. The base has the first word on each."""
    sizes: dict[str | None, tuple[int, str]] = {}  # By module, and None for the input, with who says so.
    if base.inputs is not None:
        sizes[None] = base.inputs, "base_module"
    if base.widths and len(base.widths) == len(names):
        sizes |= {name: (width, "base_module") for name, width in zip(names, base.widths, strict=True)}
    for adapter, row in zip(adapters, grid, strict=True):
        for name, factors in zip(names, row, strict=True):
            for key, size in ((None, factors.a.shape[1]), (name, factors.b.shape[0])) if factors else ():
                expected, source = sizes.setdefault(key, (size, f"{name!r} of {adapter.path}"))
                if size != expected:
                    raise ValueError(
                        f"{adapter.path} has {size} {'outputs' if key else 'inputs'} for {name!r}, expected the"
                        f" {expected} of {source}. {_OTHER_BASE}"
                    )
    known = {key: size for key, (size, _) in sizes.items()}
    if not any(map(any, grid)) or any(name not in known for name in names):
        known = _sizes_in_other_layers(adapters, names) | known
    widths = [known.get(name) for name in names]
    total = base.trace(known[None]) if base.trace and None in widths else base.outputs
    return known[None], _widths(names, widths, total, adapters[0])


def _sizes_in_other_layers(adapters: Sequence[Adapter], names: Sequence[str]) -> dict[str | None, int]:
    sizes: dict[str | None, int] = {}
    for name in names:
        twins = ((a, m) for a in adapters for m in a.modules if _in_any_layer(m) == _in_any_layer(name))
        if factors := next((adapter.factors(module) for adapter, module in twins), None):
            sizes |= {None: factors.a.shape[1], name: factors.b.shape[0]}
    if not sizes:
        raise ValueError(f"names: got {names}, which no adapter has in any layer. {_nearest(adapters, names)}")
    return sizes


def _widths(names: Sequence[str], known: list[int | None], total: int | None, adapter: Adapter) -> tuple[int, ...]:
    """Neighbours that no adapter has may share what is left of the base's width in any way, as they add nothing."""
    absent = [index for index, width in enumerate(known) if width is None]
    if absent and (total is None or absent[-1] - absent[0] >= len(absent)):
        raise ValueError(
            f"names: got {[names[index] for index in absent]}, which no adapter has, so that the width is unknown."
            " Pass the base_module that nn.Linear.from_checkpoint reads for the same names"
        )
    widths = [1 if width is None else width for width in known]
    if absent and total is not None:
        widths[absent[0]] += max(total - sum(widths), 0)
    if total not in (None, sum(widths)):
        raise ValueError(
            f"{adapter.path} has {'at least ' * bool(absent)}{sum(widths)} outputs for {names}, expected the {total} of"
            f" base_module. {_OTHER_BASE}"
        )
    return tuple(widths)


def _warn_of_several_bases(adapters: Sequence[Adapter]) -> None:
    """It is no error, because one model goes by many names."""
    bases = {PureWindowsPath(str(each.base)).name.lower(): each for each in adapters if each.base}
    if len(bases) > 1:
        first, second, *_ = bases.values()
        warnings.warn(
            f"{first.path} was trained on {first.base!r}, but {second.path} on {second.base!r}, which may be another"
            " base model of the same shapes",
            stacklevel=4,
        )
