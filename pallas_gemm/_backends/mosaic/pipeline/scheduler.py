"""The tile scheduler of a persistent kernel: one warp works out a CTA's tiles, and queues them for all other roles."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.mosaic.ops import sync
from pallas_gemm._backends.mosaic.ops.lanes import current_lanes
from pallas_gemm._backends.mosaic.ops.launch import CLUSTER_AXIS, cta_rank
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.pipeline.k_ranges import KRanges
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._core import SKIPPED, Device, Groups, Problem, Ref, Scalar, Schedule, Tile, ceil_div
from pallas_gemm.configs import BlackwellConfig, HopperConfig

_SIMULATED_CLUSTERS = 2  # They are few, so that each is dealt several tiles even in a small test.
_SLOTS = 4  # The producer may be three tiles ahead of a consumer that is still in its epilogue.
_WORDS = Tile._fields.index("first_step")  # The K range follows from these, so each role works it out.


def schedule_for(problem: Problem, config: HopperConfig | BlackwellConfig, row_step: int) -> Schedule:
    return Schedule(
        problem=problem,
        tile_m=config.tile_m,
        tile_n=config.tile_n // (2 if problem.gating else 1),
        row_step=row_step,
        column_alignment=1 if problem.transpose_rhs else 16 // problem.w_dtype.itemsize,
        cluster_m=config.cluster_m,
        cluster_n=config.cluster_n,
        panel_m=min(config.panel_m, ceil_div(max(problem.m, 1), config.tile_m)),
        sort_groups=config.sort_groups,
        fills=False,
    )


def cluster_count(schedule: Schedule, cluster_size: int, device: Device) -> int:
    return min(_SIMULATED_CLUSTERS if device.simulated else device.cores // cluster_size, schedule.most_tiles)


def no_tile() -> Tile:
    return Tile(*[jnp.int32(-1)] * _WORDS)


class TileQueue(NamedTuple):
    ring: Ring
    entries: Ref

    @classmethod
    def scratch(cls, readers: int) -> "TileQueue":
        return cls(Ring.scratch(_SLOTS, writes=1, readers=readers), shared_memory((_SLOTS, _WORDS), jnp.int32))


@dataclasses.dataclass(frozen=True)
class Scheduler:
    schedule: Schedule
    clusters: int
    queue: TileQueue | None  # Without one, each cluster has one dense tile, which every role works out itself.
    k_ranges: KRanges

    def deal(self, rank: Scalar, groups: Groups | None) -> None:
        """For the scheduler warp of place `rank` in its cluster."""
        assert self.queue is not None
        ring, entries = self.queue

        def push(tile: Tile, position: jax.Array) -> jax.Array:
            slot = ring.slot(position)
            ring.wait_until_empty(slot, position)
            sync.write_row(entries, slot, tile[:_WORDS])
            sync.arrive_as_warp(ring.full, slot)
            return position + 1

        groups = None if self.schedule.problem.groups is None else groups
        cluster, lanes = lax.axis_index(CLUSTER_AXIS), current_lanes()
        count = self.schedule.walk(
            push, jnp.int32(0), cluster=cluster, clusters=self.clusters, rank=rank, groups=groups, lanes=lanes
        )
        ring.drain(push(no_tile(), count))

    def for_each_tile[C](self, visit: Callable[[Tile, C], C], carry: C, *, as_warp: bool) -> C:
        """For any other role, be it a warp or a warpgroup. The tiles come without their K range."""
        if self.queue is None:
            return visit(self.schedule.dense_tile(lax.axis_index(CLUSTER_AXIS), cta_rank()), carry)
        ring, entries = self.queue

        def step(state: tuple[jax.Array, jax.Array, C]) -> tuple[jax.Array, jax.Array, C]:
            _, position, carry = state
            slot = ring.slot(position)
            ring.wait_until_full(slot)
            tile = Tile(*sync.read_row(entries, slot))
            if as_warp:
                sync.arrive_as_warp(ring.empty, slot)
            else:
                ring.release(slot)
            more = jnp.greater_equal(tile.rows, 0)
            return more, position + 1, lax.cond(more, lambda: visit(tile, carry), lambda: carry)

        return lax.while_loop(lambda state: state[0], step, (jnp.bool(True), jnp.int32(0), carry))[2]

    def for_each_product[C](
        self,
        product: Callable[[Tile, C], C],
        carry: C,
        *,
        as_warp: bool,
        fill: Callable[[Tile, C], C] = lambda tile, carry: carry,
    ) -> C:
        """Tiles with an expert go to `product`, with their K range, and the others to `fill`."""

        def visit(tile: Tile, carry: C) -> C:
            if not self.schedule.fills:
                return product(self.k_ranges.of(tile), carry)
            return lax.cond(
                tile.expert != SKIPPED, lambda: product(self.k_ranges.of(tile), carry), lambda: fill(tile, carry)
            )

        return self.for_each_tile(visit, carry, as_warp=as_warp)
