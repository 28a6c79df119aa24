"""The gradient of the weights, in the one form that backends see."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._core.problem import Problem
from pallas_gemm._formats import FORMATS, Format

FACTOR_FORMAT = FORMATS["fp8_1x128"]
BLOCK_ROWS = FACTOR_FORMAT.k_unit


class Gathered(NamedTuple):
    """A factor whose row `i` is row `rows[i]` of `source`, clipped to its bounds."""

    source: Any
    rows: Any


def rows_of(factor: jax.Array | Gathered, rows: jax.Array) -> jax.Array:
    """They are clipped too."""
    if isinstance(factor, Gathered):
        factor, rows = factor.source, factor.rows.at[rows].get(mode="clip")
    return jnp.take(factor, rows, axis=0, mode="clip")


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
    is_dense: bool = False  # The experts take equal shares of the rows in turn.
    gathers: tuple[bool, bool] = (False, False)  # Which of the two factors are `Gathered`.
    recipe: str | None = None  # With "fp8", the factors are yet to be quantized. No backend sees that.
    format: Format | None = None  # The factors have been quantized, as `factor_blocks` describes.
    decoded_to: np.dtype | None = None  # For `explain`: the type in which a recipe's values meet, if it is not FP8.

    @property
    def blocks(self) -> int:
        """The most that the quantized factors can need, and one more of zeros."""
        return min((self.m + (BLOCK_ROWS - 1) * self.groups) // BLOCK_ROWS, self.m) + 1

    @property
    def quantized(self) -> Self:
        """What the recipe makes of it."""
        in_blocks = dataclasses.replace(self, m=self.blocks * BLOCK_ROWS, groups=self.experts, is_dense=False)
        in_blocks = dataclasses.replace(in_blocks, gathers=(False, False))
        dtype = FACTOR_FORMAT.values_dtype
        return dataclasses.replace(in_blocks, dtype=dtype, precision=None, recipe=None, format=FACTOR_FORMAT)

    def split(self, splits: int) -> Self:
        """What `row_splits` makes of it."""
        if splits == 1:
            return self
        experts, groups = self.experts + splits - 1, self.groups + splits - 1
        return dataclasses.replace(self, experts=experts, groups=groups, out_dtype=np.dtype(np.float32), is_dense=False)

    def decoded(self, dtype: np.dtype) -> Self:
        """The quantized problem for a kernel that takes plain factors. Its sums have to be scaled afterwards."""
        out_dtype = self.out_dtype if self.out_dtype.name == "bfloat16" else np.dtype(np.float32)
        return dataclasses.replace(self.quantized, dtype=dtype, out_dtype=out_dtype, format=None)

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
            x_dtype=self.dtype,
            w_dtype=self.dtype,
            out_dtype=self.out_dtype,
            x_format=self.format,
            w_format=self.format,
            transpose_rhs=self.format is not None,
        )

    def __str__(self) -> str:
        types = (self.format or self.dtype).name + f" in {self.recipe}" * bool(self.recipe)
        types += "" if self.decoded_to is None else f", multiplied as {self.decoded_to.name}"
        types += ", gathered" * any(self.gathers)
        return f"weight gradient E={self.experts} M={self.m} P={self.p} Q={self.q} {types}"
