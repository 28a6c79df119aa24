"""Barriers, fences and small messages between warps."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.launch import interpreting, with_ints
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Barriers, Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar

ARRIVAL = 128  # Mosaic counts an arrival for each thread of a warpgroup.


def arrivals_of(copies: int) -> int:
    """The arrivals that a full barrier gets from one call of `load`. The interpreter counts each copy."""
    return copies if interpreting() else 1


def barrier_address(barriers: mgpu.BarrierRef, index: Lowered | int) -> Int:
    return Int.of(barriers[Int.of(index).value])


def arrive_as_warp(barriers: Barriers, index: Scalar, *, after_copies: bool = False) -> None:
    """With `after_copies`, the barrier also waits for the cp.async copies that the warp has started."""
    if interpreting():
        plgpu.barrier_arrive(barriers.at[index])
        return

    def emit(lowering: Lowering, barriers: mgpu.BarrierRef, index: Lowered) -> None:
        barrier = barrier_address(barriers, index)
        if after_copies:
            ptx.cp_async_mbarrier_arrive(barrier)
        ptx.bar_warp_sync()
        ptx.mbarrier_arrive(barrier, ARRIVAL, when=lowering.warp_leader)

    native(emit, barriers, index, writes=[barriers])


def sync_warpgroup() -> None:
    """In the interpreter its warps are one thread."""
    if not interpreting():
        with_ints(mgpu.warpgroup_barrier)


def fence_proxy_async() -> None:
    """Orders a thread's accesses to shared memory before TMA's. Unlike Pallas's own, it waits for no other thread."""
    if interpreting():
        plgpu.commit_smem()
    else:
        with_ints(ptx.fence_proxy_async)


def nanosleep(nanoseconds: int) -> None:
    if not interpreting():
        with_ints(lambda: ptx.nanosleep(nanoseconds))


def write_row(table: Ref, row: Scalar, words: Sequence[Scalar]) -> None:
    """One warp writes scalars into shared memory."""
    if interpreting():
        table[row] = jnp.stack(words)
        return

    def emit(lowering: Lowering, table: MemRef, row: Lowered, words: list[Lowered]) -> None:
        first = Int.of(table) + Int.of(row) * (4 * len(words))
        for index, word in enumerate(words):
            ptx.st_shared(first + 4 * index, Int.of(word).value, when=lowering.warp_leader)

    native(emit, table, row, list(words), writes=[table])


def read_row(table: Ref, row: Scalar) -> list[Scalar]:
    return list(table[row]) if interpreting() else [table[row, column] for column in range(table.shape[1])]
