"""When the products by slot beat a sort, and the config of each. Measured on Hopper; see docs/moe.md."""

import dataclasses
from collections.abc import Sequence

from pallas_gemm._backends.mosaic.skinny import heuristics
from pallas_gemm._backends.mosaic.skinny.mainloops import fault
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._backends.mosaic.skinny.slots import resident
from pallas_gemm._core import Device, Slots, ceil_div
from pallas_gemm.configs import SkinnyConfig

_MOST_REPEATED_BYTES = 96 * 2**20  # Reading so many again takes as long as the launches that sort, copy and add.
_MOST_ROUNDING_CTAS = 128  # Those that round one row store it in turns, at about 50 ns each.
_TEAM = 2  # More slots to a CTA gained nothing.
_STAGE_BYTES = 16 * 1024
_RING_BYTES = 32 * 1024  # A cluster waits until there is room for all its CTAs, so small ones keep memory busier.
_MANY_CTAS = 6  # For each multiprocessor.


def resident_rows(slots: Slots) -> int:
    """The rows of x that a CTA keeps, each for a slot of its expert, or 0 for a mainloop that streams one."""
    return min(resident.rows_that_fit(slots.problem), 1 if slots.adds or slots.tokens == 1 else _TEAM)


def why_sorting_is_faster(products: Sequence[Slots], device: Device) -> str | None:
    """Without a sort, an expert is read again for each of its slots. Tokens are taken to choose at random."""

    def repeated_bytes(slots: Slots) -> float:
        problem = slots.problem
        distinct = problem.experts * (1 - max(1 - slots.top_k / problem.experts, 0) ** slots.tokens)
        reads = problem.batch / max(resident_rows(slots), 1)
        return (
            max(reads - distinct, 0) * problem.n * problem.k * max(problem.w_bits // 8, 1)
        )  # Nibbles cost as bytes do.

    for slots in (each for each in products if each.x_rounding and not resident_rows(each)):
        tiles = Plan(slots.problem, default_config(slots, device)).column_tiles
        if tiles * (1 if slots.adds else slots.top_k) > _MOST_ROUNDING_CTAS:
            return "many CTAs would round the same row"
    return "many tokens share an expert" if sum(map(repeated_bytes, products)) > _MOST_REPEATED_BYTES else None


def default_config(slots: Slots, device: Device) -> SkinnyConfig:
    config = _small_ring(slots, device) or heuristics.default_config(slots.problem, device)
    # The second product's cluster is for its slots, and a CTA that keeps x takes all of K.
    split_k = 1 if slots.adds or resident_rows(slots) else config.split_k
    # CTAs of the second product that start sooner take shared memory from the first one's L1 cache.
    return dataclasses.replace(config, split_k=split_k, dependent_launch="release_at_end")


def _small_ring(slots: Slots, device: Device) -> SkinnyConfig | None:
    """With the widest tile that leaves many CTAs, or None where the rule for dense products does better."""
    problem, line = slots.problem, slots.problem.k * slots.problem.w_bits // 8
    is_plain = problem.w_bits == 16 and not slots.x_rounding
    if not problem.transpose_rhs or (is_plain and (not slots.adds or problem.k >= 2048)):
        return None

    def ctas(tile_n: int) -> int:
        return Plan(problem, SkinnyConfig(tile_n=tile_n)).tiles

    widths = (128, 64) if slots.adds else (64,) if problem.w_bits == 4 else ()
    tile_n = next((width for width in widths if ctas(width) >= _MANY_CTAS * device.cores), 32)
    stage_line = min(_STAGE_BYTES // tile_n, 256 if slots.adds and line < 2048 else 512)
    # A ring may be larger if all CTAs still fit the GPU at once.
    neighbours = ceil_div(ctas(tile_n), device.cores)
    larger = 2 * _RING_BYTES if neighbours <= 2 else 3 * _RING_BYTES // 2 if neighbours <= 4 and slots.adds else 0
    stages = (larger if 0 < 2 * larger < device.shared_bytes else _RING_BYTES) // (tile_n * stage_line)
    config = SkinnyConfig(tile_n=tile_n, tile_k=8 * stage_line // problem.w_bits, stages=stages)
    return None if fault(Plan(problem, config), device) else config
