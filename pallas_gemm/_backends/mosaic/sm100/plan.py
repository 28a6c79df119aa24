"""Checks a Blackwell config, and resolves it once into all that the kernel is built from."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

from pallas_gemm._backends import is_multiple, refusal
from pallas_gemm._backends.mosaic.epilogue.outputs import staged
from pallas_gemm._backends.mosaic.epilogue.whole_operands import WholeOperands
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES
from pallas_gemm._backends.mosaic.sm100.mainloops.base import TMEM_COLUMNS, Mainloop, Rule
from pallas_gemm._backends.mosaic.sm100.tiling import GATED_RUN
from pallas_gemm._core import Arrays, round_up

_SHARED_BYTES = 227 * 1024
_BOOKKEEPING_BYTES = 2 * 1024  # They hold the queue of tiles, and the barriers.
_ALIGNMENT = 1024  # Each buffer has it.
_MOST_STAGES = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    mainloop: Mainloop
    stages: int
    accumulators: int
    whole_operands: WholeOperands | None = None

    @classmethod
    def of(cls, checked: Mainloop) -> Self:
        """Resolves a mainloop in whose config `fault` finds none."""
        legal = (dataclasses.replace(checked, config=config) for config in checked.legal_configs())
        mainloop = next(each for each in legal if each == checked or fault(each) is None)
        config = mainloop.config
        # A ring of many short tiles only delays the first of them.
        stages = config.stages or min(_most_stages(mainloop), max(2 * mainloop.steps, 4))
        accumulators = config.accumulator_stages or min(_most_accumulators(mainloop), mainloop.useful_accumulators)
        return cls(mainloop, stages, accumulators)

    def for_arrays(self, arrays: Arrays) -> Self:
        """Makes room for the epilogue's operands that TMA can load."""
        mainloop, columns = self.mainloop, self.mainloop.layout.columns
        across, room_beside = mainloop.own_shape[1] // columns, functools.partial(_room_beside, mainloop)
        if not (whole := WholeOperands.of(mainloop.problem, arrays, mainloop.fragment_rows, columns, across)):
            return self
        stages, whole = whole.fitted(self.stages, mainloop.config.stages is None, room_beside)
        return dataclasses.replace(self, stages=stages, whole_operands=whole)


def _most_accumulators(mainloop: Mainloop) -> int:
    room = TMEM_COLUMNS - round_up(mainloop.transform.tmem_columns, 8)
    return min(room // mainloop.accumulator_columns, _MOST_STAGES)


def _room_beside(mainloop: Mainloop, stages: int) -> int:
    fragments = mainloop.epilogue_warpgroups * mainloop.config.out_stages * LANES * mainloop.config.out_width
    others = [mainloop.transform.shared_bytes, mainloop.outputs.reduction_bytes]
    others += [fragments * each.dtype.itemsize for each in staged(mainloop.problem)]
    others += [stages * loader.stage.bytes for loader in mainloop.loaders()]
    return _SHARED_BYTES - _BOOKKEEPING_BYTES - sum(round_up(size, _ALIGNMENT) for size in others)


def _most_stages(mainloop: Mainloop) -> int:
    return bisect.bisect(range(1, _MOST_STAGES + 1), 0, key=lambda stages: -_room_beside(mainloop, stages))


def fault(mainloop: Mainloop) -> str | None:
    """Names the first field of its config that cannot work. A rule is worked out only once all before it hold."""
    for rules in (_field_rules, _tile_rules, _stage_rules, type(mainloop).rules, _memory_rules):
        for field, holds, expected in rules(mainloop):
            if not holds:
                return refusal(mainloop.config, field, expected)
    return None


def _is_one_of(value: object, choices: tuple[int, ...]) -> bool:
    return type(value) is int and value in choices


def _field_rules(mainloop: Mainloop) -> Iterator[Rule]:
    config, operands, widest = mainloop.config, mainloop.description, mainloop.widest_fragment
    for field in ("pair", "swap", "sort_groups"):
        yield field, type(getattr(config, field)) is bool, "True or False"
    for field in ("cluster_m", "cluster_n"):
        yield field, _is_one_of(getattr(config, field), (1, 2)), "1 or 2"
    fits = mainloop.cluster_size <= 4
    yield "cluster_n", fits, "1 with a pair and cluster_m of 2, since a cluster has at most 4 blocks"
    yield "panel_m", is_multiple(config.panel_m, 1, 2**15), "a positive integer up to 32768"
    yield "out_stages", is_multiple(config.out_stages, 1, 8), "1 to 8"
    yield "out_width", _is_one_of(config.out_width, (16, 32, 64)), "16, 32 or 64"
    yield "out_width", config.out_width <= widest, f"at most {widest}, for {operands} to fit the registers"
    yield "swap", config.swap or not mainloop.needs_swap, f"True for {operands}"
    is_quantized = any(result.format for result in mainloop.problem.results)
    yield "swap", config.swap or not is_quantized, "True, for a fragment to hold whole blocks of a quantized result"


def _tile_rules(mainloop: Mainloop) -> Iterator[Rule]:
    problem, config, ctas, width = mainloop.problem, mainloop.config, mainloop.cta_group, mainloop.width
    of_a, of_b = mainloop.layout.a_and_b("tile_m", "tile_n")
    setting, sizes = f"with swap={config.swap} and pair={config.pair}", (LANES * ctas, 2 * LANES * ctas)
    if config.swap and problem.gating:
        yield of_a, _is_one_of(config.tile_n, sizes[1:]), f"{sizes[1]} for a gated product {setting}"
    yield of_a, _is_one_of(getattr(config, of_a), sizes), f"{sizes[0]} or {sizes[1]} {setting}"
    # Each CTA, and each that shares its loads, takes whole groups of 8 lines.
    step = max(16, 8 * ctas * (config.cluster_n if config.swap else config.cluster_m))
    if not config.swap and problem.gating:
        step = 2 * GATED_RUN * ctas
    elif not config.swap and not problem.transpose_rhs:
        step = max(step, 16 * ctas)
    most = 256 if config.swap else 512
    yield of_b, is_multiple(width, step, most), f"a multiple of {step}, up to {most}, {setting}"
    divides = (config.mma_n is None or is_multiple(config.mma_n, step, 256)) and width % mainloop.mma_n == 0
    yield "mma_n", divides, f"a multiple of {step}, up to 256, that divides {of_b}"
    yield "out_width", width // (1 if config.swap else mainloop.parts) % config.out_width == 0, f"a divisor of {of_b}"
    step = step * mainloop.pieces if config.swap else 1
    yield "row_step", is_multiple(config.row_step, step, 256), f"a multiple of {step}, up to 256"


def _stage_rules(mainloop: Mainloop) -> Iterator[Rule]:
    tile_k, choices = mainloop.config.tile_k, tuple(k for k in (16, 32, 64, 128, 256) if k % mainloop.depth_step == 0)
    yield "tile_k", tile_k is None or _is_one_of(tile_k, choices), f"None or one of {choices} for these operands"
    for field in ("x_swizzle", "w_swizzle", "out_swizzle"):
        choices = tuple(size for size in (32, 64, 128) if mainloop.minor_bytes(field) % size == 0)
        value = getattr(mainloop.config, field)
        yield field, value is None or _is_one_of(value, choices), f"None or one of {choices}, which divide its rows"


def _memory_rules(mainloop: Mainloop) -> Iterator[Rule]:
    config, of_b = mainloop.config, mainloop.layout.a_and_b("tile_m", "tile_n")[1]
    stages = config.accumulator_stages
    yield "accumulator_stages", stages is None or is_multiple(stages, 1, _MOST_STAGES), f"None, or 1 to {_MOST_STAGES}"
    most = _most_accumulators(mainloop)
    yield of_b, most > 0, f"less, for one accumulator to fit the {TMEM_COLUMNS} columns of tensor memory"
    yield "accumulator_stages", (stages or 1) <= most, f"None, or 1 to {most}, the most that tensor memory holds"
    most = _most_stages(mainloop)
    yield "tile_k", most > 1, "less, or a smaller tile or fewer out_stages, for two stages to fit shared memory"
    fits = config.stages is None or (is_multiple(config.stages, 1, most) and config.stages > 1)
    yield "stages", fits, f"None, or 2 to {most}, the most that shared memory holds of this tile"
