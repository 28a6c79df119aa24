"""What follows from a Hopper config for a problem, and whether it fits the chip."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from pallas_gemm._backends import refusal
from pallas_gemm._backends.mosaic.sm90.fp8_scale_plan import ScaleRingPlan
from pallas_gemm._backends.operands import stores_by_tma
from pallas_gemm._core.checks import common_dtype
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import Schedule, ceil_div, round_up
from pallas_gemm.configs import HopperConfig

CONSUMERS = 2
_COLUMNS = 64  # Of w, in one wgmma.
LEFT_ROWS = 64  # Of x, in one wgmma on FP8 operands.
_ROW_BYTES = 128  # Of K, in one box.
_SHARED_BYTES = 227 * 1024
_STORE_BYTES = 4096  # Of one buffer on the way to the result.
_BOOKKEEPING_BYTES = 2 * 1024  # The queue of tiles, and the barriers.
_MOST_STAGES = 16  # Two lanes of barriers must fit one of Mosaic's arrays.
_MOST_ROWS_BY_MMA = 16
_MOST_ACCUMULATORS = {"plain": 192, "fp8": 192, "decoding": 128}  # Registers a thread, out of 232.

type MainloopName = Literal["plain", "fp8", "decoding"]


def mainloop_for(problem: Problem) -> MainloopName:
    if problem.w_dtype.itemsize > 1:
        return "plain"
    x_format, w_format = problem.x_format, problem.w_format
    x_suits = problem.x_dtype.itemsize == 1 and (x_format is None or x_format.block_k == _ROW_BYTES)
    # No block of 64 columns may lie across two blocks of scales.
    starts = [start for _, start, _ in problem.planes] + [problem.out_n] * (problem.gating == "halves")
    w_suits = w_format is None or (w_format.block_rows > 1 and all(start % _COLUMNS == 0 for start in starts))
    return "fp8" if x_suits and w_suits and problem.transpose_rhs else "decoding"


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    config: HopperConfig
    is_long: bool = False  # Whether blocks take several tiles each.

    @property
    def cluster_size(self) -> int:
        return self.config.cluster_m * self.config.cluster_n * self.config.split_k

    @property
    def readers(self) -> int:
        """The consumers of each tile."""
        return 1 if self.config.pingpong else CONSUMERS

    @property
    def lanes(self) -> int:
        """The consumers that take turns."""
        return CONSUMERS // self.readers

    def lane(self, tiles: Any) -> Any:
        """Whose turn it is, after so many tiles."""
        return tiles & 1 if self.config.pingpong else 0

    @property
    def mainloop(self) -> MainloopName:
        return mainloop_for(self.problem)

    @property
    def x_dtype(self) -> np.dtype:
        """In the kernel."""
        problem = self.problem
        return problem.x_dtype if self.mainloop == "fp8" else common_dtype(problem.x_dtype, problem.w_dtype)

    @property
    def w_bits(self) -> int:
        return self.problem.w_format.bits if self.problem.w_format else 8 * self.problem.w_dtype.itemsize

    @property
    def w_row_bytes(self) -> int:
        """In a stage. Decoded weights take less where x would otherwise fill it, or a block is 64 bytes wide."""
        if self.mainloop != "decoding":
            return _ROW_BYTES
        is_short = not self.problem.transpose_rhs or (self.w_bits == 4 and self.config.tile_m > 64)
        return _ROW_BYTES // 2 if is_short else _ROW_BYTES

    @property
    def depth(self) -> int:
        """Elements of K in a stage."""
        return self.w_row_bytes * 8 // self.w_bits

    @property
    def x_boxes(self) -> int:
        return self.depth * self.x_dtype.itemsize // _ROW_BYTES

    @property
    def _scale_rings(self) -> list[ScaleRingPlan]:
        problem = self.problem
        if self.mainloop != "fp8" or not (problem.x_format or problem.w_format):
            return []
        return ScaleRingPlan.choices(self.config.tile_m if problem.x_format else 0, self.steps)

    @functools.cached_property
    def scale_ring(self) -> ScaleRingPlan | None:
        """The best that leaves room for the stores."""
        room = self._room_beside(self.stages) - self._fewest_store_bytes
        return next((ring for ring in self._scale_rings if ring.bytes <= room), None)

    @functools.cached_property
    def tallest(self) -> int:
        """The rows that the accumulators hold."""
        return round_up(self.schedule(fills=False).heights[-1], LEFT_ROWS if self.mainloop == "fp8" else 16)

    @property
    def by_mma(self) -> bool:
        """Whether decoded weights go to m16n8k16. If some heights took wgmma too, ptxas would wait after each."""
        return self.mainloop == "decoding" and self.problem.transpose_rhs and self.tallest <= _MOST_ROWS_BY_MMA

    @property
    def has_registers_for_biases(self) -> bool:
        """During the products, which then hide their loads. In FP8's layout a thread has too many columns."""
        is_full = self.blocks * self.tallest // 2 >= _MOST_ACCUMULATORS["decoding"]
        return self.mainloop == "plain" or (self.mainloop == "decoding" and not is_full)

    @property
    def all_steps(self) -> int:
        return max(ceil_div(self.problem.k, self.depth), 1)

    @property
    def steps(self) -> int:
        """Of each block. Those past the end of K multiply zeros."""
        return ceil_div(self.all_steps, self.config.split_k)

    @property
    def inbox_bytes(self) -> int:
        """For the sums that a cluster's later blocks send to its first."""
        return 0 if self.config.split_k == 1 else (self.config.split_k - 1) * self.tallest * self.config.tile_n * 4

    @property
    def blocks(self) -> int:
        """A consumer's accumulators, of 64 columns each."""
        return self.config.tile_n // _COLUMNS // self.readers

    @property
    def strips(self) -> int:
        """A consumer's strips of 64 columns of the result."""
        return self.blocks // (2 if self.problem.gating else 1)

    @property
    def w_box_rows(self) -> int:
        if not self.problem.transpose_rhs:
            return self.depth
        return _COLUMNS if self.problem.gating else self.config.tile_n

    @property
    def reads_w_once(self) -> bool:
        """Whether a group most likely fits one tile, so that caching its weights would only evict x."""
        problem, rows = self.problem, self.config.tile_m * self.config.cluster_m
        if problem.groups is None:
            return problem.m <= rows and problem.experts == problem.batch
        return problem.groups <= problem.experts and problem.m <= max(rows, problem.groups * rows // 2)

    @property
    def _fewest_store_rows(self) -> int:
        return LEFT_ROWS if self.mainloop == "fp8" else _STORE_BYTES // (_COLUMNS * self.problem.out_dtype.itemsize)

    def _buffer_pair_bytes(self, rows: int) -> int:
        """One buffer for each consumer."""
        return CONSUMERS * rows * _COLUMNS * self.problem.out_dtype.itemsize

    def _room_beside(self, stages: int) -> int:
        operands = (self.config.tile_m * self.x_boxes * _ROW_BYTES + self.config.tile_n * self.w_row_bytes) * stages
        return _SHARED_BYTES - _BOOKKEEPING_BYTES - operands - self.inbox_bytes

    @property
    def _fewest_store_bytes(self) -> int:
        return self._buffer_pair_bytes(self._fewest_store_rows) * (1 if self.mainloop == "fp8" else 2)

    @property
    def store_rows(self) -> int:
        """An epilogue that is not hidden takes fewer and larger steps, where there is room."""
        rows = self._fewest_store_rows
        if self.problem.transpose_out and self.mainloop != "fp8":  # Only whole fragments can go by TMA.
            return max(math.gcd(rows, self.config.row_step, self.config.tile_m), 16)
        if self.config.pingpong or self.mainloop == "fp8":
            return min(rows, self.config.tile_m)
        has_room = self._room_beside(self.stages) >= 2 * self._buffer_pair_bytes(2 * rows)
        return min(2 * rows if has_room else rows, self.config.tile_m)

    @property
    def store_swizzle(self) -> int:
        minor = self.store_rows if self.problem.transpose_out else _COLUMNS
        return min(minor * self.problem.out_dtype.itemsize, _ROW_BYTES)

    def _stages_beside(self, scale_rings: Sequence[ScaleRingPlan]) -> int:
        needed = self._fewest_store_bytes + sum(ring.bytes for ring in scale_rings)
        return sum(self._room_beside(stages) >= needed for stages in range(1, _MOST_STAGES + 1))

    @property
    def most_stages(self) -> int:
        return self._stages_beside(self._scale_rings[-1:])

    @property
    def stages(self) -> int:
        # A ring of many short tiles only delays the first of them.
        return self.config.stages or min(self._stages_beside(self._scale_rings[:1]), max(2 * self.steps, 4))

    @property
    def store_buffers(self) -> int:
        room = self._room_beside(self.stages) - (self.scale_ring.bytes if self.scale_ring else 0)
        return min(room // self._buffer_pair_bytes(self.store_rows), 8)

    @functools.cached_property
    def paces_stores(self) -> bool:
        """If a whole tile can wait in the buffers. Consumers that take turns spread their stores by themselves."""
        problem, config = self.problem, self.config
        if config.pingpong or not self.is_long or problem.transpose_out or not stores_by_tma(problem, _COLUMNS):
            return False
        return self.store_buffers >= ceil_div(self.tallest, self.store_rows) * self.strips

    def schedule(self, fills: bool) -> Schedule:
        config, problem = self.config, self.problem
        return Schedule(
            problem=problem,
            tile_m=config.tile_m,
            tile_n=config.tile_n // (2 if problem.gating else 1),
            row_step=config.row_step,
            column_alignment=1 if problem.transpose_rhs else 16 // problem.w_dtype.itemsize,
            cluster_m=config.cluster_m,
            cluster_n=config.cluster_n,
            panel_m=min(config.panel_m, ceil_div(max(problem.m, 1), config.tile_m)),
            sort_groups=config.sort_groups,
            fills=fills,
        )

    @property
    def tallest_possible(self) -> int:
        rows = 2 * _MOST_ACCUMULATORS[self.mainloop] // max(self.blocks, 1)
        if self.mainloop == "fp8":  # Partial sums take 64 rows' worth.
            return min(rows // LEFT_ROWS - 1, 3) * LEFT_ROWS
        return min(rows // 16 * 16, 256) if self.mainloop == "plain" or self.blocks <= 2 else 0

    def fault(self) -> str | None:
        """The first field that cannot work, with its limit."""
        config, refuse = self.config, functools.partial(refusal, self.config)

        def is_multiple(value: Any, step: int, most: int) -> bool:
            return type(value) is int and 0 < value <= most and value % step == 0

        for field in ("pingpong", "sort_groups"):
            if type(getattr(config, field)) is not bool:
                return refuse(field, "True or False")
        for field in ("cluster_m", "cluster_n"):
            if not is_multiple(getattr(config, field), 1, 2):
                return refuse(field, "1 or 2")
        if config.cluster_m * config.cluster_n > 2:
            return refuse("cluster_n", "1 when cluster_m is 2, since at most 2 blocks share operands")
        if not is_multiple(config.split_k, 1, 8):
            return refuse("split_k", "1 to 8, the blocks that a cluster can have")
        if config.split_k > 1 and (self.cluster_size > config.split_k or self.problem.groups is not None):
            return refuse("split_k", "1 for groups, and when cluster_m or cluster_n is 2")
        if not is_multiple(config.panel_m, 1, 2**15):
            return refuse("panel_m", "a positive integer up to 32768")
        for field, step in (("tile_m", 16), ("row_step", 8 * config.cluster_n)):
            if not is_multiple(getattr(config, field), step, 256):
                return refuse(field, f"a multiple of {step}, up to 256")
        step = _COLUMNS * self.readers * (2 if self.problem.gating else 1)
        if not is_multiple(config.tile_n, step, 256):
            gated = "a gated" if self.problem.gating else "an ungated"
            return refuse(
                "tile_n",
                f"a multiple of {step}, up to 256, for {gated} product with pingpong={config.pingpong}",
            )
        if self.mainloop == "fp8" and config.tile_m % LEFT_ROWS:
            return refuse("tile_m", f"a multiple of {LEFT_ROWS}, for FP8 operands")
        if self.tallest_possible < 16:
            return refuse("tile_n", "less, or pingpong=False, for accumulators to fit the registers")
        if config.tile_m > self.tallest_possible:
            limit = f"at most {self.tallest_possible} with this tile_n and pingpong"
            return refuse("tile_m", f"{limit}, for accumulators to fit the registers")
        if self.most_stages < 2:
            return refuse("split_k" if config.split_k > 1 else "tile_m", "less, for two stages to fit shared memory")
        if config.stages is not None and not (is_multiple(config.stages, 1, self.most_stages) and config.stages > 1):
            return refuse("stages", f"None, or 2 to {self.most_stages}, the most that shared memory holds of this tile")
        return None
