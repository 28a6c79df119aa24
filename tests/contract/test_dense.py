import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from tests import oracle
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend


@on_every_backend
class Dense(ProductTest):
    @parameterized.product(dtype=[BF16, F16, F32], transpose_rhs=[False, True])
    def test_types_and_layouts(self, dtype, transpose_rhs):
        x, w = self.random(72, 136, dtype=dtype), self.random(136, 200, dtype=dtype)
        result = self.matmul(x, w.T if transpose_rhs else w, transpose_rhs=transpose_rhs)
        self.assert_close(result, oracle.dense(x, w), dtype)

    @parameterized.parameters((1, 1, 1, False), (7, 13, 5, True), (33, 67, 131, False), (19, 130, 68, True))
    def test_sizes_that_are_not_multiples_of_8(self, m, n, k, transpose_rhs):
        x, w = self.random(m, k), self.random(k, n)
        result = self.matmul(x, w.T if transpose_rhs else w, transpose_rhs=transpose_rhs)
        self.assert_close(result, oracle.dense(x, w))

    @parameterized.parameters(8, 72, 100)
    def test_partial_tile_in_n_leaves_the_next_row_alone(self, n):
        x, w = self.random(64, 64), self.random(64, n)
        self.assert_close(self.matmul(x, w), oracle.dense(x, w))

    @parameterized.parameters(False, True)
    def test_tail_of_k_is_counted(self, transpose_rhs):
        x, w = np.zeros((16, 72), BF16), self.random(72, 64)
        x[:, 64:] = self.random(16, 8)
        result = self.matmul(x, w.T if transpose_rhs else w, transpose_rhs=transpose_rhs)
        self.assert_close(result, oracle.dense(x[:, 64:], w[64:]))

    @parameterized.parameters(((0, 8), (8, 16)), ((4, 8), (8, 0)), ((4, 0), (0, 16)), ((0, 4, 8), (0, 8, 16)))
    def test_empty_axes(self, x_shape, w_shape):
        x, w, bias = self.random(*x_shape), self.random(*w_shape), self.random(w_shape[-1])
        self.assert_close(self.matmul(x, w, bias=bias), oracle.dense(x, w) + oracle.wide(bias))

    @parameterized.product(w_batch=[(), (2, 3)], transpose_out=[False, True])
    def test_batches(self, w_batch, transpose_out):
        x, w = self.random(2, 3, 21, 40), self.random(*w_batch, 40, 72)
        expected = oracle.dense(x, w)
        self.assert_close(self.matmul(x, w, transpose_out=transpose_out), expected.mT if transpose_out else expected)

    @parameterized.parameters((BF16, BF16, F32, F32), (F32, F32, F16, F16), (BF16, F32, None, F32))
    def test_result_type(self, x_dtype, w_dtype, out_dtype, expected_dtype):
        x, w = self.random(40, 64, dtype=x_dtype), self.random(64, 104, dtype=w_dtype)
        self.assert_close(self.matmul(x, w, out_dtype=out_dtype), oracle.dense(x, w), expected_dtype)

    def test_sums_are_float32(self):
        x, w = np.ones((8, 520), BF16), np.ones((520, 8), BF16)
        w[0] = 4096
        np.testing.assert_array_equal(self.matmul(x, w, out_dtype=F32), np.full((8, 8), 4096 + 519))

    def test_same_bits_on_every_run(self):
        x, w = self.random(48, 200), self.random(200, 136)
        product = jax.jit(lambda x, w: self.matmul(x, w, out_dtype=F32))
        np.testing.assert_array_equal(product(x, w), product(x, w))

    def test_inside_scan(self):
        x, layers = self.random(16, 32), self.random(2, 32, 32)
        _, results = jax.lax.scan(lambda x, w: (x, self.matmul(x, w)), jnp.asarray(x), layers)
        self.assert_close(results, oracle.dense(x, layers))

    def test_with_64_bit_mode(self):
        x, w = self.random(16, 32), self.random(32, 24)
        with jax.enable_x64(True):
            self.assert_close(self.matmul(x, w, epilogue=lambda acc: acc * 0.5), oracle.dense(x, w) / 2, BF16)
