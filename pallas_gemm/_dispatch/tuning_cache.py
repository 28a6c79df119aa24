"""The file in which `pallas-gemm tune` keeps the fastest configs. docs/tuning.md describes its format."""

import dataclasses
import functools
import json
import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any

from pallas_gemm._core import cache
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm.configs import Config

VERSION = 1

type Entries = dict[str, dict[str, list[dict[str, Any]]]]  # By device, then by problem; the fastest first.


class UnreadableCacheError(Exception):
    """The file is damaged or of a newer version, and must be left as it is."""


def path() -> pathlib.Path:
    return pathlib.Path(os.environ.get("PALLAS_GEMM_TUNING_FILE") or cache.folder() / "tuning.json")


def _device_key(device: Device) -> str:
    return f"{device.name} {device.arch} cores={device.cores}"


def _problem_key(problem: Problem) -> str:
    """All that bears on the choice of a config. A bias or an activation does not, but an epilogue's operands do."""
    fields = {
        "batch": problem.batch,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "experts": problem.experts,
        "groups": problem.groups,
        "x": (problem.x_format or problem.x_dtype).name,
        "w": problem.w_type,
        "out": problem.out_dtype.name,
        "precision": problem.precision,
        "transpose_rhs": problem.transpose_rhs,
        "transpose_out": problem.transpose_out,
        "planes": problem.plane_splits,
        "gated": problem.gating is not None,
        "operands": len(problem.operand_kinds),
    }
    return " ".join(f"{name}={value}" for name, value in fields.items() if value)


def _config(entry: dict[str, Any]) -> Config:
    return {kind.backend: kind for kind in Config.__subclasses__()}[entry["backend"]](**entry["config"])


def read() -> Entries:
    try:
        content = json.loads(path().read_bytes())
        if (version := content["version"]) != VERSION:
            raise UnreadableCacheError(f"has version {version!r}, and this pallas_gemm reads version {VERSION}")
        for problems in content["devices"].values():
            for entries in problems.values():
                hash(tuple(map(_config, entries)))
        return content["devices"]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UnreadableCacheError(f"cannot be read ({type(error).__name__}: {error})") from error


def warn(fault: str) -> None:
    warnings.warn(f"the tuning cache {path()} {fault}; pallas_gemm uses its defaults", stacklevel=2)


@functools.lru_cache(maxsize=1)
def _read_once(identity: Any) -> Entries:
    try:
        return read()
    except UnreadableCacheError as error:
        warn(str(error))
        return {}


def fastest_first(problem: Problem, device: Device) -> list[Config]:
    """The best config of each backend that was tuned."""
    try:
        status = path().stat()
    except OSError:
        return []
    entries = _read_once((path(), status.st_ino, status.st_mtime_ns, status.st_size))
    return [*map(_config, entries.get(_device_key(device), {}).get(_problem_key(problem), []))]


def store(problem: Problem, device: Device, microseconds: Mapping[Config, float]) -> None:
    """Other processes see the old file or the new one, and lose none of their own entries."""
    import filelock  # Only the command needs it.

    target = path().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{target}.lock"):
        devices = read()
        devices.setdefault(_device_key(device), {})[_problem_key(problem)] = [
            {"backend": config.backend, "config": dataclasses.asdict(config), "microseconds": round(time, 2)}
            for config, time in sorted(microseconds.items(), key=lambda item: item[1])
        ]
        draft = pathlib.Path(f"{target}.new")
        with draft.open("w") as file:
            json.dump({"version": VERSION, "devices": devices}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
