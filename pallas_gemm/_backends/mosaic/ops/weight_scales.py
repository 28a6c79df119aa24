"""Reads the scales and zero points of quantized weights from global memory into registers.

They do not pass through the ring, because TMA cannot stride rows such as gpt-oss's 90 bytes of scales.
Instead a tile's are brought into the L2 cache at its start, and consumers load them a step ahead.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Factors, decoder_for
from pallas_gemm._backends.mosaic.decode.scales import as_float, block_length, first_element
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._backends.operands import ALIGNMENT_BYTES
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar, ceil_div, quotient
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.codec import decode
from pallas_gemm._formats.qarray import QArray, format_of, with_leaves

# For each side array by name: the bits of a thread's entries, or in the interpreter one matrix of all threads'.
type Held[T] = dict[str, list[T]]


def sides_of(w: QArray | Ref) -> dict[str, Ref]:
    """Those that a decoder needs."""
    if not isinstance(w, QArray):
        return {}
    sides = {"scales": w.scales if FORMATS[w.format].block_k else None, "zeros": w.zeros}
    return {name: ref for name, ref in sides.items() if ref is not None}


def prefetch(w: QArray | Ref, expert: Scalar, column: Scalar, columns: int) -> None:
    def emit(side: Ref, lowering: Lowering, ref: MemRef, expert: Lowered, column: Lowered) -> None:
        assert isinstance(w, QArray)
        first = first_element(w, Int.of(expert), Int.of(column))
        end = first_element(w, Int.of(expert), Int.of(column) + (columns - 1)) + side.shape[2]
        start, stop = (ptx.global_address(ref, element) & -ALIGNMENT_BYTES for element in (first, end))
        ptx.cp_async_bulk_prefetch(start, (stop - start).narrowed(), when=(start < stop) & Int(lowering.warp_leader))

    for side in () if interpreting() else sides_of(w).values():
        native(functools.partial(emit, side), side, jnp.int32(expert), column)


def load(
    w: QArray | Ref,
    start: tuple[Scalar, Scalar, Scalar],
    shape: tuple[int, int],
    origin: Callable[[], tuple[Int, Int]],
    places: Sequence[tuple[int, int]],
    is_inside: bool,
) -> Held[jax.Array]:
    """What the weights `[columns, k]` from (expert, column, k) need.

    A thread holds the entries at `places`, each a (column, k) from its `origin`. With `is_inside`, no column lies
    past the last. Past the end of K, x is zeros and the weights take the row's last scale, since a byte from beyond
    it might be NaN.
    """
    if not isinstance(w, QArray):
        return {}
    length = block_length(format_of(w))
    start = jnp.int32(start[0]), start[1], quotient(start[2], length)
    if interpreting():
        counts = shape[0], ceil_div(shape[1], length)
        return {name: [interpret_gather(w, side, start, counts)] for name, side in sides_of(w).items()}

    def emit(side: Ref, _: Lowering, ref: MemRef, start: list[Lowered]) -> list[Lowered]:
        (expert, column, first), (own_column, own_k), bits = map(Int.of, start), origin(), []
        for across, k in places:
            index = (first + own_k // length + k // length).at_most(side.shape[2] - 1)
            # Lines that are a constant apart share one address, and so the instructions that make it.
            skipped = across if is_inside and FORMATS[w.format].block_rows == 1 else 0
            element = first_element(w, expert, column + own_column + (across - skipped)) + index.widened()
            address = ptx.global_address(ref, element) + skipped * side.shape[2] * side.dtype.itemsize
            bits.append(ptx.ld_global_unsigned(address, 8 * side.dtype.itemsize).as_scalar())
        return bits

    results = [INT] * len(places)
    return {
        name: native(functools.partial(emit, side), side, start, results=results) for name, side in sides_of(w).items()
    }


def interpret_gather(w: QArray, side: Ref, start: tuple[Scalar, Scalar, Scalar], shape: tuple[int, int]) -> jax.Array:
    """The entries `[columns, blocks]` of one of `w`'s side arrays, from (expert, column, block)."""
    (expert, column, first), (_, rows, count) = start, side.shape
    row = jnp.minimum((column + lax.iota(jnp.int32, shape[0])) // FORMATS[w.format].block_rows, rows - 1)
    return side[expert][row[:, None], jnp.minimum(first + lax.iota(jnp.int32, shape[1]), count - 1)]


def factors(w: QArray | Ref, decoder: Decoder, held: Held[Lowered] | Held[Int], place: int) -> Factors:
    """While a kernel is lowered: what `decoder` takes for one of the places."""
    bits = {name: Int.of(entries[place]) for name, entries in held.items()}
    scale = as_float(w, bits["scales"]) if isinstance(w, QArray) and "scales" in bits else None
    return decoder.factors(scale, bits.get("zeros"))


def decoded(
    w: QArray | Ref, values: jax.Array, held: Held[jax.Array], dtype: np.dtype, any_order: bool = False
) -> jax.Array:
    """For a twin: what the decoder makes of stored `values [columns, k]`."""
    if not isinstance(w, QArray):
        return values
    sides = {"scales": jnp.ones((len(values), 1))} | {name: matrix for name, [matrix] in held.items()}
    by_row = QArray.tree_unflatten(FORMATS[w.format].by_row.name, (values, None))
    return (
        decode(with_leaves(by_row, **sides), np.dtype(np.float32)) / decoder_for(w, dtype, any_order).remainder
    ).astype(dtype)


def with_quickest_decoder(
    w: QArray | Ref, dtype: np.dtype, held: Sequence[Held[jax.Array]], action: Callable[[Decoder], None]
) -> None:
    """In any order of k. A warp takes its decoder's shortcut if none of its scales passes the limit."""
    decoder = decoder_for(w, dtype, any_order=True)
    if decoder.shortcut is None or interpreting():
        action(decoder)
        return
    limit, quicker = decoder.shortcut

    def lanes_over(_: Lowering, held: list[Held[Lowered]]) -> Lowered:
        assert isinstance(w, QArray)
        over = [ptx.exceeds(as_float(w, Int.of(bits)), limit) for each in held for bits in each["scales"]]
        return ptx.count_lanes(functools.reduce(Int.__or__, over)).as_scalar()

    lax.cond(native(lanes_over, held, results=INT) == 0, lambda: action(quicker), lambda: action(decoder))
