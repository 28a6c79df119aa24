"""The second product of low-rank adapters, for few rows. Its K is the rank, which is too short for a mainloop.

A thread has eight columns of one row, and multiplies them on the CUDA cores. It is all PTX, and has no twin.
"""

from typing import NamedTuple

import jax
from jax import lax

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import launch, vectors
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Problem, Ref, ceil_div

_OWN = 8
_LARGEST_RANK = 128  # The sum is unrolled.
_OVERLAP = DependentLaunch("release_at_start")


class Inputs[T](NamedTuple):
    x: T  # [rows, planes * rank]
    w: T  # [adapters, rank, N]
    ids: T  # Each is for an equal run of rows.
    base: T | None  # [rows, N]


def why_not(problem: Problem) -> str | None:
    if problem.k > _LARGEST_RANK or any(size % _OWN for size in (problem.k, problem.n, *problem.plane_splits)):
        return f"the rank and the widths must be multiples of {_OWN}, and the rank at most {_LARGEST_RANK}"
    return None


def run(problem: Problem, inputs: Inputs[jax.Array]) -> jax.Array:
    """Each row of `x` times its adapter, plus `base`. A row without an adapter reads neither `x` nor `w`."""
    rows, rank, n, across = problem.batch, problem.k, problem.n, ceil_div(problem.n, 128 * _OWN)

    def emit(_: Lowering, refs: Inputs[MemRef], out: MemRef, cta: Lowered) -> None:
        row, column = Int.of(cta) // across, (Int.of(cta) % across * 128 + ptx.thread_in_cta()) * _OWN
        adapter = Int(ptx.ld_global(ptx.global_address(refs.ids, (row // (rows // len(inputs.ids))).widened()), 32))
        # Threads past the end repeat the work of the last one.
        row, column, of_x = row.widened(), column.at_most(n - _OWN), Int.of(0)
        for split in problem.plane_splits:
            of_x = Int((column < split).choose(of_x.value, (of_x + rank).value))
        element, is_live = row * n + column.widened(), (adapter >= 0) & (adapter < problem.experts)
        of_x, of_w = row * inputs.x.shape[1] + of_x.widened(), adapter.widened() * (rank * n) + column.widened()
        base = []
        if refs.base is not None and inputs.base is not None:
            base.append(vectors.load(refs.base, element, _OWN, inputs.base.dtype))
        x = vectors.load(refs.x, of_x, rank, problem.x_dtype, is_live)
        w = [vectors.load(refs.w, of_w + k * n, _OWN, problem.w_dtype, is_live) for k in range(rank)]
        sums = [Int.of(0).as_float()] * _OWN
        for factor, line in zip(x, w, strict=True):
            sums = [ptx.float_instruction("fma.rn", factor, *pair) for pair in zip(line, sums, strict=True)]
        totals = [*map(ptx.add_floats, zip(sums, *base, strict=True))]
        vectors.store(out, element, totals, problem.out_dtype)

    def body(refs: Inputs[Ref], out: Ref, _: None) -> None:
        _OVERLAP.start()
        native(emit, refs, out, lax.axis_index(launch.CLUSTER_AXIS), writes=[out])

    return launch.launch(
        body,
        inputs,
        out=jax.ShapeDtypeStruct((rows, n), problem.out_dtype),
        scratch=lambda: None,
        clusters=rows * across,
        cluster_size=1,
        threads=1,
        name="pallas_gemm_low_rank",
        simulated=False,
    )
