"""Arrivals that are ordered with the tensor core's work, and that reach other CTAs of a cluster."""

import dataclasses
from typing import TYPE_CHECKING, cast

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ops.scratch import mbarriers
from pallas_gemm._backends.mosaic.ops.sync import barrier_address
from pallas_gemm._backends.mosaic.ptx import Int, tcgen05
from pallas_gemm._backends.mosaic.types import Barriers, Lowered
from pallas_gemm._compat.mosaic_lowering import Lowering, modelled, native
from pallas_gemm._core import Scalar

if TYPE_CHECKING:
    from pallas_gemm._compat.interpreter import Machine


def ordered_barriers(count: int, *, singles: int = 0, warpgroups: int = 0) -> Barriers:
    """A commit or a lone warp is a single arrival. A wait on these ends with tcgen05.fence::after_thread_sync."""
    arrivals = singles + warpgroups * (1 if interpreting() else 4)
    return cast(Barriers, plgpu.Barrier(num_arrivals=arrivals, num_barriers=count, orders_tensor_core=True))


def meeting_place(threads: int) -> Barriers | None:
    """Mosaic makes a cluster meet at a kernel's start, and before a pair frees TMEM. The interpreter does not."""
    return mbarriers(1, threads, across_cluster=True) if interpreting() else None


def meet(place: Barriers | None) -> None:
    if place is not None:
        plgpu.barrier_arrive(place.at[0])
        plgpu.barrier_wait(place.at[0])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cluster:
    """An arrival reaches the first `count` of the `among` neighbouring CTAs that this is one of."""

    size: int
    cta_group: int

    def commit(self, barriers: Barriers, index: Scalar, among: int) -> None:
        """The MMA warp arrives in all of them once its MMAs so far are done (PTX 9.7.16.12.1)."""
        self._signal(barriers, index, among, among, is_commit=True)

    def arrive(self, barriers: Barriers, index: Scalar, among: int, count: int) -> None:
        self._signal(barriers, index, among, count, is_commit=False)

    def _signal(self, barriers: Barriers, index: Scalar, among: int, count: int, is_commit: bool) -> None:
        def interpret(machine: "Machine", barriers: Barriers, index: int) -> None:
            for rank in range(count):
                machine.arrive(barriers, index, machine.rank // among * among + rank, is_commit)

        def emit(_: Lowering, barriers: mgpu.BarrierRef, index: Lowered) -> None:
            barrier = barrier_address(barriers, index)
            first = ptx.cluster_ctarank() // among * among if among < self.size else Int.of(0)
            if is_commit:
                tcgen05.commit(barrier, self.cta_group, ptx.cta_mask(first, count) if count > 1 else None)
                return
            tcgen05.fence_before_thread_sync()
            ptx.bar_warp_sync()
            lane = ptx.steady_thread_in_warpgroup() % 32
            tcgen05.mbarrier_arrive_cluster(barrier, first + lane % count, when=lane < count)

        if interpreting():
            modelled(interpret, barriers, index)
        else:
            native(emit, barriers, index, writes=[barriers])
