"""The rule that gives the Hopper kernel its config."""

import dataclasses
import functools
import math

from pallas_gemm._backends.mosaic import mirror
from pallas_gemm._backends.mosaic.hopper_plan import LEFT_ROWS, Plan, mainloop_for
from pallas_gemm._device import Device
from pallas_gemm._problem import Problem
from pallas_gemm._schedule import ceil_div, round_up
from pallas_gemm.configs import HopperConfig

# Each kind of tile at its greatest height.
_WIDE_PAIR = HopperConfig(tile_m=160, tile_n=256, pingpong=False, cluster_m=2)
_PINGPONG = HopperConfig(tile_m=192, tile_n=128)
_NARROW = HopperConfig(tile_m=128, tile_n=64)
_PLAIN_SHAPES = (  # Earlier ones win ties.
    HopperConfig(tile_m=256, tile_n=128, pingpong=False, cluster_n=2),
    _WIDE_PAIR,
    HopperConfig(tile_m=192, tile_n=128, cluster_n=2),
    HopperConfig(tile_m=128, tile_n=192, cluster_m=2),
    _PINGPONG,
    HopperConfig(tile_m=256, tile_n=128, pingpong=False),
    _NARROW,
)
_WIDE = HopperConfig(tile_m=128, tile_n=256, pingpong=False)
_TALL = HopperConfig(tile_m=192, tile_n=128, pingpong=False)
_SHAPES = {
    "plain": _PLAIN_SHAPES,
    "fp8": (
        dataclasses.replace(_WIDE, cluster_m=2),
        _WIDE,
        _TALL,
        HopperConfig(tile_m=64),
        _NARROW,
    ),
    "decoding": (_WIDE, dataclasses.replace(_TALL, tile_m=224), _TALL, _NARROW),
}

# The cost model's constants, in nanoseconds, fitted to H100 and H200 timings.
_CYCLE = 0.59
_ROW_INTO_BLOCK = 1.35  # 128 bytes into shared memory.
_ROW_INTO_CLUSTER = 1.6
_ROW_OUT_OF_L2 = 0.2  # The chip is limited by power, so these bytes cost time even when they overlap.
_ELEMENT_OF_EPILOGUE = 0.035
_FP8_STAGE = 50
_FP8_WAIT = 100  # For 64 rows' partial sums, which then take _FP8_COLUMN for each column of the tile.
_FP8_COLUMN = 1.0
_DECODING_CYCLES = 28  # For one instruction's weights. They add to the instruction's own.
_DECODING_START = 400  # Cycles, for each stage.
_LONE_CONSUMER = 1.3  # With no second warp to fill its waits.
_MIRRORING = 1.005  # A transposed store takes more and smaller steps.
_IDLE_SHARE = 0.85  # Idle multiprocessors leave power to the others, so a short wave costs less.

_SORTABLE_GROUPS = 2048  # Sorting reads all the groups once for each height.


def _mean_rows(problem: Problem) -> int:
    return max(ceil_div(problem.m, problem.groups or 1), 1)


def _fitted(problem: Problem, shape: HopperConfig, tallest: int = 256) -> HopperConfig:
    """`shape`, no taller than the problem can use."""
    plan, rows = Plan(problem, shape), _mean_rows(problem)
    tallest = min(tallest, shape.tile_m, round_up(max(problem.m, 1), 16))
    if problem.operand_kinds:  # They need registers beside the accumulators.
        tallest = min(tallest, 320 // max(plan.blocks, 1) // 16 * 16)
    if problem.groups is None:
        config = dataclasses.replace(shape, tile_m=_height(problem, dataclasses.replace(shape, tile_m=tallest)))
    else:
        # Routing is uneven, and a group that outgrows its tile reads its weights twice.
        roomy = 16 if plan.mainloop == "decoding" and rows <= 8 else max(round_up(4 * rows, 16), 64)
        # Short tiles all take as long as their weights take to load, so their order is of no account.
        sort = rows >= 96 and problem.groups <= _SORTABLE_GROUPS
        config = dataclasses.replace(shape, tile_m=min(tallest, roomy), sort_groups=sort)
    if plan.mainloop == "plain":
        return config
    return _for_fp8(config) if plan.mainloop == "fp8" else _for_decoding(config)


def _for_fp8(config: HopperConfig) -> HopperConfig:
    tile_m = round_up(config.tile_m, LEFT_ROWS)
    # A fourth stage of the largest tile would take the room that its stores need.
    stages = 3 if tile_m * config.tile_n == 128 * 256 else None
    return dataclasses.replace(config, tile_m=tile_m, row_step=LEFT_ROWS if tile_m > LEFT_ROWS else 16, stages=stages)


def _for_decoding(config: HopperConfig) -> HopperConfig:
    if config.tile_m <= 16:  # What shared memory leaves is the L1 cache, which the scales pass through.
        return dataclasses.replace(config, row_step=8, stages=4 if config.tile_n == 256 else None)
    # Each height is a mainloop to compile, and these are long.
    return dataclasses.replace(config, row_step=16 if config.tile_m <= 64 else 32)


def candidate_configs(problem: Problem, device: Device) -> list[HopperConfig]:
    """The likeliest first."""
    costs = {config: nanoseconds(problem, config, device) for config in _valid_configs(problem)}
    if mirror.why_not(problem) is None:  # Its tiles may fill the last wave better.
        mirrored = mirror.problem(problem)
        for config in (each for each in _valid_configs(mirrored) if _holds_rows_well(each.tile_n, problem.m)):
            stepped = dataclasses.replace(config, row_step=math.gcd(config.tile_m, 32))
            costs[mirror.config(stepped)] = _MIRRORING * nanoseconds(mirrored, config, device)
    return sorted(costs, key=costs.__getitem__)


def _holds_rows_well(lines: int, m: int) -> bool:
    """On wgmma's fixed side. TMA is slow to fill many absent rows, and few rows should read the weights once."""
    return -m % lines <= 24 and (m <= lines or m > 256)


def _valid_configs(problem: Problem) -> list[HopperConfig]:
    heights = range(256, 0, -16) if problem.groups is None else [256]
    shapes = [shape for shape in _SHAPES[mainloop_for(problem)] if _suits(problem, shape)]
    configs = dict.fromkeys(_fitted(problem, shape, height) for shape in shapes for height in heights)
    return [config for config in configs if Plan(problem, config).fault() is None and Plan(problem, config).stages > 2]


def _suits(problem: Problem, shape: HopperConfig) -> bool:
    """FP8's 64-row instructions leave a pair of blocks too much to waste at the end of each group."""
    return mainloop_for(problem) != "fp8" or problem.groups is None or shape.cluster_m == 1


@functools.lru_cache(maxsize=1024)
def default_config(problem: Problem, device: Device) -> HopperConfig:
    if problem.groups is not None and mainloop_for(problem) == "plain":
        preferred = _preferred_for_groups(problem)
        if _waves(problem, preferred, device) >= 2:
            return preferred
    return candidate_configs(problem, device)[0]


def _preferred_for_groups(problem: Problem) -> HopperConfig:
    """The best tile when there are enough of them to keep every multiprocessor busy."""
    rows = _mean_rows(problem)
    if problem.n <= 64 or rows <= 32:
        return _fitted(problem, _PINGPONG if problem.gating else _NARROW)
    if rows < 384:  # Reading the weights takes as long as multiplying them, and clusters only add waiting.
        return _fitted(problem, _PINGPONG)
    # A pair along M reads the weights half as often. A long mainloop dwarfs an epilogue that is not hidden.
    if problem.k * problem.w_dtype.itemsize < 8192 or problem.n < 256:
        return _fitted(problem, dataclasses.replace(_PINGPONG, cluster_m=2))
    return _fitted(problem, _WIDE_PAIR, 160 if rows < 2048 else 128)


def _row_tiles(problem: Problem, config: HopperConfig) -> float:
    """The clusters' tiles along a batch entry or a mean group. Uneven groups waste half of one."""
    tiles = _mean_rows(problem) / (config.tile_m * config.cluster_m)
    return math.ceil(tiles) if problem.groups is None else max(tiles + 0.5, 1)


def _height(problem: Problem, config: HopperConfig) -> int:
    return round_up(math.ceil(_mean_rows(problem) / _row_tiles(problem, config) / config.cluster_m), 16)


def _waves(problem: Problem, config: HopperConfig, device: Device) -> float:
    plan = Plan(problem, config)
    spans = problem.batch if problem.groups is None else min(problem.groups, problem.m)
    tiles = spans * _row_tiles(problem, config) * plan.schedule(fills=False).column_tiles
    return tiles / (device.cores // plan.cluster_size)


def _multiplying(plan: Plan, height: int) -> float:
    """The nanoseconds that a stage's products take."""
    config = plan.config
    if plan.mainloop == "fp8":
        return _FP8_STAGE + ceil_div(height, LEFT_ROWS) * (_FP8_WAIT + config.tile_n * _FP8_COLUMN)
    instructions = config.tile_n / 64 * plan.x_boxes * 4
    if plan.mainloop == "plain":  # A wgmma takes height / 2 cycles, or as long as shared memory needs to feed it.
        return instructions * max(height / 2, 32 + height / 4) * _CYCLE
    cycles = _DECODING_CYCLES + (height / 4 if plan.by_mma else max(height / 2, 24))
    return (instructions * cycles + _DECODING_START) * _CYCLE * (_LONE_CONSUMER if config.pingpong else 1)


def nanoseconds(problem: Problem, config: HopperConfig, device: Device) -> float:
    plan, height = Plan(problem, config), _height(problem, config)
    x_rows, w_rows = height * plan.x_boxes, config.tile_n * plan.w_row_bytes / 128
    from_l2 = (x_rows / config.cluster_n + w_rows / config.cluster_m) * _ROW_OUT_OF_L2
    loading = (x_rows + w_rows) * (_ROW_INTO_CLUSTER if plan.cluster_size > 1 else _ROW_INTO_BLOCK)
    mainloop = plan.steps * max(_multiplying(plan, height) + from_l2, loading)
    epilogue = height * config.tile_n * _ELEMENT_OF_EPILOGUE
    waves = _waves(problem, config, device)
    if waves <= 1 and plan.cluster_size > 1:  # Too short to meet the power limit, so pairing only adds waiting.
        return math.inf
    if problem.groups is None:
        waves = _IDLE_SHARE * math.ceil(waves) + (1 - _IDLE_SHARE) * waves
    waves = max(waves, 1)
    return waves * mainloop + epilogue * (1.5 if config.pingpong else waves)
