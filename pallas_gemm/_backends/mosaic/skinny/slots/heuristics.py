"""The rule that gives each product by slot its config."""

import dataclasses

from pallas_gemm._backends.mosaic.skinny import heuristics
from pallas_gemm._backends.mosaic.skinny.slots import resident, sharing
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Slots
from pallas_gemm.configs import SkinnyConfig


def resident_rows(slots: Slots) -> int:
    """The rows of x that a CTA keeps, each for a slot of its expert, or 0 for a mainloop that streams one."""
    may_share = not slots.adds and slots.tokens > 1 and slots.problem.batch <= sharing.MOST_SLOTS
    return min(resident.rows_that_fit(slots.problem), 2 if may_share else 1)


def default_config(slots: Slots, device: Device) -> SkinnyConfig:
    config = _shape(slots, device)
    if slots.adds:  # Its cluster is for the slots.
        return dataclasses.replace(config, split_k=1)
    # CTAs of the second product that start early take shared memory from the first one's L1 cache.
    return dataclasses.replace(config, dependent_launch="off")


def _shape(slots: Slots, device: Device) -> SkinnyConfig:
    problem = slots.problem
    if resident_rows(slots):
        return SkinnyConfig(tile_n=64, tile_k=256, stages=3)
    if problem.w_bits == 16 and problem.transpose_rhs and (slots.x_rounding or (slots.adds and problem.k < 2048)):
        return SkinnyConfig(tile_n=32, tile_k=256, stages=4)
    return heuristics.default_config(problem, device)
