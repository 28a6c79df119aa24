"""The "skinny" backend, as dispatch sees it. As in `sm90`, the rest of the folder is imported late."""

import jax

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic import crossover
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm.configs import SkinnyConfig


def why_not(problem: Problem, device: Device) -> str | None:
    if device.platform != "cuda" or device.capability < 90:
        return f"it needs an NVIDIA GPU from SM90 on, and the device is {device.arch}"
    if problem.groups is not None:
        return "it takes no groups"
    if problem.w_bits > 16:
        return f"w is {problem.w_type}, and must have at most 16 bits"
    if problem.w_bits < 16 and not problem.transpose_rhs:
        return "it decodes only weights that are [N, K]"
    return operands.why_not_on_tensor_cores(problem)


def why_slow(problem: Problem, device: Device) -> str | None:
    return crossover.why_xla_is_faster(problem) or crossover.why_skinny_is_slower(problem, device)


def default_config(problem: Problem, device: Device) -> SkinnyConfig:
    from pallas_gemm._backends.mosaic.skinny import heuristics

    return heuristics.default_config(problem, device)


def candidate_configs(problem: Problem, device: Device) -> list[SkinnyConfig]:
    from pallas_gemm._backends.mosaic.skinny import heuristics

    return heuristics.candidate_configs(problem, device)


def config_fault(problem: Problem, config: SkinnyConfig, device: Device) -> str | None:
    from pallas_gemm._backends.mosaic.skinny import mainloops, plan

    return mainloops.fault(plan.Plan(problem, config), device)


def run(problem: Problem, arrays: Arrays, config: SkinnyConfig, device: Device) -> jax.Array:
    from pallas_gemm._backends.mosaic.skinny import kernel, plan

    planned = plan.Plan(problem, config, operands.gate_and_up_are_interleaved(problem, arrays.w))
    arrays = operands.prepared(problem, arrays, planned.x_dtype)
    arrays = arrays._replace(x=arrays.x.reshape(problem.batch, problem.m, -1))
    return kernel.run(planned, arrays, device)[0]
