"""Declares a kernel's scratch. Each declaration has the type of the ref that takes its place in the body."""

from collections.abc import Sequence
from typing import cast

from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_gemm._backends.mosaic.ops.launch import RANK_AXIS
from pallas_gemm._backends.mosaic.types import Barriers
from pallas_gemm._core import Ref


def shared_memory(shape: Sequence[int], dtype: DTypeLike) -> Ref:
    return cast(Ref, plgpu.SMEM(tuple(shape), dtype))


def mbarriers(count: int, arrivals: int = 1, *, across_cluster: bool = False) -> Barriers:
    """Each takes `arrivals` from a warpgroup, or so many from every CTA if it is `across_cluster`."""
    if across_cluster:
        return cast(
            Barriers, plgpu.ClusterBarrier(collective_axes=(RANK_AXIS,), num_arrivals=arrivals, num_barriers=count)
        )
    return cast(Barriers, plgpu.Barrier(num_arrivals=arrivals, num_barriers=count))
