"""Reads the scales of quantized weights from global memory into registers.

They do not pass through the ring, because TMA cannot stride rows such as gpt-oss's 90 bytes of scales.
Instead the producer brings a tile's scales into the L2 cache, and consumers load them a step ahead.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.scales import as_float, first_element
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._backends.operands import ALIGNMENT_BYTES
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core.types import Scalar
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.qarray import QArray

type Held = list[jax.Array]  # The bits of a thread's scales, or in the interpreter one matrix of all threads'.


def prefetch(w: QArray, expert: Scalar, column: Scalar, columns: int) -> None:
    """For the producer, at the start of a tile."""

    def emit(lowering: Lowering, ref: MemRef, expert: Lowered, column: Lowered) -> None:
        first = first_element(w, Int.of(expert), Int.of(column))
        end = first_element(w, Int.of(expert), Int.of(column) + (columns - 1)) + w.scales.shape[2]
        start, stop = (ptx.global_address(ref, element) & -ALIGNMENT_BYTES for element in (first, end))
        ptx.cp_async_bulk_prefetch(start, (stop - start).narrowed(), when=(start < stop) & Int(lowering.warp_leader))

    if not interpreting():
        native(emit, w.scales, expert, column)


def load(
    w: QArray,
    start: tuple[Scalar, Scalar, Scalar],
    shape: tuple[int, int],
    places: Sequence[Callable[[], tuple[Int, Int]]],
) -> Held:
    """The scales `[columns, along K]` from (expert, column, scale). `places` say which of them a thread holds.

    Past the end of K the weights are zeros, and take the row's last scale: a byte from beyond it might be NaN.
    """
    if interpreting():
        return [interpret_gather(w, start, shape)]

    def emit(_: Lowering, ref: MemRef, start: list[Lowered]) -> list[Lowered]:
        (expert, column, first), bits = map(Int.of, start), []
        for across, along in [place() for place in places]:
            index = (first + along).at_most(w.scales.shape[2] - 1)
            address = ptx.global_address(ref, first_element(w, expert, column + across) + index.widened())
            bits.append(ptx.ld_global_unsigned(address, 8 * w.scales.dtype.itemsize).as_scalar())
        return bits

    return native(emit, w.scales, [*map(jnp.int32, start)], results=[INT] * len(places))


def interpret_gather(w: QArray, start: tuple[Scalar, Scalar, Scalar], shape: tuple[int, int]) -> jax.Array:
    (expert, column, first), (_, rows, count) = start, w.scales.shape
    row = jnp.minimum((column + lax.iota(jnp.int32, shape[0])) // FORMATS[w.format].block_rows, rows - 1)
    return w.scales[expert][row[:, None], jnp.minimum(first + lax.iota(jnp.int32, shape[1]), count - 1)]


def branch_on_limit(
    w: QArray, held: Sequence[Held], limit: float, below: Callable[[], None], otherwise: Callable[[], None]
) -> None:
    """Takes the shortcut `below` if none of the warp's scales passes the limit."""
    if interpreting():
        otherwise()
        return

    def lanes_over(_: Lowering, held: list[list[Lowered]]) -> Lowered:
        over = [ptx.exceeds(as_float(w, Int.of(bits)), limit) for each in held for bits in each]
        return ptx.count_lanes(functools.reduce(Int.__or__, over)).as_scalar()

    lax.cond(native(lanes_over, held, results=INT) == 0, below, otherwise)
