"""What the SM90 kernel asks of a mainloop, and the loop along K that they share."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.epilogue import swapped_layout
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.fp8_scales import ScaleLoader, ScaleReader
from pallas_gemm._backends.mosaic.loaders.gathered import GatheredRows
from pallas_gemm._backends.mosaic.loaders.operands import RowLoader, WeightLoader
from pallas_gemm._backends.mosaic.ops import accumulators, tma, wgmma
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS, Layout
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.pipeline.k_ranges import EqualSteps, KRanges
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._backends.mosaic.pipeline.scheduler import schedule_for
from pallas_gemm._core import Arrays, Problem, Ref, Scalar, Schedule, Tile, ceil_div, round_up
from pallas_gemm._core.checks import common_dtype
from pallas_gemm.configs import HopperConfig

CONSUMERS = 2
CYCLE = 0.59  # Nanoseconds, at the clock that the chip holds under load.


class Work(NamedTuple):
    """One consumer's part of one tile."""

    refs: Arrays
    tile: Tile  # It starts at the consumer's own columns.
    w: Ref
    x: Ref
    first_w_row: Scalar  # Where those columns start within a slot.
    ring: Ring
    position: Scalar  # Of the tile's first stage.
    turn: Scalar
    scales: ScaleReader | None
    twins: list[Ref]  # They come from `Mainloop.scratch`.
    others: list[Ref]  # The buffers of any further loaders.


class Stage(NamedTuple):
    """One step along K. A mainloop waits for it, multiplies it, and then releases the one before."""

    work: Work
    step: Scalar
    slot: jax.Array
    previous_slot: jax.Array
    rows: int  # The tile's height, which wgmma needs as a constant.

    def wait(self) -> None:
        self.work.ring.wait_until_full(self.slot, self.work.turn)

    def wait_for_next(self) -> None:
        ring, is_more = self.work.ring, self.step < self.work.tile.steps - 1
        pl.when(is_more)(lambda: ring.wait_until_full(ring.after(self.slot), self.work.turn))

    def release_previous(self) -> None:
        """No warp or product may read it any more."""
        pl.when(self.step > 0)(lambda: self.work.ring.release(self.previous_slot))


@dataclasses.dataclass(frozen=True)
class Mainloop[C](abc.ABC):
    """The sizes here suit weights as operand A of wgmma. `C` is what one step hands to the next."""

    problem: Problem
    config: HopperConfig

    kernel_name: ClassVar[str] = "pallas_gemm_hopper"
    swap_ab: ClassVar[bool] = True
    row_multiple: ClassVar[int] = 16  # Of a tile's height.
    # Groups with fewer mean rows all take as long as their weights take to load, so their order is of no account.
    fewest_rows_to_sort: ClassVar[int] = 96
    has_whole_fragments: ClassVar[bool] = False  # Whether a store must take `row_multiple` rows at once.

    @staticmethod
    @abc.abstractmethod
    def accepts(problem: Problem) -> bool: ...

    @staticmethod
    @abc.abstractmethod
    def shapes(problem: Problem) -> tuple[HopperConfig, ...]:
        """Each kind of tile that is worth trying, at its greatest height. Earlier ones win ties."""

    @staticmethod
    def preferred_shape(problem: Problem) -> HopperConfig | None:
        """One that is best whatever the cost model says, if it has tiles enough for every multiprocessor."""
        return None

    @staticmethod
    def height_for_groups(mean_rows: int) -> int:
        """Routing is uneven, and a group that outgrows its tile reads its weights twice."""
        return max(round_up(4 * mean_rows, 16), 64)

    @staticmethod
    def refined(config: HopperConfig) -> HopperConfig:
        """A shape that has been cut to the problem's rows, with the other fields to suit."""
        return config

    @abc.abstractmethod
    def stage_nanoseconds(self, rows: int) -> float:
        """The time that a stage's products take."""

    @property
    @abc.abstractmethod
    def tallest_possible(self) -> int:
        """The most rows whose accumulators fit the registers."""

    @property
    def has_registers_for_biases(self) -> bool:
        """Whether they can be loaded before the products, which then hide those loads."""
        return True

    @property
    def releases_by_thread(self) -> bool:
        """Whether each thread arrives at a stage's empty barrier, which only works within a CTA."""
        return self.config.split_k > 1

    def remainder(self, refs: Arrays) -> float:
        """The sums lack this factor, which the epilogue makes up."""
        return 1.0

    @property
    def readers(self) -> int:
        """The consumers of each tile."""
        return 1 if self.config.pingpong else CONSUMERS

    @property
    def mma_tiles(self) -> int:
        """A consumer has so many, of 64 columns each."""
        return self.config.tile_n // COLUMNS // self.readers

    @property
    def x_dtype(self) -> np.dtype:
        """The type that the kernel takes `x` in."""
        return common_dtype(self.problem.x_dtype, self.problem.w_dtype)

    @property
    def w_row_bytes(self) -> int:
        return tma.ROW_BYTES

    @property
    def depth(self) -> int:
        """The elements of K in a stage."""
        return self.w_row_bytes * 8 // self.problem.w_bits

    @property
    def x_boxes(self) -> int:
        return 1

    @property
    def all_steps(self) -> int:
        return max(ceil_div(self.problem.k, self.depth), 1)

    @property
    def steps(self) -> int:
        """Each CTA of a split takes so many."""
        return ceil_div(self.all_steps, self.config.split_k)

    @functools.cached_property
    def schedule(self) -> Schedule:
        return schedule_for(self.problem, self.config, self.config.row_step)

    @property
    def tallest(self) -> int:
        """The rows that the accumulators hold."""
        return round_up(self.schedule.heights[-1], self.row_multiple)

    @property
    def loaders(self) -> tuple[Loader[Any], ...]:
        """Those of `w` and of `x` come first."""
        dtype = self.problem.w_dtype
        stage = tma.Rows(self.config.tile_n, self.w_row_bytes // dtype.itemsize, dtype)
        w, x = WeightLoader(self.schedule, stage), RowLoader(self.schedule, self.x_dtype, self.x_boxes)
        if self.problem.source_rows is None:
            return w, x
        return w, GatheredRows(x.stage, self.config.tile_m, lambda tile: [(tile.row, tile.rows)])

    @property
    def scale_loaders(self) -> list[ScaleLoader]:
        """From the best to the smallest. The plan takes the first that it has room for."""
        return []

    def k_ranges(self, refs: Arrays) -> KRanges:
        return EqualSteps(self.steps, self.config.split_k)

    def layout(self, refs: Arrays) -> Layout:
        """That of the sums after gating."""
        return swapped_layout(self.problem, refs)

    def scratch(self) -> list[Ref]:
        return [accumulators.scratch(CONSUMERS, self.mma_tiles, self.tallest)]

    def sums(self, twins: list[Ref]) -> Accumulators:
        """They take the last of the registers that the kernel declares."""
        return Accumulators(twins[0], self.mma_tiles, self.tallest // 2)

    def w_of(self, stage: Stage) -> wgmma.Operand:
        row = stage.slot * self.config.tile_n + stage.work.first_w_row
        return wgmma.Operand(stage.work.w, row, self.problem.transpose_rhs)

    def x_of(self, stage: Stage, box: int = 0) -> wgmma.Operand:
        return wgmma.Operand(stage.work.x, (stage.slot * self.x_boxes + box) * self.config.tile_m)

    @abc.abstractmethod
    def start(self, work: Work) -> C: ...

    @abc.abstractmethod
    def step(self, stage: Stage, carry: C) -> C:
        """Adds one stage. Its last products may still be running."""

    def finish(self, work: Work) -> None:
        """Returns when no warp or product reads the last slot."""
        wgmma.wait(pending=0)

    def take_steps(self, work: Work, rows: int, state: tuple[C, jax.Array, jax.Array]) -> None:
        plain_loop(work.tile.steps, functools.partial(self.advance, work, rows), state)

    def advance(
        self, work: Work, rows: int, step: Scalar, state: tuple[C, jax.Array, jax.Array]
    ) -> tuple[C, jax.Array, jax.Array]:
        carry, previous_slot, slot = state
        return self.step(Stage(work, step, slot, previous_slot, rows), carry), slot, work.ring.after(slot)

    def run(self, work: Work) -> None:
        """Leaves the tile's products in `sums`, by a loop of its own for each height."""
        ring, schedule = work.ring, self.schedule
        state = self.start(work), ring.slot(work.position), ring.slot(work.position)

        def loop(rows: int) -> None:
            self.take_steps(work, rows, state)
            self.finish(work)

        lax.switch(schedule.height_index(work.tile), [functools.partial(loop, rows) for rows in schedule.heights])
        ring.release(ring.slot(work.position + (work.tile.steps - 1)))
