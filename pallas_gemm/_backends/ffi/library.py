"""Builds the library on first use, keeps it in a cache that processes share, and registers it with XLA."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator

import jax
import jaxlib

from pallas_gemm._backends.ffi import compilers
from pallas_gemm._core import cache

_BUILD_SECONDS = 600
_MESSAGE_LINES = 20
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclasses.dataclass(frozen=True)
class Library:
    target: str  # The handler's name in XLA.
    operations: list[str]  # Of the epilogue's machine, by number.


class _Unusable(Exception):
    pass


_outcomes: dict[str, Library | str] = {}
_one_thread = threading.Lock()


def load(arch: str) -> Library | str:
    """The library for "cpu" or a GPU such as "sm_90", or why there is none. A process tries once."""
    with _one_thread:
        if arch not in _outcomes:
            try:
                _outcomes[arch] = _registered(arch, _obtain(arch), on_gpu=arch != "cpu")
            except _Unusable as reason:
                _outcomes[arch] = str(reason)
            except OSError as error:
                _outcomes[arch] = f"its library could not be built: {error}"
        return _outcomes[arch]


def cache_folder() -> pathlib.Path:
    return cache.folder() / "ffi"


def _file_name(arch: str) -> str:
    """The compiler is not part of it, so that a machine without one can use a cache that another filled."""
    settings = (jaxlib.__version__, platform.system(), platform.machine(), platform.libc_ver(), compilers.flags(arch))
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(compilers.SOURCES.iterdir()):
        if path.suffix in (".h", ".cc", ".cuh", ".cu"):
            digest.update(path.name.encode() + path.read_bytes())
    return f"{arch}-{digest.hexdigest()[:16]}.so"


def _obtain(arch: str) -> ctypes.CDLL:
    if (from_bazel := compilers.SOURCES / f"{arch}.so").exists():
        return _opened(from_bazel)
    path = cache_folder().absolute() / _file_name(arch)
    if library := _cached(path):
        return library
    if reason := compilers.why_none(arch):
        raise _Unusable(reason)
    with _build_folder(path) as folder:
        if library := _cached(path):  # Another process built it while this one waited.
            return library
        library, built = _build(arch, folder)
        with contextlib.suppress(OSError), built.open("ab", buffering=0) as file:
            if not _is_sealed(content := built.read_bytes()):
                file.write(hashlib.sha256(content).digest())
            os.fsync(file.fileno())
            built.replace(path)  # Others see the whole file or none, even where locks do not work.
        return library


@contextlib.contextmanager
def _build_folder(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """A new folder beside `path`, with its lock held; or an ordinary temporary one if the cache is read-only."""
    import fcntl  # Windows lacks it, and must still import this module.

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(path.with_suffix(".lock").open("a"))
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)  # It ends with its process, so it cannot go stale.
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True))
        except OSError:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        yield pathlib.Path(folder)


def _build(arch: str, folder: pathlib.Path) -> tuple[ctypes.CDLL, pathlib.Path]:
    failures = []
    for attempt, command in enumerate(compilers.commands(arch)):
        built = folder / f"{attempt}.so"
        try:
            _compile([*command, "-o", str(built)])
            return _opened(built), built
        except _Unusable as failure:
            failures.append(str(failure))
    raise _Unusable("\n".join([f"its build failed: {compilers.advice(arch)}.", *failures]))


def _compile(command: list[str]) -> None:
    run = functools.partial(subprocess.run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    try:
        result = run(command, stdin=subprocess.DEVNULL, timeout=_BUILD_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Unusable(str(error)) from error
    if result.returncode:
        message = result.stdout.splitlines()[:_MESSAGE_LINES]
        raise _Unusable("\n".join([f"`{shlex.join(command)}` exited with {result.returncode}:", *message]))


def _is_sealed(content: bytes) -> bool:
    """A cached library ends with its own digest, which the loader ignores."""
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _cached(path: pathlib.Path) -> ctypes.CDLL | None:
    """The loader trusts a file: one that is cut short kills the process, and a changed byte may give wrong numbers."""
    try:
        return _opened(path) if _is_sealed(path.read_bytes()) else None
    except (OSError, _Unusable):
        return None


def _opened(path: pathlib.Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        library.pallas_gemm_fault.restype = library.pallas_gemm_operations.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise _Unusable(f"its library cannot be loaded: {error}") from error
    if fault := library.pallas_gemm_fault():
        raise _Unusable(f"its library cannot be used: {fault.decode()}")
    return library


def _registered(name: str, library: ctypes.CDLL, on_gpu: bool) -> Library:
    target = f"pallas_gemm_ffi_{name}"
    handler = jax.ffi.pycapsule(library.pallas_gemm_product)
    jax.ffi.register_ffi_target(target, handler, platform="CUDA" if on_gpu else "cpu")
    return Library(target, library.pallas_gemm_operations().decode().split())
