"""`jax.lax`, with its three products on our kernels. Every other name is JAX's own."""

from typing import Any

import jax

from pallas_gemm.lax._functions import dot_general, ragged_dot, ragged_dot_general

__all__ = ["dot_general", "ragged_dot", "ragged_dot_general"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(jax.lax, name)
