"""The rule that gives the Hopper kernel its config."""

import dataclasses
import functools
import math
from collections.abc import Iterable

from pallas_gemm._backends.mosaic.sm90 import cost_model as model
from pallas_gemm._backends.mosaic.sm90 import mirror
from pallas_gemm._backends.mosaic.sm90.plan import LEFT_ROWS, Plan, mainloop_for
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import round_up
from pallas_gemm.configs import HopperConfig

# Each kind of tile at its greatest height.
_WIDE_PAIR = HopperConfig(tile_m=160, tile_n=256, pingpong=False, cluster_m=2)
_PINGPONG = HopperConfig(tile_m=192, tile_n=128)
_NARROW = HopperConfig(tile_m=128, tile_n=64)
_PLAIN_SHAPES = (  # Earlier ones win ties.
    HopperConfig(tile_m=256, tile_n=128, pingpong=False, cluster_n=2),
    _WIDE_PAIR,
    HopperConfig(tile_m=128, tile_n=192, cluster_m=2),
    HopperConfig(tile_m=192, tile_n=128, cluster_m=2),
    _PINGPONG,
    HopperConfig(tile_m=128, tile_n=192),
    HopperConfig(tile_m=256, tile_n=128, pingpong=False),
    dataclasses.replace(_WIDE_PAIR, cluster_m=1),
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

_SPLITS = (2, 3, 4, 6, 8)
_SORTABLE_GROUPS = 2048  # Sorting reads all the groups once for each height.


def _fitted(problem: Problem, shape: HopperConfig, tallest: int = 256) -> HopperConfig:
    """`shape`, no taller than the problem can use."""
    plan, rows = Plan(problem, shape), model.mean_rows(problem)
    tallest = min(tallest, shape.tile_m, round_up(max(problem.m, 1), 16))
    if problem.operand_kinds:  # They need registers beside the accumulators.
        tallest = min(tallest, 320 // max(plan.blocks, 1) // 16 * 16)
    if problem.groups is None:
        rows = model.height(problem, dataclasses.replace(shape, tile_m=tallest))
        config = dataclasses.replace(shape, tile_m=round_up(rows, 16))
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
    costs = {config: model.nanoseconds(problem, config, device) for config in _valid_configs(problem, device, 8)}
    if mirror.why_not(problem) is None:  # Its tiles may fill the last wave better.
        mirrored = mirror.problem(problem)
        for config in _valid_configs(mirrored, device, 16):
            if _holds_rows_well(config.tile_n, problem.m):
                stepped = dataclasses.replace(config, row_step=math.gcd(config.tile_m, 32))
                costs[mirror.config(stepped)] = model.MIRRORING * model.nanoseconds(mirrored, config, device)
    return sorted(costs, key=costs.__getitem__)


def _holds_rows_well(lines: int, m: int) -> bool:
    """On wgmma's fixed side. TMA is slow to fill many absent rows, and few rows should read the weights once."""
    return -m % lines <= 24 and (m <= lines or m > 256)


def _valid_configs(problem: Problem, device: Device, row_step: int) -> list[HopperConfig]:
    """`row_step` is the finest that tiles without groups may have."""
    shapes = [shape for shape in _SHAPES[mainloop_for(problem)] if _suits(problem, shape)]
    if problem.groups is not None:
        return _that_work(problem, (_fitted(problem, shape) for shape in shapes))
    step = 16 if problem.transpose_out else row_step
    shapes = [dataclasses.replace(shape, row_step=max(step, 8 * shape.cluster_n)) for shape in shapes]
    configs = _that_work(problem, (_fitted(problem, shape, rows) for shape in shapes for rows in range(256, 0, -16)))
    splits = (
        dataclasses.replace(config, split_k=split, stages=None)
        for config in configs
        for split in _SPLITS
        if config.cluster_m == config.cluster_n
    )
    return configs + _that_work(problem, (config for config in splits if model.waves(problem, config, device) <= 1))


def _that_work(problem: Problem, configs: Iterable[HopperConfig]) -> list[HopperConfig]:
    plans = (Plan(problem, config) for config in dict.fromkeys(configs))
    return [plan.config for plan in plans if plan.fault() is None and plan.stages > 2]


def _suits(problem: Problem, shape: HopperConfig) -> bool:
    """FP8's 64-row instructions leave a pair of blocks too much to waste at the end of each group."""
    return mainloop_for(problem) != "fp8" or problem.groups is None or shape.cluster_m == 1


@functools.lru_cache(maxsize=1024)
def default_config(problem: Problem, device: Device) -> HopperConfig:
    if problem.groups is not None and mainloop_for(problem) == "plain":
        preferred = _preferred_for_groups(problem)
        if model.waves(problem, preferred, device) >= 2:
            return preferred
    return _with_paced_stores(problem, candidate_configs(problem, device)[0], device)


def _with_paced_stores(problem: Problem, config: HopperConfig, device: Device) -> HopperConfig:
    """The tallest tile does better to give its fourth stage to its stores."""
    shallower = dataclasses.replace(config, stages=3)
    is_tallest = config.swap and (config.tile_m, config.tile_n) == (256, 128) and mainloop_for(problem) == "plain"
    is_long = is_tallest and model.waves(problem, config, device) > 2
    return shallower if is_long and Plan(problem, shallower, is_long=True).paces_stores else config


def _preferred_for_groups(problem: Problem) -> HopperConfig:
    """The best tile when there are enough of them to keep every multiprocessor busy."""
    rows = model.mean_rows(problem)
    if problem.n <= 64 or rows <= 32:
        return _fitted(problem, _PINGPONG if problem.gating else _NARROW)
    if rows < 384:  # Reading the weights takes as long as multiplying them, and clusters only add waiting.
        return _fitted(problem, _PINGPONG)
    # A pair along M reads the weights half as often. A long mainloop dwarfs an epilogue that is not hidden.
    if problem.k * problem.w_dtype.itemsize < 8192 or problem.n < 256:
        return _fitted(problem, dataclasses.replace(_PINGPONG, cluster_m=2))
    return _fitted(problem, _WIDE_PAIR, 160 if rows < 2048 else 128)
