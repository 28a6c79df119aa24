"""The "blackwell" backend, as dispatch sees it."""

import jax

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic import crossover
from pallas_gemm._backends.mosaic.sm100 import limits
from pallas_gemm._backends.mosaic.sm100.heuristics import candidate_configs, default_config
from pallas_gemm._backends.mosaic.sm100.plan import Plan
from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import Groups
from pallas_gemm._core.problem import Arrays, Problem, WeightGradient
from pallas_gemm.configs import BlackwellConfig

__all__ = [
    "candidate_configs",
    "config_fault",
    "default_config",
    "run",
    "weight_gradient",
    "why_no_weight_gradient",
    "why_not",
    "why_slow",
]


def _why_not_here(device: Device) -> str | None:
    if not device.has_tensor_memory:
        return f"it needs an SM100 or SM103 GPU, and the device is {device.arch}"
    return None


def why_not(problem: Problem, device: Device) -> str | None:
    return _why_not_here(device) or operands.why_not_on_tensor_cores(problem)


def why_slow(problem: Problem, device: Device) -> str | None:
    return crossover.why_xla_is_faster(problem)


def config_fault(problem: Problem, config: BlackwellConfig, device: Device) -> str | None:
    return limits.fault(Plan(problem, config))


def run(problem: Problem, arrays: Arrays, config: BlackwellConfig, device: Device) -> jax.Array:
    # Imported late, because importing Pallas is slow and dispatch does not need it.
    from pallas_gemm._backends.mosaic.sm100 import kernel, scale_layout

    plan = Plan(problem, limits.legal(problem, config))
    return kernel.run(plan, scale_layout.prepared(plan, arrays), device)


def why_no_weight_gradient(problem: WeightGradient, device: Device) -> str | None:
    return _why_not_here(device) or operands.why_not_transposed(problem)


def weight_gradient(
    problem: WeightGradient, left: jax.Array, right: jax.Array, groups: Groups, device: Device
) -> jax.Array:
    from pallas_gemm._backends.mosaic.loaders import factors
    from pallas_gemm._backends.mosaic.sm100 import gradient_kernel, gradient_plan

    inputs = factors.as_arrays(left, right, groups, problem.experts, device)
    return gradient_kernel.run(gradient_plan.for_blackwell(problem, device), inputs, device)
