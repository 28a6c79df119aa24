"""Chooses configs by rule: the largest tile that the rows fill, that fills the device, and that fits in it."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

from pallas_gemm._backends.operands import FP8_TERMS, fp8_meets_fp8
from pallas_gemm._backends.triton.chips import (
    computes_in_pairs,
    has_scaled_instructions,
    multiplies_on_cuda_cores,
    uses_mma_sync,
)
from pallas_gemm._backends.triton.compilers import uses_package
from pallas_gemm._backends.triton.plan import (
    SCALED_TERMS,
    Plan,
    gradient_fault,
    instruction_dtype,
    shifts_columns,
    why_not_block_scaled,
    why_not_packed,
)
from pallas_gemm._core import Device, Problem, WeightGradient, ceil_div
from pallas_gemm._formats.encodings import FP4
from pallas_gemm.configs import TritonConfig

# The time of a tile of 128 rows, over that of one with 256 columns.
_COST_OF_WIDTH = {128: 0.56, 160: 0.69, 288: 1.16, 320: 1.24, 384: 1.47}
_COST_OF_SWAPPING = 1.02
_COST_OF_TALL_E2M1 = 1.2  # Of 192 rows over 128. Decoding takes most of the time, and is the same for both.
_FEWEST_TERMS = 1024  # A shorter share of K would not be worth the second launch.
_MOST_SHARES = 8


def _covering(size: float, smallest: int, largest: int) -> int:
    """The least power of two that holds `size`, within limits."""
    return min(max(1 << (int(size) - 1).bit_length(), smallest), largest) if size >= 1 else smallest


def _largest_config(problem: Problem, device: Device) -> TritonConfig:
    """The largest tile that the registers hold without spilling."""
    dtype, is_plain = instruction_dtype(problem, device), problem.x_dtype.itemsize == problem.w_dtype.itemsize == 2
    square = TritonConfig(tile_k=64, warps=8, stages=2 if device.platform == "rocm" else 4)
    # Rows that are not whole units of 16 bytes are loaded in pieces, each with an address in registers.
    is_ragged = problem.k % 8 or (not problem.transpose_rhs and problem.out_n % 8)
    if multiplies_on_cuda_cores(problem, device):
        if 1 in (problem.x_dtype.itemsize, problem.w_dtype.itemsize):
            return dataclasses.replace(square, tile_m=64, tile_n=64, tile_k=32, stages=3)
        return dataclasses.replace(square, tile_n=64, tile_k=16, warps=8 if is_ragged else 4, stages=3)
    if dtype.itemsize == 4 or is_ragged:
        return dataclasses.replace(square, tile_k=32)
    if fp8_meets_fp8(problem):  # Each step has sums of its own.
        return dataclasses.replace(square, tile_k=FP8_TERMS)
    has_wide_result = problem.out_dtype.itemsize != 2 and device.platform == "rocm"
    # mma.sync takes its operands from registers, which leaves no room for two products or for decoding.
    is_crowded = uses_mma_sync(device) and (problem.gating or not is_plain)
    if "array" in problem.operand_kinds or has_wide_result or is_crowded or problem.x_dtype.itemsize == 1:
        return square
    # Tall tiles decode each weight less often.
    return dataclasses.replace(square, tile_n=256) if is_plain else dataclasses.replace(square, tile_m=256)


class _LastWave(NamedTuple):
    shares: int  # Of each of its tiles.
    cost: float  # Of all the waves, where a whole one costs 1.


def _last_wave(problem: Problem, device: Device, waves: float) -> _LastWave:
    """For tiles that have a multiprocessor each. The second launch takes as long as the shortest share."""
    whole, left_over = _LastWave(1, math.ceil(waves)), round(waves % 1 * device.cores)
    if waves < 1 or not left_over or (shares := _shares_to_fill(problem, left_over, device.cores)) == 1:
        return whole
    split = _LastWave(shares, math.floor(waves) + 1 / shares + _FEWEST_TERMS / problem.k)
    return min(whole, split, key=lambda each: each.cost)


def _shares_to_fill(problem: Problem, tiles: int, blocks: int) -> int:
    """The most shares of each tile that are at most `blocks`. Only the GPU knows how many tiles groups make."""
    if problem.groups is not None:
        return 1
    return max(min(blocks // max(tiles, 1), problem.k // _FEWEST_TERMS, _MOST_SHARES), 1)


def _rows_to_hold(problem: Problem) -> float:
    """Groups are uneven, so their tiles have room for more than the mean."""
    return min(1.5 * problem.rows_per_group, problem.m)


def _tile(problem: Problem, device: Device, largest: TritonConfig) -> tuple[int, int]:
    tallest = largest.tile_m if problem.rows_per_group >= 512 else min(largest.tile_m, 128)
    height = _covering(_rows_to_hold(problem), 16, tallest)
    width = _covering(problem.n, 32, largest.tile_n if height == 128 else min(largest.tile_n, 128))

    def waves(height: int, width: int) -> float:
        row_tiles = problem.batch * max(ceil_div(problem.m, height), min(problem.groups or 0, problem.m))
        return row_tiles * ceil_div(problem.n, width) / device.cores

    if max(height, width) == 256:
        half, whole = (min(height, 128), min(width, 128)), waves(height, width)
        if _COST_OF_WIDTH[128] * math.ceil(waves(*half)) >= _last_wave(problem, device, whole).cost:
            return height, width
        height, width = half
    while width > 32 and waves(height, width) < 0.75:
        width //= 2
    return height, width


def _block_scaled(problem: Problem, config: TritonConfig) -> TritonConfig:
    tile_k = max(config.tile_k, SCALED_TERMS) if problem.x_format else config.tile_k
    return dataclasses.replace(config, block_scaled=True, tile_k=tile_k)


def _for_e2m1(problem: Problem, config: TritonConfig, device: Device) -> TritonConfig:
    """On NVIDIA the weights go from their bytes straight into the registers of the left operand."""
    packed = dataclasses.replace(config, packed_decode=True, swap_operands=True, stages=3)
    if _rows_to_hold(problem) <= 8:
        packed = dataclasses.replace(packed, tile_m=8, tile_k=config.tile_k if problem.k % 256 else 256)
    if config.tile_m <= 32:  # With fewer than four warps Hopper takes mma.sync too, which is faster here.
        return dataclasses.replace(packed, tile_n=64, warps=2)
    is_timed = device.arch == "sm_90" and config.tile_n >= 128
    if not is_timed:
        return config
    square, tall = (
        dataclasses.replace(packed, tile_m=rows, tile_n=128, warps=4) for rows in (min(config.tile_m, 128), 192)
    )
    if problem.groups is not None:  # A short tile leaves out its second band.
        return tall if _rows_to_hold(problem) > 128 else square
    of_square, of_tall = (ceil_div(Plan(problem, each, device).tiles, 2 * device.cores) for each in (square, tall))
    return tall if _COST_OF_TALL_E2M1 * of_tall < of_square else square


def _with_decoding(problem: Problem, config: TritonConfig, device: Device) -> TritonConfig:
    """Takes the way of decoding whose mainloop has fewer instructions."""
    format, has_few_rows = problem.w_format, config.tile_m <= 32
    if format is None:
        return config
    # With bfloat16 rows only the conversion is an instruction, and only on AMD.
    has_instruction = problem.x_format or (has_few_rows and device.platform == "rocm")
    if has_scaled_instructions(device) and has_instruction and why_not_block_scaled(problem, device) is None:
        return _block_scaled(problem, config)
    if format.encoding == FP4:
        is_packed = problem.x_dtype.itemsize == 2 and why_not_packed(problem, device) is None
        return _for_e2m1(problem, config, device) if is_packed else config
    has_pairs = computes_in_pairs(instruction_dtype(problem, device), device)
    if format.bits == 4:  # A few rows' sums can take the scales.
        is_shorter = has_pairs or (has_few_rows and (format.block_k or 0) >= config.tile_k)
    else:
        is_shorter = has_pairs and not has_few_rows
    config = dataclasses.replace(config, packed_decode=is_shorter and why_not_packed(problem, device) is None)
    is_int4 = config.packed_decode and format.bits == 4 and problem.x_format is None
    if is_int4 and device.platform == "cuda" and _rows_to_hold(problem) <= 8:
        tile_n = 64 if problem.gating else 32
        return dataclasses.replace(config, tile_m=8, tile_n=tile_n, warps=2, stages=3, swap_operands=True)
    return config


def _shares_a_multiprocessor(problem: Problem, device: Device) -> bool:
    """One block's FP8 sums are scaled while another's wgmma runs. A scale for each column too would spill registers."""
    format = problem.w_format
    is_shifted = shifts_columns(problem, 64)  # Gate and up each have half of a square tile.
    has_few_scales = format is None or format.block_k is None or (format.block_rows > 1 and not is_shifted)
    is_aligned = problem.k % 16 == 0 and problem.transpose_rhs
    return device.arch == "sm_90" and fp8_meets_fp8(problem) and has_few_scales and is_aligned


def _with_splits(plan: Plan) -> TritonConfig:
    problem, config, cores = plan.problem, plan.config, plan.device.cores
    if plan.tiles > cores and max(config.tile_m, config.tile_n) == 256:
        shares = _last_wave(problem, plan.device, plan.tiles / cores).shares
        return dataclasses.replace(config, split_k=shares, split_last_wave=shares > 1)
    blocks = 4 * cores if config.warps == 2 else cores
    return dataclasses.replace(config, split_k=_shares_to_fill(problem, plan.tiles, blocks))


def _best_filling(problem: Problem, config: TritonConfig, device: Device) -> TritonConfig:
    """`config`, or a tile of two bands if its waves take less time. Only plain products on Hopper were timed so."""
    is_plain = problem.x_dtype.itemsize == problem.w_dtype.itemsize == problem.out_dtype.itemsize == 2
    has_extras = problem.groups is not None or problem.gating or problem.transpose_out or problem.operand_kinds
    is_large = config.tile_m == 128 <= config.tile_n and config.tile_k == 64
    if device.arch != "sm_90" or not is_plain or has_extras or not is_large:
        return config

    def cost(tiled: TritonConfig) -> float:
        waves, side = Plan(problem, tiled, device).tiles / device.cores, max(tiled.tile_m, tiled.tile_n)
        if side == 256:
            return _last_wave(problem, device, waves).cost
        if tiled is not config and tiled.warps == 4 and waves <= 1:  # Such blocks are fast only in pairs.
            return math.inf
        return math.ceil(waves) * _COST_OF_WIDTH[side] * (_COST_OF_SWAPPING if tiled.swap_operands else 1)

    options = [config]
    for side, warps, stages in (160, 4, 3), (288, 8, 4), (320, 8, 4), (384, 8, 3):
        wide = dataclasses.replace(config, tile_n=side, warps=warps, stages=stages)
        options += [wide, dataclasses.replace(wide, tile_m=side, tile_n=128, swap_operands=True)]
    return min(options, key=cost)


def default_config(problem: Problem, device: Device) -> TritonConfig:
    largest = _largest_config(problem, device)
    tile_m, tile_n = _tile(problem, device, largest)
    # Few rows do little work in a step, so their steps are longer.
    deepest = largest.tile_k * (2 if tile_m <= 32 and not multiplies_on_cuda_cores(problem, device) else 1)
    tile_k = min(_covering(problem.k, 32, FP8_TERMS), deepest)
    config = dataclasses.replace(largest, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k)
    if tile_m * tile_n < largest.tile_m * largest.tile_n or _shares_a_multiprocessor(problem, device):
        # With a stage less, two square tiles share a multiprocessor.
        stages = min(config.stages, 3 if tile_m == tile_n == 128 else 4)
        config = dataclasses.replace(config, warps=4, stages=stages)
    config = _with_decoding(problem, _best_filling(problem, config, device), device)
    config = _with_splits(Plan(problem, config, device))
    if not Plan(problem, config, device).can_pipeline:
        config = dataclasses.replace(config, stages=1)
    while Plan(problem, config, device).pipeline_bytes > device.shared_bytes:
        if config.stages > 3:
            config = dataclasses.replace(config, stages=config.stages - 1)
        else:
            config = dataclasses.replace(config, tile_k=config.tile_k // 2)
    return config


def _neighbours(default: TritonConfig) -> list[TritonConfig]:
    """The default, and the configs that differ from it in one size."""
    changes: list[dict[str, Any]] = [{}, *({"stages": default.stages + more} for more in (-1, 1))]
    for field, larger in itertools.product(("tile_m", "tile_n", "tile_k", "warps"), (False, True)):
        changes.append({field: getattr(default, field) * 2 if larger else getattr(default, field) // 2})
    return [dataclasses.replace(default, **change) for change in changes]


def _splits(plan: Plan, largest: TritonConfig) -> list[TritonConfig]:
    """Splits of every tile while there are few, and splits that fill the last wave, also with the widest tiles."""
    config, cores = plan.config, plan.device.cores
    counts = [count for count in (1, 2, 4, _MOST_SHARES) if count * plan.tiles <= 4 * cores and count <= plan.steps]
    configs = [dataclasses.replace(config, split_k=count) for count in counts]
    widest = dataclasses.replace(config, tile_n=largest.tile_n, warps=largest.warps if config.tile_m > 64 else 4)
    for each in (dataclasses.replace(plan, config=tiled) for tiled in (config, widest)):
        if (left_over := each.tiles % cores) and (count := _shares_to_fill(plan.problem, left_over, cores)) > 1:
            configs.append(dataclasses.replace(each.config, split_k=count, split_last_wave=each.tiles > cores))
    return configs


def candidate_configs(problem: Problem, device: Device) -> list[TritonConfig]:
    """The default, and the valid configs that differ from it in one way."""
    default = default_config(problem, device)
    flags = ["swap_operands", "packed_decode", *["triton_package"] * (not uses_package(default))]
    configs = [
        default,
        *(dataclasses.replace(default, **{flag: not getattr(default, flag)}) for flag in flags),  # type: ignore[arg-type]
        dataclasses.replace(default, block_scaled=False) if default.block_scaled else _block_scaled(problem, default),
        *_splits(Plan(problem, default, device), _largest_config(problem, device)),
        *_neighbours(default),
        *(dataclasses.replace(default, **{side: getattr(default, side) * 3 // 2}) for side in ("tile_m", "tile_n")),
    ]
    return [config for config in dict.fromkeys(configs) if Plan(problem, config, device).fault() is None]


def gradient_configs(problem: WeightGradient, device: Device) -> list[TritonConfig]:
    """The default, and the valid configs that differ from it in one size."""
    configs = _neighbours(gradient_config(problem, device))
    return [config for config in configs if gradient_fault(problem, config, device) is None]


def gradient_config(problem: WeightGradient, device: Device) -> TritonConfig:
    is_on_cuda_cores = multiplies_on_cuda_cores(problem, device)
    tile_m, tile_n = _covering(problem.p, 16, 128), _covering(problem.q, 16, 64 if is_on_cuda_cores else 128)
    if device.platform == "rocm":
        return TritonConfig(tile_m=tile_m, tile_n=tile_n, tile_k=32, stages=2)
    is_long = problem.m >= 1024 * problem.groups and problem.out.size >= 2 * device.cores * 128 * 256
    if is_long and problem.dtype.itemsize == 2 and tile_m == 128 and problem.q >= 256:
        return TritonConfig(tile_m=128, tile_n=256, tile_k=32, warps=8, stages=4)
    is_crowded = uses_mma_sync(device) and problem.dtype.itemsize == 4 and tile_m == tile_n == 128
    tile_k, warps = 16 if is_on_cuda_cores else 32, 8 if is_crowded else 4
    return TritonConfig(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, warps=warps, stages=3)
