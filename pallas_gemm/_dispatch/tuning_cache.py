"""The file in which `pallas-gemm tune` keeps the fastest configs. docs/tuning.md describes its format."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import pathlib
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

from pallas_gemm._core import Device, Problem, WeightGradient, cache
from pallas_gemm.configs import Config, GradientConfig

VERSION = 1

type Json = dict[str, Any]  # As it was read, so that what a later release has added is written back.
type Tunable = Problem | WeightGradient


class UnreadableCacheError(Exception):
    """The file is damaged or of a newer version, and must be left as it is."""


def path() -> pathlib.Path:
    return cache.path_in("PALLAS_GEMM_TUNING_FILE", cache.folder() / "tuning.json")


def _device_key(device: Device) -> str:
    return f"{device.name} {device.arch} cores={device.cores}"


def _fields_of_product(problem: Problem) -> Json:
    """All that bears on the choice of a config. A bias or an activation does not, but an epilogue's operands do."""
    fields = {name: getattr(problem, name) for name in ("batch", "m", "n", "k", "experts", "groups")}
    fields |= {"x": (problem.x_format or problem.x_dtype).name, "w": problem.w_type, "zeros": problem.w_has_zeros}
    fields |= {"out": problem.out_dtype.name, "precision": problem.precision}
    fields |= {"transpose_rhs": problem.transpose_rhs, "transpose_out": problem.transpose_out}
    fields |= {"planes": problem.plane_splits, "gated": bool(problem.gating), "operands": len(problem.operand_kinds)}
    return fields


def _fields_of_gradient(problem: WeightGradient) -> Json:
    fields: Json = {"gradient": True} | {name: getattr(problem, name) for name in ("m", "p", "q", "experts")}
    fields |= {"groups": None if problem.is_dense else problem.groups, "factors": problem.dtype.name}
    return fields | {"out": problem.out_dtype.name, "precision": problem.precision, "recipe": problem.recipe}


def _problem_key(problem: Tunable) -> str:
    fields = _fields_of_product(problem) if isinstance(problem, Problem) else _fields_of_gradient(problem)
    return " ".join(f"{name}={value}" for name, value in fields.items() if value)


def _config(entry: Json, problem: Tunable) -> Config | str:
    """Returns the entry's config, or why this release can make none of it."""
    kinds = {kind.backend: kind for kind in Config.__subclasses__() if kind is not GradientConfig}
    try:
        if isinstance(problem, Problem):
            config = kinds[entry["backend"]](**entry["config"])
        else:
            kernel = None if entry["backend"] is None else kinds[entry["backend"]](**entry["config"])
            config = GradientConfig(kernel=kernel, splits=entry["splits"])
        hash(config)
    except (LookupError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return config


def _entry(config: Config) -> Json:
    if not isinstance(config, GradientConfig):
        return {"backend": config.backend, "config": dataclasses.asdict(config)}
    return (_entry(config.kernel) if config.kernel else {"backend": None}) | {"splits": config.splits}


def read(device: Device) -> tuple[Json, Json]:
    """The whole file, and its part for this device. No entry is looked at."""
    content: Json = {"version": VERSION, "devices": {}}
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            content = json.loads(path().read_bytes())
        if (version := content["version"]) != VERSION:
            raise UnreadableCacheError(f"has version {version!r}, and this pallas_gemm reads version {VERSION}")
        if not isinstance(problems := content["devices"].setdefault(_device_key(device), {}), dict):
            raise TypeError(f"the entries of {_device_key(device)!r} are no JSON object")
        return content, problems
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UnreadableCacheError(f"cannot be read ({type(error).__name__}: {error})") from error


def _entries(problems: Json, problem: Tunable) -> list[Json]:
    entries = problems.get(_problem_key(problem), [])
    return entries if isinstance(entries, list) else [entries]


def warn(fault: str) -> None:
    warnings.warn(f"the tuning cache {path()} {fault}; pallas_gemm does without it", stacklevel=2)


@functools.lru_cache(maxsize=1)
def _read_once(device: Device, identity: Hashable) -> Json:
    try:
        return read(device)[1]
    except UnreadableCacheError as error:
        warn(str(error))
        return {}


def fastest_first(problem: Tunable, device: Device) -> list[Config]:
    """The best config of each backend that was tuned."""
    try:
        status = path().stat()
    except OSError:
        return []
    problems = _read_once(device, (path(), status.st_ino, status.st_mtime_ns, status.st_size))
    configs = []
    for config in (_config(entry, problem) for entry in _entries(problems, problem)):
        if isinstance(config, str):
            warn(f"has an entry for {problem} that cannot be read ({config})")
        else:
            configs.append(config)
    return configs


def _time_of(entry: Json) -> float:
    time = entry.get("microseconds") if isinstance(entry, dict) else None
    return time if isinstance(time, int | float) else math.inf


def store(problem: Tunable, device: Device, microseconds: Mapping[Config, float]) -> None:
    """Other processes see the old file or the new one, and lose none of their own entries."""
    import filelock  # Only the command needs it.

    timed = [
        _entry(config) | {"microseconds": round(time, 2)}
        for config, time in sorted(microseconds.items(), key=lambda item: item[1])
    ]
    target = path().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{target}.lock"):
        content, problems = read(device)
        foreign = [entry for entry in _entries(problems, problem) if isinstance(_config(entry, problem), str)]
        problems[_problem_key(problem)] = sorted(timed + foreign, key=_time_of)
        draft = pathlib.Path(f"{target}.new")
        with draft.open("w") as file:
            json.dump(content, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
