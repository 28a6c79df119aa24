"""Reads the scales of quantized weights from global memory into registers.

They do not pass through the ring, because TMA cannot stride rows such as gpt-oss's 90 bytes of scales.
Instead the producer brings a tile's scales into the L2 cache, and consumers load them a step ahead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxlib.mlir import ir

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.stages import Stages
from pallas_gemm._backends.operands import ALIGNMENT_BYTES
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.qarray import QArray


def first_element(w: QArray, expert: Int, column: Int) -> Int:
    """Where a column's scales start. Columns past the end take the last one's."""
    _, rows, count = w.scales.shape
    row = (column // FORMATS[w.format].block_rows).at_most(rows - 1)
    return (expert.widened() * rows + row.widened()) * count


def prefetch(w: QArray, expert: Any, column: Any, columns: int) -> None:
    """For the producer, at the start of a tile."""

    def emit(lowering: Any, ref: Any, expert: Any, column: Any) -> None:
        first = first_element(w, Int.of(expert), Int.of(column))
        end = first_element(w, Int.of(expert), Int.of(column) + (columns - 1)) + w.scales.shape[2]
        start, stop = (ptx.global_address(ref, element) & -ALIGNMENT_BYTES for element in (first, end))
        ptx.cp_async_bulk_prefetch(start, (stop - start).narrowed(), when=(start < stop) & Int(lowering.warp_leader))

    if not interpreting():
        native(emit, w.scales, expert, column)


def load(stages: Stages, step: Any, places: Callable[[], Sequence[tuple[Int, Int]]], count: int) -> list[list[Any]]:
    """For each of a consumer's blocks, the bits of `count` scales.

    `places()` gives a thread's (column within the block, scale within the step). Past the end of K the
    weights are zeros, and take the row's last scale: a byte from beyond it might be NaN.
    """
    format = stages.plan.problem.w_format
    if format is None or interpreting():
        return [[] for _ in range(stages.plan.blocks)]

    def of_block(w: QArray, column: Any) -> list[Any]:
        def emit(_: Any, ref: Any, *start: Any) -> list[Any]:
            expert, column, first = map(Int.of, start)
            bits = []
            for across, along in places():
                index = (first + along).at_most(w.scales.shape[2] - 1)
                address = ptx.global_address(ref, first_element(w, expert, column + across) + index.widened())
                bits.append(ptx.ld_global_unsigned(address, 8 * w.scales.dtype.itemsize).as_scalar())
            return bits

        first = jnp.int32(stages.along_k(step) * (stages.plan.depth // format.block_k))
        return native(emit, w.scales, stages.tile.expert, column, first, results=[INT] * count)

    return [of_block(*stages.weights(block * COLUMNS)) for block in range(stages.plan.blocks)]


def as_float(w: QArray, bits: Int) -> ir.Value:
    """The float32 of a scale of `w`."""
    return _FLOAT_OF_BITS[(FORMATS[w.format].scale_dtype or w.scales.dtype).name](bits)


def _e8m0(byte: Int) -> ir.Value:
    # A shift alone would make byte 0 zero, where it is 2^-127, and byte 255 infinity, where it is NaN.
    is_special = (byte < 1) | (byte >= 255)
    return Int(is_special.choose((byte * 2**23 + 2**22).value, (byte * 2**23).value)).as_float()


_FLOAT_OF_BITS: dict[str, Callable[[Int], ir.Value]] = {
    "float32": Int.as_float,
    "bfloat16": lambda bits: ptx.widen_bfloat16_pair(bits)[0],
    "float16": lambda bits: ptx.cvt_f16_pair(bits)[0],
    "float8_e4m3fn": lambda bits: ptx.cvt_f16_pair(ptx.cvt_float8_pair("e4m3", bits))[0],
    "float8_e8m0fnu": _e8m0,
}


def interpret_load(stages: Stages, block: int, step: Any) -> jax.Array:
    """The interpreter's twin of `load`: a block's scales for one step, `[64, scales in a step]`."""
    w, column = stages.weights(block * COLUMNS)
    each = stages.plan.depth // FORMATS[w.format].block_k
    return interpret_gather(w, (stages.tile.expert, column, stages.along_k(step) * each), (COLUMNS, each))


def interpret_gather(w: QArray, start: tuple[Any, Any, Any], shape: tuple[int, int]) -> jax.Array:
    """`[columns, scales]`, from (expert, column, scale)."""
    (expert, column, first), (_, rows, count) = start, w.scales.shape
    row = jnp.minimum((column + lax.iota(jnp.int32, shape[0])) // FORMATS[w.format].block_rows, rows - 1)
    return w.scales[expert][row[:, None], jnp.minimum(first + lax.iota(jnp.int32, shape[1]), count - 1)]
