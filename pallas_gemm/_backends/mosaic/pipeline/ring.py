"""Rings of shared-memory slots between warp roles.

| Barrier             | Who arrives                                 | Who waits           |
| ------------------- | ------------------------------------------- | ------------------- |
| `Ring.full`         | the writer, or the TMA loads it started     | that lane's readers |
| `Ring.empty`        | every reader, in all blocks sharing a slot  | the writer          |

Writer and readers each count the slots they have passed, and that count is their position in the ring.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.launch import RANK_AXIS, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.schedule import Tile

ARRIVAL = 128  # Mosaic counts an arrival for each thread of a warpgroup.


def wrap(count: Any, size: int) -> Any:
    return lax.rem(jnp.uint32(count), jnp.uint32(size)).astype(jnp.int32)


def barrier_writes(copies: int) -> int:
    """The arrivals that a full barrier gets from one call of a loader. The interpreter counts each copy."""
    return copies if interpreting() else 1


class Ring(NamedTuple):
    """Readers that take turns each need a lane of `full` barriers, since a waiter must see every phase."""

    full: Any
    empty: Any

    @classmethod
    def scratch(cls, slots: int, *, writes: int, readers: int, lanes: int = 1, shared: bool = False) -> "Ring":
        """With `shared`, a slot is empty once the readers of every block in the cluster have left it.

        One thread then releases it for its whole warpgroup, whose other warps must be done with it.
        """
        full = plgpu.Barrier(num_arrivals=writes, num_barriers=lanes * slots)
        if shared:
            return cls(
                full,
                plgpu.ClusterBarrier(collective_axes=(RANK_AXIS,), num_arrivals=readers, num_barriers=slots),
            )
        return cls(full, plgpu.Barrier(num_arrivals=readers, num_barriers=slots))

    @property
    def slots(self) -> int:
        return self.empty.shape[0]

    def slot(self, position: Any) -> Any:
        return wrap(position, self.slots)

    def after(self, slot: Any) -> Any:
        return jnp.where(slot == self.slots - 1, 0, slot + 1)

    def full_index(self, slot: Any, lane: Any) -> Any:
        return lane * self.slots + slot

    def wait_until_empty(self, slot: Any, position: Any) -> None:
        pl.when(position >= self.slots)(lambda: plgpu.barrier_wait(self.empty.at[slot]))

    def wait_until_full(self, slot: Any, lane: Any = 0) -> None:
        plgpu.barrier_wait(self.full.at[self.full_index(slot, lane)])

    def release(self, slot: Any) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])

    def drain(self, position: Any) -> None:
        """Waits for the last readers: a block must outlive the arrivals that others send it."""
        pl.loop(0, jnp.minimum(position, self.slots))(lambda slot: plgpu.barrier_wait(self.empty.at[slot]))


def arrive_as_warp(barriers: Any, index: Any, *, after_copies: bool = False) -> None:
    """With `after_copies`, the barrier also waits for the cp.async copies that the warp has started."""
    if interpreting():
        plgpu.barrier_arrive(barriers.at[index])
        return

    def emit(lowering: Any, barriers: Any, index: Any) -> None:
        barrier = Int.of(barriers[Int.of(index).value])
        if after_copies:
            ptx.cp_async_mbarrier_arrive(barrier)
        ptx.bar_warp_sync()
        ptx.mbarrier_arrive(barrier, ARRIVAL, when=lowering.warp_leader)

    native(emit, barriers, index, writes=[barriers])


class TileQueue(NamedTuple):
    """Carries tiles from the one warp that works out the schedule to all the other roles."""

    ring: Ring
    entries: Any

    @classmethod
    def scratch(cls, readers: int) -> "TileQueue":
        slots = 4  # The producer may be three tiles ahead of a consumer that is still in its epilogue.
        return cls(Ring.scratch(slots, writes=1, readers=readers), plgpu.SMEM((slots, len(Tile._fields)), jnp.int32))

    def push(self, tile: Tile, position: Any) -> Any:
        slot = self.ring.slot(position)
        self.ring.wait_until_empty(slot, position)
        if interpreting():
            self.entries[slot] = jnp.stack(tile)
        else:
            native(_write_entry, self.entries, slot, tuple(tile), writes=[self.entries])
        arrive_as_warp(self.ring.full, slot)
        return position + 1

    def close(self, position: Any) -> None:
        end = Tile(*[jnp.int32(-1)] * len(Tile._fields))
        self.ring.drain(self.push(end, position))

    def for_each[C](self, visit: Callable[[Tile, C], C], carry: C, *, as_warp: bool) -> C:
        def pop(position: Any) -> Tile:
            slot = self.ring.slot(position)
            self.ring.wait_until_full(slot)
            if interpreting():
                tile = Tile(*self.entries[slot])
            else:
                tile = Tile(*(self.entries[slot, field] for field in range(len(Tile._fields))))
            if as_warp:
                arrive_as_warp(self.ring.empty, slot)
            else:
                self.ring.release(slot)
            return tile

        def step(state: tuple[Any, Any, C]) -> tuple[Any, Any, C]:
            _, position, carry = state
            tile = pop(position)
            more = tile.rows >= 0
            return more, position + 1, lax.cond(more, lambda: visit(tile, carry), lambda: carry)

        return lax.while_loop(lambda state: state[0], step, (jnp.bool(True), jnp.int32(0), carry))[2]


def _write_entry(lowering: Any, entries: Any, slot: Any, fields: Any) -> None:
    entry = Int.of(entries) + Int.of(slot) * (4 * len(fields))
    for index, field in enumerate(fields):
        ptx.st_shared(entry + 4 * index, Int.of(field).value, when=lowering.warp_leader)
