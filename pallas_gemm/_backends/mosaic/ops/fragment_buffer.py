"""Where a fragment's elements lie in a buffer of shared memory that TMA fills or empties."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import rounding, tma
from pallas_gemm._backends.mosaic.ops.fragments import Layout
from pallas_gemm._backends.mosaic.ops.launch import interpreting, with_ints
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Fragment, Lowered
from pallas_gemm._core import Ref, Scalar


@dataclasses.dataclass(frozen=True)
class FragmentBuffer:
    """It holds `[rows, columns]`, or the other way round if it `transposes`.

    The first axis has `height` lines. The second is the minor one, and is cut into swizzled boxes `swizzle` bytes wide.
    """

    layout: Layout
    height: int
    itemsize: int
    swizzle: int
    transposes: bool = False

    def oriented[T](self, row: T, column: T) -> tuple[T, T]:
        """Along the major and the minor axis."""
        return (column, row) if self.transposes else (row, column)

    def offset(self, major: Int, minor: Int) -> Int:
        byte, box_bytes = minor * self.itemsize, self.height * self.swizzle
        return byte // self.swizzle * box_bytes + tma.swizzled(major, byte % self.swizzle, self.swizzle)

    @property
    def a_is_minor(self) -> bool:
        """Whether operand A's lines run along the minor axis, so that stmatrix and ldmatrix must transpose."""
        return self.layout.swap_ab != self.transposes

    def elements(self, buffer: Int, rows: int) -> Iterator[Int]:
        """The address of each of a thread's registers."""
        major, minor = self.oriented(*self.layout.origin()[::-1])
        for place in self.layout.places(rows):
            down, across = self.oriented(*place[::-1])
            yield buffer + self.offset(major + down % 8, minor + across) + down // 8 * (8 * self.swizzle)

    def matrices(self, buffer: Int, right_lines: int) -> Iterator[Int]:
        """Each lane names one row of one of four 8 by 8 matrices: two along operand A, then the next two."""
        layout, thread = self.layout, ptx.thread_in_warpgroup()
        left, right = thread // 32 * layout.warp_stride + thread // 8 % 2 * layout.second, thread % 32 // 16 * 8
        for tile, top in itertools.product(layout.tiles, range(0, right_lines, 16)):
            major, down, minor = (right, top, left + tile) if self.a_is_minor else (left, tile, right + top)
            yield buffer + self.offset(major + thread % 8, minor) + down * self.swizzle


def read(layout: Layout, rows: int, boxes: Ref, first_row: Scalar) -> Fragment:
    """As float32, a fragment whose boxes lie one under another in `boxes [rows, elements]`, from `first_row` on."""
    elements, dtype = boxes.shape[1], boxes.dtype
    if interpreting():
        parts = [boxes[pl.ds(first_row + box * rows, rows)] for box in range(layout.columns // elements)]
        return jnp.concatenate(parts, axis=1).T.astype(jnp.float32)
    shape = FragmentBuffer(layout, rows, dtype.itemsize, elements * dtype.itemsize)

    def emit(buffer: Int, first_row: Int) -> Lowered:
        buffer += first_row * shape.swizzle
        if dtype.itemsize == 4:
            words = [ptx.ld_shared(address, 32) for address in shape.elements(buffer, rows)]
        else:
            addresses = shape.matrices(buffer, layout.right_lines(rows))
            words = [word for address in addresses for word in ptx.ldmatrix(address, shape.a_is_minor)]
        return layout.fragment([value for word in words for value in rounding.floats(Int(word), dtype)])

    return with_ints(emit, boxes, first_row, results=layout.shape(rows))
