"""The "hopper" backend, as dispatch sees it.

The rest of the folder is imported late, because it needs Pallas, which is slow to import and of no use off this GPU.
"""

from typing import Any

import jax
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic import crossover
from pallas_gemm._core import Arrays, Device, Groups, Problem, WeightGradient
from pallas_gemm._core.factor_blocks import Blocks
from pallas_gemm._core.row_splits import RowSplits
from pallas_gemm._formats.qarray import QArray
from pallas_gemm.configs import HopperConfig


def _why_not_here(device: Device) -> str | None:
    return None if device.arch == "sm_90" else f"it needs an SM90 GPU, and the device is {device.arch}"


def why_not(problem: Problem, device: Device) -> str | None:
    return _why_not_here(device) or operands.why_not_on_tensor_cores(problem)


def why_slow(problem: Problem, device: Device) -> str | None:
    return crossover.why_xla_is_faster(problem)


def default_config(problem: Problem, device: Device) -> HopperConfig:
    from pallas_gemm._backends.mosaic.sm90 import heuristics

    return heuristics.default_config(problem, device)


def candidate_configs(problem: Problem, device: Device) -> list[HopperConfig]:
    from pallas_gemm._backends.mosaic.sm90 import heuristics

    return heuristics.candidate_configs(problem, device)


def config_fault(problem: Problem, config: HopperConfig, device: Device) -> str | None:
    from pallas_gemm._backends.mosaic.sm90 import transposed

    return transposed.fault(problem, config)


def run(problem: Problem, arrays: Arrays, config: HopperConfig, device: Device) -> jax.Array:
    return run_extended(problem, arrays, config, device)[0]


def why_not_extended(problem: Problem, device: Device) -> str | None:
    return why_not(problem, device) or operands.why_not_extended(problem)


def run_extended(problem: Problem, arrays: Arrays, config: HopperConfig, device: Device) -> list[Any]:
    from pallas_gemm._backends.mosaic.sm90 import kernel, transposed

    mainloop = transposed.mainloop(problem, config)
    arrays = operands.prepared(problem, arrays, mainloop.x_dtype)
    return kernel.run(mainloop, arrays if config.swap else transposed.arrays(problem, arrays), device)


def why_no_weight_gradient(problem: WeightGradient, device: Device) -> str | None:
    return _why_not_here(device) or operands.why_not_transposed(problem)


def gradient_configs(problem: WeightGradient, device: Device) -> list[HopperConfig]:
    from pallas_gemm._backends.mosaic.sm90 import gradient

    return gradient.configs(problem, device)


def gradient_fault(problem: WeightGradient, config: HopperConfig, device: Device) -> str | None:
    from pallas_gemm._backends.mosaic.sm90 import gradient

    return gradient.fault(problem, config)


def quantized_factor(blocks: Blocks, factor: Any, device: Device) -> QArray:
    from pallas_gemm._backends.mosaic.auxiliary import factor_kernel

    return factor_kernel.quantized(blocks, factor, device)


def total_of_parts(splits: RowSplits, parts: jax.Array, dtype: np.dtype, device: Device) -> jax.Array:
    from pallas_gemm._backends.mosaic.auxiliary import parts_kernel

    return parts_kernel.total(splits, parts, dtype, device)


def weight_gradient(
    problem: WeightGradient, left: Any, right: Any, groups: Groups, device: Device, config: HopperConfig | None = None
) -> jax.Array:
    from pallas_gemm._backends.mosaic.sm90 import gradient

    return gradient.run(problem, left, right, groups, config or gradient.configs(problem, device)[0], device)
