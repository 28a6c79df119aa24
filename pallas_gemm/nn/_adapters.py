"""The two products of many adapters, on rows as they come or sorted by adapter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_gemm as pg
from pallas_gemm._core import checks
from pallas_gemm._moe import routing
from pallas_gemm._moe.parts import map_over_parts
from pallas_gemm._primitives import array_types
from pallas_gemm.nn import _by_slot


class Factors(NamedTuple):
    a: jax.Array | pg.QArray
    b: jax.Array | pg.QArray
    scales: jax.Array  # A scalar, or an operand for `pg.per_expert`.
    splits: tuple[int, ...]
    transposed: bool
    dtype: Any

    def shrink(self, x: jax.Array, groups: pg.Groups) -> jax.Array:
        """The scale goes on the float32 sums of this narrow result, where it costs the least."""
        scaling = pg.Epilogue(jnp.multiply, pg.per_expert(self.scales) if self.scales.ndim else self.scales)
        return pg.grouped_matmul(x, self.a, groups, fill=None, epilogue=scaling, transpose_rhs=self.transposed)

    def expand(self, shrunk: jax.Array, groups: pg.Groups, **options: Any) -> jax.Array:
        planes = array_types.gathered(shrunk, -1).reshape(len(shrunk), len(self.splits) + 1, -1)
        return pg.grouped_matmul(
            planes, self.b, groups, plane_splits=self.splits, transpose_rhs=self.transposed, **options
        )


def unsorted(factors: Factors, x: jax.Array, ids: jax.Array, base: jax.Array | None) -> jax.Array:
    """Two launches: the rows of each id are a group where they lie, and the second product adds `base`."""
    rows, ids = x.reshape(-1, x.shape[-1]), ids.ravel()
    dtype, options = x.dtype, {}
    if base is not None:
        base, dtype = base.reshape(len(rows), -1), checks.common_dtype(x.dtype, base.dtype)
        options = {"epilogue": pg.Epilogue(_plus, base), "fill": base, "out_dtype": dtype}

    def grouped() -> jax.Array:
        offsets = np.arange(len(ids) + 1, dtype=np.int32) * (len(rows) // len(ids))
        # XLA would replace a constant vector of this kind with a launch that computes it, but leaves a matrix alone.
        groups = pg.Groups.from_offsets(lax.optimization_barrier(offsets[None]).ravel(), ids)
        return factors.expand(factors.shrink(rows, groups), groups, **options)

    if isinstance(factors.a, pg.QArray) or isinstance(factors.b, pg.QArray) or factors.transposed:
        result = grouped()
    else:
        scales = factors.scales.reshape(len(factors.scales) if factors.scales.ndim else 1, -1)
        inputs = _by_slot.Inputs(rows, factors.a, factors.b, ids, scales, base)
        result = _by_slot.by_slot_or(grouped, inputs, factors.splits, dtype)
    return result.reshape(*x.shape[:-1], -1)


def _plus(sums: jax.Array, base: jax.Array) -> jax.Array:
    return sums + base.astype(sums.dtype)


def sorted_by_adapter(factors: Factors, x: jax.Array, ids: jax.Array) -> jax.Array:
    def of_part(x: jax.Array, ids: jax.Array) -> jax.Array:
        routes = routing.route(ids, len(factors.a), use_kernel=True)
        shrunk = factors.shrink(routing.spread(x, routes, use_kernel=True), routes.groups)
        rows = factors.expand(shrunk, routes.groups, fill=None)
        return routing.weighted_sum(rows, jnp.ones_like(ids, jnp.float32), routes, x.dtype)

    return map_over_parts(of_part, x, jnp.broadcast_to(ids[(..., *[None] * (x.ndim - ids.ndim))], (*x.shape[:-1], 1)))
