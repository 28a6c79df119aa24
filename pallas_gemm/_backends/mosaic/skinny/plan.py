"""What follows from a skinny config for a problem, and whether it fits the chip."""

import dataclasses
import functools

from pallas_gemm._backends import refusal
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import ceil_div, round_up
from pallas_gemm.configs import SkinnyConfig

WARPS = 4  # That consume.
SLICE = 32  # Elements of K that a warp takes at a time: one ldmatrix on the 8-row side.
TALLEST = 64
QUAD_BYTES = 512  # A warp's share of a fragment of 8 rows: 16 columns of float32.
_MOST_STAGES = 32
_METHODS = ("ring", "dot", "short")
_LEVELS = ("off", "release_at_end", "release_at_start", "release_at_end_without_waiting")


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    config: SkinnyConfig
    interleaved: bool = False  # Gate and up alternate in one array. Checks assume not, which needs no less.

    @property
    def mma_columns(self) -> int:
        return 16 if self.config.swap else 8

    @property
    def mma_rows(self) -> int:
        return 8 if self.config.swap else 16

    @property
    def row_tiles(self) -> int:
        return ceil_div(max(self.problem.m, 1), TALLEST)

    @property
    def tile_m(self) -> int:
        return round_up(ceil_div(max(self.problem.m, 1), self.row_tiles), self.mma_rows)

    @property
    def x_rows(self) -> int:
        """In a stage. The instruction's other rows repeat the last of these."""
        return min(self.tile_m, max(self.problem.m, 1))

    @property
    def gate_parts(self) -> int:
        return 2 if self.problem.gating else 1

    @property
    def parts(self) -> int:
        """Runs of consecutive columns of w in a tile."""
        return 1 if self.interleaved else self.gate_parts

    @property
    def part_width(self) -> int:
        return self.config.tile_n // self.parts

    @property
    def out_width(self) -> int:
        return self.config.tile_n // self.gate_parts

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.problem.out_n, self.out_width)

    @property
    def tiles(self) -> int:
        return self.problem.batch * self.row_tiles * self.column_tiles

    @property
    def steps(self) -> int:
        """Stages that each block of a cluster takes."""
        return max(ceil_div(self.problem.k, self.config.tile_k * self.config.split_k), 1)

    @property
    def staggers(self) -> bool:
        """Whether blocks start at different steps. With this stride, equal steps would crowd a few banks.

        They then no longer share their trips for x, so that must be small.
        """
        return self.problem.m <= 16 and self.problem.transpose_rhs and self.problem.k % 4096 == 0

    @property
    def stages(self) -> int:
        return min(self.config.stages, self.steps)

    @functools.cached_property
    def warps_n(self) -> int:
        """Warps side by side. Along K they read x once between them, but need more registers and adding up."""
        config = self.config
        most = min(WARPS, config.tile_n // self.mma_columns)
        registers = 64 if self.tile_m > 32 else 32
        wanted = max(ceil_div(config.tile_n * self.tile_m, 32 * registers), WARPS * SLICE // config.tile_k)
        return most if self.problem.k <= 256 else min(most, 1 << (wanted - 1).bit_length())

    @property
    def warps_k(self) -> int:
        return WARPS // self.warps_n

    @property
    def strips(self) -> int:
        return ceil_div(self.out_width, 64)

    @property
    def fragments(self) -> int:
        """Pieces of the tile, 8 rows by a strip, which the blocks of a cluster finish in turn."""
        return self.tile_m // 8 * self.strips

    @property
    def quads(self) -> int:
        """Runs of 16 columns in one block of a fragment."""
        return min(ceil_div(self.part_width, 16), 4)

    @property
    def addends(self) -> int:
        return self.config.split_k * self.warps_k

    @property
    def partial_sum_bytes(self) -> int:
        return ceil_div(self.fragments, self.config.split_k) * self.addends * self.gate_parts * self.quads * QUAD_BYTES

    @property
    def stage_bytes(self) -> int:
        return (self.config.tile_n + self.x_rows) * self.config.tile_k * 2

    def stages_that_fit(self, shared_bytes: int) -> int:
        # Mosaic starts each of three buffers at a multiple of 1 KiB, and the barriers follow.
        return min((shared_bytes - self.partial_sum_bytes - 4096) // self.stage_bytes, _MOST_STAGES)

    def fault(self, device: Device) -> str | None:
        """The first field that cannot work, with its limit."""
        config, refuse = self.config, functools.partial(refusal, self.config)
        if type(config.swap) is not bool:
            return refuse("swap", "True or False")
        if config.dependent_launch not in _LEVELS:
            return refuse("dependent_launch", "one of " + ", ".join(map(repr, _LEVELS)))
        if config.method not in _METHODS:
            return refuse("method", "one of " + ", ".join(map(repr, _METHODS)))
        if type(config.split_k) is not int or not 1 <= config.split_k <= 8:
            return refuse("split_k", "1 to 8, the blocks that a cluster can have")
        if type(config.stages) is not int or not 1 <= config.stages <= _MOST_STAGES:
            return refuse("stages", f"1 to {_MOST_STAGES}")
        if fault := self._shape_fault(device):
            return fault
        if self.tiles * config.split_k >= 2**31:
            return refuse("tile_n", "more: a grid has fewer than 2^31 blocks")
        return None

    def _shape_fault(self, device: Device) -> str | None:
        config, refuse = self.config, functools.partial(refusal, self.config)
        narrowest = self.mma_columns * self.gate_parts
        if not is_power_of_two(config.tile_n, narrowest, 256):
            return refuse("tile_n", f"a power of two from {narrowest} to 256, for this product with swap={config.swap}")
        shallowest = max(64, WARPS * SLICE * self.mma_columns // config.tile_n)
        if not is_power_of_two(config.tile_k, shallowest, 4096):
            return refuse("tile_k", f"a power of two from {shallowest} to 4096, so that every warp has work")
        most = self.stages_that_fit(device.shared_bytes)
        if most < 1:
            return refuse("tile_k", f"less: one stage of {self.stage_bytes} bytes does not fit shared memory")
        if self.stages > most:
            return refuse("stages", f"at most {most}, which is what shared memory holds of this tile")
        return None


def is_power_of_two(value: object, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most and value.bit_count() == 1
