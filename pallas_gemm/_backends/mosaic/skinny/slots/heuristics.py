"""The rule that gives each product by slot its config."""

import dataclasses
import os

from pallas_gemm._backends.mosaic.skinny import heuristics
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Slots
from pallas_gemm.configs import SkinnyConfig


def default_config(slots: Slots, device: Device) -> SkinnyConfig:
    if text := os.environ.get("PG_C2" if slots.adds else "PG_C1"):
        method, *sizes = text.split(",")
        n, k, stages, split, level = [*map(int, sizes), 1, 0][:5] if len(sizes) == 3 else [*map(int, sizes), 0][:5]
        level = ("release_at_start", "release_at_end", "off")[level]
        return SkinnyConfig(method=method, tile_n=n, tile_k=k, stages=stages, split_k=split, dependent_launch=level)
    config = heuristics.default_config(slots.problem, device)
    return dataclasses.replace(config, split_k=1) if slots.adds else config
