"""The fifth-generation tensor core and its memory, each operation with its twin for the interpreter."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int, ptx_sm100
from pallas_gemm._backends.mosaic.sm100 import model
from pallas_gemm._backends.mosaic.sm100.shapes import LANES, SLICE_BYTES, Products, Rings, Side
from pallas_gemm._compat.mosaic_lowering import modelled, native

_LANE = 2**16  # An address in tensor memory is a lane and a column.


class Memory(NamedTuple):
    """All that the tensor core reads and writes. Slots lie one after another."""

    left: Any
    right: Any
    atoms: Any  # Scales, on their way to tensor memory.
    sums: Any  # This and the next are in tensor memory.
    fed: Any  # Decoded weights, or scales.

    @classmethod
    def scratch(cls, products: Products, rings: Rings) -> "Memory":
        def in_tensor_memory(columns: int, dtype: Any) -> Any:
            if interpreting():
                return plgpu.SMEM((LANES, columns * 4 // jnp.dtype(dtype).itemsize), dtype)
            return plgpu.TMEM((LANES, columns), jnp.int32, collective=products.ctas > 1)

        sides = products.left, products.right
        left, right = (plgpu.SMEM((rings.stages * side.rows, side.row_elements), side.dtype) for side in sides)
        fed_dtype = products.right.dtype if products.decodes else jnp.int32
        return cls(
            left,
            right,
            plgpu.SMEM((rings.fed * len(products.atom_columns), LANES), jnp.int32) if products.scaled else None,
            in_tensor_memory(rings.accumulators * products.sum_columns, jnp.float32),
            in_tensor_memory(products.fed_columns(rings.fed), fed_dtype) if rings.fed else None,
        )


def layout(weights_on_left: bool, width: int) -> fragments.Layout:
    """Of what `read` gives. A warp reaches only its own 32 lanes, and loads them 16 at a time."""
    return fragments.Layout(32, 8, weights_on_left, tiles=(0, 16), columns=LANES if weights_on_left else width)


DEINTERLEAVED = fragments.Layout(16, 64, tiles=(0, 8), columns=LANES)


def _own_lanes(ref: Any) -> Int:
    return Int(ref.address) + ptx.steady_thread_in_warpgroup() // 32 * (32 * _LANE)


def read(sums: Any, column: Any, width: int, weights_on_left: bool) -> jax.Array:
    """A fragment of sums. It has left tensor memory when this returns."""
    if interpreting():
        values = sums[:, pl.ds(column, width)]
        return values if weights_on_left else values.T
    held = layout(weights_on_left, width)

    def emit(_: Any, sums: Any, column: Any) -> Any:
        first = _own_lanes(sums) + Int.of(column)
        return held.fragment(ptx_sm100.load_lanes([first + tile * _LANE for tile in held.tiles], width))

    return native(emit, sums, jnp.int32(column), results=held.shape(width))


def store_words(fed: Any, column: Int, words: Sequence[Int]) -> None:
    """Into each thread's own lane, while a kernel is lowered."""
    ptx_sm100.store_lanes(_own_lanes(fed) + column, words)


def _matrix(side: Side, base: Int, line: int, k: int) -> ptx_sm100.Matrix:
    row, byte = side.locate(line, k)
    between_boxes = 0 if side.k_major else side.box_rows * side.swizzle
    return ptx_sm100.Matrix(base, row * side.swizzle + byte, side.swizzle, 8 * side.swizzle, between_boxes)


def multiply(products: Products, memory: Memory, slot: Any, fed_slot: Any, column: Any, width: Any, adds: Any) -> None:
    """Starts a stage's products, each `width` wide, into the sums from `column` on. Unless `adds`, it sets them."""
    scalars = [jnp.int32(value) for value in (slot, fed_slot, column, width, adds)]
    if interpreting():
        if products.scaled:
            modelled(functools.partial(model.copy_scales, products), memory, scalars[1])
        modelled(functools.partial(model.multiply, products), memory, *scalars)
    else:
        native(functools.partial(_emit_products, products), memory, *scalars, writes=[memory.sums, memory.fed])


def _emit_products(products: Products, _: Any, memory: Memory, *scalars: Any) -> None:
    slot, fed_slot, column, width, adds = map(Int.of, scalars)
    left = Int.of(memory.left) + slot * products.left.bytes
    right = Int.of(memory.right) + slot * products.right.bytes
    fed = Int(memory.fed.address) if memory.fed is not None else column
    decoded = fed + fed_slot * (products.blocks * products.decoded_columns)
    if products.scaled:
        columns, atom_bytes = products.atom_columns, 4 * LANES
        atoms = Int.of(memory.atoms) + fed_slot * (len(columns) * atom_bytes)
        sources = [ptx_sm100.Matrix(atoms, index * atom_bytes, None, 8 * 16) for index in range(len(columns))]
        ptx_sm100.copy_scales([((fed, at), source) for at, source in zip(columns, sources, strict=True)], products.ctas)

    @functools.cache
    def sums(block: int, piece: int) -> Int:
        return Int(memory.sums.address) + column + width * piece + block * products.width

    instructions = []
    for block, piece, index in products.slices():
        k, scales = index * products.slice_depth, []
        if products.scaled:
            word, _ = products.first_scale(index)
            scales = [(fed, products.left_scale_column(block, word))]
            scales.append((fed + products.right_scale_column(word, fed_slot), 0))
        instructions.append(
            ptx_sm100.Product(
                sums(block, piece),
                (decoded, block * products.decoded_columns + index * SLICE_BYTES // 4)
                if products.decodes
                else _matrix(products.left, left, block * LANES, k),
                _matrix(products.right, right, piece * products.right.lines // products.pieces, k),
                products.descriptor(index),
                adds=index > 0,
                scales=scales,
            )
        )
    ptx_sm100.multiply(instructions, products.kind, products.ctas, width, adds)
