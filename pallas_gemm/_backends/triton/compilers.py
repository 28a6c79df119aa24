"""Which of two compilers gets a kernel: XLA's, behind Pallas's Triton lowering, or the Triton package's."""

import functools
import importlib

import jax

from pallas_gemm._compat import triton_launcher
from pallas_gemm._core import Device
from pallas_gemm.configs import TritonConfig


@functools.cache
def has_pallas_lowering() -> bool:
    """jax 0.12.2 removed it."""
    try:
        importlib.import_module("pallas_gemm._compat.triton_lowering")
    except (ImportError, AttributeError):
        return False
    return True


def uses_package(config: TritonConfig) -> bool:
    """Pallas's lowering comes first, because the default configs were timed with it."""
    return config.triton_package or config.block_scaled or not has_pallas_lowering()


def why_neither() -> str | None:
    reason = None if has_pallas_lowering() else triton_launcher.why_not_installed()
    return reason and f"jax {jax.__version__} has no Triton lowering, so {reason}"


def why_no_package(device: Device) -> str | None:
    """A simulation shows what would run with the package, and needs none."""
    return None if device.simulated else triton_launcher.why_not_installed()
