"""Shares a tile's steps among several blocks.

A first launch stores the sums of each share. The second adds them in the order of K, so the result does not depend on
the order in which blocks run, and then goes on as for any tile.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.triton.memory import Run, load, store
from pallas_gemm._backends.triton.plan import Split
from pallas_gemm._core import Ref, Scalar, quotient


def share_of(split: Split, block: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The tile, the first step and the end of a block of the first launch."""
    first = quotient(block, split.tiles) * split.steps_in_share
    return (
        split.whole_tiles + lax.rem(block, split.tiles),
        first,
        jnp.minimum(first + split.steps_in_share, split.steps),
    )


def store_share(shares: Ref, block: Scalar, totals: Sequence[jax.Array], window: tuple[Run, Run]) -> None:
    for strip, sums in enumerate(totals):
        store(shares, sums, block, strip, *window)


def add_shares(split: Split, shares: Ref, tile: Scalar, window: tuple[Run, Run]) -> list[jax.Array]:
    def add(share: Scalar, totals: list[jax.Array]) -> list[jax.Array]:
        block = share * split.tiles + tile - split.whole_tiles
        return [sums + load(shares, block, strip, *window) for strip, sums in enumerate(totals)]

    zeros = jnp.zeros([run.size for run in window], jnp.float32)
    return lax.fori_loop(0, split.shares, add, [zeros] * shares.shape[1])
