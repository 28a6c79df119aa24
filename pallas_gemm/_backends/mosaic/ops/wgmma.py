"""Products on Hopper's tensor cores, with operands in shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, tma
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS, Layout
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting, warpgroup, with_ints
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, Register
from pallas_gemm._core import Ref, Scalar

A_LINES = 64  # One instruction takes so many lines of its operand A.
SLICES = 4  # A row of 128 bytes is as deep as so many instructions.
_TILE_BYTES = A_LINES * tma.ROW_BYTES


class Operand(NamedTuple):
    """Lines in a swizzled buffer, from `row` on: one in each row if K-major, and otherwise in square boxes."""

    buffer: Ref
    row: Scalar
    is_k_major: bool = True

    def matrix(self, lines: int) -> jax.Array:
        """It is `[lines, k]`, for a twin."""
        rows, depth = self.buffer[pl.ds(self.row, lines)], self.buffer.shape[1]
        return rows if self.is_k_major else rows.reshape(-1, depth, depth).mT.reshape(lines, depth)


def own_line() -> Int:
    """Of operand A, a thread holds this line and the one 8 further. It is for addresses inside a mainloop."""
    thread = ptx.steady_thread_in_warpgroup()
    return thread // 32 * 16 + thread % 32 // 4


def multiply(
    sums: Accumulators,
    layout: Layout,
    x: Operand,
    w: Operand,
    rows: int,
    accumulate: Scalar,
    slices: int = SLICES,
) -> None:
    """Starts one group of products, over the last `slices` of a stage. If `accumulate` is 0, they set the sums."""
    a, b = layout.a_and_b(x, w)
    kinds = ptx.type_name(a.buffer.dtype), ptx.type_name(b.buffer.dtype)
    numbers = [sums.registers(tile, 0, rows) for tile in range(sums.mma_tiles)] if layout.swap_ab else [sums.numbers]

    def emit(a_buffer: Int, a_row: Int, b_buffer: Int, b_row: Int, accumulate: Int) -> None:
        left: Int | list[list[list[Register]]]
        if kinds[0] == "tf32" and not a.is_k_major:  # wgmma transposes 16-bit operands only.
            ptx.wgmma_wait_group(0)  # The last step may still be reading the registers that these loads take.
            first = a_buffer + a_row * tma.ROW_BYTES
            left = [_transposed_tf32(first + tile * _TILE_BYTES) for tile in range(sums.mma_tiles)]
        else:
            left = _start_of_row(a_buffer, a_row)
        right = _start_of_row(b_buffer, b_row)
        ptx.wgmma_mma_async(numbers, kinds, left, right, accumulate, a.is_k_major, b.is_k_major, slices)

    def factors() -> tuple[jax.Array, jax.Array]:
        first_k = w.buffer.shape[1] * (SLICES - slices) // SLICES
        return w.matrix(sums.mma_tiles * COLUMNS)[:, first_k:], x.matrix(rows)[:, first_k:]

    sums.add_product(lambda: with_ints(emit, a.buffer, a.row, b.buffer, b.row, accumulate), factors, accumulate)


def _start_of_row(buffer: Int, row: Int) -> Int:
    return ptx.matrix_start(buffer) + row * (tma.ROW_BYTES // 16)


def _transposed_tf32(tile: Int) -> list[list[Register]]:
    """A thread's registers of operand A for each slice of 8 k, from two boxes of [32 k, 32 columns]."""
    column, _ = fragments.SWAPPED.origin()
    own_k = ptx.thread_in_warpgroup() % 4
    box = tile + column // 32 * (_TILE_BYTES // 2)
    places = [tma.swizzled(own_k + k, (column % 32 + across) * 4) for k in (0, 4) for across in (0, 8)]
    return [[ptx.ld_shared(box + place + k * tma.ROW_BYTES, 32) for place in places] for k in (0, 8, 16, 24)]


def wait(pending: int) -> None:
    """Waits until at most `pending` groups of products are unfinished."""
    if not interpreting():
        with_ints(lambda: ptx.wgmma_wait_group(pending))


def scale_products(of_rows: Sequence[jax.Array], of_tiles: Sequence[jax.Array], mma_tiles: int) -> list[jax.Array]:
    """What `promote` takes, from what `fp8_scales.read` gave for 64 rows. Absent scales are 1."""
    if interpreting():
        one = jnp.float32(1)
        return [(of_rows or [one])[0] * scale for scale in of_tiles or [one] * mma_tiles]

    def emit(*bits: Int) -> list[Lowered]:
        one, floats = ptx.constant(ir.F32Type.get(), 1.0), [each.as_float() for each in bits]
        rows, tiles = floats[: len(of_rows)] or [one, one], floats[len(of_rows) :] or [one] * mma_tiles
        return [Int.bits_of(arith.mulf(row, tile)).as_scalar() for tile in tiles for row in rows]

    return with_ints(emit, *of_rows, *of_tiles, results=[INT] * (2 * mma_tiles))


class ColumnScales(NamedTuple):
    """They are the float32 words from `lines[line, first]` on."""

    lines: Ref
    line: Scalar
    first: Scalar


def promote(
    totals: Accumulators, top: int, partial: Accumulators, factors: Sequence[jax.Array], of_columns: ColumnScales | None
) -> None:
    """Waits for the products in `partial`, whose operand A was 64 rows of x, and adds them scaled to `totals`."""
    if interpreting():
        scaled = jnp.concatenate([partial.read(tile, 0, A_LINES) * factor for tile, factor in enumerate(factors)])
        if of_columns:
            scaled *= of_columns.lines[of_columns.line, pl.ds(of_columns.first, len(scaled))][:, None]
        totals.twin[warpgroup(), :, top : top + A_LINES] += scaled
        return

    def emit(*values: Int) -> None:
        ptx.wgmma_wait_group(0)
        for tile in range(totals.mma_tiles):
            of_rows = [each.as_float() for each in values[2 * tile : 2 * tile + 2]]
            numbers = totals.registers(tile, top, A_LINES), partial.registers(tile, 0, A_LINES)
            if of_columns is None:
                ptx.add_scaled_accumulators(*numbers, [scale for scale in of_rows for _ in (0, 1)])
                continue
            lines, line, first = values[-3:]
            own = lines + (line * of_columns.lines.shape[1] + first + ptx.steady_thread_in_warpgroup() % 4 * 2) * 4
            for at in range(0, COLUMNS, 8):
                pair = ptx.ld_shared_floats(own + 4 * (tile * COLUMNS + at), 2)
                scales = [arith.mulf(row, column) for row in of_rows for column in pair]
                ptx.add_scaled_accumulators(numbers[0][at // 2 :][:4], numbers[1][at // 2 :][:4], scales)

    with_ints(emit, *factors, *of_columns or ())
