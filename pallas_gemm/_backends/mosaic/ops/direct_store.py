"""Stores from registers straight to global memory."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import llvm

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Fragment, Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Output, Ref, Scalar

_RUN = 4  # Elements of 16 bits in a thread's store.


class Window[T](NamedTuple):
    """Where a fragment goes: from (`row`, `column`), but only `rows` rows, and columns from `start` to `end`."""

    batch: T
    row: T
    rows: T
    column: T
    start: T
    end: T


@dataclasses.dataclass(frozen=True)
class DirectStore:
    """It is the quickest way for a few rows."""

    output: Output
    layout: fragments.Layout
    out: Ref
    rows: int
    width: int  # Tiles are so wide, and start at its multiples.

    @property
    def _in_runs(self) -> bool:
        output = self.output
        is_aligned = output.n % _RUN == 0 and self.width % _RUN == 0
        return is_aligned and output.m > 1 and output.dtype.itemsize == 2 and not output.is_transposed

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        dtype = self.output.dtype
        if interpreting():
            interpret_store(self.output, self.out, fragment.T[:, : self.width].astype(dtype), window)
            return

        def emit(_: Lowering, fragment: Lowered, out: MemRef, window: Window) -> None:
            window, (column, row) = Window(*map(Int.of, window)), self.layout.origin()
            places = self.layout.places(fragment.shape[1])
            for value, (across, down) in zip(fragments.registers(fragment), places, strict=True):
                bits = llvm.bitcast(ptx.integer_type(8 * dtype.itemsize), value)
                store_element(self.output, out, window, row + down, column + across, bits)

        window = Window(*map(jnp.int32, window))
        if self._in_runs:
            native(self._emit_runs, fragment, self.out, window, writes=[self.out])
        else:
            native(emit, fragment.astype(dtype), self.out, window, writes=[self.out])

    def _emit_runs(self, _: Lowering, fragment: Lowered, out: MemRef, window: Window) -> None:
        """A thread's two rows of two columns become four neighbours in a row, so that a quad fills a sector."""
        window, thread, layout = Window(*map(Int.of, window)), ptx.thread_in_warpgroup(), self.layout
        is_even, row = thread % 2 < 1, thread % 32 // 4
        column = thread // 32 * layout.warp_stride + thread % 2 * layout.second + thread % 4 // 2 * _RUN
        kind = ptx.type_name(self.output.dtype)
        for index, values in enumerate(itertools.batched(fragments.registers(fragment), 4)):
            near, far = (ptx.movmatrix(ptx.cvt_pair(kind, *pair)) for pair in itertools.batched(values, 2))
            traded = ptx.shfl("bfly", is_even.choose(far, near), 1)
            bits = ptx.mov_b64(is_even.choose(near, traded), is_even.choose(traded, far))
            store_element(self.output, out, window, row + 8 * index, column, bits)


def store_element(output: Output, out: MemRef, window: Window, down: Int, across: Int, bits: Register) -> None:
    """One thread's store, if the window owns that element."""
    row_stride, column_stride = (1, output.m) if output.is_transposed else (output.n, 1)
    column = window.column + across
    element = window.batch.widened() * (output.m * output.n)
    element += (window.row + down).widened() * row_stride + column.widened() * column_stride
    owned = (down < window.rows) & (column >= window.start) & (column < window.end)
    ptx.st_global(ptx.global_address(out, element), bits, when=owned)


def interpret_store(output: Output, out: Ref, values: jax.Array, window: Window) -> None:
    """The interpreter's twin of all threads storing `values [rows, columns]`."""
    width = values.shape[1]
    first = jnp.maximum(window.start - window.column, 0)
    last = jnp.clip(window.end - window.column, first, width)

    def put(height: int, down: Scalar, width: int, across: Scalar) -> None:
        part = lax.dynamic_slice(values, (down, across), (height, width))
        rows, columns = pl.ds(window.row + down, height), pl.ds(window.column + across, width)
        if output.is_transposed:
            out[window.batch, columns, rows] = part.T
        else:
            out[window.batch, rows, columns] = part

    # Only sizes that can occur, because every copy traced here is slow to compile.
    unaligned = any(end % 8 for end in output.plane_ends)
    widths = [size for size in (width, 8, 1) if size <= min(width, output.n) and (size > 1 or unaligned)]
    heights = [height for height in (8, 1) if height <= output.m]

    def put_rows(height: int, down: Scalar) -> None:
        _in_pieces(first, last, widths, functools.partial(put, height, down))

    _in_pieces(0, window.rows, heights, put_rows)


def _in_pieces(start: Scalar, end: Scalar, sizes: list[int], action: Callable[[int, Scalar], None]) -> None:
    """Covers a range whose length is dynamic with calls of `action(size, start)`, largest size first."""
    for size in sizes:
        stop = end - (end - start) % size
        pl.loop(start, stop, step=size)(functools.partial(action, size))
        start = stop
