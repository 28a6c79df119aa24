"""What each kind of output needs of a persistent kernel: its arrays, its shared memory, and its store."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_gemm._backends.mosaic.epilogue.stores import ProgramStore, QuantizedStore, Store, SummedStore
from pallas_gemm._backends.mosaic.ops import row_reduction
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS, Layout
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._core import Output, Problem, Ref, Scalar, ceil_div, round_up
from pallas_gemm._formats.qarray import QArray, values_of

_ALIGNMENT = 1024  # Each buffer has it.


def _rings(problem: Problem) -> list[list[int]]:
    """The outputs that share buffers, by their numbers. They have one type, and all go by TMA or all by threads."""
    rings: dict[object, list[int]] = {}
    for number, output in enumerate(problem.outputs):
        may_lack_tma = len(output.programs) > 1 and problem.out_n % COLUMNS != 0
        key = number if output.is_summed or output.format else (output.dtype, may_lack_tma)
        rings.setdefault(key, []).append(number)
    return list(rings.values())


def staged(problem: Problem) -> list[Output]:
    """A matrix for each ring of buffers in shared memory."""
    firsts = (problem.outputs[ring[0]] for ring in _rings(problem))
    return [output.values for output in firsts if not output.is_summed]


class Buffers(NamedTuple):
    """The shared memory of an output, or of several that are alike."""

    fragments: Ref | None  # [warpgroups, buffers, rows, columns]
    reduction: row_reduction.Scratch | None


@dataclasses.dataclass(frozen=True)
class Outputs:
    """A problem's outputs, which `warpgroups` write in fragments of `rows` by `columns`."""

    problem: Problem
    warpgroups: int
    rows: int
    columns: int
    swap_ab: bool

    @property
    def types(self) -> list[Any]:
        """A sum leaves the kernel as one term for each fragment's columns, so that no CTA waits for another."""

        def of(output: Output) -> Any:
            if output.is_summed:
                return jax.ShapeDtypeStruct((output.batch, ceil_div(output.n, self.columns), output.m), jnp.float32)
            if output.format is None:
                return output.type
            scales = jax.ShapeDtypeStruct(output.format.scales_shape(output.type.shape), jnp.float32)
            return QArray(output.values.type, scales, output.format.name)

        return list(map(of, self.problem.outputs))

    def finished(self, written: list[Any]) -> list[Any]:
        """The results, from the arrays of `types`."""
        pairs = zip(self.problem.outputs, written, strict=True)
        return [array.sum(1)[..., None].astype(each.dtype) if each.is_summed else array for each, array in pairs]

    @property
    def reduction_bytes(self) -> int:
        one = 4 * math.prod(row_reduction.Scratch.shape(self.warpgroups, self.rows, self.swap_ab))
        return round_up(one, _ALIGNMENT) * sum(each.is_summed or bool(each.format) for each in self.problem.outputs)

    def scratch(self, buffers: int) -> list[Buffers]:
        def of(output: Output) -> Buffers:
            fragment = (self.columns, self.rows) if output.is_transposed else (self.rows, self.columns)
            shape, reduction = (self.warpgroups, buffers, *fragment), None
            if output.is_summed or output.format:
                together = output.format is not None and self.columns < output.format.k_unit
                reduction = row_reduction.Scratch.of(self.warpgroups, self.rows, self.swap_ab, together)
            return Buffers(None if output.is_summed else shared_memory(shape, output.values.dtype), reduction)

        return [of(self.problem.outputs[ring[0]]) for ring in _rings(self.problem)]

    def stores(
        self,
        refs: list[Any],
        scratch: list[Buffers],
        layout: Layout,
        warpgroup: Scalar,
        staging: Callable[[Output, Ref, Ref], Store],
    ) -> list[Store]:
        """There is one for each program. `staging(output, its array, its buffers)` makes the store of a matrix."""

        def of(output: Output, ref: Any, buffers: Buffers) -> Store:
            matrix = None if buffers.fragments is None else staging(output.values, values_of(ref), buffers.fragments)
            if buffers.reduction is None:
                assert matrix is not None
                return matrix
            reduction = row_reduction.RowReduction(layout, buffers.reduction, warpgroup)
            if matrix is None:
                return SummedStore(output, layout, self.rows, reduction, ref)
            return QuantizedStore(output, layout, self.rows, reduction, ref.scales, matrix)

        stores: list[Store] = []
        for ring, buffers in zip(_rings(self.problem), scratch, strict=True):
            whole = [of(self.problem.outputs[number], refs[number], buffers) for number in ring]
            parts = [(store, part) for store in whole for part in range(len(store.output.programs))]
            stores += (
                whole if len(parts) == 1 else [ProgramStore(*each, at, len(parts)) for at, each in enumerate(parts)]
            )
        return stores
