"""Finds the other libraries, and enters those that can run a case."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_gemm.cli import _timing
from pallas_gemm.cli._measure import Contestant

MODULES = {"PyTorch": "torch", "DeepGEMM": "deep_gemm", "Humming": "humming", "tokamax": "tokamax", "vLLM": "vllm"}


def versions() -> dict[str, str]:
    """Of jax, and of each peer that imports."""
    found = {"jax": jax.__version__}
    for library, module in MODULES.items():
        if imported := attempt(library, functools.partial(importlib.import_module, module)):
            found[library] = str(imported.__version__)
    return found


def title(method: str | None = None) -> str:
    libraries = ", ".join(map(" ".join, versions().items()))
    return f"{jax.devices()[0].device_kind}, {libraries}; microseconds of {method or _timing.method()}"


def attempt[T](library: str, action: Callable[[], T]) -> T | None:
    """Gives None if the library is absent or fails. Its refusal of one shape should not end a long run."""
    if importlib.util.find_spec(MODULES[library]) is None:
        return None
    try:
        return action()
    except Exception as error:
        print(f"{library} is left out: {type(error).__name__}: {error}", file=sys.stderr)
        return None


def entered(library: str, build: Callable[..., Contestant | None], *args: Any) -> Contestant | None:
    """Also makes the first call, in which most libraries compile."""

    def warmed_up() -> Contestant | None:
        if contestant := build(*args):
            contestant.call()
        return contestant

    return attempt(library, warmed_up)


def tensor(array: jax.Array) -> Any:
    """The same memory for PyTorch. Float8 crosses as bytes, which every version of either takes."""
    import torch

    if array.dtype.name.startswith("float8"):
        return tensor(array.view(jnp.uint8)).view(getattr(torch, array.dtype.name))
    return torch.from_dlpack(array.block_until_ready())


def torch_contestant(launch: Callable[[], Any], rows: Any = slice(None)) -> Contestant:
    """`rows` picks the rows that are not padding from the result."""
    import torch

    def call() -> Any:
        result = launch()
        torch.cuda.synchronize()
        return result

    return Contestant(call, lambda result: jax.dlpack.from_dlpack(result.detach().contiguous())[rows])
