"""Stores a fragment by way of a buffer in shared memory."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, sync, tma
from pallas_gemm._backends.mosaic.ops.direct_store import Window, interpret_store, store_element
from pallas_gemm._backends.mosaic.ops.fragment_buffer import FragmentBuffer
from pallas_gemm._backends.mosaic.ops.launch import interpreting, with_ints
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Fragment, Lowered, MemRef, Register
from pallas_gemm._backends.operands import ALIGNMENT_BYTES, stores_by_tma
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Output, Ref, Scalar


def drain(as_warp: bool = False) -> None:
    """A CTA's shared memory must outlive the stores that read it."""
    if as_warp and not interpreting():  # Pallas's own wait would involve the other warps.
        with_ints(lambda: ptx.cp_async_bulk_wait_group_read(0))
    else:
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpreting())


@dataclasses.dataclass(frozen=True)
class Staging:
    """Each of its buffers is a `FragmentBuffer`."""

    output: Output
    layout: fragments.Layout
    out: Ref
    buffers: Ref  # [consumers, buffers, rows, columns]
    consumer: Scalar
    swizzle: int = tma.ROW_BYTES
    has_only_whole_boxes: bool = False  # It saves compiling the other way to store a transposed fragment.
    slides: bool = True  # Unless TMA may use `tma.SlidingRows`, threads store the fragments that are cut short.
    is_sent_by_a_warp: ClassVar[bool] = False

    @property
    def transposes(self) -> bool:
        return self.output.is_transposed

    @property
    def rows(self) -> int:
        return self.buffers.shape[3 if self.transposes else 2]

    @property
    def _itemsize(self) -> int:
        return self.output.dtype.itemsize

    @property
    def _uses_tma(self) -> bool:
        """One program's columns may end at any box of a fragment."""
        has_parts = len(self.output.programs) > 1
        return stores_by_tma(self.output, self.swizzle // self._itemsize if has_parts else self.layout.columns)

    def _has_whole_rows(self, window: Window) -> Scalar:
        return (window.rows == self.rows) | (window.row + window.rows == self.output.m)

    def _has_whole_columns(self, window: Window) -> Scalar:
        return (window.column + self.layout.columns <= window.end) | (window.end == self.output.n)

    def _is_whole_box(self, window: Window) -> Scalar:
        """Whether the window owns all of a transposed box that lies inside the result, and starts on a unit."""
        has_rows, has_columns = self._has_whole_rows(window), self._has_whole_columns(window)
        is_aligned = (window.row & (ALIGNMENT_BYTES // self._itemsize - 1)) == 0
        return has_rows & has_columns & is_aligned & (window.column >= window.start) & (window.column < window.end)

    def publish(self) -> None:
        """Lets the copy see what this thread has staged."""
        if self._uses_tma or interpreting():
            sync.fence_proxy_async()

    def wait_for_buffers(self, pending: int) -> None:
        """The warpgroup meets, when at most `pending` copies may still read their buffers."""

        def emit() -> None:
            if self._uses_tma:
                ptx.cp_async_bulk_wait_group_read(pending)
            mgpu.warpgroup_barrier()

        if interpreting():
            plgpu.wait_smem_to_gmem(pending, wait_read_only=True)
        else:
            with_ints(emit)

    def _with_buffer(self, slot: Scalar, action: Callable[..., None], *values: object) -> None:
        """Calls `action(lowering, the buffer's address, *values)`."""

        def emit(lowering: Lowering, buffers: MemRef, index: Lowered, *values: object) -> None:
            size = self.rows * self.layout.columns * self._itemsize
            action(lowering, Int.of(buffers) + Int.of(index) * size, *values)

        index = jnp.int32(self.consumer * self.buffers.shape[1] + slot)
        native(emit, self.buffers, index, *values, writes=[self.buffers, self.out])

    def stage(self, fragment: Fragment, slot: Scalar) -> None:
        if interpreting():
            values = fragment if self.transposes else fragment.T
            self.buffers[self.consumer, slot, pl.ds(0, len(values))] = values.astype(self.output.dtype)
            return
        fill = {4: self._stage_floats, 2: self._stage_halves, 1: self._stage_bytes}[self._itemsize]
        self._with_buffer(slot, lambda _, buffer, fragment: fill(fragment, buffer), fragment)

    def send(self, window: Window, slot: Scalar) -> None:
        """Starts the copy of a buffer that all its writers have committed."""
        if interpreting():
            self._interpret_copy(self.buffers.at[self.consumer, slot], window)
            return

        def with_buffer(copy: Callable[..., None]) -> None:
            def action(lowering: Lowering, buffer: Int, out: MemRef, window: Window) -> None:
                copy(lowering, buffer, out, Window(*map(Int.of, window)))

            self._with_buffer(slot, action, self.out, window)

        if self._uses_tma and self.transposes and self.has_only_whole_boxes:
            with_buffer(self._copy_transposed)
        elif self._uses_tma and self.transposes:
            copies = (functools.partial(with_buffer, copy) for copy in (self._copy_transposed, self._copy_by_threads))
            lax.cond(self._is_whole_box(window), *copies)
        elif self._uses_tma and not self.slides:
            copies = (functools.partial(with_buffer, copy) for copy in (self._copy_by_tma, self._copy_by_units))
            lax.cond(self._has_whole_rows(window), *copies)
        else:
            with_buffer(self._copy_by_tma if self._uses_tma else self._copy_by_threads)
        if self._uses_tma:
            with_ints(ptx.cp_async_bulk_commit_group)

    @property
    def _shape(self) -> FragmentBuffer:
        return FragmentBuffer(self.layout, self.buffers.shape[2], self._itemsize, self.swizzle, self.transposes)

    def _leader(self, lowering: Lowering) -> Int:
        """The thread that starts a copy by TMA."""
        return Int(lowering.warp_leader if self.is_sent_by_a_warp else lowering.warpgroup_leader)

    def _elements(self, fragment: Lowered, buffer: Int) -> Iterator[tuple[Int, Register]]:
        """Each of a thread's registers, after its address."""
        return zip(self._shape.elements(buffer, fragment.shape[1]), fragments.registers(fragment), strict=True)

    def _stage_floats(self, fragment: Lowered, buffer: Int) -> None:
        for address, value in self._elements(fragment, buffer):
            ptx.st_shared(address, value)

    def _stage_bytes(self, fragment: Lowered, buffer: Int) -> None:
        """They are e4m3. Two neighbouring registers are neighbours along operand B."""
        for (address, low), (other, high) in itertools.batched(self._elements(fragment, buffer), 2):
            if not self._shape.a_is_minor:
                ptx.st_shared(address, ptx.cvt_e4m3_pair(low, high))
            else:
                ptx.st_shared_bytes((address, other), ptx.cvt_e4m3_pair(low, high))

    def _stage_halves(self, fragment: Lowered, buffer: Int) -> None:
        shape, values, kind = self._shape, fragments.registers(fragment), ptx.type_name(self.output.dtype)
        pairs = [ptx.cvt_pair(kind, *values[index : index + 2]) for index in range(0, len(values), 2)]
        addresses = shape.matrices(buffer, fragment.shape[1])
        for address, registers in zip(addresses, itertools.batched(pairs, 4), strict=True):
            ptx.stmatrix(address, registers, transposed=shape.a_is_minor)

    def _boxes(self, buffer: Int) -> list[tuple[Int, int]]:
        """Each box's address, and where along the minor axis it starts."""
        major, minor = self.buffers.shape[2:]
        starts = range(0, minor, self.swizzle // self._itemsize)
        return [(buffer + box * major * self.swizzle, start) for box, start in enumerate(starts)]

    def _copy_by_tma(self, lowering: Lowering, buffer: Int, out: MemRef, window: Window) -> None:
        view = tma.SlidingRows(self.output.batch * self.output.m, self.rows, self.output.n) if self.slides else None
        tensor_map = lowering.tensor_map(out, (1, self.rows, self.swizzle // self._itemsize), view, self.swizzle)
        end_row = window.batch * self.output.m + window.row + window.rows
        for address, across in self._boxes(buffer):
            corner = (end_row, Int.of(self.rows) - window.rows) if self.slides else (window.batch, window.row)
            start = *corner, window.column + across
            wanted = (window.column + across < window.end) & self._leader(lowering)
            ptx.cp_async_bulk_tensor_store(address, tensor_map, start, wanted)

    def _copy_transposed(self, lowering: Lowering, buffer: Int, out: MemRef, window: Window) -> None:
        box = 1, self.layout.columns, self.swizzle // self._itemsize
        tensor_map = lowering.tensor_map(out, box, swizzle=self.swizzle)
        for address, down in self._boxes(buffer):
            wanted = (Int.of(down) < window.rows) & (window.column < window.end) & self._leader(lowering)
            ptx.cp_async_bulk_tensor_store(
                address, tensor_map, (window.batch, window.column, window.row + down), wanted
            )

    def _copy_by_units(self, lowering: Lowering, buffer: Int, out: MemRef, window: Window) -> None:
        """Each thread moves 16 bytes at a time, which needs rows that TMA could store."""
        output, unit = self.output, ALIGNMENT_BYTES // self._itemsize
        in_row = self.layout.columns // unit

        @mgpu.fori(((window.rows * in_row + 127) // 128).value, None)
        def _(turn: Register, _: None) -> None:
            index = Int(turn) * 128 + ptx.thread_in_warpgroup()
            down, across = index // in_row, index % in_row * unit
            row, column = window.batch * output.m + window.row + down, window.column + across
            address = ptx.global_address(out, row.widened() * output.n + column.widened())
            words = ptx.ld_shared_v4(buffer + self._shape.offset(down, across))
            ptx.st_global_v4(address, words, when=(down < window.rows) & (column < window.end))

    def _copy_by_threads(self, lowering: Lowering, buffer: Int, out: MemRef, window: Window) -> None:
        """Neighbouring threads take neighbouring elements of the result."""
        output, thread, columns = self.output, ptx.thread_in_warpgroup(), self.layout.columns
        shape, batch_size = self._shape, 4  # So many loads are in flight.

        def place(index: Int) -> tuple[Int, Int]:
            if output.is_transposed:
                return index % self.rows, index // self.rows
            return index // columns, index % columns

        @mgpu.fori(Int.of(self.rows * columns // (128 * batch_size)).value, None)
        def _(turn: Register, _: None) -> None:
            places = [place((Int(turn) * batch_size + each) * 128 + thread) for each in range(batch_size)]
            values = [ptx.ld_shared(buffer + shape.offset(*shape.oriented(*at)), 8 * self._itemsize) for at in places]
            for (down, across), value in zip(places, values, strict=True):
                store_element(output, out, window, down, across, value)

    def _interpret_copy(self, buffer: Ref, window: Window) -> None:
        def by_threads() -> None:
            interpret_store(self.output, self.out, buffer[...].T if self.transposes else buffer[...], window)

        if not self._uses_tma:
            by_threads()
            return

        def whole_box() -> None:
            extent = self._shape.oriented(pl.ds(window.row, self.rows), pl.ds(window.column, self.layout.columns))
            plgpu.copy_smem_to_gmem(buffer.at[...], self.out.at[window.batch, *extent])

        def cut_box() -> None:  # Its size is dynamic, which the interpreter's copies cannot be.
            by_threads()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        is_whole = (window.rows == self.rows) & (window.column < window.end) & self._has_whole_columns(window)
        lax.cond(self._is_whole_box(window) if self.transposes else is_whole, whole_box, cut_box)
