"""Chooses configs by rule: the largest tile that the rows fill, that fills the device, and that fits in it."""

import dataclasses
import itertools
import math

from pallas_gemm._backends.triton.plan import (
    FP8_TERMS,
    Plan,
    fp8_meets_fp8,
    instruction_dtype,
    multiplies_on_cuda_cores,
    rows_per_expert,
)
from pallas_gemm._device import Device
from pallas_gemm._problem import Problem, WeightGradient
from pallas_gemm._schedule import ceil_div
from pallas_gemm.configs import TritonConfig

_COST_OF_HALF_WIDTH = 0.56  # A tile of 128 by 128 takes this share of the time of one twice as wide.


def _covering(size: float, smallest: int, largest: int) -> int:
    """The least power of two that holds `size`, within limits."""
    return min(max(1 << (int(size) - 1).bit_length(), smallest), largest) if size >= 1 else smallest


def _largest_tile(problem: Problem, device: Device) -> tuple[int, int, int]:
    """What the registers hold without spilling."""
    if multiplies_on_cuda_cores(problem.precision, instruction_dtype(problem, device), device):
        return 128, 64, 32 if 1 in (problem.x_dtype.itemsize, problem.w_dtype.itemsize) else 16
    if fp8_meets_fp8(problem):  # A step has sums of its own, and gfx942 also converts each byte.
        return 128, 128, FP8_TERMS // (2 if device.arch == "gfx942" else 1)
    if instruction_dtype(problem, device).itemsize == 4:
        return 128, 128, 32
    is_bare = "array" not in problem.operand_kinds and (problem.out_dtype.itemsize == 2 or device.platform == "cuda")
    # Rows that are not whole units of 16 bytes are loaded by elements, each with an address in registers.
    is_aligned = problem.k % 8 == 0 and (problem.transpose_rhs or problem.out_n % 8 == 0)
    if not (is_bare and is_aligned and problem.x_dtype.itemsize == 2):
        return 128, 128, 64 if is_aligned else 32
    return (128, 256, 64) if problem.w_dtype.itemsize == 2 else (256, 128, 64)  # Tall tiles decode weights less often.


def default_config(problem: Problem, device: Device) -> TritonConfig:
    tallest, widest, deepest = _largest_tile(problem, device)
    is_on_cuda_cores = multiplies_on_cuda_cores(problem.precision, instruction_dtype(problem, device), device)
    rows = rows_per_expert(problem)
    # Groups are uneven, so their tiles have room for more than the mean.
    tile_m = _covering(rows if problem.groups is None else min(1.5 * rows, problem.m), 16, 128)
    tile_m = tallest if rows >= 2 * tallest else tile_m
    tile_n = _covering(problem.n, 32, widest if tile_m == 128 else min(widest, 128))
    row_tiles = problem.batch * max(ceil_div(problem.m, tile_m), min(problem.groups or 0, problem.m))

    def waves(width: int) -> float:
        return row_tiles * ceil_div(problem.n, width) / device.cores

    if tile_n == 256 and _COST_OF_HALF_WIDTH * math.ceil(waves(128)) < math.ceil(waves(256)):
        tile_n = 128
    if tile_m == 256 and waves(tile_n) < 0.75:
        tile_m, row_tiles = 128, 2 * row_tiles
    while tile_n > 32 and waves(tile_n) < 0.75:
        tile_n //= 2
    is_plain = problem.x_dtype.itemsize == problem.w_dtype.itemsize == 2
    if tile_m <= 32 and not is_on_cuda_cores:
        deepest = min(2 * deepest, FP8_TERMS)
    warps = 8 if tile_m * tile_n >= 128 * (256 if is_plain else 128) else 4
    # With a stage less, two blocks of four warps share a multiprocessor.
    stages = 2 if device.platform == "rocm" else 3 if warps == 4 and tile_m * tile_n >= 128 * min(widest, 128) else 4
    config = TritonConfig(
        tile_m=tile_m, tile_n=tile_n, tile_k=min(_covering(problem.k, 32, 256), deepest), warps=warps, stages=stages
    )
    while Plan(problem, config, device).pipeline_bytes > device.shared_bytes:
        if config.stages > 3:
            config = dataclasses.replace(config, stages=config.stages - 1)
        else:
            config = dataclasses.replace(config, tile_k=config.tile_k // 2)
    return config


def candidate_configs(problem: Problem, device: Device) -> list[TritonConfig]:
    """The default, and the valid configs that differ from it in one way."""
    default = default_config(problem, device)
    changes: list[dict[str, int]] = [{}, {"swap_operands": not default.swap_operands}]
    changes += [{"stages": default.stages + more} for more in (-1, 1)]
    for field, larger in itertools.product(("tile_m", "tile_n", "tile_k", "warps"), (False, True)):
        changes.append({field: getattr(default, field) * 2 if larger else getattr(default, field) // 2})
    configs = [dataclasses.replace(default, **change) for change in changes]  # type: ignore[arg-type]
    return [config for config in configs if Plan(problem, config, device).fault() is None]


def gradient_config(problem: WeightGradient, device: Device) -> TritonConfig:
    is_on_cuda_cores = multiplies_on_cuda_cores(problem.precision, problem.dtype, device)
    tile_m, tile_n = _covering(problem.p, 16, 128), _covering(problem.q, 16, 64 if is_on_cuda_cores else 128)
    if device.platform == "rocm":
        return TritonConfig(tile_m=tile_m, tile_n=tile_n, tile_k=32, stages=2)
    is_long = problem.m >= 1024 * problem.groups and problem.out.size >= 2 * device.cores * 128 * 256
    if is_long and problem.dtype.itemsize == 2 and tile_m == 128 and problem.q >= 256:
        return TritonConfig(tile_m=128, tile_n=256, tile_k=32, warps=8, stages=4)
    return TritonConfig(tile_m=tile_m, tile_n=tile_n, tile_k=16 if is_on_cuda_cores else 32, stages=3)
