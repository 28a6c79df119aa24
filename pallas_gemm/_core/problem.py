"""Products in the one form that backends see: static descriptions, and arrays."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._epilogue import Gating
from pallas_gemm._epilogue.program import IDENTITY, Program
from pallas_gemm._formats import Format, qarray

type OperandKind = Literal["array", "per_expert", "row", "column"]


class Arrays(NamedTuple):
    """A side array has three axes: batch or expert, row, and column. An axis of size 1 broadcasts.

    `x` and each `w` may be a `QArray`, whose leaves all have three axes.
    """

    x: Any  # [batch * m, planes, k]
    w: tuple[Any, ...]  # [experts, k, n] or [experts, n, k]; two of half the width for a (gate, up) pair.
    bias: tuple[Any, ...]  # Side arrays led by the expert: none, one, or a pair.
    operands: tuple[Any, ...]  # The epilogue's side arrays; None in the place of an index.
    groups: Any  # `Groups` of int32, or None. A weight gradient has the spans of its experts' rows here.
    fill: Any  # A side array laid out like the result, or None.
    rows: Any = None  # With `Problem.source_rows`, int32 `[m]`: the row of `x` for each row, clipped to its bounds.


@dataclasses.dataclass(frozen=True)
class Result:
    """One of several results of a product. Its programs all take the inputs that a product's one program would."""

    programs: tuple[Program, ...]  # Their values lie side by side, each with the product's columns.
    dtype: np.dtype
    is_summed: bool = False  # Each row is added up in float32 and in a fixed order, which leaves one column.
    format: Format | None = None  # The values are rounded to `dtype`, and then quantized to a `QArray`.


@dataclasses.dataclass(frozen=True)
class Output:
    """A `Result` with its shape. Each program takes the sums, and then the epilogue's operands."""

    programs: tuple[Program, ...]
    dtype: np.dtype
    batch: int
    m: int
    n: int  # The columns of all its programs, before any sum.
    is_transposed: bool
    plane_ends: tuple[int, ...]  # Each program's columns count as a plane.
    is_summed: bool = False
    format: Format | None = None

    @property
    def values(self) -> "Output":
        """The matrix that is stored: itself, or its quantized values."""
        return dataclasses.replace(self, dtype=self.format.values_dtype, format=None) if self.format else self

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        matrix = (self.n, self.m) if self.is_transposed else (self.m, self.n)
        return jax.ShapeDtypeStruct((self.batch, *matrix), self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What a product does with its arrays, apart from their shapes and types. The primitive has these too."""

    out_dtype: np.dtype
    precision: Any = None  # As lax.dot_general takes it; None unless an operand is float32.
    transpose_rhs: bool = False
    transpose_out: bool = False
    plane_splits: tuple[int, ...] = ()
    gating: Gating | None = None
    program: Program = IDENTITY
    operand_kinds: tuple[OperandKind, ...] = ()
    unfused: str | None = None  # Why the epilogue runs after this product and not in it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(Settings):
    """Without groups, batch entry `b` is multiplied by expert `b`, or by the only expert."""

    batch: int
    m: int
    n: int  # Before gating.
    k: int
    experts: int
    groups: int | None = None
    x_dtype: np.dtype  # As stored, like w_dtype.
    w_dtype: np.dtype
    x_format: Format | None = None  # Its blocks span one row.
    w_format: Format | None = None
    w_has_zeros: bool = False
    has_bias: bool = False
    # The rest, and quantized weights without `transpose_rhs`, reach only a backend's `run_extended`.
    source_rows: int | None = None  # The rows of an `x` that `Arrays.rows` picks from.
    results: tuple[Result, ...] = ()  # They replace `program`. There is then one plane, and no transpose.

    @property
    def out_n(self) -> int:
        return self.n // 2 if self.gating else self.n

    @property
    def sums_across_blocks(self) -> bool:
        """Whether the blocks of quantized weights run along N, as they do for `dx`."""
        return self.w_format is not None and not self.transpose_rhs

    @property
    def is_extended(self) -> bool:
        return bool(self.results) or self.source_rows is not None or self.sums_across_blocks

    @property
    def is_backward(self) -> bool:
        """Whether its epilogue is an MoE block's derivative, which is long and holds several fragments at once."""
        return any(result.is_summed for result in self.results)

    @property
    def rows_per_group(self) -> float:
        """Without groups, these are the rows of a batch entry."""
        return self.m / (self.groups or 1)

    @property
    def mean_rows(self) -> int:
        return max(math.ceil(self.rows_per_group), 1)

    @functools.cached_property
    def outputs(self) -> tuple[Output, ...]:
        def output(result: Result) -> Output:
            starts = [part * self.out_n for part in range(len(result.programs))]
            ends = tuple(start + end for start in starts for *_, end in self.planes)
            shape = self.batch, self.m, len(starts) * self.out_n
            return Output(
                result.programs, result.dtype, *shape, self.transpose_out, ends, result.is_summed, result.format
            )

        return tuple(map(output, self.results or [Result((self.program,), self.out_dtype)]))

    @property
    def out(self) -> jax.ShapeDtypeStruct:
        return self.outputs[0].type

    @functools.cached_property
    def planes(self) -> list[tuple[int, int, int]]:
        """The planes that have columns, each as (plane, first column, end) of the result."""
        bounds = itertools.pairwise((0, *self.plane_splits, self.out_n))
        return [(plane, start, end) for plane, (start, end) in enumerate(bounds) if start < end]

    @property
    def w_bits(self) -> int:
        return self.w_format.bits if self.w_format else 8 * self.w_dtype.itemsize

    @property
    def w_type(self) -> str:
        return (self.w_format or self.w_dtype).name

    def __str__(self) -> str:
        lead = f"E={self.experts} " if self.groups is not None else f"B={self.batch} " * (self.batch != 1)
        types = dict.fromkeys([(self.x_format or self.x_dtype).name, self.w_type])
        return f"{lead}M={self.m} N={self.n} K={self.k} {' x '.join(types)}{' with zeros' * self.w_has_zeros}"


class Slots(NamedTuple):
    """A product of an MoE block, as a batch with one row for each of a token's choices of an expert."""

    problem: Problem
    tokens: int
    x_rounding: Format | None  # The plain `x` is first rounded to what this format holds.
    adds: bool  # A token's rows are weighted and added. If not, they share their row of `x`.

    @classmethod
    def of(
        cls,
        w: Sequence[Any],
        transpose_rhs: bool,
        ids_shape: tuple[int, ...],
        x_rounding: Format | None = None,
        adds: bool = False,
        **fields: Any,
    ) -> Self:
        """`w` has one array or a (gate, up) pair, and the ids are `[..., top_k]`. `fields` complete the `Problem`."""
        k, n = w[0].shape[1:][:: -1 if transpose_rhs else 1]
        problem = Problem(
            batch=math.prod(ids_shape),
            m=1,
            n=n * len(w),
            k=k,
            experts=len(w[0]),
            w_dtype=qarray.values_of(w[0]).dtype,
            w_format=qarray.format_of(w[0]),
            w_has_zeros=getattr(w[0], "zeros", None) is not None,
            transpose_rhs=transpose_rhs,
            **fields,
        )
        return cls(problem, math.prod(ids_shape[:-1]), x_rounding, adds)

    @property
    def top_k(self) -> int:
        return self.problem.batch // self.tokens

    def __str__(self) -> str:
        rounded = dataclasses.replace(self.problem, batch=1, m=self.tokens, x_format=self.x_rounding)
        return f"{'adding slots' if self.adds else 'by slot'} E={self.problem.experts} top_k={self.top_k} {rounded}"


def gate_and_up(parts: Sequence[Any], gating: Gating | None) -> Sequence[Any]:
    """Splits the columns of a gated product's one array. A pair, or the array of any other product, stays as it is."""
    if gating is None or len(parts) != 1:
        return parts
    [array], half = parts, parts[0].shape[-1] // 2
    return (array[..., 0::2], array[..., 1::2]) if gating == "interleaved" else (array[..., :half], array[..., half:])


def indices(kind: OperandKind, m: int, n: int) -> jax.Array:
    """Returns what `pg.ROW` or `pg.COLUMN` stands for."""
    return jnp.arange(m, dtype=jnp.int32)[:, None] if kind == "row" else jnp.arange(n, dtype=jnp.int32)[None]


def filled(problem: Problem, arrays: Arrays) -> jax.Array:
    """The result if no row is in a group."""
    return jnp.broadcast_to(0 if arrays.fill is None else arrays.fill, problem.out.shape).astype(problem.out_dtype)
