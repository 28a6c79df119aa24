"""Chooses a backend and a config for a problem on a device, with the reasons against the others."""

import dataclasses
import importlib
from typing import Any, cast

from pallas_gemm._backends import Backend
from pallas_gemm._device import Device
from pallas_gemm._problem import Problem
from pallas_gemm.configs import Config

# Fastest first. They are imported on demand, because importing Pallas is slow.
_MODULES = {
    "ffi": "pallas_gemm._backends.ffi",
    "skinny": "pallas_gemm._backends.mosaic.skinny",
    "hopper": "pallas_gemm._backends.mosaic.hopper",
    "blackwell": "pallas_gemm._backends.mosaic.blackwell",
    "gluon": "pallas_gemm._backends.gluon",
    "triton": "pallas_gemm._backends.triton",
    "xla": "pallas_gemm._backends.xla",
}


class UnsupportedError(ValueError):
    """The backend that was asked for cannot run this product on this device."""


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    config: Config
    rejected: dict[str, str]


def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name]))


def requested_backend(backend: Any, config: Any) -> str | None:
    """The backend that the two arguments name together, if any."""
    if backend is not None and (not isinstance(backend, str) or backend not in _MODULES):
        raise ValueError(f"backend: got {backend!r}, expected None or one of {', '.join(map(repr, _MODULES))}")
    if config is None:
        return backend
    if not isinstance(config, Config) or type(config) is Config:
        raise TypeError(f"config: got {config!r}, expected None or a backend's config from pallas_gemm.configs")
    if backend not in (None, config.backend):
        raise ValueError(f"config: got {type(config).__name__}, expected a config for backend {backend!r}")
    return config.backend


def choose(problem: Problem, device: Device, backend: str | None, config: Config | None) -> Choice:
    reasons = {name: load_backend(name).why_not(problem, device) for name in _MODULES}
    rejected = {name: reason for name, reason in reasons.items() if reason is not None}
    if backend is None:
        for backend in (name for name in _MODULES if reasons[name] is None):
            if (reason := load_backend(backend).why_slow(problem, device)) is None:
                break
            rejected[backend] = reason
    elif backend in rejected:
        raise UnsupportedError(f"backend {backend!r} cannot run {problem}: {rejected[backend]}")
    assert backend is not None  # "xla" takes everything.
    chosen = load_backend(backend)
    config = config or chosen.default_config(problem, device)
    if fault := chosen.config_fault(problem, config, device):
        raise ValueError(fault)
    return Choice(backend, config, rejected)
