"""The gradient of the weights under `recipe="fp8"`, on each backend that has a kernel for it."""

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests import oracle
from tests.gradient_oracle import assert_sums, rounded, spread
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend, shaped


@on_every_backend
class Fp8Gradient(ProductTest):
    backends = ("xla", "hopper", "blackwell", "triton")

    def gradient(self, experts, x, dy, groups, dtype=F32):
        """`dtype` is that of the weights, and so of the cotangent and of the result."""
        matrix = x.shape[1], dy.shape[1]

        def function(x, dy, groups):
            def product(w):
                if groups is None:
                    return self.matmul(x, w[0], recipe="fp8")
                return self.grouped_matmul(x, w, groups, recipe="fp8")

            return jax.linear_transpose(product, shaped(experts, *matrix, dtype=dtype))(dy.astype(dtype))[0]

        self.assertEqual({entry.backend for entry in pg.explain(function, x, dy, groups)}, {self.backend})
        return np.asarray(jax.jit(function)(x, dy, groups))

    def spread(self, *shape, **options):
        return spread(self.rng, *shape, **options)

    def assert_sums(self, actual, x, dy, offsets, owner, experts):
        tolerance = 1e-5 if self.backend == "xla" else 3e-3
        assert_sums(actual, rounded(x, offsets), rounded(dy, offsets), owner, experts, tolerance)

    def test_blocks_restart_with_each_group_and_no_nan_leaks(self):
        routing = {"offsets": [3, 10, 10, 150, 155, 160, 288, 300, 310], "ids": [2, 1, 0, 4, 3, 2, 0, 1], "active": 7}
        groups = pg.Groups.from_offsets(*map(np.int32, routing.values()))
        x, dy, owner = self.spread(315, 21), self.spread(315, 38), oracle.row_experts(315, 4, **routing)
        x[owner < 0], dy[owner < 0], x[157, 4], dy[158, 9] = np.nan, np.inf, np.nan, np.inf
        result = self.gradient(4, x, dy, groups)
        self.assert_sums(result, x, dy, routing["offsets"], owner, 4)
        np.testing.assert_array_equal(result[1], 0)

    @parameterized.parameters((1, 1, F32), (200, 136, BF16), (13, 77, F16))
    @pytest.mark.exhaustive
    def test_sizes_and_types(self, k, n, dtype):
        sizes = np.int32([1, 0, 128, 17, 257, 0])
        x, dy = self.spread(410, k, dtype=dtype), self.spread(410, n, dtype=dtype)
        result = self.gradient(6, x, dy, pg.Groups.from_sizes(sizes), dtype)
        self.assertEqual(result.dtype, dtype)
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

    @pytest.mark.exhaustive
    def test_dense(self):
        x, dy = self.spread(150, 21), self.spread(150, 38)
        self.assert_sums(self.gradient(1, x, dy, None), x, dy, [0, 150], np.zeros(150, int), 1)

    @pytest.mark.exhaustive
    def test_dense_entries_with_weights_of_their_own(self):
        x, dy, owner = self.spread(300, 24), self.spread(300, 40), np.repeat([0, 1], 150)

        def gradient(x, dy):
            return jax.linear_transpose(lambda w: self.matmul(x, w, recipe="fp8"), shaped(2, 24, 40))(dy)[0]

        result = np.asarray(jax.jit(gradient)(x.reshape(2, 150, 24), dy.reshape(2, 150, 40)))
        self.assert_sums(result, x, dy, [0, 150, 300], owner, 2)
