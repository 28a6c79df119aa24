"""How the clusters of a persistent kernel share the tiles of a schedule."""

from collections.abc import Callable
from typing import Any

from jax import lax

from pallas_gemm._backends.mosaic.ops.lanes import current_lanes
from pallas_gemm._backends.mosaic.ops.launch import CLUSTER_AXIS
from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import Groups
from pallas_gemm._core.schedule import Schedule, Tile

_SIMULATED_CLUSTERS = 2  # Few, so that each is dealt several tiles even in a small test.


def cluster_count(schedule: Schedule, cluster_size: int, device: Device) -> int:
    return min(_SIMULATED_CLUSTERS if device.simulated else device.cores // cluster_size, schedule.most_tiles)


def for_each_tile[C](
    schedule: Schedule, clusters: int, rank: Any, visit: Callable[[Tile, C], C], carry: C, groups: Groups | None = None
) -> C:
    """Folds `visit` over the tiles of place `rank` in this cluster."""
    cluster = lax.axis_index(CLUSTER_AXIS)
    return schedule.walk(
        visit, carry, cluster=cluster, clusters=clusters, rank=rank, groups=groups, lanes=current_lanes()
    )
