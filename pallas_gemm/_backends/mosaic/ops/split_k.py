"""Adds up the sums of the CTAs, and of the warps, that split a tile's K.

A piece is 8 rows of one strip of the result, and one CTA owns it. Each addend has a place of its own in the owner's
shared memory, and the owner adds the places in a fixed order, so the bits repeat.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, sync
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import (
    CLUSTER_AXIS,
    cta_rank,
    interpreting,
    warpgroup,
    with_ints,
)
from pallas_gemm._backends.mosaic.ops.scratch import mbarriers, shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Barriers, Fragment, Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar, ceil_div

ROWS = 8  # A piece has so many.
_WARP_BYTES = 512  # They are a warp's four registers, which hold 16 columns of a piece.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reduction:
    """The CTAs own the pieces in turn, unless the first `keeps_all`. Its own sums then stay in its registers."""

    ctas: int
    rows: int
    columns: int  # Of `w`, in one warpgroup's sums.
    warpgroups: int = 1  # Each has columns of its own.
    warps_along_k: int = 1
    strips: int  # Of one warpgroup.
    parts: int = 1  # MMA tiles in a strip.
    warps_across: int = 4  # That hold columns of an MMA tile.
    keeps_all: bool = False

    @property
    def owners(self) -> int:
        return 1 if self.keeps_all else self.ctas

    @property
    def addends(self) -> int:
        return (self.ctas - self.keeps_all) * self.warps_along_k

    @property
    def pieces(self) -> int:
        return self.rows // ROWS * self.strips

    @property
    def warpgroup_bytes(self) -> int:
        return ceil_div(self.pieces, self.owners) * self.addends * self.parts * self.warps_across * _WARP_BYTES

    @property
    def bytes(self) -> int:
        return self.warpgroups * self.warpgroup_bytes

    def offset(self, piece: Int, addend: Int | int, part: Int | int, warp: Int) -> Int:
        """Where the owner keeps a warp's registers."""
        place = piece // self.owners * self.addends + addend
        return ((place * self.parts + part) * self.warps_across + warp) * _WARP_BYTES

    def scratch(self, clusters: int) -> "Scratch":
        if interpreting():  # Its CTAs cannot reach one another's shared memory, so they use global memory.
            shape = clusters, self.warpgroups, self.ctas, self.strips * self.parts * COLUMNS, self.rows
            return Scratch(
                cast(Ref, jax.ShapeDtypeStruct(shape, jnp.float32)), mbarriers(self.warpgroups, across_cluster=True)
            )
        return Scratch(shared_memory((self.bytes // 4,), jnp.float32), mbarriers(self.warpgroups))


class Scratch(NamedTuple):
    places: Ref
    landed: Barriers


class Addend(NamedTuple):
    """Four registers of a thread, or one, and their place in a fragment of the `SWAPPED` layout."""

    values: Sequence[Register]
    piece: Int
    part: Int | int
    warp: Int
    byte: Int  # Within that warp's registers.
    place_along_k: Int | int = 0


@dataclasses.dataclass(frozen=True)
class SplitK:
    shape: Reduction
    scratch: Scratch
    sums: Accumulators
    consumer: Scalar = 0

    def owns(self, piece: int) -> Scalar:
        return self.shape.owners == 1 or cta_rank() == piece % self.shape.owners

    def _whole_fragments(self) -> Iterable[Addend]:
        thread = ptx.thread_in_warpgroup()
        for strip, top in itertools.product(range(self.shape.strips), range(0, self.shape.rows, ROWS)):
            values, piece = ptx.read_accumulators(self.sums.registers(strip, top, ROWS)), self._piece(strip, top)
            yield Addend(values, piece, 0, thread // 32, thread % 32 * 16)

    def _piece(self, strip: int, top: int) -> Int:
        return Int.of(top // ROWS * self.shape.strips + strip)

    def exchange(self, then: Callable[[], None], addends: Callable[[], Iterable[Addend]] | None = None) -> None:
        """Calls `then` in each owner, once `read` can serve it. Without `addends`, the sums are whole fragments."""
        shape, (places, landed) = self.shape, self.scratch
        is_owner, sends = (cta_rank() == 0, cta_rank() > 0) if shape.keeps_all else (True, True)
        if interpreting():
            places[lax.axis_index(CLUSTER_AXIS), self.consumer, cta_rank()] = self.sums.twin[warpgroup()]
            plgpu.barrier_arrive(landed.at[self.consumer])
            plgpu.barrier_wait(landed.at[self.consumer])
            pl.when(is_owner)(then)
            return

        def rank() -> Int:
            return ptx.cluster_ctarank() if shape.ctas > 1 else Int.of(0)

        def send(_: Lowering, places: MemRef, landed: mgpu.BarrierRef, consumer: Lowered) -> None:
            own, barrier = (
                Int.of(places) + Int.of(consumer) * shape.warpgroup_bytes,
                sync.barrier_address(landed, consumer),
            )
            first_addend = (rank() - int(shape.keeps_all)) * shape.warps_along_k
            for each in (addends or self._whole_fragments)():
                offset = shape.offset(each.piece, first_addend + each.place_along_k, each.part, each.warp)
                if shape.ctas == 1:
                    ptx.st_shared_floats(own + offset + each.byte, each.values)
                else:
                    ptx.st_async(own + offset + each.byte, each.values, barrier, rank=each.piece % shape.owners)

        def expect(_: Lowering, landed: mgpu.BarrierRef, consumer: Lowered) -> None:
            barrier = sync.barrier_address(landed, consumer)
            if shape.ctas > 1:
                owned = (Int.of(shape.pieces + shape.owners - 1) - rank()) // shape.owners
                piece_bytes = shape.addends * shape.columns // shape.strips * ROWS * 4
                ptx.mbarrier_expect_tx(barrier, owned * piece_bytes, when=ptx.steady_thread_in_warpgroup() < 1)
            ptx.mbarrier_arrive(barrier, 1, when=None)

        pl.when(sends)(lambda: native(send, places, landed, jnp.int32(self.consumer), writes=self.scratch))

        @pl.when(is_owner)
        def _() -> None:
            native(expect, landed, jnp.int32(self.consumer), writes=[landed])
            plgpu.barrier_wait(landed.at[self.consumer])
            then()

    def read(self, mma_tile: int, top: int, rows: int) -> Fragment:
        """A fragment of whole sums that this CTA owns. Columns that the tile lacks hold rubbish."""
        shape, places = self.shape, self.scratch.places
        if interpreting():
            window = pl.ds(mma_tile * COLUMNS, COLUMNS), pl.ds(top, rows)
            return places[lax.axis_index(CLUSTER_AXIS), self.consumer, :, *window].sum(axis=0)
        strip, part = divmod(mma_tile, shape.parts)

        def emit(places: Int, consumer: Int) -> Lowered:
            thread = ptx.steady_thread_in_warpgroup()
            totals: list[Register] = []
            own = places + consumer * shape.warpgroup_bytes + thread % 32 * 16
            warp = (thread // 32).at_most(shape.warps_across - 1)
            for row in range(top, top + rows, ROWS):
                offsets = (shape.offset(self._piece(strip, row), each, part, warp) for each in range(shape.addends))
                totals += map(ptx.add_floats, zip(*(ptx.ld_shared_floats(own + at) for at in offsets), strict=True))
            return fragments.from_registers(totals)

        received = with_ints(emit, places, self.consumer, results=fragments.shape_of(rows))
        return self.sums.read(mma_tile, top, rows) + received if shape.keeps_all else received
