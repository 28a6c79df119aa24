"""Sets a backend aside if JAX has changed under it. The kernels use private modules, and jax has no upper bound."""

import concurrent.futures
import dataclasses
import functools
import importlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.triton import compilers
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm._core.device import current_device

NEWEST_CHECKED = (0, 12, 1)  # The newest jax for which CI compiles every kernel, as in the GPU extras.

# Each backend's family, its module for dispatch, and the module that imports all that its kernel needs.
_BACKENDS = {
    "skinny": ("Mosaic GPU", "mosaic.skinny.backend", "mosaic.skinny.kernel"),
    "hopper": ("Mosaic GPU", "mosaic.sm90.backend", "mosaic.sm90.kernel"),
    "blackwell": ("Mosaic GPU", "mosaic.sm100.backend", "mosaic.sm100.kernel"),
    "gluon": ("Gluon", "gluon", "gluon.launch"),
    "triton": ("Triton", "triton", "triton.kernel"),
}
_warned: set[str] = set()


def _imported(module: str) -> Any:
    return importlib.import_module(f"pallas_gemm._backends.{module}")


def _build_a_kernel(backend: Any, device: Device, default_device: Any) -> None:
    """Lowers a small product, and compiles it if the device is the one that JAX compiles for. Nothing is run."""
    dtype = np.dtype(jnp.bfloat16)
    problem = Problem(batch=1, m=16, n=128, k=128, experts=1, x_dtype=dtype, w_dtype=dtype, out_dtype=dtype)
    problem = dataclasses.replace(problem, transpose_rhs=True)

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return backend.run(
            problem, Arrays(x, (w,), (), (), None, None), backend.default_config(problem, device), device
        )

    operands = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((16, 1, 128), (1, 128, 128)))
    with jax.default_device(default_device):
        lowered = jax.jit(product).trace(*operands).lower(lowering_platforms=(device.platform,))
        if current_device() == device:
            lowered.compile()


@functools.cache
def why_broken(name: str, device: Device) -> str | None:
    """Why this backend cannot work on this jax. It imports Pallas, so ask only of one that would otherwise run."""
    if name not in _BACKENDS:
        return None
    if name == "triton" and not device.simulated and (reason := compilers.why_neither()):
        return reason
    _, backend, kernel = _BACKENDS[name]
    try:
        _imported(kernel)
        if jax.__version_info__[:3] > NEWEST_CHECKED and not device.simulated:
            # A thread of its own has none of the caller's traces and meshes.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                default_device = jax.config.jax_default_device  # type: ignore[attr-defined]
                thread.submit(_build_a_kernel, _imported(backend), device, default_device).result()
    except Exception as error:  # A change in JAX can raise anything.
        cause = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
        newest = ".".join(map(str, NEWEST_CHECKED))
        return f"it fails on jax {jax.__version__} ({cause}), and was checked up to jax {newest}"
    return None


def why_set_aside(name: str, device: Device) -> str | None:
    """Like `why_broken`, for a caller that then does without the backend. It warns once for each family."""
    if (reason := why_broken(name, device)) and (family := _BACKENDS[name][0]) not in _warned:
        _warned.add(family)
        warnings.warn(f"pallas_gemm does without {family}, which may be slower: {reason}", RuntimeWarning, stacklevel=2)
    return reason
