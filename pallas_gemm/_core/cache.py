"""Where the package keeps what outlives a process."""

import os
import pathlib


def folder() -> pathlib.Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(os.environ.get("PALLAS_GEMM_CACHE_DIR") or os.path.join(root, "pallas_gemm"))
