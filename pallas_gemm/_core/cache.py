"""Where the package keeps what outlives a process."""

import os
import pathlib


def path_in(variable: str, default: str | pathlib.Path) -> pathlib.Path:
    """No shell expands the `~` of a variable that is set in a Dockerfile, a notebook or a service."""
    return pathlib.Path(os.path.expanduser(os.environ.get(variable) or default))


def folder() -> pathlib.Path:
    return path_in("PALLAS_GEMM_CACHE_DIR", path_in("XDG_CACHE_HOME", "~/.cache") / "pallas_gemm")
