"""The rule that gives the Hopper kernel its config."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pallas_gemm._backends.mosaic.sm90 import cost_model, transposed
from pallas_gemm._backends.mosaic.sm90.mainloops import mainloop_for
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Mainloop
from pallas_gemm._backends.mosaic.sm90.plan import Plan, fault
from pallas_gemm._core import Device, Problem, round_up
from pallas_gemm.configs import HopperConfig

_SPLITS = (2, 3, 4, 6, 8)
_PANEL_OF_ONE_WAVE = 2  # A few neighbouring CTAs share their trips to L2, so they should share both operands.
_SMALLEST = HopperConfig(tile_m=64)
_SORTABLE_GROUPS = 2048  # Sorting reads all the groups once for each height.


class Candidate(NamedTuple):
    """Most are never picked, so each is checked and made into a config only when its turn comes."""

    unsplit: Mainloop
    split_k: int = 1
    is_transposed: bool = False

    def nanoseconds(self, device: Device) -> float:
        factor = 1.0
        if self.is_transposed:
            factor = cost_model.COSTS[
                "transposing" if cost_model.waves(self.unsplit, device) > 1 else "short_transposing"
            ]
        return factor * cost_model.nanoseconds(self.unsplit, self.split_k, device)

    def config(self, device: Device) -> HopperConfig | None:
        """It is None unless the kernel can have more than two stages."""
        config = self.unsplit.config
        if self.split_k > 1:
            config = dataclasses.replace(config, split_k=self.split_k, stages=None)
        mainloop = dataclasses.replace(self.unsplit, config=config)
        if fault(mainloop) or (plan := Plan.of(mainloop, device)).stages <= 2:
            return None
        if not plan.queues_tiles:
            config = dataclasses.replace(config, panel_m=_PANEL_OF_ONE_WAVE)
        if self.is_transposed:
            return transposed.config(dataclasses.replace(config, row_step=math.gcd(config.tile_m, 32)))
        return config


def _fitted(problem: Problem, shape: HopperConfig, lower_too: bool = False) -> list[Mainloop]:
    """`shape`, no taller than the problem can use, and then at each lower height that cuts the rows evenly."""
    kind, rows = mainloop_for(problem), problem.mean_rows
    tallest = min(shape.tile_m, round_up(max(problem.m, 1), 16))
    if problem.operand_kinds:  # They need registers beside the accumulators.
        tallest = min(tallest, 320 // kind(problem, shape).mma_tiles // 16 * 16)
    if problem.is_backward:
        # Whole fragments are twice as large as others. A long mainloop repays a few spills in the epilogue.
        rows_in_all = 192 if kind.has_whole_fragments else 320 if problem.k >= 4096 else 256
        tallest = min(tallest, rows_in_all // kind(problem, shape).mma_tiles // kind.row_multiple * kind.row_multiple)
    if problem.groups is None:
        limits = range(tallest, 0, -16) if lower_too else [tallest]
        heights = dict.fromkeys(round_up(cost_model.height(problem, shape, limit), 16) for limit in limits)
        configs = [dataclasses.replace(shape, tile_m=height) for height in heights]
    else:
        sort = rows >= kind.fewest_rows_to_sort and problem.groups <= _SORTABLE_GROUPS
        configs = [dataclasses.replace(shape, tile_m=min(tallest, kind.height_for_groups(rows)), sort_groups=sort)]
    return [kind(problem, config) for config in dict.fromkeys(map(kind.refined, configs))]


def _candidates(problem: Problem, device: Device, row_step: int) -> list[Candidate]:
    """`row_step` is the finest that tiles without groups may have."""
    shapes, step = mainloop_for(problem).shapes(problem), 16 if problem.transpose_out else row_step
    if problem.source_rows is not None:  # Gathered rows cannot be multicast.
        shapes = tuple(shape for shape in shapes if shape.cluster_n == 1)
    if problem.groups is None:
        shapes = tuple(dataclasses.replace(shape, row_step=max(step, 8 * shape.cluster_n)) for shape in shapes)
    mainloops = [each for shape in shapes for each in _fitted(problem, shape, lower_too=True)]
    can_split = [
        each for each in mainloops if problem.groups is None and each.config.cluster_m == each.config.cluster_n
    ]
    return [*map(Candidate, mainloops)] + [
        Candidate(mainloop, split)
        for mainloop, tiles in zip(can_split, map(cost_model.tiles, can_split), strict=True)
        for split in _SPLITS
        if tiles <= cost_model.tiles_in_a_wave(split, device)
    ]


def candidates(problem: Problem, device: Device) -> list[Candidate]:
    found = _candidates(problem, device, 8)
    if transposed.why_not(problem) is None:  # Its tiles may fill the last wave better.
        others = _candidates(transposed.problem(problem), device, 16)
        found += [
            each._replace(is_transposed=True)
            for each in others
            if _holds_rows_well(each.unsplit.config.tile_n, problem.m)
        ]
    return found


def _holds_rows_well(lines: int, m: int) -> bool:
    """They are operand A. TMA is slow to fill many absent rows, and few rows should read the weights once."""
    return -m % lines <= 24 and (m <= lines or m > 256)


def _likeliest_first(problem: Problem, device: Device) -> Iterator[HopperConfig]:
    ranked = sorted(candidates(problem, device), key=lambda each: each.nanoseconds(device))
    return filter(None, (each.config(device) for each in ranked))


def candidate_configs(problem: Problem, device: Device) -> list[HopperConfig]:
    return list(dict.fromkeys(_likeliest_first(problem, device)))


@functools.lru_cache(maxsize=1024)
def default_config(problem: Problem, device: Device) -> HopperConfig:
    if shape := mainloop_for(problem).preferred_shape(problem):
        [preferred] = _fitted(problem, shape)
        if cost_model.waves(preferred, device) >= 2 and (
            not problem.is_extended or Candidate(preferred).config(device)
        ):
            return preferred.config
    # If the results leave no tile room for three stages, dispatch finds the fault of this one, or runs it with two.
    return with_paced_stores(problem, next(_likeliest_first(problem, device), _SMALLEST), device)


def with_paced_stores(problem: Problem, config: HopperConfig, device: Device) -> HopperConfig:
    """The tallest tile does better to give its fourth stage to its stores."""
    if not config.swap or (config.tile_m, config.tile_n) != (256, 128):
        return config
    shallower = mainloop_for(problem)(problem, dataclasses.replace(config, stages=3))
    is_long = cost_model.waves(shallower, device) > 2
    return shallower.config if is_long and Plan.of(shallower, device).paces_stores else config
