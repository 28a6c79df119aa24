"""The "gluon" backend, as dispatch sees it."""

import jax

from pallas_gemm._backends.gluon.limits import CHIPS, candidate_configs, config_fault, default_config, why_too_large
from pallas_gemm._compat.triton_launcher import why_not_installed
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm._epilogue.program import IDENTITY
from pallas_gemm.configs import GluonConfig

__all__ = ["candidate_configs", "config_fault", "default_config", "run", "why_not", "why_slow"]


def why_not(problem: Problem, device: Device) -> str | None:
    wrong_chip = device.arch not in CHIPS and f"it needs one of {', '.join(CHIPS)}, and the device is {device.arch}"
    if lacking := [reason for reason in (wrong_chip, why_not_installed("gluon")) if reason]:
        return ", and ".join(lacking)
    if device.simulated:
        return "Pallas's interpreter cannot run a Gluon kernel"
    if problem.groups is not None:
        return "it takes no groups"
    if problem.x_dtype != problem.w_dtype or problem.x_dtype.itemsize != 2 or problem.out_dtype.itemsize == 1:
        return "it takes two bfloat16 or two float16 operands, and gives no float8"
    if problem.program != IDENTITY:
        return "it adds a bias, but holds no epilogue"
    return why_too_large(problem, device)


def why_slow(problem: Problem, device: Device) -> str | None:
    if device.arch == "sm_90":
        return "its Hopper form uses mma.sync, and XLA is faster"
    return None if CHIPS[device.arch].has_roles else f"{device.arch} cannot give its warps separate roles"


def run(problem: Problem, arrays: Arrays, config: GluonConfig, device: Device) -> jax.Array:
    # Imported late, because Triton is optional and slow to import.
    from pallas_gemm._backends.gluon import launch

    return launch.run(problem, arrays, config, device)
