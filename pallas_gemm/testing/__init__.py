"""Runs the GPU kernels without their GPU."""

import contextlib
from collections.abc import Iterator

from pallas_gemm._core.device import SIMULATED_DEVICES, simulated_arch

__all__ = ["simulate"]


@contextlib.contextmanager
def simulate(arch: str) -> Iterator[None]:
    """Chooses backends as on `arch`, and runs their kernels on the CPU in Pallas's interpreter.

    `arch` is "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942" or "gfx950". A product raises if the interpreter
    finds a race in it. The interpreter is slow, so keep to a few hundred rows and columns. The kernel of "hip"
    is not Pallas, so it is compiled for the CPU, with a coroutine for each thread.
    """
    if arch not in SIMULATED_DEVICES:
        raise ValueError(f"arch: got {arch!r}, expected one of {', '.join(map(repr, SIMULATED_DEVICES))}")
    with simulated_arch(arch):
        yield
