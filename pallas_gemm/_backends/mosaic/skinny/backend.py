"""The "skinny" backend, as dispatch sees it."""

import jax

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic import crossover
from pallas_gemm._backends.mosaic.skinny.direct_plan import DirectPlan, plan_for
from pallas_gemm._backends.mosaic.skinny.heuristics import candidate_configs, default_config
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Arrays, Problem
from pallas_gemm.configs import SkinnyConfig

__all__ = ["candidate_configs", "config_fault", "default_config", "run", "why_not", "why_slow"]


def why_not(problem: Problem, device: Device) -> str | None:
    if device.platform != "cuda" or device.capability < 90:
        return f"it needs an NVIDIA GPU from SM90 on, and the device is {device.arch}"
    if problem.groups is not None:
        return "it takes no groups"
    if problem.w_dtype.itemsize != 2:
        return f"w is {problem.w_type}, and must be bfloat16 or float16"
    return operands.why_not(problem)


def why_slow(problem: Problem, device: Device) -> str | None:
    return crossover.why_xla_is_faster(problem) or crossover.why_skinny_is_slower(problem, device)


def config_fault(problem: Problem, config: SkinnyConfig, device: Device) -> str | None:
    return plan_for(problem, config).fault(device)


def run(problem: Problem, arrays: Arrays, config: SkinnyConfig, device: Device) -> jax.Array:
    # Imported late, because importing Pallas is slow and dispatch does not need it.
    from pallas_gemm._backends.mosaic.skinny import direct_kernel, kernel

    arrays = operands.prepared(problem, arrays, problem.w_dtype)
    arrays = arrays._replace(x=arrays.x.reshape(problem.batch, problem.m, -1))
    plan = plan_for(problem, config, interleaved=operands.gate_and_up_are_interleaved(problem, arrays.w))
    if isinstance(plan, DirectPlan):
        return direct_kernel.run(plan, arrays, device)
    return kernel.run(plan, arrays, device)
