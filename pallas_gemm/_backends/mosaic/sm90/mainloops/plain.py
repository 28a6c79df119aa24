"""16-bit or 32-bit operands, which wgmma reads straight from shared memory."""

import dataclasses

from pallas_gemm._backends.mosaic.ops import wgmma
from pallas_gemm._backends.mosaic.ops.fragments import SWAPPED
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CYCLE, Mainloop, Stage, Work
from pallas_gemm._core import Problem
from pallas_gemm.configs import HopperConfig

_ACCUMULATORS = 192  # Of a thread's 232 registers.
_SHARING_LOW_TILES = 1.15  # Two consumers take so much longer over such a tile than one alone.
_WIDE_PAIR = HopperConfig(tile_m=160, tile_n=256, pingpong=False, cluster_m=2)
_PINGPONG = HopperConfig(tile_m=192, tile_n=128)
_PINGPONG_PAIR = dataclasses.replace(_PINGPONG, cluster_m=2)
# The producer's gather is what takes the time, so the largest tile wins, and a partner would only wait for it.
FOR_GATHERING = HopperConfig(tile_m=192, tile_n=256, pingpong=False)
_NARROW = HopperConfig(tile_m=128, tile_n=64)
_SHAPES = (
    HopperConfig(tile_m=256, tile_n=128, pingpong=False, cluster_n=2),
    _WIDE_PAIR,
    HopperConfig(tile_m=128, tile_n=192, cluster_m=2),
    _PINGPONG_PAIR,
    _PINGPONG,
    HopperConfig(tile_m=128, tile_n=192),
    HopperConfig(tile_m=256, tile_n=128, pingpong=False),
    dataclasses.replace(_WIDE_PAIR, cluster_m=1),
    _NARROW,
)


class PlainMainloop(Mainloop[None]):
    @staticmethod
    def accepts(problem: Problem) -> bool:
        return problem.w_dtype.itemsize > 1

    @staticmethod
    def shapes(problem: Problem) -> tuple[HopperConfig, ...]:
        return _SHAPES

    @staticmethod
    def preferred_shape(problem: Problem) -> HopperConfig | None:
        if problem.groups is None:
            return None
        if problem.n <= 64 or problem.mean_rows <= 32:
            return _PINGPONG if problem.gating else _NARROW
        gathers = problem.source_rows is not None
        if gathers and problem.mean_rows >= 256 and problem.n >= 1024 and len(problem.results) < 2:
            return FOR_GATHERING
        if problem.mean_rows < 384:  # Reading the weights takes as long as multiplying, and clusters only add waiting.
            return _PINGPONG
        if gathers and problem.is_backward:  # Each of a pair would wait for the other's gather.
            return _PINGPONG
        # A pair along M reads the weights half as often. A long mainloop dwarfs an epilogue that is not hidden.
        if problem.k * problem.w_dtype.itemsize < 8192 or problem.n < 256 or problem.is_backward:
            return _PINGPONG_PAIR
        return _WIDE_PAIR if problem.mean_rows < 2048 else dataclasses.replace(_WIDE_PAIR, tile_m=128)

    def stage_nanoseconds(self, rows: int) -> float:
        """A wgmma takes rows / 2 cycles, or as long as shared memory needs to feed it."""
        factor = _SHARING_LOW_TILES if rows <= 64 and not self.config.pingpong else 1
        return factor * self.config.tile_n / 64 * wgmma.SLICES * max(rows / 2, 32 + rows / 4) * CYCLE

    @property
    def tallest_possible(self) -> int:
        return min(2 * _ACCUMULATORS // self.mma_tiles // 16 * 16, 256)

    def start(self, work: Work) -> None:
        self.sums(work.twins).forget()

    def step(self, stage: Stage, carry: None) -> None:
        stage.wait()
        wgmma.multiply(self.sums(stage.work.twins), SWAPPED, self.x_of(stage), self.w_of(stage), stage.rows, stage.step)
        wgmma.wait(pending=1)
        stage.release_previous()
