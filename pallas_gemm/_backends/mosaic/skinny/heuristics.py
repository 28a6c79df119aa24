"""The rule that gives the skinny kernel its config."""

import dataclasses
import functools
import itertools

from pallas_gemm._backends.mosaic.skinny.mainloops import fault
from pallas_gemm._backends.mosaic.skinny.mainloops.direct import WARPGROUP_K, DotMainloop
from pallas_gemm._backends.mosaic.skinny.mainloops.ring import RingMainloop
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._core import Device, Problem
from pallas_gemm.configs import SkinnyConfig

_WIDTHS = (16, 32, 64, 128)
_STAGE_BYTES = 16 * 1024  # Of weights.
_BYTES_IN_FLIGHT = 64 * 1024  # Of weights, on each multiprocessor: enough to keep memory busy.
_LONGEST_SHORT_K = 512
_SHORTEST_SHARE_OF_K = 512  # Below this, adding the shares costs more than splitting gains.
_SHORTEST_SPLIT_LINE = 3072  # It is the same for quantized weights, in bytes of a whole line.


def _config(problem: Problem, device: Device, tile_n: int, split_k: int) -> SkinnyConfig:
    """With a ring that suits the number of CTAs on each multiprocessor."""
    config = SkinnyConfig(tile_n=tile_n, split_k=split_k)
    crowded = Plan(problem, config).tiles * split_k > device.cores
    share_of_k = 1 << max(problem.k // split_k - 1, 0).bit_length()
    deepest = 512 if problem.m <= 16 else 256 if problem.m <= 32 and split_k == 1 else 128
    tile_k = min(_STAGE_BYTES // (2 if crowded else 1) // (2 * tile_n), share_of_k, deepest)
    config = dataclasses.replace(config, tile_k=max(tile_k, 64, 2048 // tile_n))
    wanted = max(_BYTES_IN_FLIGHT // (2 if crowded else 1) // (2 * tile_n * config.tile_k), 4)
    return dataclasses.replace(config, stages=min(wanted, RingMainloop(Plan(problem, config)).stages_that_fit(device)))


def _dot(problem: Problem, device: Device, tile_n: int) -> SkinnyConfig:
    """In as few rounds as the registers allow."""
    config = SkinnyConfig(method="dot", tile_n=tile_n, tile_k=WARPGROUP_K * (1 if problem.k <= 4096 else 2), stages=1)
    deeper = (dataclasses.replace(config, stages=stages) for stages in range(8, 1, -1))
    plans = (plan for each in deeper if fault(plan := Plan(problem, each), device) is None)
    best = min(plans, key=lambda plan: (DotMainloop(plan).rounds, plan.stages), default=None)
    return config if best is None else dataclasses.replace(config, stages=best.stages)


def _direct(problem: Problem, device: Device) -> SkinnyConfig | None:
    """Where going without a ring is faster."""
    gate_parts = 2 if problem.gating else 1
    if problem.m == 1 and problem.k > _LONGEST_SHORT_K:
        return _dot(problem, device, max(gate_parts, 4 if problem.k <= 1024 else 2 if problem.k <= 2048 else 1))
    is_short = problem.k <= _LONGEST_SHORT_K and problem.m <= 16
    # Its CTAs take 64 columns, so beyond a few lines of K it needs many.
    if is_short and (problem.k <= 256 or problem.batch * problem.n >= 128 * device.cores):
        return SkinnyConfig(method="short", tile_n=64 * gate_parts, tile_k=64, stages=1 if problem.k <= 128 else 2)
    return None


def candidate_configs(problem: Problem, device: Device) -> list[SkinnyConfig]:
    if problem.w_bits < 16:
        choices = itertools.product(_WIDTHS, (1, 2, 4))
        return [each for choice in choices for each in _decoding(problem, device, *choice)]
    configs = (_config(problem, device, *choice) for choice in itertools.product(_WIDTHS, (1, 2, 3, 4)))
    dots = (_dot(problem, device, tile_n) for tile_n in (1, 2, 4))
    shorts = (SkinnyConfig(method="short", tile_n=tile_n, tile_k=64, stages=2) for tile_n in (64, 128))
    return [config for config in (*dots, *configs, *shorts) if fault(Plan(problem, config), device) is None]


@functools.lru_cache(maxsize=1024)
def default_config(problem: Problem, device: Device) -> SkinnyConfig:
    if problem.w_bits < 16:
        return _for_decoding(problem, device)
    direct = _direct(problem, device)
    return direct if direct and fault(Plan(problem, direct), device) is None else _with_ring(problem, device)


def _with_ring(problem: Problem, device: Device) -> SkinnyConfig:
    def tiles(tile_n: int) -> int:
        return Plan(problem, SkinnyConfig(tile_n=tile_n)).tiles

    def fits(tile_n: int, split_k: int) -> bool:
        """In one wave. Clusters of more than two cannot use every multiprocessor."""
        room = device.cores if split_k <= 2 else 0.75 * device.cores
        return tiles(tile_n) * split_k <= room and (split_k == 1 or problem.k >= split_k * _SHORTEST_SHARE_OF_K)

    # [K, N] weights need 128 bytes in a row.
    narrowest = (16 if problem.transpose_rhs else 64) * (2 if problem.gating else 1)
    if problem.m > 16:  # Every CTA reads its share of x, which a wide tile pays for.
        widths = [32, 64] if problem.m <= 32 else [64, 32]  # The first wins a tie.
        choices = [(width, split) for width in widths if width >= narrowest for split in (1, 2, 3, 4)]
        if fitting := [choice for choice in choices if fits(*choice)]:
            return _config(problem, device, *max(fitting, key=lambda choice: tiles(choice[0]) * choice[1]))
        narrowest = max(narrowest, 64)
    widths = [width for width in _WIDTHS if width >= narrowest]
    tile_n = next((width for width in widths if fits(width, 1)), widths[-1])
    if tiles(tile_n) < 0.75 * device.cores and tile_n > narrowest:
        tile_n //= 2
    return _config(problem, device, tile_n, max((split for split in (2, 3, 4) if fits(tile_n, split)), default=1))


def _decoding(problem: Problem, device: Device, tile_n: int, split_k: int) -> list[SkinnyConfig]:
    """Those that work, with the longest lines first. A narrow tile needs longer ones, for its warps to lie along K."""
    whole_line = 1 << max(problem.k * problem.w_bits // 8 // split_k - 1, 127).bit_length()
    configs = (
        SkinnyConfig(tile_n=tile_n, tile_k=8 * line // problem.w_bits, stages=4 if tile_n == 16 else 2, split_k=split_k)
        for line in (512, 256, 128)
        if line <= min(whole_line, 512 if tile_n <= 32 else 256)
    )
    return [config for config in configs if fault(Plan(problem, config), device) is None]


def _for_decoding(problem: Problem, device: Device) -> SkinnyConfig:
    """The widest tile that gives most multiprocessors two CTAs. Each reads x, which only a wide one pays for."""
    widths = (32, 16) if problem.m <= 4 else (128, 64, 32)
    splits = (1, 2) if problem.k * problem.w_bits // 8 >= _SHORTEST_SPLIT_LINE else (1,)
    configs = [each for choice in itertools.product(widths, splits) for each in _decoding(problem, device, *choice)[:1]]
    enough = (each for each in configs if Plan(problem, each).tiles * each.split_k >= 1.5 * device.cores)
    always_works = SkinnyConfig(tile_n=128, tile_k=1024 // problem.w_bits, stages=1 if device.capability >= 120 else 2)
    return next(enough, configs[-1] if configs else always_works)
