"""Loads the library of a handler, and registers it with XLA."""

import ctypes
import dataclasses
import pathlib
import threading

import jax

from pallas_gemm._backends.native import store
from pallas_gemm._backends.native.compilers import Build
from pallas_gemm._backends.native.store import Unusable
from pallas_gemm._core.device import Device, current_device, simulated_arch


@dataclasses.dataclass(frozen=True)
class Library:
    target: str  # The handler's name in XLA.
    operations: list[str]  # Of the epilogue's machine, by number.


_outcomes: dict[Build, Library | str] = {}
_one_thread = threading.Lock()


def host_of(device: Device) -> Device:
    """The device that runs the program, which in a simulation is the one that is there."""
    if not device.simulated:
        return device
    with simulated_arch(None):
        return current_device()


def load(build: Build, platform: str) -> Library | str:
    """The library, whose handler runs on "cpu", "cuda" or "rocm", or why there is none. A process tries once."""
    with _one_thread:
        if build not in _outcomes:
            try:
                _outcomes[build] = _registered(pathlib.Path(build.file).stem, store.obtain(build, _opened), platform)
            except Unusable as reason:
                _outcomes[build] = str(reason)
        return _outcomes[build]


def _opened(path: pathlib.Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        library.pallas_gemm_fault.restype = library.pallas_gemm_operations.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise Unusable(f"its library cannot be loaded: {error}") from error
    if fault := library.pallas_gemm_fault():
        raise Unusable(f"its library cannot be used: {fault.decode()}")
    return library


def _registered(name: str, library: ctypes.CDLL, platform: str) -> Library:
    target = f"pallas_gemm_ffi_{name}"
    handler = jax.ffi.pycapsule(library.pallas_gemm_product)
    jax.ffi.register_ffi_target(target, handler, platform=platform if platform == "cpu" else platform.upper())
    return Library(target, library.pallas_gemm_operations().decode().split())
