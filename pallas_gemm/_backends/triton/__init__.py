"""The "triton" backend, as dispatch sees it."""

from pallas_gemm._device import Device
from pallas_gemm._problem import Problem


def why_not(problem: Problem, device: Device) -> str | None:
    return "it has no kernel yet"
