"""Which CUDA-core kernel takes a product, the limits of its config, and the default. See also ffi/layout.h."""

import dataclasses

from pallas_gemm._backends import refusal
from pallas_gemm._backends.ffi.assembler import Source, assemble
from pallas_gemm._core import Device, Problem, ceil_div
from pallas_gemm.configs import FfiConfig

VECTOR_BYTES = 16
_TILE_N = 128
_ROWS_PER_WARP = 8
_PADDING = 4
_SLOT_WORDS_PER_WARP = 32 * 32
_SHARED_BYTES = 48 * 1024  # What a block gets on every NVIDIA GPU without asking.
_LIMITS = {"tile_m": 1024, "tile_k": 1024, "warps": 8}
_LONGEST_RESIDENT_K = 40
_LONGEST_STRIP_K = 8
_STRIP_BYTES = 32 * VECTOR_BYTES
_STRIP_WARPS_PER_CORE = 16
_SCALINGS = [("mul_f", source) for source in (Source.CONSTANT, Source.ARRAY, Source.PER_EXPERT)]


def why_no_strips(problem: Problem) -> str | None:
    """Why the tile kernel must run it. The handler also looks at the epilogue's operands, which are not known here."""
    if not 0 < problem.k <= _LONGEST_STRIP_K:
        return f"K is not from 1 to {_LONGEST_STRIP_K}"
    if not problem.x_dtype == problem.w_dtype == problem.out_dtype:
        return "x, w and the result are not of one type"
    if problem.transpose_out:
        return "the result is transposed"
    if any(bound * problem.out_dtype.itemsize % VECTOR_BYTES for bound in (*problem.plane_splits, problem.out_n)):
        return f"N or a plane split is not a multiple of {VECTOR_BYTES} bytes"
    steps = [(step.operation, step.source) for step in assemble(problem).instructions]
    if steps[:1] and steps[0] in _SCALINGS:
        del steps[0]
    if problem.gating or steps not in ([], [("add_f", Source.ARRAY)]):
        return "the epilogue is more than `scale * acc + residual`"
    return None


def _shared_bytes(problem: Problem, config: FfiConfig) -> int:
    if problem.k <= config.tile_k:
        rows, weight_tiles = 4 * ceil_div(config.tile_m, 4), 2 if problem.gating else 1
    else:
        rows, weight_tiles = config.warps * _ROWS_PER_WARP, 1
    operands = min(config.tile_k, problem.k) * (rows + _PADDING + weight_tiles * (_TILE_N + _PADDING))
    return 4 * (operands + assemble(problem).slots * config.warps * _SLOT_WORDS_PER_WARP)


def _blocks(problem: Problem, tile_m: int) -> int:
    return problem.batch * ceil_div(problem.m, tile_m) * ceil_div(problem.out_n, _TILE_N)


def config_fault(problem: Problem, config: FfiConfig, device: Device) -> str | None:
    for field, limit in _LIMITS.items():
        value = getattr(config, field)
        if type(value) is not int or not 1 <= value <= limit:
            return refusal(config, field, f"an integer from 1 to {limit}")
    if (needed := _shared_bytes(problem, config)) > _SHARED_BYTES:
        field = "warps" if assemble(problem).slots and config.warps > 1 else "tile_k"
        return refusal(config, field, f"less: a block needs {needed} bytes of shared memory, and has {_SHARED_BYTES}")
    if _blocks(problem, config.tile_m) >= 2**31:
        return refusal(config, "tile_m", "more: the grid would have 2^31 blocks or more")
    return None


def default_config(problem: Problem, device: Device) -> FfiConfig:
    return (_for_tiles if why_no_strips(problem) else _for_strips)(problem, device)


def _for_strips(problem: Problem, device: Device) -> FfiConfig:
    """The fewest rows with which all warps run at once. If they cannot, short waves leave the least idle."""
    strips = problem.batch * ceil_div(problem.out_n * problem.out_dtype.itemsize, _STRIP_BYTES)
    at_once = _STRIP_WARPS_PER_CORE * device.cores
    heights = (rows for rows in (1, 2, 4, 8, 16, 32, 64) if strips * ceil_div(problem.m, rows) <= at_once)
    return FfiConfig(tile_m=next(heights, 32), tile_k=problem.k, warps=4)


def _for_tiles(problem: Problem, device: Device) -> FfiConfig:
    # A block takes its groups one after another, so it should meet few.
    mean_rows, is_short = problem.rows_per_group, problem.k <= _LONGEST_RESIDENT_K
    tile_m = 128 if is_short else 64
    while tile_m > _ROWS_PER_WARP and (tile_m >= 8 * mean_rows or _blocks(problem, tile_m) < 2 * device.cores):
        tile_m //= 2
    warps = 4 if is_short else 8
    config = FfiConfig(tile_m=tile_m, tile_k=max(problem.k, 1) if is_short else 32, warps=warps)
    while _shared_bytes(problem, config) > _SHARED_BYTES:
        if config.tile_k > 16:
            config = dataclasses.replace(config, tile_k=16)
        elif config.warps > 1:
            config = dataclasses.replace(config, warps=config.warps // 2)
        else:
            config = dataclasses.replace(config, tile_k=config.tile_k // 2)
    return config


def candidate_configs(problem: Problem, device: Device) -> list[FfiConfig]:
    default = default_config(problem, device)
    heights = (ceil_div(default.tile_m, 2), default.tile_m, 2 * default.tile_m)
    varied = (dataclasses.replace(default, tile_m=rows, warps=warps) for rows in heights for warps in (2, 4, 8))
    return [config for config in dict.fromkeys([default, *varied]) if config_fault(problem, config, device) is None]
