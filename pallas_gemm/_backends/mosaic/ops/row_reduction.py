"""Adds up the rows of a fragment, or quantizes them. Both combine what all holders of a row's columns have."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import math

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments, rounding, sync
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ops.scratch import mbarriers, shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Barriers, Fragment, Lowered, MemRef, Register
from pallas_gemm._backends.operands import QUANTIZED_RESULT
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar
from pallas_gemm._formats import codec

_SLOTS = 2  # Whoever has passed a fragment's meeting knows that all have read the slot of the one before.


class _Operation(NamedTuple):
    instruction: str
    of_registers: Callable[[Register], Register]
    twin: Callable[[jax.Array], jax.Array]  # It reduces the first axis.


_SUM = _Operation("add.rn", lambda value: value, lambda values: values.sum(0))
_AMAX = _Operation(
    "max.NaN", math.absf, lambda values: jnp.where(jnp.isnan(values).any(0), jnp.nan, jnp.abs(values).max(0))
)


class Scratch(NamedTuple):
    partials: Ref  # [slots, warpgroups, rows, warps that share a row]
    meeting: Barriers | None  # It is there if the warpgroups reduce their fragments together.

    @staticmethod
    def shape(warpgroups: int, rows: int, swap_ab: bool) -> tuple[int, ...]:
        return _SLOTS, warpgroups, rows, 4 if swap_ab else 1

    @classmethod
    def of(cls, warpgroups: int, rows: int, swap_ab: bool, together: bool) -> "Scratch":
        partials = shared_memory(cls.shape(warpgroups, rows, swap_ab), jnp.float32)
        return cls(partials, mbarriers(1, warpgroups) if together else None)


@dataclasses.dataclass(frozen=True)
class RowReduction:
    """The order is fixed: a thread's columns, the lanes of a warp, the warps, and then the warpgroups.

    A reduction gives a fragment in which every element has its row's number. `position` counts the fragments.
    """

    layout: fragments.Layout
    scratch: Scratch
    warpgroup: Scalar

    def sums(self, fragment: Fragment, position: Scalar) -> Fragment:
        return self._reduced(_SUM, fragment, position)

    def quantized(self, fragment: Fragment, dtype: np.dtype, position: Scalar) -> tuple[Fragment, Fragment]:
        """Rounds to `dtype`. Returns the quotients, which still are float32, and their scales."""
        largest = QUANTIZED_RESULT.encoding.largest
        if interpreting():  # Without the barrier, XLA drops a cast that another undoes.
            fragment = lax.optimization_barrier(fragment.astype(dtype)).astype(jnp.float32)
            scales = codec.float_scale(self._reduced(_AMAX, fragment, position), QUANTIZED_RESULT, "exact")
            return jnp.clip(fragment / lax.optimization_barrier(scales), -largest, largest), scales

        def emit(_: Lowering, fragment: Lowered, amax: Lowered) -> tuple[Lowered, Lowered]:
            scales = {row: rounding.float_scale(each[0], largest) for row, each in self._by_row(amax).items()}
            quotients = {row: iter(rounding.divided(each, scales[row])) for row, each in self._by_row(fragment).items()}
            return self._of_rows(fragment, lambda row: next(quotients[row])), self._of_rows(
                fragment, scales.__getitem__
            )

        fragment = fragment.astype(dtype).astype(jnp.float32)
        results = (jax.ShapeDtypeStruct(fragment.shape, jnp.float32),) * 2
        return native(emit, fragment, self._reduced(_AMAX, fragment, position), results=results)

    def store(self, reduced: Fragment, out: Ref, start: Sequence[Scalar], row_axis: int, rows: Scalar) -> None:
        """Writes the numbers of the first `rows` rows along `row_axis` of `out`, from `start`."""
        if interpreting():

            @pl.loop(0, rows)
            def _(row: jax.Array) -> None:
                out[tuple(at + row * (axis == row_axis) for axis, at in enumerate(start))] = reduced[0, row]

            return
        strides = [int(np.prod(out.shape[axis + 1 :])) for axis in range(len(start))]

        def emit(_: Lowering, reduced: Lowered, out: MemRef, start: list[Lowered], rows: Lowered) -> None:
            column, own_row = self.layout.origin()
            terms = [Int.of(at).widened() * stride for at, stride in zip(start, strides, strict=True)]
            first = functools.reduce(Int.__add__, terms, own_row.widened() * strides[row_axis])
            for row, (value, *_others) in self._by_row(reduced).items():
                is_wanted = (column < 1) & (own_row + row < Int.of(rows))
                ptx.st_global(ptx.global_address(out, first + row * strides[row_axis]), value, is_wanted)
            # ptxas may make the last store a branch. If a tile ended there, no loop would keep its uniform registers.
            ptx.bar_warp_sync()

        native(emit, reduced, out, [*map(jnp.int32, start)], jnp.int32(rows), writes=[out])

    def _by_row(self, fragment: Lowered) -> dict[int, list[Register]]:
        rows: dict[int, list[Register]] = {}
        for value, (_, row) in zip(fragments.registers(fragment), self.layout.places(fragment.shape[1]), strict=True):
            rows.setdefault(row, []).append(value)
        return rows

    def _of_rows(self, like: Lowered, value: Callable[[int], Register]) -> Lowered:
        return self.layout.fragment([value(row) for _, row in self.layout.places(like.shape[1])])

    def _reduced(self, operation: _Operation, fragment: Fragment, position: Scalar) -> Fragment:
        (partials, meeting), slot = self.scratch, jnp.int32(position) & (_SLOTS - 1)
        members = [self.warpgroup] if meeting is None else list(range(partials.shape[1]))
        lines = [slot * partials.shape[1] + member for member in (self.warpgroup, *members)]
        if interpreting():
            partials[slot, self.warpgroup, : fragment.shape[1], 0] = operation.twin(fragment)
        else:
            native(functools.partial(self._emit_write, operation), fragment, partials, lines[0], writes=[partials])
        if meeting is None:
            sync.sync_warpgroup()
        else:
            plgpu.barrier_arrive(meeting.at[0])
            plgpu.barrier_wait(meeting.at[0])
        if interpreting():
            shares = jnp.stack([partials[slot, member, : fragment.shape[1], 0] for member in members])
            return jnp.broadcast_to(operation.twin(shares), fragment.shape)
        like = jax.ShapeDtypeStruct(fragment.shape, jnp.float32)
        return native(functools.partial(self._emit_read, operation), fragment, partials, lines[1:], results=like)

    def _own_address(self, partials: MemRef, line: Lowered) -> Int:
        """That of the first partial of this thread's first row."""
        *_, rows, warps = self.scratch.partials.shape
        return Int.of(partials) + (Int.of(line) * rows + self.layout.origin()[1]) * (4 * warps)

    def _emit_write(
        self, operation: _Operation, _: Lowering, fragment: Lowered, partials: MemRef, line: Lowered
    ) -> None:
        combine = functools.partial(ptx.float_instruction, operation.instruction)
        thread, warps = ptx.thread_in_warpgroup(), self.scratch.partials.shape[-1]
        distances = (4, 8, 16) if self.layout.swap_ab else (1, 2)  # Lanes so far apart hold the same rows.
        first = self._own_address(partials, line) + thread // 32 % warps * 4
        for row, values in self._by_row(fragment).items():
            value = functools.reduce(combine, map(operation.of_registers, values))
            for distance in distances:
                value = combine(value, ptx.shfl("bfly", value, distance))
            ptx.st_shared(first + row * 4 * warps, value, when=(thread & sum(distances)) < 1)

    def _emit_read(
        self, operation: _Operation, _: Lowering, like: Lowered, partials: MemRef, lines: list[Lowered]
    ) -> Lowered:
        warps, firsts = self.scratch.partials.shape[-1], [self._own_address(partials, line) for line in lines]

        def load(address: Int) -> list[Register]:
            return ptx.ld_shared_floats(address) if warps > 1 else [Int(ptx.ld_shared(address, 32)).as_float()]

        @functools.cache
        def of_row(row: int) -> Register:
            values = [value for first in firsts for value in load(first + row * 4 * warps)]
            return functools.reduce(functools.partial(ptx.float_instruction, operation.instruction), values)

        return self._of_rows(like, of_row)
