"""The gradients of a grouped product, on each backend that has a kernel for the weights'."""

import functools

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core.device import current_device
from pallas_gemm.configs import GradientConfig
from tests import oracle
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend, shaped


@on_every_backend
class Gradient(ProductTest):
    backends = ("xla", "hopper", "blackwell", "triton")

    def on_backend(self, function, *args):
        self.assertEqual({entry.backend for entry in pg.explain(function, *args)}, {self.backend})
        return jax.jit(function)

    def require_own_gpu(self):
        if self.is_emulated or (device := current_device()).simulated or device.platform == "cpu":
            self.skipTest("it needs the backend's GPU")

    def weight_gradient(self, experts, x, dy, groups, transpose_rhs=False, config=None):
        """A function of the last three."""
        w = shaped(experts, *(x.shape[1], dy.shape[1])[:: -1 if transpose_rhs else 1], dtype=dy.dtype)

        def gradient(x, dy, groups):
            options = {"groups": groups, "transpose_rhs": transpose_rhs, "config": config}
            product = functools.partial(self.grouped_matmul, x, **options)
            return jax.linear_transpose(product, w)(dy)[0]

        return self.on_backend(gradient, x, dy, groups)

    def test_uneven_groups(self):
        self.check_uneven_groups(13, 77, F16, transpose_rhs=True)

    @parameterized.parameters((64, 128), (1, 1))
    @pytest.mark.exhaustive
    def test_whole_tile_and_one_element(self, k, n):
        self.check_uneven_groups(k, n, BF16, transpose_rhs=False)

    def check_uneven_groups(self, k, n, dtype, transpose_rhs):
        sizes = np.int32([1, 0, 64, 17, 129, 40])
        x, dy = self.random(260, k, dtype=dtype), self.random(260, n, dtype=dtype)
        result = self.weight_gradient(len(sizes), x, dy, sizes, transpose_rhs)(x, dy, sizes)
        expected = oracle.outer_sums(x, dy, oracle.row_experts(len(x), len(sizes), sizes=sizes), len(sizes))
        self.assert_close(result, expected.mT if transpose_rhs else expected, dtype)

    def test_repeated_ids_add_up_and_no_nan_leaks(self):
        routing = {"offsets": [3, 10, 10, 80, 85, 90, 154, 160, 170], "ids": [2, 1, 0, 4, 3, 2, 0, 1], "active": 7}
        groups = pg.Groups.from_offsets(*map(np.int32, routing.values()))
        x, dy, owner = self.random(175, 24), self.random(175, 40), oracle.row_experts(175, 4, **routing)
        x[owner < 0], dy[owner < 0], x[owner == 3] = np.nan, np.inf, np.nan
        result = self.weight_gradient(4, x, dy, groups)(x, dy, groups)
        self.assert_close(result, oracle.outer_sums(x, dy, owner, 4))
        np.testing.assert_array_equal(result[1], 0)

    @pytest.mark.exhaustive
    def test_split_rows_keep_a_nan_in_its_expert(self):
        sizes, x, dy = np.int32([130, 0, 520, 1, 100]), self.random(760, 24), self.random(760, 40)
        owner = oracle.row_experts(760, 5, sizes=sizes)
        x[owner < 0], x[129, 3], dy[400, 5] = np.nan, np.nan, np.nan
        result = self.weight_gradient(5, x, dy, sizes, config=GradientConfig(splits=6))(x, dy, sizes)
        self.assert_close(result, oracle.outer_sums(x, dy, owner, 5), BF16)
        np.testing.assert_array_equal(result[1], 0)

    @parameterized.parameters(2, 5)
    @pytest.mark.exhaustive
    def test_more_or_fewer_groups_than_experts(self, experts):
        x, dy, sizes = self.random(90, 16), self.random(90, 8), np.int32([20, 50, 11])
        groups = pg.Groups.from_sizes(sizes)
        expected = oracle.outer_sums(x, dy, oracle.row_experts(90, experts, sizes=sizes), experts)
        self.assert_close(self.weight_gradient(experts, x, dy, groups)(x, dy, groups), expected)

    @parameterized.parameters((3, 40, 200, 136, None), (7, 5, 72, 264, None), (3, 40, 24, 40, 3), (7, 5, 24, 40, 9))
    @pytest.mark.exhaustive
    def test_random_routings_some_of_them_bad(self, experts, count, k, n, splits):
        x, dy = self.random(400, k), self.random(400, n)
        groups = pg.Groups.from_offsets([0] * (count + 1), [0] * count, 0)
        gradient = self.weight_gradient(experts, x, dy, groups, config=splits and GradientConfig(splits=splits))
        for draw in range(4):
            offsets = np.sort(self.rng.integers(-20, 440, count + 1)) + self.rng.integers(-9, 9, count + 1) * (draw % 2)
            ids, active = self.rng.integers(-1, experts + 1, count), count - draw
            groups = pg.Groups(None, offsets.astype(np.int32), ids.astype(np.int32), np.int32(active))
            owner = oracle.row_experts(400, experts, offsets=offsets, ids=ids, active=active)
            self.assert_close(gradient(x, dy, groups), oracle.outer_sums(x, dy, owner, experts))

    @parameterized.parameters((5, 40, 8192, 1032, 2056), (40, 300, 4096, 4096, 264))
    @pytest.mark.exhaustive
    def test_factors_that_each_start_an_allocation_give_the_same_bits(self, experts, count, m, k, n):
        self.require_own_gpu()
        x, dy = self.random(m, k), self.random(m, n)
        offsets, ids = np.sort(self.rng.integers(0, m + 1, count + 1)), self.rng.integers(-1, experts, count)
        args = *jax.device_put((x, dy)), pg.Groups.from_offsets(offsets, ids)
        gradient, owner = self.weight_gradient(experts, *args), oracle.row_experts(m, experts, offsets=offsets, ids=ids)
        self.assert_close(gradient(*args), oracle.outer_sums(x, dy, owner, experts))
        np.testing.assert_array_equal(gradient(*args), gradient(*args))

    @pytest.mark.exhaustive
    @pytest.mark.xdist_group("tens of gigabytes")
    def test_result_past_2_to_the_32(self):
        self.require_own_gpu()
        x, dy, groups = self.random(40, 2048), self.random(40, 2048), pg.Groups.from_sizes([23, 17], [1025, 1024])
        last = self.weight_gradient(1026, x, dy, groups)(x, dy, groups)[-3:]
        self.assert_close(last, oracle.outer_sums(x, dy, np.repeat([2, 1], [23, 17]), 3))

    @pytest.mark.exhaustive
    def test_dense_with_shared_weights(self):
        x, dy = self.random(3, 50, 72), self.random(3, 50, 136)

        def gradient(x, dy):
            return jax.linear_transpose(functools.partial(self.matmul, x), shaped(72, 136))(dy)[0]

        expected = oracle.dense(x.reshape(150, -1).T, dy.reshape(150, -1))
        self.assert_close(self.on_backend(gradient, x, dy)(x, dy), expected)

    @pytest.mark.exhaustive
    def test_every_gradient_through_an_epilogue(self):
        sizes, (x, w, bias) = (
            np.int32([30, 0, 70]),
            (self.random(*shape) for shape in ((110, 32), (3, 32, 48), (3, 48))),
        )

        def total(x, w, bias):
            return self.grouped_matmul(x, w, sizes, bias=bias, epilogue=jax.nn.relu, out_dtype=F32).sum()

        gradient = self.on_backend(jax.grad(total, (0, 1, 2)), x, w, bias)
        owner = oracle.row_experts(110, 3, sizes=sizes)
        slopes = oracle.filled(oracle.grouped(x, w, owner) + oracle.wide(bias)[owner] > 0, owner, 0)
        of_bias = oracle.outer_sums(np.ones((110, 1)), slopes, owner, 3)[:, 0]
        expected = oracle.grouped(slopes, w.mT, owner), oracle.outer_sums(x, slopes, owner, 3), of_bias
        for pair in zip(gradient(x, w, bias), expected, strict=True):
            self.assert_close(*pair, BF16)
