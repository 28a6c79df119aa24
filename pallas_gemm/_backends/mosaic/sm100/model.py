"""Our rules for the interpreter: what the instructions do, by the sections of the PTX manual named here.

A tensor core is an engine that runs one warp's products and copies in order, behind it (9.7.16.6.2).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.mosaic.sm100.shapes import ATOM_COLUMNS, LANES, Products, Side

if TYPE_CHECKING:
    from pallas_gemm._compat.interpreter import Machine

_ALL = slice(None)


def _span(start: int, count: int) -> slice:
    return slice(start, start + count)


def arrive(first: int, count: int, after_products: bool, machine: Machine, barriers: Any, index: int) -> None:
    """mbarrier.arrive on other blocks (9.7.13.15), or tcgen05.commit with multicast (9.7.16.12.1).

    It reaches `count` blocks, from the last rank up to this one that is a multiple of `first`.
    """
    start = machine.rank - machine.rank % first
    for rank in range(start, start + count):
        machine.arrive(barriers, index, rank, after_products)


def copy_scales(products: Products, machine: Machine, memory: Any, fed_slot: int) -> None:
    """tcgen05.cp.32x128b.warpx4, in each block of the pair from its own shared memory (9.7.16.9)."""
    columns = products.atom_columns
    for rank in range(machine.rank, machine.rank + products.ctas):
        atoms = machine.read(memory.atoms, rank, _span(fed_slot * len(columns), len(columns)), _ALL, needs_fence=True)
        for column, atom in zip(columns, atoms, strict=True):
            lanes = np.tile(atom.reshape(32, ATOM_COLUMNS), (LANES // 32, 1))
            machine.write(memory.fed, rank, _ALL, _span(column, ATOM_COLUMNS), lanes)


def _numbers(stored: np.ndarray) -> np.ndarray:
    """Two e2m1 share a byte (9.7.16.10.4.6), and TensorFloat-32 ignores the last 13 bits."""
    if stored.dtype == np.uint8:
        stored = np.stack([stored & 15, stored >> 4], axis=-1).reshape(len(stored), -1).view(jnp.float4_e2m1fn)
    elif stored.dtype == np.float32:
        stored = (np.ascontiguousarray(stored).view(np.uint32) & 0xFFFFE000).view(np.float32)
    return stored.astype(np.float64)


def _operand(machine: Machine, ref: Any, rank: int, side: Side, slot: int) -> np.ndarray:
    return side.matrix(machine.read(ref, rank, _span(slot * side.rows, side.rows), _ALL, needs_fence=True))


def _scaled(products: Products, values: np.ndarray, words: np.ndarray, index: int) -> np.ndarray:
    """A slice takes its scales from the bytes of a word that its descriptor names (9.7.16.10.7)."""
    assert products.scaled is not None and products.scaled.scale_dtype is not None
    if not (words.reshape(LANES // 32, 32, -1) == words[:32]).all():
        raise RuntimeError("scales must be in every quarter of tensor memory")
    of_lines = np.ascontiguousarray(words[:32].T).reshape(-1, 1).view(np.uint8)[: len(values)]
    scales = of_lines[:, _span(products.first_scale(index)[1], products.scales_in_slice)]
    return values * scales.view(products.scaled.scale_dtype).astype(np.float64).repeat(products.scaled.block_k, axis=1)


def multiply(
    products: Products, machine: Machine, memory: Any, slot: int, fed_slot: int, column: int, width: int, adds: int
) -> None:
    """tcgen05.mma (9.7.16.10). In a pair, each block has its own left lines and sums, and half the right lines."""
    if width % ((16 if products.decodes else 8) * products.ctas) or not 0 < width <= 256:
        raise RuntimeError(f"no instruction is {width} wide (9.7.16.2.1)")
    ranks = range(machine.rank, machine.rank + products.ctas)
    rights = [_operand(machine, memory.right, rank, products.right, slot) for rank in ranks]
    for rank in ranks:
        if products.decodes:
            count = products.blocks * products.right.depth
            decoded = machine.read(memory.fed, rank, _ALL, _span(fed_slot * count, count))
            lefts = np.concatenate(np.hsplit(decoded, products.blocks))
        else:
            lefts = _operand(machine, memory.left, rank, products.left, slot)
        for block, piece, index in products.slices():
            depth = _span(index * products.slice_depth, products.slice_depth)
            lines = _span(piece * products.right.lines // products.pieces, width // products.ctas)
            with np.errstate(all="ignore"):
                left = _numbers(lefts[_span(block * LANES, LANES), depth])
                right = _numbers(np.concatenate([half[lines, depth] for half in rights]))
                if products.scaled:
                    word, _ = products.first_scale(index)
                    own = _span(products.left_scale_column(block, word), ATOM_COLUMNS)
                    shared = _span(products.right_scale_column(word, fed_slot), -(-width // 32))
                    left = _scaled(products, left, machine.read(memory.fed, rank, _ALL, own), index)
                    right = _scaled(products, right, machine.read(memory.fed, rank, _ALL, shared), index)
                place = memory.sums, rank, _ALL, _span(column + block * products.width + piece * width, width)
                earlier = machine.read(*place) if adds or index else 0
                machine.write(*place, (earlier + left @ right.T).astype(np.float32))
