"""What each chip allows of a config, and the configs that are chosen within that."""

import dataclasses
from typing import NamedTuple

from pallas_gemm._backends import refusal
from pallas_gemm._core import Device, Problem, ceil_div
from pallas_gemm.configs import GluonConfig


class Chip(NamedTuple):
    instruction_k: int  # Terms in a matrix instruction.
    has_roles: bool  # Whether Triton can specialize its warps.


CHIPS = {"gfx1250": Chip(32, True), "gfx942": Chip(16, False), "gfx950": Chip(32, False), "sm_90": Chip(16, True)}
_PING_PONG = GluonConfig(block_k=32, warp_n=32, a_warps=0, b_warps=0, consumer_warps=8, stages=2)
_BOOKKEEPING_BYTES = 1024  # Barriers, and the arguments that Triton hands to each role.


def blocks(problem: Problem, config: GluonConfig) -> int:
    return problem.batch * ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)


def _threads(config: GluonConfig, device: Device) -> int:
    producers = 4 * ceil_div(config.a_warps + config.b_warps, 4)  # Triton pads them to whole warpgroups.
    return (config.consumer_warps + producers) * device.warp_threads


def why_too_large(problem: Problem, device: Device, config: GluonConfig | None = None) -> str | None:
    if max(problem.m, problem.n, problem.k) > 2**22:  # Offsets within a tile are int32.
        return "an axis is longer than 2^22"
    config = config or default_config(problem, device)
    if blocks(problem, config) * _threads(config, device) >= 2**32:
        return "it has more tiles than one launch can hold"
    return None


def default_config(problem: Problem, device: Device) -> GluonConfig:
    if not CHIPS[device.arch].has_roles:
        return _PING_PONG
    large = GluonConfig(stages=4)
    if problem.m > 64 and blocks(problem, large) >= device.cores // 2:
        return large
    return GluonConfig(block_m=64, block_n=64, warp_m=32, warp_n=32, stages=4)


def candidate_configs(problem: Problem, device: Device) -> list[GluonConfig]:
    """The default, and the valid configs that halve or double one of its sizes."""
    default = default_config(problem, device)
    sizes = [("block_m", "warp_m"), ("block_n", "warp_n"), ("block_k", "warp_k"), ("a_warps", "b_warps"), ("stages",)]
    configs = [
        dataclasses.replace(default, **{field: int(getattr(default, field) * factor) for field in fields})
        for fields in sizes
        for factor in (1, 0.5, 2)
    ]
    return [config for config in dict.fromkeys(configs) if config_fault(problem, config, device) is None]


def _powers_of_two(smallest: int, largest: int) -> list[int]:
    return [1 << power for power in range(largest.bit_length()) if 1 << power >= smallest]


def config_fault(problem: Problem, config: GluonConfig, device: Device) -> str | None:
    for field in dataclasses.fields(config):
        if type(getattr(config, field.name)) is not int:
            return refusal(config, field.name, "an integer")
    chip, has_roles = CHIPS[device.arch], bool(config.a_warps or config.b_warps)
    if has_roles and not chip.has_roles:
        name = "a_warps" if config.a_warps else "b_warps"
        return refusal(config, name, f"0, because Triton cannot give warps separate roles on {device.arch}")
    allowed = {
        **dict.fromkeys(("block_m", "block_n", "block_k"), _powers_of_two(32, 256)),
        "warp_m": _powers_of_two(16, config.block_m),
        "warp_n": _powers_of_two(16, config.block_n),
        "warp_k": _powers_of_two(chip.instruction_k if has_roles else config.block_k, config.block_k),
        **dict.fromkeys(("a_warps", "b_warps"), [1, 2, 4] if has_roles else [0]),
        "consumer_warps": [4, 8] if has_roles else [8],
        "stages": list(range(2, 9 if has_roles else 3)),
    }
    for name, values in allowed.items():
        if getattr(config, name) not in values:
            divides = f", which divide block_{name[-1]}" if name.startswith("warp_") else ""
            return refusal(config, name, f"one of {', '.join(map(str, values))}{divides}")
    warp_tiles = (config.block_m // config.warp_m) * (config.block_n // config.warp_n)
    if config.consumer_warps != warp_tiles:
        return refusal(config, "consumer_warps", f"{warp_tiles}, one for each warp tile in the block's tile")
    if config.warp_m * config.warp_n > 128 * device.warp_threads:
        return refusal(config, "warp_n", "less: a thread holds at most 128 sums")
    need = config.stages * (config.block_m + config.block_n) * config.block_k * 2 + has_roles * _BOOKKEEPING_BYTES
    if need > device.shared_bytes:
        limit = f"less: the rings need {need} bytes of shared memory, and {device.arch} has {device.shared_bytes}"
        return refusal(config, "stages" if config.stages > 2 else "block_k", limit)
    return why_too_large(problem, device, config) and refusal(config, "block_m", "larger tiles, for one launch")
