"""Loads an epilogue's whole `[M, N]` operands ahead, by TMA, through a ring whose slots are fragments.

A warp of its own loads each tile's fragments along their rows, and each is read by the one warpgroup that finishes it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from pallas_gemm._backends.mosaic.ops import fragment_buffer, gather, sync, tma
from pallas_gemm._backends.mosaic.ops.fragments import Layout
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._backends.operands import ALIGNMENT_BYTES, FLOATS
from pallas_gemm._core import Arrays, Problem, Ref, Scalar, Tile, ceil_div, quotient

_FEWEST_SLOTS = 2
_MOST_SLOTS = 16  # The full barriers of two warpgroups must fit one of Mosaic's arrays.
# A multiprocessor's share of the memory's bandwidth moves about so many bytes while one load is on its way.
_IN_FLIGHT_BYTES = 32 * 1024


class OperandBuffers(NamedTuple):
    boxes: list[Ref]  # There is one for each operand.
    ring: Ring


@dataclasses.dataclass(frozen=True)
class WholeOperands:
    dtypes: tuple[tuple[int, np.dtype], ...]  # Each comes after its operand's position.
    rows: int
    columns: int
    across: int  # A CTA's tile is so many fragments wide.
    slots: int = 0

    @classmethod
    def of(cls, problem: Problem, arrays: Arrays, rows: int, columns: int, across: int) -> Self | None:
        """Those that TMA can load, if there are any. The epilogue reads all others straight from global memory."""

        def is_whole(kind: str, array: jax.Array) -> bool:
            if kind != "array" or array.dtype not in FLOATS or 1 in array.shape[1:]:
                return False
            return not any(end * array.dtype.itemsize % ALIGNMENT_BYTES for *_, end in problem.planes)

        pairs = enumerate(zip(problem.operand_kinds, arrays.operands, strict=True))
        dtypes = tuple((position, np.dtype(array.dtype)) for position, (kind, array) in pairs if is_whole(kind, array))
        return cls(dtypes, rows, columns, across) if dtypes else None

    @property
    def _stages(self) -> list[tma.Rows]:
        widths = [(min(self.columns, tma.ROW_BYTES // dtype.itemsize), dtype) for _, dtype in self.dtypes]
        return [tma.Rows(self.columns // width * self.rows, width, dtype) for width, dtype in widths]

    @property
    def _slot_bytes(self) -> int:
        return sum(stage.bytes for stage in self._stages)

    @property
    def bytes(self) -> int:
        return self.slots * self._slot_bytes

    def fitted(self, stages: int, may_take: bool, room_beside: Callable[[int], int]) -> tuple[int, Self | None]:
        """The mainloop's stages, and this with its slots if they fit. It `may_take` stages, and leaves three."""
        wanted = max(ceil_div(_IN_FLIGHT_BYTES, self._slot_bytes), _FEWEST_SLOTS)
        left = stages
        while may_take and left > 3 and room_beside(left) < wanted * self._slot_bytes:
            left -= 1
        slots = min(room_beside(left) // self._slot_bytes, 2 * wanted, _MOST_SLOTS)
        return (left, dataclasses.replace(self, slots=slots)) if slots >= _FEWEST_SLOTS else (stages, None)

    def scratch(self, warpgroups: int) -> OperandBuffers:
        writes = sync.arrivals_of(sum(stage.height // self.rows for stage in self._stages))
        ring = Ring.scratch(self.slots, writes=writes, readers=1, turns=warpgroups)
        return OperandBuffers([stage.scratch(self.slots) for stage in self._stages], ring)

    def count(self, tile: Tile) -> jax.Array:
        """A tile has so many fragments."""
        return ceil_div(tile.rows, self.rows) * self.across

    def load(
        self, refs: Arrays, buffers: OperandBuffers, tile: Tile, first: jax.Array, reader: Callable[[Scalar], Scalar]
    ) -> jax.Array:
        """Loads a tile from position `first`, and returns the next. `reader(number)` is a fragment's warpgroup."""
        ring = buffers.ring

        def load_fragment(number: jax.Array, slot: jax.Array) -> jax.Array:
            down, boxes = quotient(number, self.across), []
            row, column = tile.row + down * self.rows, tile.column + (number - down * self.across) * self.columns
            for (position, _), stage, target in zip(self.dtypes, self._stages, buffers.boxes, strict=True):
                source = refs.operands[position]
                lead = tile.batch if len(source) > 1 else 0
                for box in range(stage.height // self.rows):
                    start, top = (lead, row, column + box * stage.elements), slot * stage.height + box * self.rows
                    boxes.append(tma.Box(source, start, 1, self.rows, target, top))
            ring.wait_until_empty(slot, first + number)
            tma.load(boxes, ring.full, ring.full_index(slot, reader(number)))
            return ring.after(slot)

        for ref in refs.operands:  # Each fragment would wait for its rows of these, such as the routing weights.
            if ref is not None and ref.shape[0] == ref.shape[2] == 1 < ref.shape[1]:
                gather.prefetch(ref, tile.row)
        plain_loop(self.count(tile), load_fragment, ring.slot(first))
        return first + self.count(tile)

    def read(self, buffers: OperandBuffers, layout: Layout, warpgroup: Scalar, position: Scalar) -> dict[int, Fragment]:
        """Takes a fragment of each operand out of the ring."""
        ring, slot = buffers.ring, buffers.ring.slot(position)
        ring.wait_until_full(slot, warpgroup)
        fragments = {
            at: fragment_buffer.read(layout, self.rows, boxes, slot * stage.height)
            for (at, _), stage, boxes in zip(self.dtypes, self._stages, buffers.boxes, strict=True)
        }
        sync.fence_proxy_async()  # Without it the arrival does not wait for these loads, and TMA can overtake them.
        ring.release(slot)
        return fragments
