"""The warp that spreads a tile's stores over the next tile's mainloop.

All multiprocessors end their tiles together, and a burst of stores would hold up their loads.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.epilogue.stores import PacedStore
from pallas_gemm._backends.mosaic.ops import staging, sync
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.pipeline.scheduler import no_tile
from pallas_gemm._backends.mosaic.sm90.cta import Cta
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CONSUMERS
from pallas_gemm._core import Tile

_PAUSE = 0.8  # Nanoseconds for each step and each row of a fragment, which is two thirds of what its products take.
_LONGEST_PAUSE = 800


def pace_stores(cta: Cta) -> None:
    """A tile waits here until the next is known, because the last must not be slowed."""
    staged, pause = cta.scratch.staged, min(int(_PAUSE * cta.plan.mainloop.steps * cta.plan.store_rows), _LONGEST_PAUSE)
    assert staged is not None

    def send(tile: Tile, is_last: bool) -> None:
        def send_fragment(index: jax.Array, _: None) -> None:
            consumer, number = index & (CONSUMERS - 1), lax.div(index, jnp.int32(CONSUMERS))
            window = cta.epilogue(tile, consumer).window_of(number)
            [store] = cta.stores(consumer)
            assert isinstance(store, PacedStore)
            store.send(window, number)
            if not is_last:
                sync.nanosleep(pause)

        staged.wait_until_full(0)
        plain_loop(cta.epilogue(tile, 0).fragment_count() * CONSUMERS, send_fragment, None)
        staging.drain(as_warp=True)
        sync.arrive_as_warp(staged.empty, 0)

    def take(tile: Tile, previous: Tile) -> Tile:
        pl.when(previous.rows >= 0)(lambda: send(previous, is_last=False))
        return tile

    last = cta.scheduler.for_each_tile(take, no_tile(), as_warp=True)
    pl.when(last.rows >= 0)(lambda: send(last, is_last=True))
