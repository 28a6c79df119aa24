"""Pieces of a result held in a warpgroup's registers, `[columns, rows]`, as the tensor cores leave them.

A layout says which element each register holds. Pallas sees only elementwise work, and need not know it.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Fragment, Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, fragmented_array, native
from pallas_gemm._core import Ref, Scalar

COLUMNS = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """Thread `t` of warp `w` holds operand A's lines `w * warp_stride + t // 4` and that plus `second`, once
    from each of `tiles`, and two neighbouring lines out of every 8 of operand B's.

    With `swap_ab`, `w` is operand A, so that the rows of `x` get the side that takes any multiple of 8.
    """

    warp_stride: int
    second: int
    swap_ab: bool = True  # Without it, a fragment always has 64 rows for each of `tiles`.
    tiles: tuple[int, ...] = (0,)
    columns: int = COLUMNS

    def a_and_b[T](self, of_x: T, of_w: T) -> tuple[T, T]:
        return (of_w, of_x) if self.swap_ab else (of_x, of_w)

    def right_lines(self, rows: int) -> int:
        return self.a_and_b(rows, self.columns)[1]

    def shape(self, rows: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
        """A fragment's type on the device, which only counts the registers."""
        return jax.ShapeDtypeStruct((COLUMNS * len(self.tiles), self.right_lines(rows)), dtype)

    def places(self, rows: int) -> list[tuple[int, int]]:
        """Each register's column and row, counted from `origin`."""
        steps = itertools.product(self.tiles, range(0, self.right_lines(rows), 8), (0, self.second), (0, 1))
        return [self.a_and_b(top + pair, tile + half) for tile, top, half, pair in steps]

    def fragment(self, values: Sequence[Register]) -> Lowered:
        return from_registers(values, COLUMNS * len(self.tiles))

    def origin(self) -> tuple[Int, Int]:
        thread = ptx.thread_in_warpgroup()
        left, right = thread // 32 * self.warp_stride + thread % 32 // 4, thread % 4 * 2
        return self.a_and_b(right, left)


SWAPPED = Layout(warp_stride=16, second=8)
DEINTERLEAVED = Layout(warp_stride=8, second=32)
UNSWAPPED = Layout(warp_stride=16, second=8, swap_ab=False)


def shape_of(rows: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((COLUMNS, rows), dtype)


def registers(fragment: Lowered) -> list[Register]:
    """In the order of `Layout.places`."""
    return [vector.extract(pair, [], [index]) for pair in fragment.registers.flat for index in (0, 1)]


def from_registers(values: Sequence[Register], left_lines: int = COLUMNS) -> Lowered:
    pair_type = ir.VectorType.get((2,), values[0].type)
    pairs = np.empty(len(values) // 2, object)
    for index in range(len(pairs)):
        pairs[index] = vector.from_elements(pair_type, list(values[2 * index : 2 * index + 2]))
    layout = mgpu.WGMMA_LAYOUT
    is_signed = True if isinstance(values[0].type, ir.IntegerType) else None
    shape = left_lines, len(values) * 128 // left_lines
    return fragmented_array(pairs.reshape(layout.registers_shape(shape)), layout, is_signed)


def indices(layout: Layout, rows: int, axis: int, first: Scalar) -> Fragment:
    """Each element's column (axis 0) or row (axis 1), counted from `first`."""
    if interpreting():
        return first + lax.broadcasted_iota(jnp.int32, (layout.columns, rows), axis)

    def emit(_: Lowering, first: Lowered) -> Lowered:
        origin = layout.origin()[axis] + Int.of(first)
        return layout.fragment([(origin + place[axis]).value for place in layout.places(rows)])

    return native(emit, jnp.int32(first), results=layout.shape(rows, jnp.int32))


def load(
    layout: Layout,
    rows: int,
    ref: Ref,
    start: tuple[Scalar, Scalar, Scalar],
    *,
    row_step: int = 1,
    column_step: int = 1,
    transposed: bool = False,
) -> Fragment:
    """Reads a side array from `start` (lead, row, column), as float32 or int32.

    Indices past an axis's end read its last entry, so an axis of size 1 broadcasts.
    """
    leads, height, width = (ref.shape[0], *ref.shape[:0:-1]) if transposed else ref.shape
    dtype = jnp.float32 if jnp.issubdtype(ref.dtype, jnp.floating) else jnp.int32
    lead, row, column = map(jnp.int32, start)
    lead = jnp.minimum(jnp.maximum(lead, 0), leads - 1)
    if interpreting():
        matrix = ref[lead] if transposed else ref[lead].T
        columns = jnp.minimum(column + column_step * lax.iota(jnp.int32, layout.columns), width - 1)
        return matrix[columns[:, None], jnp.minimum(row + row_step * lax.iota(jnp.int32, rows), height - 1)].astype(
            dtype
        )

    def emit(_: Lowering, ref: MemRef, lead: Lowered, row: Lowered, column: Lowered) -> Lowered:
        own_column, own_row = layout.origin()
        element_type = ir.MemRefType(ref.type).element_type
        row_stride, column_stride = (1, height) if transposed else (width, 1)

        def read(across: int, down: int) -> Register:
            at_column = ((own_column + across) * column_step + Int.of(column)).at_most(width - 1)
            at_row = ((own_row + down) * row_step + Int.of(row)).at_most(height - 1)
            element = Int.of(lead).widened() * (height * width)
            element += at_row.widened() * row_stride if height > 1 else 0
            element += at_column.widened() * column_stride if width > 1 else 0
            bits = mgpu.bitwidth(element_type)
            value = llvm.bitcast(element_type, ptx.ld_global(ptx.global_address(ref, element), bits))
            return arith.extf(ir.F32Type.get(), value) if bits == 16 else value

        places = [(across * (width > 1), down * (height > 1 and row_step > 0)) for across, down in layout.places(rows)]
        values = {place: read(*place) for place in dict.fromkeys(places)}
        return layout.fragment([values[place] for place in places])

    return native(emit, ref, lead, row, column, results=layout.shape(rows, dtype))


def deinterleave(layout: Layout, first: Fragment, second: Fragment) -> tuple[Fragment, Fragment]:
    """The even and the odd columns of two fragments side by side, which come out in `layout`."""
    if interpreting():
        both = jnp.concatenate([first, second])
        return both[0::2], both[1::2]

    def emit(_: Lowering, *halves: Lowered) -> tuple[Lowered, ...]:
        separate = _separate_across_quads if layout.swap_ab else _separate_within_quads
        tiles = zip(*(itertools.batched(registers(half), first.shape[1] // 2) for half in halves), strict=True)
        evens, odds = zip(*(separate(*map(list, tile)) for tile in tiles), strict=True)
        return tuple(layout.fragment([*itertools.chain(*parts)]) for parts in (evens, odds))

    return native(emit, first, second, results=(jax.ShapeDtypeStruct(first.shape, first.dtype),) * 2)


def _trade(place: Int, holders: int, near: Register, far: Register, stride: int) -> tuple[Register, Register]:
    """Among `holders` lanes that are `stride` apart, the values 2 * place and the next of all near ones, then far."""
    lane, is_even, is_low = ptx.thread_in_warpgroup() % 32, place % 2 < 1, place < holders // 2
    sources = [lane + (place * 2 % holders + (place // (holders // 2) ^ turn) - place) * stride for turn in (0, 1)]
    one = ptx.shfl("idx", is_even.choose(near, far), sources[0])
    other = ptx.shfl("idx", is_even.choose(far, near), sources[1])
    return is_low.choose(one, other), is_low.choose(other, one)


def _separate_across_quads(*halves: list[Register]) -> tuple[list[Register], list[Register]]:
    """A quad is the 4 threads that share columns, and neighbouring quads hold an even and an odd one."""
    quad = ptx.thread_in_warpgroup() % 32 // 4
    pairs = [
        _trade(quad, 8, half[top + pair], half[top + 2 + pair], stride=4)
        for top in range(0, len(halves[0]), 4)
        for half in halves
        for pair in (0, 1)
    ]
    return [even for even, _ in pairs], [odd for _, odd in pairs]


def _separate_within_quads(first: list[Register], second: list[Register]) -> tuple[list[Register], list[Register]]:
    """A thread holds an even column and the odd one after it, but wants two neighbours of each kind."""
    place, both = ptx.thread_in_warpgroup() % 4, first + second
    evens, odds = (
        [
            value
            for at in range(parity, len(both), 8)
            for row in (0, 2)
            for value in _trade(place, 4, both[at + row], both[at + row + 4], stride=1)
        ]
        for parity in (0, 1)
    )
    return evens, odds
