"""The "hopper" backend, as dispatch sees it."""

import jax

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic import crossover
from pallas_gemm._backends.mosaic.gradient import plans
from pallas_gemm._backends.mosaic.sm90 import mirror
from pallas_gemm._backends.mosaic.sm90.heuristics import candidate_configs, default_config
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import Groups
from pallas_gemm._core.problem import Arrays, Problem, WeightGradient
from pallas_gemm.configs import HopperConfig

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
    return None if device.arch == "sm_90" else f"it needs an SM90 GPU, and the device is {device.arch}"


def why_not(problem: Problem, device: Device) -> str | None:
    if reason := _why_not_here(device):
        return reason
    return operands.why_not_on_tensor_cores(problem)


def why_slow(problem: Problem, device: Device) -> str | None:
    return crossover.why_xla_is_faster(problem)


def config_fault(problem: Problem, config: HopperConfig, device: Device) -> str | None:
    return Plan(problem, config).fault() if config.swap is True else mirror.fault(problem, config)


def run(problem: Problem, arrays: Arrays, config: HopperConfig, device: Device) -> jax.Array:
    # Imported late, because importing Pallas is slow and dispatch does not need it.
    from pallas_gemm._backends.mosaic.sm90 import kernel

    arrays = operands.prepared(problem, arrays, Plan(problem, config).x_dtype)
    if config.swap:
        return kernel.run(Plan(problem, config), arrays, device)
    return kernel.run(mirror.plan(problem, config), mirror.arrays(problem, arrays), device)


def why_no_weight_gradient(problem: WeightGradient, device: Device) -> str | None:
    return _why_not_here(device) or plans.why_not(problem)


def weight_gradient(
    problem: WeightGradient, left: jax.Array, right: jax.Array, groups: Groups, device: Device
) -> jax.Array:
    from pallas_gemm._backends.mosaic.gradient import factors
    from pallas_gemm._backends.mosaic.sm90 import gradient_kernel

    inputs = factors.Factors.of(left, right, groups, problem.experts, device)
    return gradient_kernel.run(plans.for_hopper(problem, device), inputs, device)
