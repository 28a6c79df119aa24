"""Builds a file on first use, and keeps it in a cache that processes share."""

import contextlib
import functools
import hashlib
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator

import jaxlib

from pallas_gemm._backends.native import compilers
from pallas_gemm._backends.native.compilers import Build
from pallas_gemm._core import cache

_BUILD_SECONDS = 600
_MESSAGE_LINES = 20
_DIGEST_BYTES = hashlib.sha256().digest_size


class Unusable(Exception):
    """A file cannot be built or opened. The message says why, and what to install."""


def path_of(build: Build) -> pathlib.Path:
    """The compiler is not part of it, so that a machine without one can use a cache that another filled."""
    settings = (jaxlib.__version__, platform.system(), platform.machine(), platform.libc_ver(), build.flags)
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(compilers.SOURCES.rglob("*")):
        if path.suffix in (".h", ".cc", ".cuh", ".cu"):
            digest.update(path.name.encode() + path.read_bytes())
    file = cache.folder().absolute() / "ffi" / build.file
    return file.with_stem(f"{file.stem}-{digest.hexdigest()[:16]}")


def obtain[T](build: Build, opened: Callable[[pathlib.Path], T]) -> T:
    """What `opened` makes of the file. Both raise `Unusable`."""
    try:
        if (from_bazel := compilers.SOURCES / build.file).exists():
            return opened(from_bazel)
        path = path_of(build)
        return _cached(path, opened) or _built_and_kept(build, path, opened)
    except OSError as error:
        raise Unusable(f"{build.file} could not be built: {error}") from error


def _built_and_kept[T](build: Build, path: pathlib.Path, opened: Callable[[pathlib.Path], T]) -> T:
    if reason := compilers.why_none(build.arch):
        raise Unusable(reason)
    with _build_folder(path) as folder:
        if result := _cached(path, opened):  # Another process built it while this one waited.
            return result
        result, built = _built(build, folder, opened)
        with contextlib.suppress(OSError), built.open("ab", buffering=0) as file:
            if not _is_sealed(content := built.read_bytes()):
                file.write(hashlib.sha256(content).digest())
            os.fsync(file.fileno())
            built.replace(path)  # Others see the whole file or none, even where locks do not work.
        return result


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


def _built[T](build: Build, folder: pathlib.Path, opened: Callable[[pathlib.Path], T]) -> tuple[T, pathlib.Path]:
    failures = []
    for attempt, command in enumerate(compilers.commands(build)):
        built = folder / f"{attempt}-{build.file}"
        try:
            _compile([*command, "-o", str(built)])
            return opened(built), built
        except Unusable as failure:
            failures.append(str(failure))
    raise Unusable("\n".join([f"its build failed: {compilers.advice(build.arch)}.", *failures]))


def _compile(command: list[str]) -> None:
    run = functools.partial(subprocess.run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    try:
        result = run(command, stdin=subprocess.DEVNULL, timeout=_BUILD_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unusable(str(error)) from error
    if result.returncode:
        message = result.stdout.splitlines()[:_MESSAGE_LINES]
        raise Unusable("\n".join([f"`{shlex.join(command)}` exited with {result.returncode}:", *message]))


def _is_sealed(content: bytes) -> bool:
    """A cached file ends with its own digest, which the loader ignores."""
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def unsealed(content: bytes) -> bytes:
    return content[:-_DIGEST_BYTES] if _is_sealed(content) else content


def _cached[T](path: pathlib.Path, opened: Callable[[pathlib.Path], T]) -> T | None:
    """The loader trusts a file: one that is cut short kills the process, and a changed byte may give wrong numbers."""
    try:
        return opened(path) if _is_sealed(path.read_bytes()) else None
    except (OSError, Unusable):
        return None
