"""The two products of low-rank adapters, for few rows, on the CUDA cores. They are all PTX, and have no twins.

A thread has eight columns of one row, and asks for many lines of its weights at once, so it waits for memory only once.
The first product's K is long. Its CTAs each store the sums of a share of K, and the second adds those as it reads them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import utils

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import launch, vectors
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Device, Problem, Ref, ceil_div

_OWN = 8
_SHRINKERS, _EXPANDERS = 256, 128  # The threads of each kernel's CTA.
_LINES_IN_FLIGHT = 16  # For each thread.
_MOST_SHARES = 16
_OVERLAP = DependentLaunch("release_at_start")

type _Floats = list[Register]


def why_not(shrink: Problem, expand: Problem) -> str | None:
    if any(size % _OWN for size in (shrink.n, expand.n, *expand.plane_splits)) or shrink.n > _SHRINKERS * _OWN:
        return f"the widths of both products must be multiples of {_OWN}, and the first at most {_SHRINKERS * _OWN}"
    return None


def shrink(
    problem: Problem, x: jax.Array, w: jax.Array, ids: jax.Array, scales: jax.Array, device: Device
) -> jax.Array:
    """`[rows, shares, N]` in float32. `scales` is `[adapters, N]`, where either axis may broadcast."""
    k, n, abreast = problem.k, problem.n, _SHRINKERS * _OWN // problem.n  # A CTA's threads lie across so many lines.
    own_lines = ceil_div(k, abreast * min(max(2 * device.cores // problem.batch, 1), _MOST_SHARES))
    batches = ceil_div(own_lines, _LINES_IN_FLIGHT)
    turns = ceil_div(own_lines, batches)
    shares = ceil_div(k, abreast * turns * batches)

    def emit(refs: Sequence[MemRef], out: MemRef, cta: Int, shared: Int) -> None:
        (of_x, of_w, of_ids, of_scales), row, thread = refs, cta // shares, ptx.thread_in_cta()
        adapter, line = _Adapter.of(problem, of_ids, len(ids), row), thread // (n // _OWN)
        columns = [thread + start for start in range(0, n, _SHRINKERS)]
        own_scales = adapter.number * (scales.shape[1] * (len(scales) > 1))
        factors = [
            vectors.load_one(of_scales, at.widened(), scales.dtype, adapter.exists & (column < n))
            for column in columns
            for at in [own_scales + column * (scales.shape[1] > 1)]
        ]

        def add_batch(batch: Int, sums: _Floats) -> _Floats:
            first = (cta % shares * batches + batch) * (abreast * turns) + line
            left = Int((line < abreast).choose((Int.of(k) - first).value, Int.of(0).value))
            in_x = row.widened() * k + first.widened()
            in_w = (adapter.number.widened() * k + first.widened()) * n + (thread % (n // _OWN) * _OWN).widened()
            steps = range(0, abreast * turns, abreast)
            terms = [vectors.load_one(of_x, in_x + step, problem.x_dtype, left >= step + 1) for step in steps]
            left = Int(adapter.exists.choose(left.value, Int.of(0).value))
            words = [vectors.load_words(of_w, in_w + step * n, _OWN, w.dtype, left >= step + 1) for step in steps]
            return _add_products(sums, terms, words, w.dtype)

        sums = _loop(batches, add_batch, _zeros())
        for at in range(0, _OWN, 4):
            ptx.st_shared_floats(shared + (thread * _OWN + at) * 4, sums[at : at + 4])
        ptx.bar_sync()
        for column, factor in zip(columns, factors, strict=True):
            total = ptx.add_floats([_shared_float(shared, column.at_most(n - 1), at * n) for at in range(abreast)])
            address = ptx.global_address(out, (cta * n + column).widened())
            ptx.st_global(address, ptx.float_instruction("mul.rn", total, factor), column < n)

    out = jax.ShapeDtypeStruct((problem.batch, shares, n), jnp.float32)
    return _launch("shrink", emit, (x, w, ids, scales), out, problem.batch * shares, _SHRINKERS * _OWN, _SHRINKERS)


def expand(problem: Problem, x: jax.Array, w: jax.Array, ids: jax.Array, base: jax.Array | None) -> jax.Array:
    """The result of `shrink` times each row's adapter, plus `base`."""
    (rows, shares, width), rank, n, across = x.shape, problem.k, problem.n, ceil_div(problem.n, _EXPANDERS * _OWN)
    turns = max(count for count in range(1, _LINES_IN_FLIGHT + 1) if rank % count == 0)

    def emit(refs: Sequence[MemRef], out: MemRef, cta: Int, shared: Int) -> None:
        (of_x, of_w, of_ids, of_base), row, thread = refs, cta // across, ptx.thread_in_cta()
        adapter = _Adapter.of(problem, of_ids, len(ids), row)
        # Threads past the end repeat the work of the last one.
        column, plane = ((cta % across * _EXPANDERS + thread) * _OWN).at_most(n - _OWN), Int.of(0)
        for split in problem.plane_splits:
            plane = Int((column < split).choose(plane.value, (plane + rank).value))

        def load_shares(term: Int) -> _Floats:
            first = (row * (shares * width) + term).widened()
            return [vectors.load_one(of_x, first + share * width, x.dtype, term < width) for share in range(shares)]

        def load_lines(first: Int) -> list[list[Int]]:
            in_w = (adapter.number.widened() * rank + first.widened()) * n + column.widened()
            return [vectors.load_words(of_w, in_w + turn * n, _OWN, w.dtype, adapter.exists) for turn in range(turns)]

        def add_lines(first: Int, words: list[list[Int]], sums: _Floats) -> _Floats:
            terms = [_shared_float(shared, plane + first, turn) for turn in range(turns)]
            return _add_products(sums, terms, words, w.dtype)

        def add_batch(batch: Int, sums: _Floats) -> _Floats:
            return add_lines(first := (batch + 1) * turns, load_lines(first), sums)

        element, terms = row.widened() * n + column.widened(), [thread + start for start in range(0, width, _EXPANDERS)]
        bases = [] if base is None else [vectors.load(of_base, element, _OWN, base.dtype)]
        in_shares, words = [*map(load_shares, terms)], load_lines(Int.of(0))
        for term, parts in zip(terms, in_shares, strict=True):
            ptx.st_shared(shared + term * 4, adapter.exists.choose(ptx.add_floats(parts), _zeros()[0]), term < width)
        ptx.bar_sync()
        sums = _loop(rank // turns - 1, add_batch, add_lines(Int.of(0), words, _zeros()))
        vectors.store(out, element, [*map(ptx.add_floats, zip(sums, *bases, strict=True))], problem.out_dtype)

    out = jax.ShapeDtypeStruct((rows, n), problem.out_dtype)
    return _launch("expand", emit, (x, w, ids, base), out, rows * across, width, _EXPANDERS)


class _Adapter(NamedTuple):
    number: Int
    exists: Int

    @classmethod
    def of(cls, problem: Problem, ids: MemRef, count: int, row: Int) -> "_Adapter":
        """Each id is for an equal run of rows."""
        number = Int(ptx.ld_global(ptx.global_address(ids, (row // (problem.batch // count)).widened()), 32))
        return cls(number, (number >= 0) & (number < problem.experts))


def _zeros() -> _Floats:
    return [Int.of(0).as_float()] * _OWN


def _shared_float(shared: Int, index: Int, offset: int) -> Register:
    return Int(ptx.ld_shared(shared + index * 4 + offset * 4, 32)).as_float()


def _add_products(sums: _Floats, terms: _Floats, lines: list[list[Int]], dtype: np.dtype) -> _Floats:
    for term, words in zip(terms, lines, strict=True):
        pairs = zip(vectors.widened(words, dtype), sums, strict=True)
        sums = [ptx.float_instruction("fma.rn", term, *pair) for pair in pairs]
    return sums


def _loop(count: int, body: Callable[[Int, _Floats], _Floats], sums: _Floats) -> _Floats:
    """Unrolled, all its loads would move to the top and spill."""
    if count <= 1:
        return body(Int.of(0), sums) if count else sums
    bound = ptx.opaque_copy(Int.of(count)).value
    return utils.fori(bound, sums)(lambda index, sums: body(ptx.opaque_copy(Int(index)), sums)).results


def _launch(
    name: str, emit: Callable[..., None], inputs: Any, out: Any, ctas: int, shared_floats: int, threads: int
) -> jax.Array:
    def lower(_: Lowering, refs: Sequence[MemRef], out: MemRef, cta: Lowered, shared: MemRef) -> None:
        emit(refs, out, Int.of(cta), Int.of(shared))

    def body(refs: Sequence[Ref], out: Ref, shared: Ref) -> None:
        _OVERLAP.start()
        native(lower, refs, out, lax.axis_index(launch.CLUSTER_AXIS), shared, writes=[out, shared])

    return launch.launch(
        body,
        inputs,
        out=out,
        scratch=lambda: shared_memory((shared_floats,), jnp.float32),
        clusters=ctas,
        cluster_size=1,
        threads=threads // 128,
        name=f"pallas_gemm_low_rank_{name}",
        simulated=False,
    )
