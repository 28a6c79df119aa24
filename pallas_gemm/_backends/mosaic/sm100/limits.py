"""Whether a Blackwell config can work, and if not, which field is at fault."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from pallas_gemm._backends import refusal
from pallas_gemm._backends.mosaic.sm100.plan import GATED_RUN, MOST_STAGES, TENSOR_COLUMNS, Plan
from pallas_gemm._backends.mosaic.sm100.shapes import LANES
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import round_up
from pallas_gemm._formats.scale_words import SCALES_IN_A_WORD
from pallas_gemm.configs import BlackwellConfig

_SWIZZLES = (32, 64, 128)
_MOST_TOTALS = 256  # Columns of sums that two warpgroups hold in registers.
_KINDS = {"blockwise": "blockwise FP8", "block_scaled": "block-scaled operands", "decoding": "decoded weights"}

type Rule = tuple[str, bool, str]  # A field, whether it is right, and what is expected of it.


def fault(plan: Plan) -> str | None:
    """A rule is worked out only once all before it hold."""
    for rules in (_plain_fields, _tile, _depth, _memory):
        for field, holds, expected in rules(plan):
            if not holds:
                return refusal(plan.config, field, expected)
    return None


def legal(problem: Problem, config: BlackwellConfig) -> BlackwellConfig:
    """Rounds the widths of a valid config to those that CUTLASS allows a pair whose A is in tensor memory."""
    if Plan(problem, config).mainloop != "decoding" or not config.pair:
        return config
    mma_n = None if (config.mma_n or 0) % 32 else config.mma_n
    tile_m, pieces = round_up(config.tile_m, 32), config.tile_m // (mma_n or config.tile_m)
    row_step = min(round_up(config.row_step, 32 * pieces), tile_m)
    taller = dataclasses.replace(config, tile_m=tile_m, mma_n=mma_n, row_step=row_step)
    refitted = dataclasses.replace(taller, stages=None, accumulator_stages=None)
    fitting = (each for each in (taller, refitted) if fault(Plan(problem, each)) is None)
    return next(fitting, dataclasses.replace(refitted, tile_m=tile_m - 32))


def _is_multiple(value: Any, step: int, most: int) -> bool:
    return type(value) is int and 0 < value <= most and value % step == 0


def _is_one_of(value: Any, choices: tuple[int, ...]) -> bool:
    return type(value) is int and value in choices


def _plain_fields(plan: Plan) -> Iterator[Rule]:
    config = plan.config
    for field in ("pair", "swap", "sort_groups"):
        yield field, type(getattr(config, field)) is bool, "True or False"
    for field in ("cluster_m", "cluster_n"):
        yield field, _is_one_of(getattr(config, field), (1, 2)), "1 or 2"
    yield "cluster_n", plan.cluster_size <= 4, "1 with a pair and cluster_m of 2, since a cluster has at most 4 blocks"
    yield "panel_m", _is_multiple(config.panel_m, 1, 2**15), "a positive integer up to 32768"
    yield "out_stages", _is_multiple(config.out_stages, 1, 8), "1 to 8"
    yield "out_width", _is_one_of(config.out_width, (16, 32, 64)), "16, 32 or 64"
    if plan.mainloop != "plain":
        yield "out_width", config.out_width <= 32, f"at most 32, for {_KINDS[plan.mainloop]} to fit the registers"
    if plan.mainloop in ("block_scaled", "decoding"):
        yield "swap", config.swap, f"True for {_KINDS[plan.mainloop]}"


def _tile(plan: Plan) -> Iterator[Rule]:
    config, ctas = plan.config, plan.ctas
    fixed, flexible = ("tile_n", "tile_m") if config.swap else ("tile_m", "tile_n")
    setting = f"with swap={config.swap} and pair={config.pair}"
    if config.swap and plan.problem.gating:
        yield fixed, _is_one_of(config.tile_n, (2 * LANES * ctas,)), f"{2 * LANES * ctas} for a gated product {setting}"
    sizes = LANES * ctas, 2 * LANES * ctas
    yield fixed, _is_one_of(getattr(config, fixed), sizes), f"{sizes[0]} or {sizes[1]} {setting}"
    # Each block, and each that shares its loads, takes whole groups of 8 lines.
    step = max(16, 8 * ctas * (config.cluster_n if config.swap else config.cluster_m))
    if not config.swap and plan.problem.gating:
        step = 2 * GATED_RUN * ctas
    elif not config.swap and not plan.problem.transpose_rhs:
        step = max(step, 16 * ctas)
    most = 256 if config.swap else 512
    yield flexible, _is_multiple(plan.width, step, most), f"a multiple of {step}, up to {most}, {setting}"
    divides = (config.mma_n is None or _is_multiple(config.mma_n, step, 256)) and plan.width % plan.mma_n == 0
    yield "mma_n", divides, f"a multiple of {step}, up to 256, that divides {flexible}"
    if plan.mainloop == "block_scaled":
        yield "mma_n", plan.mma_n == plan.width, "None or tile_m, since scales are laid out for one instruction"
    yield (
        "out_width",
        plan.width // (1 if config.swap else plan.parts) % config.out_width == 0,
        f"a divisor of {flexible}",
    )
    step = step * (plan.width // plan.mma_n) if config.swap else 1
    yield "row_step", _is_multiple(config.row_step, step, 256), f"a multiple of {step}, up to 256"


def _depth(plan: Plan) -> Iterator[Rule]:
    config, format = plan.config, plan.problem.w_format
    if config.tile_k is not None:
        step = 8 * min(_SWIZZLES) // plan.w_bits
        if plan.mainloop == "decoding":  # Two warpgroups each store 16 columns at a time.
            step = 8 * 128 // plan.x_bits
        elif plan.mainloop == "block_scaled" and format is not None:
            step = SCALES_IN_A_WORD * format.block_k
        elif not plan.problem.transpose_rhs:
            step = math.lcm(step, 8 * config.cluster_m)
        choices = (128,) if plan.mainloop == "blockwise" else tuple(k for k in (16, 32, 64, 128, 256) if k % step == 0)
        yield "tile_k", _is_one_of(config.tile_k, choices), f"None or one of {choices} for these operands"
    for field in ("x_swizzle", "w_swizzle", "out_swizzle"):
        choices = tuple(size for size in _SWIZZLES if plan.minor_bytes(field) % size == 0)
        value = getattr(config, field)
        yield field, value is None or _is_one_of(value, choices), f"None or one of {choices}, which divide its rows"


def _memory(plan: Plan) -> Iterator[Rule]:
    config, flexible = plan.config, "tile_m" if plan.config.swap else "tile_n"
    if plan.mainloop == "blockwise":
        most = _MOST_TOTALS // plan.products.blocks
        yield flexible, plan.width <= most, f"at most {most}, for the totals of blockwise FP8 to fit the registers"
    stages = config.accumulator_stages
    yield "accumulator_stages", stages is None or _is_multiple(stages, 1, MOST_STAGES), f"None, or 1 to {MOST_STAGES}"
    most = plan.most_accumulator_stages
    yield flexible, most > 0, f"less, for one tile of sums to fit the {TENSOR_COLUMNS} columns of tensor memory"
    yield "accumulator_stages", (stages or 1) <= most, f"None, or 1 to {most}, the most that tensor memory holds"
    most = plan.most_stages
    yield "tile_k", most > 1, "less, or a smaller tile or fewer out_stages, for two stages to fit shared memory"
    fits = config.stages is None or (_is_multiple(config.stages, 1, most) and config.stages > 1)
    yield "stages", fits, f"None, or 2 to {most}, the most that shared memory holds of this tile"
