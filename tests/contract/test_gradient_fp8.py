"""The gradient of the weights under `recipe="fp8"`, on each backend that has a kernel for it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core import grouping
from pallas_gemm._core.device import current_device
from pallas_gemm._primitives import bilinear
from pallas_gemm._primitives.weight_gradient import Factors, OuterSum
from tests import oracle
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend


def rounded(factor, offsets):
    """Each 128 rows of a group, in each column, keep what e4m3 holds of them when their largest becomes 448."""
    factor = np.array(factor, np.float32)
    for start, end in itertools.pairwise(offsets):
        for block in np.split(factor[start:end], range(128, end - start, 128)):
            largest = np.abs(block).max(axis=0, initial=0)
            scale = np.where(np.isfinite(largest), np.maximum(largest / 448, 2.0**-126), np.nan)
            block[:] = (block / scale).astype(jnp.float8_e4m3fn).astype(np.float32) * scale
    return factor


@on_every_backend
class Fp8Gradient(ProductTest):
    backends = ("xla", "hopper", "blackwell", "triton")

    def gradient(self, experts, x, dy, groups, out_dtype=F32):
        settings = {"device": current_device(), "backend": self.backend, "precision": None, "recipe": "fp8"}
        operation = OuterSum(**settings, out_dtype=np.dtype(out_dtype), experts=experts, kept=())

        def function(*factors):
            return bilinear._outer_sum(operation, Factors(*factors))

        args = x, dy, groups and grouping.as_int32(groups)
        self.assertEqual({entry.backend for entry in pg.explain(function, *args)}, {self.backend})
        return np.asarray(jax.jit(function)(*args))

    def spread(self, *shape, dtype=BF16, scale=1.0):
        """Rows and columns differ in size, so that a scale from the wrong block or column shows."""
        sizes = (np.exp2(self.rng.uniform(-2, 2, each)) for each in ((shape[0], 1), (1, shape[1])))
        return (self.random(*shape, dtype=F32, scale=scale) * next(sizes) * next(sizes)).astype(dtype)

    def assert_sums(self, actual, x, dy, offsets, owner, experts):
        """Rounding to FP8 in any other way would be off by a few percent. Tensor cores keep 11 bits or more."""
        x, dy = rounded(x, offsets), rounded(dy, offsets)
        expected, sizes = (
            oracle.outer_sums(f(x), f(dy), owner, experts) for f in (oracle.wide, lambda a: oracle.wide(a) ** 2)
        )
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        limit = (1e-5 if self.backend == "xla" else 3e-3) * np.sqrt(sizes) + jnp.finfo(actual.dtype).eps * abs(expected)
        np.testing.assert_array_equal(np.abs(oracle.wide(actual) - expected) > limit, False)

    def test_blocks_restart_with_each_group_and_no_nan_leaks(self):
        routing = {"offsets": [3, 10, 10, 150, 155, 160, 288, 300, 310], "ids": [2, 1, 0, 4, 3, 2, 0, 1], "active": 7}
        groups = pg.Groups.from_offsets(*map(np.int32, routing.values()))
        x, dy, owner = self.spread(315, 21), self.spread(315, 38), oracle.row_experts(315, 4, **routing)
        x[owner < 0], dy[owner < 0], x[157, 4], dy[158, 9] = np.nan, np.inf, np.nan, np.inf
        result = self.gradient(4, x, dy, groups)
        self.assert_sums(result, x, dy, routing["offsets"], owner, 4)
        np.testing.assert_array_equal(result[1], 0)

    @parameterized.parameters((1, 1, F32, F32), (200, 136, BF16, BF16), (13, 77, F16, F16))
    @pytest.mark.exhaustive
    def test_sizes_and_types(self, k, n, dtype, out_dtype):
        sizes = np.int32([1, 0, 128, 17, 257, 0])
        x, dy = self.spread(410, k, dtype=dtype), self.spread(410, n, dtype=dtype)
        result = self.gradient(6, x, dy, pg.Groups.from_sizes(sizes), out_dtype)
        self.assertEqual(result.dtype, out_dtype)
        self.assert_sums(result, x, dy, np.cumsum([0, *sizes]), oracle.row_experts(410, 6, sizes=sizes), 6)

    @pytest.mark.exhaustive
    def test_experts_of_very_different_sizes(self):
        x, dy, owner = self.spread(60, 16, scale=1e7), self.spread(60, 24, scale=1e-9), np.repeat([0, 1], 30)
        x[30:] *= 2.0**-60
        self.assert_sums(self.gradient(2, x, dy, pg.Groups.from_sizes([30, 30])), x, dy, [0, 30, 60], owner, 2)

    @pytest.mark.exhaustive
    def test_as_many_groups_as_rows(self):
        x, dy, ids = self.spread(9, 16), self.spread(9, 24), self.rng.integers(0, 2, 9)
        self.assert_sums(self.gradient(2, x, dy, pg.Groups.from_sizes([1] * 9, ids)), x, dy, range(10), ids, 2)

    def test_dense(self):
        x, dy = self.spread(150, 21), self.spread(150, 38)
        self.assert_sums(self.gradient(1, x, dy, None), x, dy, [0, 150], np.zeros(150, int), 1)
