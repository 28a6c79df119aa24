"""The consumers of the SM90 kernel: each multiplies its columns of a tile, and then finishes them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.ops import launch
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.sm90.cta import Block
from pallas_gemm._backends.mosaic.sm90.mainloops import Mainloop, Step
from pallas_gemm._backends.mosaic.sm90.mainloops.decoding import DecodingMainloop
from pallas_gemm._backends.mosaic.sm90.mainloops.fp8 import Fp8Mainloop
from pallas_gemm._backends.mosaic.sm90.mainloops.plain import PlainMainloop
from pallas_gemm._backends.mosaic.sm90.split_sums import SplitSums
from pallas_gemm._core.schedule import Tile

MAINLOOPS: dict[str, type[Mainloop]] = {"plain": PlainMainloop, "fp8": Fp8Mainloop, "decoding": DecodingMainloop}


@dataclasses.dataclass(frozen=True)
class Consumer:
    block: Block
    index: Any

    def run(self) -> None:
        scratch = self.block.scratch
        products, fills, _ = scratch.tiles.for_each(self._take_tile, (jnp.int32(0),) * 3, as_warp=False)
        if scratch.staged is None:
            self.block.store(self.index).drain()
        else:
            scratch.staged.drain(products + fills)

    def _take_tile(self, tile: Tile, counts: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        """`counts` are the tiles of products, the tiles of `fill`, and the fragments that came before."""
        block, plan, (products, fills, stored) = self.block, self.block.plan, counts
        finish = block.epilogue(tile, self.index)

        def on_turn(count: Any, action: Callable[[], None]) -> Any:
            if not plan.config.pingpong:
                action()
                return stored + finish.fragment_count()
            mine = plan.lane(count) == self.index
            pl.when(mine)(action)
            return stored + jnp.where(mine, finish.fragment_count(), 0)

        def store(write: Callable[[Any], None]) -> None:
            """`write` takes the position of the tile's first fragment."""
            if (staged := block.scratch.staged) is None:
                write(stored)
                return
            staged.wait_until_empty(0, products + fills)
            write(0)
            launch.commit_shared()
            plgpu.barrier_arrive(staged.full.at[0])

        def compute() -> None:
            ahead = finish.load_ahead() if plan.has_registers_for_biases else None

            def write(read: Any) -> None:
                store(functools.partial(finish.write, read, plan.tallest, ahead or finish.load_ahead()))

            read = self._multiply(finish.tile, products)
            if block.scratch.inbox is None:
                write(read)
            else:
                SplitSums(plan, block.scratch.inbox, block.stand_in, self.index).gather(read, then=write)

        return block.by_kind(
            tile,
            lambda: (products + 1, fills, on_turn(products, compute)),
            lambda: (products, fills + 1, on_turn(fills, lambda: store(finish.write_fill))),
        )

    def _multiply(self, tile: Tile, products: Any) -> Any:
        """Runs the mainloop, and returns what reads the sums."""
        plan, ring, schedule = self.block.plan, self.block.scratch.stages, self.block.schedule
        own_w_row = 0 if plan.config.pingpong else self.index * (plan.blocks * COLUMNS)
        mainloop = MAINLOOPS[plan.mainloop](self.block.stages(tile, products, own_w_row))
        first, lane = products * plan.steps, plan.lane(products)
        if mainloop.waits_ahead:
            ring.wait_until_full(ring.slot(first), lane)
        start = mainloop.start(), ring.slot(first), ring.slot(first)

        # Such a mainloop feels every instruction. Groups have more heights, and would compile too slowly.
        unrolled = 2 if mainloop.waits_ahead and plan.steps % 2 == 0 and plan.problem.groups is None else 1

        def loop(height: int) -> Any:
            def step(index: Any, carry: Any) -> Any:
                state, previous, slot = carry

                def release_previous() -> None:
                    pl.when(index > 0)(lambda: ring.release(previous))

                def wait_for_next() -> None:
                    pl.when(index < plan.steps - 1)(lambda: ring.wait_until_full(ring.after(slot), lane))

                if not mainloop.waits_ahead:
                    ring.wait_until_full(slot, lane)
                state = mainloop.multiply(state, Step(index, slot, height, release_previous, wait_for_next))
                return state, slot, ring.after(slot)

            def two_steps(index: Any, carry: Any) -> Any:
                return step(2 * index + 1, step(2 * index, carry))

            state, _, _ = launch.plain_loop(plan.steps // unrolled, two_steps if unrolled == 2 else step, start)
            mainloop.finish()
            return state

        # wgmma needs the tile's height as a constant.
        state = lax.switch(schedule.height_index(tile), [functools.partial(loop, each) for each in schedule.heights])
        ring.release(ring.slot(first + (plan.steps - 1)))
        return mainloop.reader(state)
