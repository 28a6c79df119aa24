"""The "ffi" backend, as dispatch sees it. Nothing is built until a product is about to be given to it."""

import dataclasses
import os

import jax
from jax import lax

from pallas_gemm._backends.ffi.assembler import assemble
from pallas_gemm._backends.ffi.crossover import why_slow
from pallas_gemm._backends.ffi.tiling import candidate_configs, config_fault, default_config
from pallas_gemm._backends.native import call, compilers, library
from pallas_gemm._backends.operands import FLOATS, why_no_decoder, why_too_long
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm.configs import FfiConfig

__all__ = [
    "build",
    "candidate_configs",
    "config_fault",
    "default_config",
    "is_worth_tuning",
    "run",
    "why_not",
    "why_slow",
]

# The limits of ffi/product.h and ffi/epilogue.h.
_MOST = {"planes": 64, "epilogue operands": 16, "epilogue instructions": 256, "epilogue values alive at once": 11}


def why_not(problem: Problem, device: Device) -> str | None:
    for each in (device, library.host_of(device)):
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


def is_worth_tuning(problem: Problem, device: Device) -> bool:
    return why_slow(problem, device) is None


def build_for(arch: str) -> compilers.Build:
    if arch == "cpu":
        return compilers.for_cpu("cpu.so", "cpu_handler.cc")
    code = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    flags = ("-std=c++17", "-shared", f"-Xcompiler={','.join(compilers.HOST_FLAGS)}", code)
    return compilers.Build(f"{arch}.so", arch, ("cuda_handler.cc", "kernels.cu"), flags)


def _library(device: Device) -> library.Library | str:
    """There is no interpreter for CUDA C++, so a simulation uses the handler of the device that is there."""
    real = library.host_of(device)
    return library.load(build_for(real.arch), real.platform)


def build(device: Device) -> str | None:
    return outcome if isinstance(outcome := _library(device), str) else None


def run(problem: Problem, arrays: Arrays, config: FfiConfig, device: Device) -> jax.Array:
    loaded = _library(device)
    assert isinstance(loaded, library.Library)
    return call.product(loaded, problem, arrays, assemble(problem).instructions, **dataclasses.asdict(config))
