"""What a chip allows of a config, and the configs that are chosen within that. See also ffi/hip/ring.h."""

import dataclasses

from pallas_gemm._backends import is_multiple, refusal
from pallas_gemm._core import Device, Problem, ceil_div
from pallas_gemm.configs import HipConfig

CHIPS = ("gfx942", "gfx950", "sm_90")
# bazel/hip.bzl lists these too.
LARGE, SMALL = HipConfig(), HipConfig(block_m=64, block_n=64, block_k=64, warp_m=32, warp_n=32)

_MOST_WARPS = 16
_STEPS_AND_LIMITS = {
    **dict.fromkeys(("block_m", "block_n", "warp_m", "warp_n"), (16, 512)),
    **dict.fromkeys(("block_k", "warp_k"), (32, 512)),
    **dict.fromkeys(("a_warps", "b_warps", "consumer_warps"), (1, _MOST_WARPS - 2)),
    "stages": (1, 8),
}
_OTHER_WORDS = 2048  # A consumer warp's addresses and counts: 32 registers on AMD, and 64 on Hopper.


def warps(config: HipConfig) -> int:
    return config.a_warps + config.b_warps + config.consumer_warps


def shared_bytes(config: HipConfig) -> int:
    counters = 2 * 16 * ceil_div(config.stages, 2)
    return config.stages * (config.block_m + config.block_n) * config.block_k * 2 + counters


def _tiles(problem: Problem, config: HipConfig) -> int:
    return problem.batch * ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)


def _registers(config: HipConfig, device: Device) -> tuple[int, int]:
    """What a consumer's lane needs, and what it can have. On all three chips, a quarter of the warps share 512."""
    words = config.warp_m * config.warp_n + (config.warp_m + config.warp_n) * config.warp_k // 2
    return (words + _OTHER_WORDS) // device.warp_threads, min(512 // ceil_div(warps(config), 4), 256)


def config_fault(problem: Problem, config: HipConfig, device: Device) -> str | None:
    for field, (step, most) in _STEPS_AND_LIMITS.items():
        if not is_multiple(getattr(config, field), step, most):
            kind = f"a multiple of {step}" if step > 1 else "an integer"
            return refusal(config, field, f"{kind} from {step} to {most}")
    for axis in "mnk":
        if (whole := getattr(config, f"block_{axis}")) % getattr(config, f"warp_{axis}"):
            return refusal(config, f"warp_{axis}", f"a divisor of block_{axis}, which is {whole}")
    warp_tiles = (config.block_m // config.warp_m) * (config.block_n // config.warp_n)
    if config.consumer_warps != warp_tiles:
        return refusal(config, "consumer_warps", f"{warp_tiles}, one for each warp tile in the block's tile")
    if warps(config) > _MOST_WARPS:
        field = max(("a_warps", "b_warps"), key=lambda field: getattr(config, field))
        return refusal(config, field, f"less: a block has at most {_MOST_WARPS} warps, and this has {warps(config)}")
    if (need := shared_bytes(config)) > device.shared_bytes:
        limit = f"less: the rings need {need} bytes of LDS (shared memory), and {device.arch} has {device.shared_bytes}"
        return refusal(config, "stages" if config.stages > 2 else "block_k", limit)
    need, most = _registers(config, device)
    if need > most:
        field = "warp_k" if config.warp_k > 32 else "warp_m" if config.warp_m > config.warp_n else "warp_n"
        limit = f"less: a consumer needs about {need} registers, and each of {warps(config)} warps has {most}"
        return refusal(config, field, limit)
    if _tiles(problem, config) >= 2**31:
        return refusal(config, "block_n", "more: the result would have 2^31 tiles or more")
    return None


def default_config(problem: Problem, device: Device) -> HipConfig:
    fills_large_tiles = min(problem.m, problem.n) > SMALL.block_m and _tiles(problem, LARGE) >= device.cores // 2
    return LARGE if fills_large_tiles else SMALL


def candidate_configs(problem: Problem, device: Device) -> list[HipConfig]:
    """The default, and the valid configs that double or halve one of its sizes."""
    default = default_config(problem, device)
    sizes = [
        ("block_k",),
        ("block_m", "warp_m"),
        ("block_n", "warp_n"),
        ("block_m", "consumer_warps"),
        ("block_n", "consumer_warps"),
        ("a_warps", "b_warps"),
        ("warp_k",),
    ]
    configs = [default, *(dataclasses.replace(default, stages=stages) for stages in (2, 4))]
    for fields in sizes:
        for factor in (2, 0.5):
            varied = dataclasses.replace(default, **{field: int(getattr(default, field) * factor) for field in fields})
            is_too_large = shared_bytes(varied) > device.shared_bytes
            configs.append(dataclasses.replace(varied, stages=2) if is_too_large else varied)
    return [config for config in dict.fromkeys(configs) if config_fault(problem, config, device) is None]
