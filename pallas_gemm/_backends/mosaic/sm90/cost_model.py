"""Estimates the Hopper kernel's time, from waves of tiles, bytes moved and instruction times."""

import math

from pallas_gemm._backends.mosaic.sm90.plan import LEFT_ROWS, Plan
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import ceil_div, round_up
from pallas_gemm.configs import HopperConfig

# In nanoseconds, fitted to H200 timings so that the fastest config comes first. The sum is only a rough time.
_CYCLE = 0.59
_ROW_INTO_BLOCK = 1.36  # 128 bytes into shared memory.
_APART_IN_K = 0.4  # More for each further block of a split: only neighbours that ask for one line share its trip.
_ROW_READ_AGAIN = 0.5
_ABSENT_ROW = 2.5  # TMA is slower to fill one with zeros than to load one.
_ROW_OUT_OF_L2 = 0.17  # The chip is limited by power, so these bytes cost time even when they overlap.
_ELEMENT_OF_EPILOGUE = 0.045
_ADDING_SPLITS = 500
_ELEMENT_SENT = 0.1
_FP8_STAGE = 50
_FP8_WAIT = 100  # For 64 rows' partial sums, which then take _FP8_COLUMN for each column of the tile.
_FP8_COLUMN = 1.0
_DECODING_CYCLES = 28  # For one instruction's weights. They add to the instruction's own.
_DECODING_START = 400  # Cycles, for each stage.
_LONE_CONSUMER = 1.13  # With no second warp to fill its waits.
_SHORT_PAIRING = 1.05  # One wave is too short to meet the power limit, so pairing only adds waiting.
_SHORT_SHARING_OF_X = 1.15
_LOADING_SHARE = 0.08  # Of the shorter of loading and multiplying, which never quite hides behind the longer.
MIRRORING = 1.02  # A transposed store takes more and smaller steps.

_IN_LARGE_CLUSTERS = 0.88  # The share of multiprocessors that clusters of more than two can count on.


def mean_rows(problem: Problem) -> int:
    return max(ceil_div(problem.m, problem.groups or 1), 1)


def _row_tiles(problem: Problem, config: HopperConfig) -> float:
    """The clusters' tiles along a batch entry or a mean group. Uneven groups waste half of one."""
    tiles = mean_rows(problem) / (config.tile_m * config.cluster_m)
    return math.ceil(tiles) if problem.groups is None else max(tiles + 0.5, 1)


def height(problem: Problem, config: HopperConfig) -> int:
    rows = math.ceil(mean_rows(problem) / _row_tiles(problem, config) / config.cluster_m)
    return round_up(rows, min(config.row_step, 16))


def waves(problem: Problem, config: HopperConfig, device: Device) -> float:
    plan = Plan(problem, config)
    spans = problem.batch if problem.groups is None else min(problem.groups, problem.m)
    tiles = spans * _row_tiles(problem, config) * plan.schedule(fills=False).column_tiles
    cores = device.cores if plan.cluster_size <= 2 else int(device.cores * _IN_LARGE_CLUSTERS)
    return tiles / max(cores // plan.cluster_size, 1)


def _multiplying(plan: Plan, rows: int) -> float:
    """The nanoseconds that a stage's products take."""
    config = plan.config
    if plan.mainloop == "fp8":
        return _FP8_STAGE + ceil_div(rows, LEFT_ROWS) * (_FP8_WAIT + config.tile_n * _FP8_COLUMN)
    instructions = config.tile_n / 64 * plan.x_boxes * 4
    if plan.mainloop == "plain":  # A wgmma takes rows / 2 cycles, or as long as shared memory needs to feed it.
        return instructions * max(rows / 2, 32 + rows / 4) * _CYCLE
    cycles = _DECODING_CYCLES + (rows / 4 if plan.by_mma else max(rows / 2, 24))
    return (instructions * cycles + _DECODING_START) * _CYCLE * (_LONE_CONSUMER if config.pingpong else 1)


def _read_again(plan: Plan, x_rows: float, w_rows: float) -> float:
    """A stage's rows of an operand that is far the larger, if other clusters wait for the same from memory."""
    problem, config = plan.problem, plan.config
    if config.tile_m * config.cluster_m < problem.m < problem.n / 8:
        return w_rows
    return x_rows if config.tile_n * config.cluster_n < problem.n < problem.m / 8 else 0


def _stage(plan: Plan, rows: int) -> float:
    problem, config = plan.problem, plan.config
    x_rows, w_rows = rows * plan.x_boxes, config.tile_n * plan.w_row_bytes / 128
    from_l2 = (x_rows / config.cluster_n + w_rows / config.cluster_m) * _ROW_OUT_OF_L2
    loading = (x_rows + w_rows) * _ROW_INTO_BLOCK
    loading *= 1 + _APART_IN_K * min(config.split_k - 1, 2)
    if problem.groups is None:
        loading += _read_again(plan, x_rows, w_rows) * _ROW_READ_AGAIN
        loading += -problem.n % config.tile_n / ceil_div(max(problem.n, 1), config.tile_n) * _ABSENT_ROW
    shorter, longer = sorted([_multiplying(plan, rows) + from_l2, loading])
    return longer + _LOADING_SHARE * shorter


def nanoseconds(problem: Problem, config: HopperConfig, device: Device) -> float:
    plan, rows, count = Plan(problem, config), height(problem, config), waves(problem, config, device)
    mainloop, epilogue = plan.steps * _stage(plan, rows), rows * config.tile_n * _ELEMENT_OF_EPILOGUE
    if config.split_k > 1:
        return math.ceil(count) * (mainloop + epilogue + _ADDING_SPLITS + plan.inbox_bytes / 4 * _ELEMENT_SENT)
    if count <= 1 and plan.cluster_size > 1:
        mainloop *= _SHORT_PAIRING if config.cluster_m > 1 else _SHORT_SHARING_OF_X
    count = max(count if problem.groups else math.ceil(count), 1)
    return count * mainloop + epilogue * (1.5 if config.pingpong else count)
