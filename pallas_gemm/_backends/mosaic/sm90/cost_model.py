"""Estimates the Hopper kernel's time, from waves of tiles, bytes moved and instruction times.

`benchmarks/fit_cost_model.py` fits the `COSTS` here and in the mainloops to measured times, so that the fastest
config comes first. The sum is only a rough time.
"""

import math

from pallas_gemm._backends.mosaic.sm90.mainloops.base import Mainloop
from pallas_gemm._backends.mosaic.sm90.plan import cluster_size
from pallas_gemm._core import Device, Problem, ceil_div, round_up
from pallas_gemm.configs import HopperConfig

COSTS = {
    # These are nanoseconds. A row is 128 bytes.
    "row_into_cta": 1.36,
    "row_in_one_wave": 0.578,  # It takes the place of the last, since no stores compete with the loads.
    "row_read_again": 0.5,
    "absent_row": 2.5,  # TMA is slower to fill one with zeros than to load one.
    "row_out_of_l2": 0.17,  # The chip is limited by power, so these bytes cost time even when they overlap.
    "shortest_stage": 189.0,  # Waiting, multiplying and releasing follow one another.
    "element_of_epilogue": 0.045,
    "adding_splits": 500.0,
    "element_sent": 0.273,
    # These are factors.
    "apart_in_k": 0.4,  # Only neighbours that ask for one line share its trip, so a split's further CTAs cost more.
    "short_pairing": 1.26,  # One wave is too short to meet the power limit, so pairing only adds waiting.
    "short_multicast_of_x": 1.15,
    "loading_share": 0.08,  # The shorter of loading and multiplying never quite hides behind the longer.
    "transposing": 1.02,  # A transposed store takes more and smaller steps.
    "short_transposing": 0.997,  # In one wave it only decides between equals.
}
_IN_LARGE_CLUSTERS = 0.88  # Clusters of more than two can count on this share of the multiprocessors.


def _row_tiles(problem: Problem, rows: int) -> float:
    """The clusters' tiles along a batch entry or a mean group. Uneven groups waste half of one."""
    tiles = problem.mean_rows / rows
    return math.ceil(tiles) if problem.groups is None else max(tiles + 0.5, 1)


def height(problem: Problem, config: HopperConfig, tile_m: int) -> int:
    """That of a mean tile, if tiles have at most `tile_m` rows."""
    rows = math.ceil(problem.mean_rows / _row_tiles(problem, tile_m * config.cluster_m) / config.cluster_m)
    return round_up(rows, min(config.row_step, 16))


def tiles(mainloop: Mainloop) -> float:
    problem, config = mainloop.problem, mainloop.config
    spans = problem.batch if problem.groups is None else min(problem.groups, problem.m)
    return spans * _row_tiles(problem, config.tile_m * config.cluster_m) * mainloop.schedule.column_tiles


def tiles_in_a_wave(cluster_size: int, device: Device) -> int:
    return max((device.cores if cluster_size <= 2 else int(device.cores * _IN_LARGE_CLUSTERS)) // cluster_size, 1)


def waves(mainloop: Mainloop, device: Device) -> float:
    return tiles(mainloop) / tiles_in_a_wave(cluster_size(mainloop), device)


def _read_again(problem: Problem, config: HopperConfig, x_rows: float, w_rows: float) -> float:
    """A stage's rows of an operand that is far the larger, if other clusters wait for the same from memory."""
    if config.tile_m * config.cluster_m < problem.m < problem.n / 8:
        return w_rows
    return x_rows if config.tile_n * config.cluster_n < problem.n < problem.m / 8 else 0


def _stage(mainloop: Mainloop, rows: int, split_k: int, waves: float) -> float:
    problem, config = mainloop.problem, mainloop.config
    x_rows, w_rows = rows * mainloop.x_boxes, config.tile_n * mainloop.w_row_bytes / 128
    from_l2 = (x_rows / config.cluster_n + w_rows / config.cluster_m) * COSTS["row_out_of_l2"]
    loading = (x_rows + w_rows) * COSTS["row_into_cta" if waves > 1 else "row_in_one_wave"]
    loading *= 1 + COSTS["apart_in_k"] * min(split_k - 1, 2)
    if problem.groups is None:
        loading += _read_again(problem, config, x_rows, w_rows) * COSTS["row_read_again"]
        loading += -problem.n % config.tile_n / ceil_div(max(problem.n, 1), config.tile_n) * COSTS["absent_row"]
    shorter, longer = sorted([mainloop.stage_nanoseconds(rows) + from_l2, loading])
    return max(longer + COSTS["loading_share"] * shorter, COSTS["shortest_stage"])


def nanoseconds(mainloop: Mainloop, split_k: int, device: Device) -> float:
    """It takes `split_k` in the place of the config's, so that one mainloop serves for all its splits."""
    problem, config = mainloop.problem, mainloop.config
    rows, size = height(problem, config, config.tile_m), config.cluster_m * config.cluster_n * split_k
    count = tiles(mainloop) / tiles_in_a_wave(size, device)
    products = ceil_div(mainloop.all_steps, split_k) * _stage(mainloop, rows, split_k, count)
    epilogue = rows * config.tile_n * COSTS["element_of_epilogue"]
    if split_k > 1:
        sent = (split_k - 1) * mainloop.tallest * config.tile_n
        return math.ceil(count) * (products + epilogue + COSTS["adding_splits"] + sent * COSTS["element_sent"])
    if count <= 1 and size > 1:
        products *= COSTS["short_pairing" if config.cluster_m > 1 else "short_multicast_of_x"]
    count = max(count if problem.groups else math.ceil(count), 1)
    return count * products + epilogue * (1.5 if config.pingpong else count)
