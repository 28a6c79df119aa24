import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests import oracle
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend

INT_MAX = 2**31 - 1


@on_every_backend
class Grouped(ProductTest):
    backends = ("xla", "hopper")

    def check(self, x, w, groups, owner, **kwargs):
        expected = oracle.filled(oracle.grouped(x, w, owner), owner, kwargs.get("fill", 0))
        self.assert_close(self.grouped_matmul(x, w, groups, **kwargs), expected)

    @parameterized.parameters((BF16, False), (BF16, True), (F16, True), (F32, False), (F32, True))
    def test_boundaries_inside_a_tile(self, dtype, transpose_rhs):
        sizes = np.array([1, 0, 37, 3, 0, 18])
        x, w = self.random(59, 72, dtype=dtype), self.random(6, 72, 136, dtype=dtype)
        result = self.grouped_matmul(x, w.mT if transpose_rhs else w, sizes, transpose_rhs=transpose_rhs)
        self.assert_close(result, oracle.grouped(x, w, oracle.row_experts(59, 6, sizes=sizes)), dtype)

    @parameterized.parameters((13, 7, False), (67, 20, True))
    def test_sizes_that_are_not_multiples_of_8(self, n, k, transpose_rhs):
        sizes = [5, 11, 2]
        x, w = self.random(21, k), self.random(3, k, n)
        result = self.grouped_matmul(x, w.mT if transpose_rhs else w, sizes, transpose_rhs=transpose_rhs)
        self.assert_close(result, oracle.grouped(x, w, oracle.row_experts(21, 3, sizes=sizes)))

    def test_traced_values_never_recompile_and_bad_ones_stay_in_bounds(self):
        x, w, traces = self.random(50, 32), self.random(3, 32, 40), []

        @jax.jit
        def product(offsets, ids, active):
            traces.append(None)
            return self.grouped_matmul(x, w, pg.Groups.from_offsets(offsets, ids, active), fill=-3)

        for offsets, ids, active in [
            ([0, 10, 20, 30, 50], [0, 1, 2, 0], 4),
            ([7, 9, 9, 31, 44], [2, 2, 0, 1], 4),  # Starts above 0; ids unsorted and repeated.
            ([0, 5, 25, 26, 50], [1, -1, 3, 2], 4),  # Skipped groups.
            ([3, 20, 35, 0, -8], [1, 0, 77, -5], 2),  # Rubbish past the active count.
            ([0, 10, 20, 30, 50], [0, 1, 2, 0], 0),
            ([0, 10, 20, 30, 50], [0, 1, 2, 0], -4),
            ([0, 10, 20, 30, 45], [0, 1, 2, 0], 99),
            ([-20, 30, 10, 40, 35], [0, 1, 2, 0], 4),
            ([-INT_MAX, 20, INT_MAX, 5, 70], [0, 1, INT_MAX, -INT_MAX], 4),
            ([60, 70, 80, 90, 100], [0, 1, 2, 0], 4),
        ]:
            with self.subTest(f"{offsets} {ids} {active}"):
                owner = oracle.row_experts(50, 3, offsets=offsets, ids=ids, active=active)
                result = product(np.int32(offsets), np.int32(ids), np.int32(active))
                self.assert_close(result, oracle.filled(oracle.grouped(x, w, owner), owner, -3))
        self.assertLen(traces, 1)

    def test_bad_traced_sizes_stay_in_bounds(self):
        x, w = self.random(40, 32), self.random(4, 32, 24)
        product = jax.jit(lambda sizes: self.grouped_matmul(x, w, sizes))
        for sizes in [
            [10, -4, 9, 3],
            [-7, 12, 0, 5],
            [30, 30, 30, 30],
            [5, INT_MAX, INT_MAX, INT_MAX],
            [0] * 4,
        ]:
            with self.subTest(str(sizes)):
                expected = oracle.grouped(x, w, oracle.row_experts(40, 4, sizes=sizes))
                self.assert_close(product(np.int32(sizes)), expected)

    def test_many_groups(self):
        sizes, ids = self.rng.integers(0, 3, 70), self.rng.integers(-1, 5, 70)
        x, w = self.random(90, 16), self.random(4, 16, 8)
        self.check(x, w, pg.Groups.from_sizes(sizes, ids), oracle.row_experts(90, 4, sizes=sizes, ids=ids))

    def test_long_run_of_skipped_rows(self):
        sizes, ids = [2, 1500, 3], [0, -1, 1]
        x, w = self.random(2000, 16), self.random(2, 16, 64)
        self.check(x, w, pg.Groups.from_sizes(sizes, ids), oracle.row_experts(2000, 2, sizes=sizes, ids=ids), fill=2)

    @parameterized.parameters((0, 3, 8, 16), (9, 0, 8, 16), (9, 3, 0, 16), (9, 3, 8, 0))
    def test_empty_axes(self, m, experts, k, n):
        sizes = np.full(experts, m // 4)
        x, w = self.random(m, k), self.random(experts, k, n)
        self.check(x, w, sizes, oracle.row_experts(m, experts, sizes=sizes), fill=5)

    def test_rows_in_no_group_take_fill_and_not_old_memory(self):
        x, w, bias = self.random(48, 32), self.random(2, 32, 72), self.random(72)
        product = jax.jit(lambda x, sizes: self.grouped_matmul(x, w, sizes, bias=bias, epilogue=jnp.exp))
        self.assertTrue(np.isnan(product(np.full_like(x, np.nan), np.int32([24, 24]))).all())
        x[9:] = np.nan
        np.testing.assert_array_equal(product(x, np.int32([4, 5]))[9:], 0)

    @parameterized.parameters((False, BF16), (True, F32))
    def test_fill_array(self, transpose_out, fill_dtype):
        offsets, ids = [3, 20, 29, 38], [1, 9, 0]
        x, w, base = self.random(45, 32), self.random(2, 32, 72), self.random(45, 72, dtype=fill_dtype)
        owner = oracle.row_experts(45, 2, offsets=offsets, ids=ids)
        expected = oracle.filled(oracle.grouped(x, w, owner), owner, base)
        groups = pg.Groups.from_offsets(offsets, ids)
        result = self.grouped_matmul(x, w, groups, fill=base.T if transpose_out else base, transpose_out=transpose_out)
        self.assert_close(result, expected.T if transpose_out else expected, BF16)

    def test_no_fill(self):
        offsets, ids = [3, 20, 29, 38], [1, -1, 0]
        x, w = self.random(45, 32), self.random(2, 32, 72)
        owner = oracle.row_experts(45, 2, offsets=offsets, ids=ids)
        result = self.grouped_matmul(x, w, pg.Groups.from_offsets(offsets, ids), fill=None)
        self.assert_close(np.asarray(result)[owner >= 0], oracle.grouped(x, w, owner)[owner >= 0])

    def test_nan_reaches_no_unrelated_row(self):
        sizes = [9, 0, 14, 7]
        x, w = self.random(33, 40), self.random(4, 40, 24)
        x[8, 39], x[30:], w[1], w[3, 0, 0] = np.nan, np.inf, np.nan, np.nan
        with np.errstate(invalid="ignore"):
            self.check(x, w, sizes, oracle.row_experts(33, 4, sizes=sizes))

    @parameterized.parameters(
        ((64, 192), 200, False),
        ((64, 192), 200, True),
        ((13, 90), 104, False),
        ((13, 90), 101, True),
        ((0, 24, 24, 40), 40, False),
    )
    def test_plane_splits(self, splits, n, transpose_rhs):
        sizes, ids = [11, 4, 13], [1, -1, 0]
        x, w = self.random(30, len(splits) + 1, 16), self.random(2, 16, n)
        groups = pg.Groups.from_sizes(sizes, ids)
        result = self.grouped_matmul(
            x, w.mT if transpose_rhs else w, groups, plane_splits=splits, transpose_rhs=transpose_rhs
        )
        self.assert_close(result, oracle.grouped(x, w, oracle.row_experts(30, 2, sizes=sizes, ids=ids), splits))

    def test_wide_ids_do_not_wrap_into_range(self):
        x, w = self.random(16, 16), self.random(2, 16, 8)
        ids = np.array([2**32, 1], np.int64)
        with jax.enable_x64(True):
            groups = pg.Groups.from_sizes(jnp.array([8, 8], jnp.uint8), jnp.asarray(ids))
            self.check(x, w, groups, oracle.row_experts(16, 2, sizes=[8, 8], ids=ids))
        self.check(x, w, pg.Groups.from_sizes([8, 8], ids), oracle.row_experts(16, 2, sizes=[8, 8], ids=ids))
