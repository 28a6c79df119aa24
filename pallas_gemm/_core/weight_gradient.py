"""The gradient of the weights, in the one form that backends see."""

import dataclasses
from typing import Any

import jax
import numpy as np

from pallas_gemm._core.problem import Problem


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
            x_dtype=self.dtype,
            w_dtype=self.dtype,
            out_dtype=self.out_dtype,
        )

    def __str__(self) -> str:
        return f"weight gradient E={self.experts} M={self.m} P={self.p} Q={self.q} {self.dtype.name}"
