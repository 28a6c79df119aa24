"""The rule that gives the Blackwell kernel its config.

It has not been tuned on hardware. It ranks tiles by the waves that they take, and by which of the tensor
core, the L2 cache and main memory is the slowest for a stage.
"""

import functools
import itertools

from pallas_gemm._backends.mosaic.sm100 import limits
from pallas_gemm._backends.mosaic.sm100.plan import Plan, mainloop_for
from pallas_gemm._backends.mosaic.sm100.shapes import LANES
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import ceil_div, round_up
from pallas_gemm.configs import BlackwellConfig

# For one multiprocessor in one cycle.
_PRODUCT_BITS = 2**16  # 4096 products of 16 bits, and more in proportion of narrower types.
_L2_BYTES = 64
_MEMORY_BYTES = 28
_FINISHED_ELEMENTS = 12  # By one warpgroup.
_DECODED_WEIGHTS = 48  # By two warpgroups.
_LATENCY = 1500  # Cycles from freeing a slot to having it full again.
_HEIGHTS = (16, 32, 64, 96, 128, 160, 192, 224, 256)


def product_cycles(plan: Plan, width: float) -> float:
    """Of one stage, with the instruction's flexible side cut to `width`."""
    return plan.products.left.lines * width * plan.tile_k * plan.x_bits / _PRODUCT_BITS


def _group_sizes(problem: Problem) -> tuple[float, list[int]]:
    """How many groups have rows, and likely sizes for them."""
    if problem.groups is None:
        return problem.batch, [max(problem.m, 1)]
    groups = max(min(problem.groups, problem.m), 1)
    return groups, [min(max(round(share * problem.m / groups), 1), max(problem.m, 1)) for share in (0.5, 0.9, 1.6)]


def _cycles(plan: Plan, device: Device) -> float:
    config, rings, (groups, sizes) = plan.config, plan.rings, _group_sizes(plan.problem)
    tiles = work = 0.0
    for size in sizes:
        row_tiles = ceil_div(size, config.tile_m)
        height = (
            min(round_up(ceil_div(size, row_tiles), config.row_step), config.tile_m) if config.swap else config.tile_m
        )
        width = height if config.swap else config.tile_n
        stage = max(
            # In swapped blockwise FP8 each column has its own scale, which slows the promotion.
            product_cycles(plan, width) * (1.2 if rings.promotes and config.swap else 1),
            (plan.stage_bytes - plan.x.bytes * (1 - height / config.tile_m)) / _L2_BYTES,
            plan.w.bytes / row_tiles / _MEMORY_BYTES,
            plan.w.lines * plan.tile_k / _DECODED_WEIGHTS if plan.mainloop == "decoding" else 0,
            _LATENCY / (rings.stages - 1),
            _LATENCY / 2 / (rings.fed - 1) if rings.fed else 0,
        )
        finish = plan.products.left.lines * width / (_FINISHED_ELEMENTS * rings.finishers)
        is_hidden = rings.accumulators > 1 and not rings.promotes
        tiles += row_tiles
        work += row_tiles * (max(stage * plan.steps, finish) if is_hidden else stage * plan.steps + finish)
    count = groups * tiles / len(sizes) * plan.schedule(fills=False).column_tiles
    return ceil_div(max(round(count), 1), device.cores // plan.ctas) * work / tiles


def candidate_configs(problem: Problem, device: Device) -> list[BlackwellConfig]:
    """The likeliest first. Tall tiles and pairs win a tie."""
    rows = min(problem.m, 2 * _group_sizes(problem)[1][-1])  # Taller tiles would only take room from the stages.
    tallest = round_up(rows, 32) if rows > 16 else 16
    shapes = []
    for pair in (True, False):
        lines = LANES * (2 if pair else 1)
        heights = [height for height in reversed(_HEIGHTS) if height <= tallest]
        # FP4 products are so quick that only a wider tile's loads keep up with them.
        blocks = (2,) if problem.gating else (1, 2) if mainloop_for(problem) == "block_scaled" else (1,)
        shapes += [(pair, True, height, lines * count) for count in blocks for height in heights]
        shapes += [(pair, False, lines, width) for width in (256, 128)]
    depths = (None, 128, 64) if mainloop_for(problem) == "decoding" else (None,)
    configs = (
        BlackwellConfig(
            pair=pair,
            swap=swap,
            tile_m=tile_m,
            tile_n=tile_n,
            tile_k=tile_k,
            row_step=16 if tile_m <= 64 else 32,
            out_width=out_width,
        )
        for (pair, swap, tile_m, tile_n), tile_k, out_width in itertools.product(shapes, depths, (32, 16))
    )
    valid = dict.fromkeys(limits.legal(problem, each) for each in configs if limits.fault(Plan(problem, each)) is None)
    return sorted(valid, key=lambda config: _cycles(Plan(problem, config), device))


@functools.lru_cache(maxsize=1024)
def default_config(problem: Problem, device: Device) -> BlackwellConfig:
    return candidate_configs(problem, device)[0]
