"""The rules that give the Blackwell kernel its config. They have not been tuned on hardware.

Tiles are ranked by the waves that they take, and by which of the tensor core, the L2 cache and main memory is the
slowest for a stage.
"""

import functools
import itertools

from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES
from pallas_gemm._backends.mosaic.sm100.mainloops import mainloop_for
from pallas_gemm._backends.mosaic.sm100.plan import Plan, fault
from pallas_gemm._core import Device, Problem, ceil_div, round_up
from pallas_gemm.configs import BlackwellConfig

# These rates are assumed, for one multiprocessor in one cycle.
_L2_BYTES = 64
_MEMORY_BYTES = 28
_STORED_ELEMENTS = 12  # Each epilogue warpgroup stores so many.
_LATENCY = 1500  # So many cycles pass from freeing a slot to having it full again.
_HEIGHTS = (16, 32, 64, 96, 128, 160, 192, 224, 256)


def _group_sizes(problem: Problem) -> tuple[float, list[int]]:
    """Returns how many groups have rows, and likely sizes for them."""
    if problem.groups is None:
        return problem.batch, [max(problem.m, 1)]
    groups = max(min(problem.groups, problem.m), 1)
    return groups, [min(max(round(share * problem.m / groups), 1), max(problem.m, 1)) for share in (0.5, 0.9, 1.6)]


def _cycles(plan: Plan, device: Device) -> float:
    mainloop, config, (groups, sizes) = plan.mainloop, plan.mainloop.config, _group_sizes(plan.mainloop.problem)
    stage_bytes, transform = sum(loader.stage.bytes for loader in mainloop.loaders()), mainloop.transform
    latency = max(_LATENCY / (plan.stages - 1), _LATENCY / 2 / (transform.slots - 1) if transform.slots else 0)
    tiles = work = 0.0
    for size in sizes:
        row_tiles = ceil_div(size, config.tile_m)
        height = min(round_up(ceil_div(size, row_tiles), mainloop.schedule.row_step), config.tile_m)
        width = mainloop.layout.a_and_b(height, config.tile_n)[1]
        stage = max(
            mainloop.stage_cycles(width),
            (stage_bytes - mainloop.x.stage.bytes * (1 - height / config.tile_m)) / _L2_BYTES,
            mainloop.w.stage.bytes / row_tiles / _MEMORY_BYTES,
            latency,
        )
        epilogue = mainloop.mma_tiles * LANES * width / (_STORED_ELEMENTS * mainloop.epilogue_warpgroups)
        tiles += row_tiles
        work += row_tiles * mainloop.tile_cycles(stage * mainloop.steps, epilogue, plan.accumulators)
    count = groups * tiles / len(sizes) * mainloop.schedule.column_tiles
    return ceil_div(max(round(count), 1), device.cores // mainloop.cta_group) * work / tiles


def candidate_configs(problem: Problem, device: Device) -> list[BlackwellConfig]:
    """The likeliest comes first. Tall tiles and pairs win a tie."""
    rows = min(problem.m, 2 * _group_sizes(problem)[1][-1])  # Taller tiles would only take room from the stages.
    heights = [height for height in reversed(_HEIGHTS) if height <= (round_up(rows, 32) if rows > 16 else 16)]
    kind, shapes = mainloop_for(problem), []
    for pair, lines in ((True, 2 * LANES), (False, LANES)):
        mma_tiles = (2,) if problem.gating else kind.mma_tiles_to_try
        shapes += [(pair, True, height, lines * count) for count in mma_tiles for height in heights]
        shapes += [(pair, False, lines, width) for width in (256, 128)]
    widths: tuple[int, ...] = (32, 16)
    if any(problem.operand_kinds or result.format for result in problem.results):
        # Fragments of 16 rows leave registers and memory for so long an epilogue.
        shapes, widths = [shape for shape in shapes if shape[1]], (16,)
    configs = (
        BlackwellConfig(
            pair=pair, swap=swap, tile_m=m, tile_n=n, tile_k=k, row_step=16 if m <= 64 else 32, out_width=out
        )
        for (pair, swap, m, n), k, out in itertools.product(shapes, kind.depths_to_try, widths)
    )
    mainloops = (kind(problem, config) for config in configs)
    plans = dict.fromkeys(Plan.of(each) for each in mainloops if fault(each) is None)
    return [plan.mainloop.config for plan in sorted(plans, key=lambda plan: _cycles(plan, device))]


@functools.lru_cache(maxsize=1024)
def default_config(problem: Problem, device: Device) -> BlackwellConfig:
    """If the results leave room for no tile, dispatch finds the fault of the config that it gets."""
    return next(iter(candidate_configs(problem, device)), BlackwellConfig())
