"""The "ffi" backend, as dispatch sees it. Nothing is built until a product is about to be given to it."""

import os

import jax
from jax import lax

from pallas_gemm._backends.ffi import call, library
from pallas_gemm._backends.ffi.assembler import assemble
from pallas_gemm._backends.ffi.crossover import why_slow
from pallas_gemm._backends.ffi.tiling import candidate_configs, config_fault, default_config
from pallas_gemm._backends.operands import FLOATS, why_no_decoder, why_too_long
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm._core.device import current_device, simulated_arch
from pallas_gemm.configs import FfiConfig

__all__ = ["build", "candidate_configs", "config_fault", "default_config", "run", "why_not", "why_slow"]

# The limits of ffi/product.h and ffi/epilogue.h.
_MOST = {"planes": 64, "epilogue operands": 16, "epilogue instructions": 256, "epilogue values alive at once": 11}


def _real(device: Device) -> Device:
    """There is no interpreter for CUDA C++, so a simulation uses the handler of the device that is there."""
    if not device.simulated:
        return device
    with simulated_arch(None):
        return current_device()


def why_not(problem: Problem, device: Device) -> str | None:
    for each in (device, _real(device)):
        if each.platform != "cpu" and each.capability < 70:
            return f"it needs a CPU or an NVIDIA GPU from SM70 on, and the device is {each.arch}"
    if os.name != "posix":
        return "it cannot be built on Windows"
    if problem.out_dtype not in FLOATS:
        return f"the result is {problem.out_dtype}, and must be bfloat16, float16 or float32"
    if not isinstance(problem.precision, tuple | None) and problem.precision != lax.DotAlgorithmPreset.F32_F32_F32:
        return "its products are plain float32, and the precision asks for something else"
    axes = problem.batch * problem.m, problem.n, problem.k, problem.groups or 0
    if reason := why_no_decoder(problem, "e4m3", "e2m1") or why_too_long(*axes):
        return reason
    code = assemble(problem)
    arrays = sum(kind in ("array", "per_expert") for kind in problem.operand_kinds)
    counts = (len(problem.plane_splits) + 1, arrays, len(code.instructions), code.slots)
    for (name, limit), count in zip(_MOST.items(), counts, strict=True):
        if count > limit:
            return f"it takes at most {limit} {name}, and the product has {count}"
    return None


def build(device: Device) -> str | None:
    outcome = library.load(_real(device).arch)
    return outcome if isinstance(outcome, str) else None


def run(problem: Problem, arrays: Arrays, config: FfiConfig, device: Device) -> jax.Array:
    loaded = library.load(_real(device).arch)
    assert isinstance(loaded, library.Library)
    return call.product(loaded, problem, arrays, config)
