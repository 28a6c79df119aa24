"""Stores that a warp of their own spreads over the next tile's mainloop.

All multiprocessors end their tiles together, and a burst of stores would hold up their loads.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.epilogue import TileEpilogue
from pallas_gemm._backends.mosaic.epilogue.staged_store import StagedStore
from pallas_gemm._backends.mosaic.epilogue.store import Window
from pallas_gemm._backends.mosaic.ops.launch import interpreting, plain_loop
from pallas_gemm._backends.mosaic.pipeline.ring import Ring, TileQueue, arrive_as_warp
from pallas_gemm._backends.mosaic.sm90.plan import CONSUMERS, Plan
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.schedule import Tile

_PAUSE = 0.8  # Nanoseconds for each step and each row of a fragment: two thirds of what its products take.
_LONGEST_PAUSE = 800


@dataclasses.dataclass(frozen=True)
class PacedStore(StagedStore):
    """It has a buffer for each fragment of a tile. `write` only fills it."""

    def write(self, fragment: jax.Array, window: Window, position: Any) -> None:
        self.stage(fragment, position)

    def _leader(self, lowering: Any) -> Any:
        return lowering.warp_leader


def send_tiles(plan: Plan, tiles: TileQueue, staged: Ring, epilogue: Callable[[Tile, Any], TileEpilogue]) -> None:
    """A tile waits here until the next is known, because the last must not be slowed."""
    pause = min(int(_PAUSE * plan.steps * plan.store_rows), _LONGEST_PAUSE)

    def send(tile: Tile, is_last: bool) -> None:
        def send_fragment(index: Any, _: None) -> None:
            finish, number = epilogue(tile, index & (CONSUMERS - 1)), lax.div(index, jnp.int32(CONSUMERS))
            assert isinstance(finish.store, PacedStore)
            finish.store.send(finish.window_of(number), number)
            if not (is_last or interpreting()):
                native(lambda _: ptx.nanosleep(pause))

        staged.wait_until_full(0)
        plain_loop(epilogue(tile, 0).fragment_count() * CONSUMERS, send_fragment, None)
        _wait_until_stores_have_read()
        arrive_as_warp(staged.empty, 0)

    def take(tile: Tile, previous: Tile) -> Tile:
        pl.when(previous.rows >= 0)(lambda: send(previous, is_last=False))
        return tile

    last = tiles.for_each(take, Tile(*[jnp.int32(-1)] * len(Tile._fields)), as_warp=True)
    pl.when(last.rows >= 0)(lambda: send(last, is_last=True))


def _wait_until_stores_have_read() -> None:
    """Unlike Pallas's own, it involves no other warp."""
    if interpreting():
        plgpu.wait_smem_to_gmem(0)
    else:
        native(lambda _: ptx.cp_async_bulk_wait_group_read(0))
