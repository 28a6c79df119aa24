"""TMA loads into shared memory, in swizzled rows of 32 to 128 bytes, or in plain rows that are longer.

Pallas's own copies need row offsets in multiples of 8 there. These start at any row, and what lies outside
the array arrives as zeros.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import memref

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import sync
from pallas_gemm._backends.mosaic.ops.launch import RANK_AXIS, interpreting
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Barriers, Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar

ROW_BYTES = 128


class Rows(NamedTuple):
    """An operand's shared memory in one stage. A ring's buffer has those of all its slots, one after another."""

    height: int
    elements: int
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        return self.height * self.elements * self.dtype.itemsize

    def scratch(self, stages: int) -> Ref:
        return shared_memory((stages * self.height, self.elements), self.dtype)


class Box(NamedTuple):
    """`rows` rows of `source`, along `row_axis` from `start`, bound for `target[target_row:]`."""

    source: Ref
    start: tuple[Scalar, ...]
    row_axis: int
    rows: int
    target: Ref  # [rows, elements in a row]
    target_row: Scalar  # It is a multiple of 8, if swizzled.
    multicast: int = 1  # So many CTAs want this same box, and each loads a part for all of them.
    evict_first: bool = False  # From the L2 cache.
    rank_step: int = 1  # It leads from one of those CTAs to the next.
    view: mgpu.MemRefTransform | None = None  # Of `source`, on the device.
    heights: Sequence[int] = ()  # If there are any, the box has only `heights[height_index]` of its rows.
    height_index: Scalar = 0

    @property
    def row_bytes(self) -> int:
        return self.target.shape[-1] * self.target.dtype.itemsize

    @property
    def swizzle(self) -> int | None:
        return self.row_bytes if self.rows > 1 and self.row_bytes <= ROW_BYTES else None


def load(boxes: Sequence[Box], barriers: Barriers, index: Scalar) -> None:
    """Starts the loads, from one warp. `barriers[index]` completes when all have landed."""
    if interpreting():
        for box in boxes:
            copies = [functools.partial(_interpret, box, rows, barriers, index) for rows in box.heights or [box.rows]]
            lax.switch(box.height_index, copies)
        return

    def emit(lowering: Lowering, barriers: mgpu.BarrierRef, index: Lowered, places: list[dict[str, Any]]) -> None:
        barrier, leader = sync.barrier_address(barriers, index), lowering.warp_leader
        lowered = [box._replace(**place) for box, place in zip(boxes, places, strict=True)]
        sizes = [_for_height(own, Int.of) * box.row_bytes for box, own in zip(boxes, lowered, strict=True)]
        ptx.mbarrier_arrive_expect_tx(barrier, functools.reduce(Int.__add__, sizes), leader)
        for box, own in zip(boxes, lowered, strict=True):
            _emit(lowering, box, own, barrier)
        ptx.mbarrier_arrive(barrier, sync.ARRIVAL - 1, leader)

    places = [
        {"source": box.source, "start": [*map(jnp.int32, box.start)], "target": box.target}
        | {"target_row": jnp.int32(box.target_row), "height_index": jnp.int32(box.height_index)}
        for box in boxes
    ]
    native(emit, barriers, index, places, writes=[barriers, *(box.target for box in boxes)])


def _for_height(box: Box, value: Callable[[int], Int]) -> Int:
    """Selects, so that one loop serves all heights. A loop for each would take seconds to compile."""
    chosen, *taller = map(value, box.heights or [box.rows])
    for below, each in enumerate(taller):
        chosen = Int((Int.of(box.height_index) >= below + 1).choose(each.value, chosen.value))
    return chosen


def _emit(lowering: Lowering, box: Box, lowered: Box, barrier: Int) -> None:
    """`lowered` is `box` with MLIR's values in the place of traced ones."""
    rank = ptx.cluster_ctarank() if box.multicast > 1 else Int.of(0)
    place = rank // box.rank_step % box.multicast
    skipped = place * _for_height(lowered, lambda rows: Int.of(rows // box.multicast))
    # The first CTA loads a single row for all.
    loads = Int(lowering.warp_leader) & (place < 1) if box.rows < box.multicast else lowering.warp_leader

    def tensor_map(rows: int) -> Int:
        shape = [1] * (len(box.start) - 1) + [box.target.shape[-1]]
        shape[box.row_axis] = max(rows // box.multicast, 1)
        return Int(lowering.tensor_map(cast(MemRef, lowered.source), tuple(shape), box.view, box.swizzle))

    origin = [Int.of(at) + (skipped if axis == box.row_axis else 0) for axis, at in enumerate(lowered.start)]
    address = Int.of(lowered.target) + (Int.of(lowered.target_row) + skipped) * box.row_bytes
    ctas = ptx.cta_mask(rank - place * box.rank_step, box.multicast, box.rank_step) if box.multicast > 1 else None
    ptx.cp_async_bulk_tensor_load(
        address, _for_height(lowered, tensor_map).value, origin, barrier, ctas, loads, box.evict_first
    )


def _interpret(box: Box, rows: int, barriers: Barriers, index: Scalar) -> None:
    window: list[Scalar | pl.Slice] = list(box.start)
    window[box.row_axis] = pl.ds(box.start[box.row_axis], rows)
    window[-1] = pl.ds(box.start[-1], box.target.shape[-1])
    plgpu.copy_gmem_to_smem(
        box.source.at[tuple(window)],
        box.target.at[pl.ds(box.target_row, rows)],
        barriers.at[index],
        collective_axes=RANK_AXIS if box.multicast > 1 else None,
    )


def swizzled(row: Int, byte: Int, row_bytes: int = ROW_BYTES) -> Int:
    """Where TMA keeps a row's byte: its 16-byte units are permuted by the row's place among 8."""
    return row * row_bytes + (byte ^ (row % 8 // (ROW_BYTES // row_bytes) * 16))


@dataclasses.dataclass(frozen=True)
class SlidingRows(mgpu.MemRefTransform):
    """Views `[rows, columns]` so that `view[end]` is the `height` rows before row `end`.

    A box has a fixed height, but TMA drops what passes an axis's end. So a box that starts `count` rows from
    the end of `view[end]` stores exactly `count` rows.

    Loads need the view `onward`, where `view[start]` is the rows from `start` on: a load that passes an edge
    faults if the view's origin is not mapped. A box that starts above `view[start]` has zeros before its rows.
    """

    rows: int
    height: int
    columns: int
    onward: bool = False

    @property
    def offset(self) -> int:
        return 0 if self.onward else -self.height * self.columns

    def apply(self, ref: MemRef) -> MemRef:
        shape, strides = (self.rows + 1, self.height, self.columns), (self.columns, self.columns, 1)
        dynamic, source = ir.ShapedType.get_dynamic_stride_or_offset(), ir.MemRefType(ref.type)
        layout = ir.StridedLayoutAttr.get(dynamic, list(strides))
        view = ir.MemRefType.get(list(shape), source.element_type, layout, source.memory_space)
        offset = ptx.constant(ir.IndexType.get(), self.offset)
        return memref.reinterpret_cast(view, ref, [offset], [], [], [dynamic], list(shape), list(strides))


def short_box(
    source: Ref, row: Scalar, rows: Scalar, height: int, spare: Scalar
) -> tuple[tuple[Scalar, ...], SlidingRows]:
    """The start and the view of a box of `height` rows: zeros, and then `rows` rows of `source` from `row` on.

    The interpreter has no views. It finds a short box `spare` boxes before the end of `with_short_boxes`.
    """
    view = SlidingRows(source.shape[0], height, source.shape[1], onward=True)
    if interpreting():
        return (jnp.where(rows == height, row, source.shape[0] - spare * height),), view
    return (row, rows - height), view


def with_short_boxes(source: jax.Array, ends: jax.Array, rows: jax.Array, height: int) -> jax.Array:
    """Appends a box for each of `ends`, with zeros and then the `rows` rows before that end."""
    back = jnp.arange(height, 0, -1, dtype=jnp.int32)[None]
    boxes = jnp.where((back <= rows[:, None])[..., None], source[ends[:, None] - back], jnp.zeros((), source.dtype))
    return jnp.concatenate([source, boxes.reshape(-1, source.shape[1])])
