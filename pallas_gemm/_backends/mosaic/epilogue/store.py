"""What every way of storing fragments shares, and the simplest of them.

A store touches only its tile's own rows and columns, since other blocks write those around them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.problem import Problem

_RUN = 4  # Elements of 16 bits in a thread's store.


class Window(NamedTuple):
    """Where a fragment goes: from (`row`, `column`), but only `rows` rows, and columns from `start` to `end`."""

    batch: Any
    row: Any
    rows: Any
    column: Any
    start: Any
    end: Any


class Store(Protocol):
    @property
    def problem(self) -> Problem: ...

    @property
    def layout(self) -> fragments.Layout: ...

    @property
    def rows(self) -> int:
        """The most rows that a fragment may have."""

    def write(self, fragment: jax.Array, window: Window, position: Any) -> None:
        """Stores the `position`-th fragment of this warpgroup."""


@dataclasses.dataclass(frozen=True)
class DirectStore:
    """Straight from registers: the quickest way for a few rows."""

    problem: Problem
    layout: fragments.Layout
    out: Any
    rows: int
    width: int  # Of a tile. Tiles start at its multiples.

    @property
    def _in_runs(self) -> bool:
        problem = self.problem
        is_aligned = problem.out_n % _RUN == 0 and self.width % _RUN == 0
        return is_aligned and problem.m > 1 and problem.out_dtype.itemsize == 2 and not problem.transpose_out

    def write(self, fragment: jax.Array, window: Window, position: Any) -> None:
        dtype = self.problem.out_dtype
        if interpreting():
            interpret_store(self.problem, self.out, fragment.T[:, : self.width].astype(dtype), window)
            return

        def emit(_: Any, fragment: Any, out: Any, window: Window) -> None:
            window, (column, row) = Window(*map(Int.of, window)), self.layout.origin()
            places = self.layout.places(fragment.shape[1])
            for value, (across, down) in zip(fragments.registers(fragment), places, strict=True):
                bits = llvm.bitcast(ptx.integer_type(8 * dtype.itemsize), value)
                store_element(self.problem, out, window, row + down, column + across, bits)

        window = Window(*map(jnp.int32, window))
        if self._in_runs:
            native(self._emit_runs, fragment, self.out, window, writes=[self.out])
        else:
            native(emit, fragment.astype(dtype), self.out, window, writes=[self.out])

    def _emit_runs(self, _: Any, fragment: Any, out: Any, window: Window) -> None:
        """A thread's two rows of two columns become four neighbours in a row, so that a quad fills a sector."""
        window, thread, layout = Window(*map(Int.of, window)), ptx.thread_in_warpgroup(), self.layout
        is_even, row = thread % 2 < 1, thread % 32 // 4
        column = thread // 32 * layout.warp_stride + thread % 2 * layout.second + thread % 4 // 2 * _RUN
        kind = ptx.type_name(self.problem.out_dtype)
        for index, values in enumerate(itertools.batched(fragments.registers(fragment), 4)):
            near, far = (ptx.movmatrix(ptx.cvt_pair(kind, *pair)) for pair in itertools.batched(values, 2))
            traded = ptx.shfl("bfly", is_even.choose(far, near), 1)
            bits = ptx.mov_b64(is_even.choose(near, traded), is_even.choose(traded, far))
            store_element(self.problem, out, window, row + 8 * index, column, bits)


def store_element(problem: Problem, out: ir.Value, window: Window, down: Int, across: Int, bits: ir.Value) -> None:
    """One thread's store, if the window owns that element."""
    row_stride, column_stride = (1, problem.m) if problem.transpose_out else (problem.out_n, 1)
    column = window.column + across
    element = window.batch.widened() * (problem.m * problem.out_n)
    element += (window.row + down).widened() * row_stride + column.widened() * column_stride
    owned = (down < window.rows) & (column >= window.start) & (column < window.end)
    ptx.st_global(ptx.global_address(out, element), bits, when=owned)


def interpret_store(problem: Problem, out: Any, values: jax.Array, window: Window) -> None:
    """The interpreter's twin of all threads storing `values [rows, columns]`."""
    width = values.shape[1]
    first = jnp.maximum(window.start - window.column, 0)
    last = jnp.clip(window.end - window.column, first, width)

    def put(height: int, down: Any, width: int, across: Any) -> None:
        part = lax.dynamic_slice(values, (down, across), (height, width))
        rows, columns = pl.ds(window.row + down, height), pl.ds(window.column + across, width)
        if problem.transpose_out:
            out[window.batch, columns, rows] = part.T
        else:
            out[window.batch, rows, columns] = part

    # Only sizes that can occur, because every copy traced here is slow to compile.
    unaligned = any(start % 8 or end % 8 for _, start, end in problem.planes)
    widths = [size for size in (width, 8, 1) if size <= min(width, problem.out_n) and (size > 1 or unaligned)]
    heights = [height for height in (8, 1) if height <= problem.m]

    def put_rows(height: int, down: Any) -> None:
        _in_pieces(first, last, widths, functools.partial(put, height, down))

    _in_pieces(0, window.rows, heights, put_rows)


def _in_pieces(start: Any, end: Any, sizes: list[int], action: Callable[[int, Any], None]) -> None:
    """Covers a range whose length is dynamic with calls of `action(size, start)`, largest size first."""
    for size in sizes:
        stop = end - (end - start) % size
        pl.loop(start, stop, step=size)(functools.partial(action, size))
        start = stop
