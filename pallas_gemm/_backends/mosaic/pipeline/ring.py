"""A ring of slots in shared memory, which one role writes and others read.

Writer and readers each count the slots that they have passed, and that count is their position in the ring.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.ops import sync
from pallas_gemm._backends.mosaic.ops.scratch import mbarriers
from pallas_gemm._backends.mosaic.types import Barriers
from pallas_gemm._core import Scalar


def wrap(count: Scalar, size: int) -> jax.Array:
    return lax.rem(jnp.uint32(count), jnp.uint32(size)).astype(jnp.int32)


class Ring(NamedTuple):
    """Readers that take turns have full barriers of their own, since a waiter must see every phase."""

    full: Barriers  # The writer arrives, or the copies that it started.
    empty: Barriers  # Every reader arrives.

    @classmethod
    def scratch(cls, slots: int, *, writes: int, readers: int, turns: int = 1, multicast: bool = False) -> "Ring":
        """With `multicast`, a slot is empty once the readers of every CTA in the cluster have left it.

        One thread then releases it for its whole warpgroup, whose other warps must be done with it.
        """
        return cls(mbarriers(turns * slots, writes), mbarriers(slots, readers, across_cluster=multicast))

    @property
    def slots(self) -> int:
        return self.empty.shape[0]

    def slot(self, position: Scalar) -> jax.Array:
        return wrap(position, self.slots)

    def after(self, slot: Scalar) -> jax.Array:
        return jnp.where(slot == self.slots - 1, 0, slot + 1)

    def full_index(self, slot: Scalar, turn: Scalar) -> Scalar:
        return turn * self.slots + slot

    def wait_until_empty(self, slot: Scalar, position: Scalar) -> None:
        pl.when(position >= self.slots)(lambda: plgpu.barrier_wait(self.empty.at[slot]))

    def wait_until_full(self, slot: Scalar, turn: Scalar = 0) -> None:
        plgpu.barrier_wait(self.full.at[self.full_index(slot, turn)])

    def release(self, slot: Scalar) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])

    def drain(self, position: Scalar) -> None:
        """Waits for the last readers: a CTA must outlive the arrivals that others send it."""
        pl.loop(0, jnp.minimum(position, self.slots))(lambda slot: plgpu.barrier_wait(self.empty.at[slot]))


class FencedRing(Ring):
    """cp.async fills its slots, and a tensor core reads them. Only a reader knows when to put a fence between."""

    def wait_until_full(self, slot: Scalar, turn: Scalar = 0) -> None:
        super().wait_until_full(slot, turn)
        sync.fence_proxy_async()
