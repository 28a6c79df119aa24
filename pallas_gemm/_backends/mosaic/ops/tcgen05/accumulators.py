"""Reads accumulators from TMEM into fragments, and scales and sums them there."""

import itertools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.fragments import Layout, registers
from pallas_gemm._backends.mosaic.ops.launch import interpreting, with_ints
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANE_STRIDE, own_lanes
from pallas_gemm._backends.mosaic.ptx import Int, tcgen05
from pallas_gemm._backends.mosaic.types import Fragment, Lowered
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar


def load(layout: Layout, rows: int, accumulators: Ref, column: Scalar) -> Fragment:
    """The fragment has left TMEM when this returns."""
    width = layout.right_lines(rows)
    if interpreting():
        values = accumulators[:, pl.ds(column, width)]
        return values if layout.swap_ab else values.T

    def emit(_: Lowering, accumulators: Ref, column: Lowered) -> Lowered:
        first = own_lanes(accumulators) + Int.of(column)
        return layout.fragment(tcgen05.ld([first + tile * LANE_STRIDE for tile in layout.tiles], width))

    return native(emit, accumulators, jnp.int32(column), results=layout.shape(rows))


def zeros(layout: Layout, rows: int) -> Fragment:
    if interpreting():
        return jnp.zeros((layout.columns, rows), jnp.float32)
    count = len(layout.places(rows))
    return with_ints(lambda: layout.fragment([ptx.constant(ir.F32Type.get(), 0.0)] * count), results=layout.shape(rows))


def row_scales(
    layout: Layout, rows: int, strips: Ref, strip: Scalar, first: Scalar, by_column: bool = False
) -> Fragment:
    """Gives each row of a fragment, or else each column, its float32 of `strips[strip, first:]`."""
    axis = 0 if by_column else 1
    if interpreting():
        return jnp.expand_dims(strips[strip, pl.ds(first, (layout.columns, rows)[axis])], 1 - axis)

    def emit(base: Int, first: Int) -> Lowered:
        own, of_registers = base + (first + layout.origin()[axis]) * 4, [at[axis] for at in layout.places(rows)]
        loaded = {row: Int(ptx.ld_shared(own + 4 * row, 32)).as_float() for row in sorted(set(of_registers))}
        return layout.fragment([loaded[row] for row in of_registers])

    return with_ints(emit, strips, strip * strips.shape[1] + first, results=layout.shape(rows))


def promote(layout: Layout, total: Fragment, partial: Fragment, scale: jax.Array, by_row: Fragment | None) -> Fragment:
    """Returns `total + partial * (scale * by_row)`, where `scale` is a scalar or a fragment."""
    if interpreting():
        return total + partial * (scale if by_row is None else by_row * scale)

    def emit(_: Lowering, total: Lowered, partial: Lowered, scale: Lowered, by_row: Lowered | None) -> Lowered:
        scales = registers(scale) if scale.shape else [Int.of(scale).value] * (2 * total.registers.size)
        if by_row is not None:  # LLVM merges the many equal products.
            scales = [*map(arith.mulf, scales, registers(by_row))]
        pairs = (itertools.batched(values, 2) for values in (registers(partial), scales, registers(total)))
        return layout.fragment([value for pair in map(tcgen05.fma_f32x2, *pairs) for value in pair])

    return native(emit, total, partial, scale, by_row, results=jax.ShapeDtypeStruct(total.shape, total.dtype))
