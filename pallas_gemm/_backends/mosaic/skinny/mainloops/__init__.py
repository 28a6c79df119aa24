"""The skinny kernel's mainloops."""

import functools

from pallas_gemm._backends import refusal
from pallas_gemm._backends.mosaic.skinny.mainloops.base import MOST_STAGES, Mainloop
from pallas_gemm._backends.mosaic.skinny.mainloops.decoding import DecodingMainloop
from pallas_gemm._backends.mosaic.skinny.mainloops.direct import DotMainloop, ShortMainloop
from pallas_gemm._backends.mosaic.skinny.mainloops.ring import RingMainloop
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._core import Device

_MAINLOOPS: tuple[type[Mainloop], ...] = DecodingMainloop, RingMainloop, DotMainloop, ShortMainloop
_METHODS = ("ring", "dot", "short")
_LEVELS = ("off", "release_at_end", "release_at_start", "release_at_end_without_waiting")


def mainloop_for(plan: Plan) -> Mainloop:
    return next(each for each in _MAINLOOPS if each.accepts(plan))(plan)


def fault(plan: Plan, device: Device) -> str | None:
    """The first field of its config that cannot work, with its limit."""
    config, refuse = plan.config, functools.partial(refusal, plan.config)
    if type(config.swap) is not bool:
        return refuse("swap", "True or False")
    for field, choices in (("dependent_launch", _LEVELS), ("method", _METHODS)):
        if getattr(config, field) not in choices:
            return refuse(field, "one of " + ", ".join(map(repr, choices)))
    if type(config.split_k) is not int or not 1 <= config.split_k <= 8:
        return refuse("split_k", "1 to 8, the blocks that a cluster can have")
    if type(config.stages) is not int or not 1 <= config.stages <= MOST_STAGES:
        return refuse("stages", f"1 to {MOST_STAGES}")
    if reason := mainloop_for(plan).fault(device):
        return reason
    if plan.tiles * config.split_k >= 2**31:
        return refuse("tile_n", "more: a grid has fewer than 2^31 blocks")
    return None
