"""Adds up one row from each of a token's slots, which the CTAs of a cluster share between them.

Each slot has a place of its own in the first CTA's shared memory. That CTA adds them in a fixed order, so the bits
repeat. It is all PTX, and has no twin for the interpreter.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, sync
from pallas_gemm._backends.mosaic.ops.direct_store import Window, store_element
from pallas_gemm._backends.mosaic.ops.launch import cta_rank, warpgroup, with_ints
from pallas_gemm._backends.mosaic.ops.scratch import mbarriers, shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Barriers, Fragment, Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Output, Ref, Scalar


class SlotSums(NamedTuple):
    places: Ref  # [slots, columns]. A thread of one warpgroup adds each column, so there are at most 128.
    landed: Barriers

    @classmethod
    def scratch(cls, slots: int, columns: int) -> "SlotSums":
        assert columns <= 128
        return cls(shared_memory((slots, columns), jnp.float32), mbarriers(1))

    def store_total(self, ctas: int, output: Output, out: Ref, window: Window) -> None:
        """Every thread calls this once its CTA has sent all its slots."""
        slots, columns = self.places.shape

        def expect(_: Lowering, landed: mgpu.BarrierRef) -> None:
            barrier = sync.barrier_address(landed, 0)
            ptx.mbarrier_expect_tx(barrier, Int.of(4 * slots * columns), when=ptx.thread_in_cta() < 1)
            ptx.mbarrier_arrive(barrier, 1, when=None)

        def add(_: Lowering, places: MemRef, out: MemRef, window: Window) -> None:
            column = ptx.thread_in_cta()
            own = Int.of(places) + column.at_most(columns - 1) * 4
            addends = [Int(ptx.ld_shared(own + 4 * columns * slot, 32)).as_float() for slot in range(slots)]
            total = ptx.add_floats(addends)
            if output.dtype.itemsize < 4:
                total = arith.truncf(ir.MemRefType(out.type).element_type, total)
            bits = llvm.bitcast(ptx.integer_type(8 * output.dtype.itemsize), total)
            store_element(output, out, Window(*map(Int.of, window)), Int.of(0), column, bits)

        if ctas == 1:
            with_ints(ptx.bar_sync)

        @pl.when((cta_rank() == 0) & (warpgroup() == 0))
        def _() -> None:
            if ctas > 1:
                native(expect, self.landed, writes=[self.landed])
                plgpu.barrier_wait(self.landed.at[0])
            native(add, self.places, out, Window(*map(jnp.int32, window)), writes=[out])


@dataclasses.dataclass(frozen=True)
class SlotStore:
    """Sends the first row of a tile, times its routing weight, to be added up."""

    output: Output
    layout: fragments.Layout
    rows: int
    sums: SlotSums
    ctas: int
    slot: Scalar  # It counts within the token.
    weight: Fragment

    def _send(self, place: tuple[MemRef, mgpu.BarrierRef, Lowered], column: Int, value: Register, when: Int) -> None:
        (places, landed, slot), columns = place, self.sums.places.shape[1]
        address, when = Int.of(places) + (Int.of(slot) * columns + column) * 4, when & (column < columns)
        if self.ctas == 1:
            ptx.st_shared(address, value, when)
        else:
            ptx.st_async(address, [value], sync.barrier_address(landed, 0), rank=Int.of(0), when=when)

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        def emit(_: Lowering, place: tuple[MemRef, mgpu.BarrierRef, Lowered], first: Lowered, row: Lowered) -> None:
            own_column, own_row = self.layout.origin()
            for value, (across, down) in zip(fragments.registers(row), self.layout.places(self.rows), strict=True):
                if down == 0:
                    self._send(place, Int.of(first) + own_column + across, value, own_row < 1)

        place = *self.sums, jnp.int32(self.slot)
        native(emit, place, window.column - window.start, fragment * self.weight, writes=self.sums)

    def write_zeros(self) -> None:
        """Every thread of the CTA calls this for a slot that has no expert."""

        def emit(_: Lowering, place: tuple[MemRef, mgpu.BarrierRef, Lowered]) -> None:
            self._send(place, ptx.thread_in_cta(), Int.of(0).as_float(), Int.of(0) < 1)

        native(emit, (*self.sums, jnp.int32(self.slot)), writes=self.sums)
