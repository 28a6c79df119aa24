"""A product in the one form that backends see: its static description and its arrays."""

import dataclasses
import functools
import itertools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._epilogue import Gating
from pallas_gemm._epilogue.program import IDENTITY, Program
from pallas_gemm._formats import Format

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


@dataclasses.dataclass(frozen=True)
class Output:
    """An array that a kernel writes. Its program takes the sums, and then the epilogue's operands."""

    program: Program
    dtype: np.dtype
    batch: int
    m: int
    n: int
    is_transposed: bool
    plane_ends: tuple[int, ...]

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        matrix = (self.n, self.m) if self.is_transposed else (self.m, self.n)
        return jax.ShapeDtypeStruct((self.batch, *matrix), self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Without groups, batch entry `b` is multiplied by expert `b`, or by the only expert."""

    batch: int
    m: int
    n: int  # Before gating.
    k: int
    experts: int
    groups: int | None
    x_dtype: np.dtype  # As stored, like w_dtype.
    w_dtype: np.dtype
    x_format: Format | None = None  # Its blocks span one row.
    w_format: Format | None = None
    w_has_zeros: bool = False
    out_dtype: np.dtype
    precision: Any  # As lax.dot_general takes it; None unless an operand is float32.
    transpose_rhs: bool
    transpose_out: bool
    plane_splits: tuple[int, ...] = ()
    has_bias: bool = False
    gating: Gating | None = None
    program: Program = IDENTITY
    operand_kinds: tuple[OperandKind, ...] = ()
    unfused: str | None = None  # Why the epilogue runs after this product and not in it.

    @property
    def out_n(self) -> int:
        return self.n // 2 if self.gating else self.n

    @property
    def mean_rows(self) -> int:
        """Those of a group, or all of a batch entry's."""
        return max(-(-self.m // (self.groups or 1)), 1)

    @functools.cached_property
    def outputs(self) -> tuple[Output, ...]:
        ends = tuple(end for *_, end in self.planes)
        return (Output(self.program, self.out_dtype, self.batch, self.m, self.out_n, self.transpose_out, ends),)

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

    @property
    def top_k(self) -> int:
        return self.problem.batch // self.tokens

    def __str__(self) -> str:
        rounded = dataclasses.replace(self.problem, batch=1, m=self.tokens, x_format=self.x_rounding)
        return f"{'adding slots' if self.adds else 'by slot'} E={self.problem.experts} top_k={self.top_k} {rounded}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightGradient:
    """`result[e]` is the sum of `left[rows].T @ right[rows]` over the groups of expert `e`, and zero if it has none.

    `left` is `[m, p]` and `right` is `[m, q]`. Groups mean what they do in a product, and a row in no live group
    reaches nothing, even if it holds NaN.
    """

    m: int
    p: int
    q: int
    experts: int
    groups: int
    dtype: np.dtype  # Of both operands.
    out_dtype: np.dtype
    precision: Any

    @property
    def out(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.experts, self.p, self.q), self.out_dtype)

    @property
    def as_product(self) -> Problem:
        """The batched product with the same result, whose K is the rows of a mean expert."""
        return Problem(
            batch=self.experts,
            m=self.p,
            n=self.q,
            k=-(-self.m // self.experts),
            experts=self.experts,
            groups=None,
            x_dtype=self.dtype,
            w_dtype=self.dtype,
            out_dtype=self.out_dtype,
            precision=None,
            transpose_rhs=False,
            transpose_out=False,
        )

    def __str__(self) -> str:
        return f"weight gradient E={self.experts} M={self.m} P={self.p} Q={self.q} {self.dtype.name}"


def split_gate_and_up(array: Any, gating: Gating) -> tuple[Any, Any]:
    if gating == "interleaved":
        return array[..., 0::2], array[..., 1::2]
    half = array.shape[-1] // 2
    return array[..., :half], array[..., half:]


def filled(problem: Problem, arrays: Arrays) -> jax.Array:
    """The result if no row is in a group."""
    return jnp.broadcast_to(0 if arrays.fill is None else arrays.fill, problem.out.shape).astype(problem.out_dtype)
