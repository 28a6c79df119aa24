"""`recipe="fp8"`, against products of factors that NumPy has rounded in the blocks that the manual names."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests.harness import BF16, F32, shaped
from tests.moe_oracle import assert_near

OFFSETS = np.int32([3, 150, 150, 170])
M, K, N = 175, 200, 140


def rounded(matrix, rows, columns):
    matrix = np.array(matrix, F32)
    for top, left in itertools.product(range(0, len(matrix), rows), range(0, matrix.shape[1], columns)):
        block = matrix[top : top + rows, left : left + columns]
        scale = np.abs(block).max() / F32(448)
        block[:] = (block / scale).astype(jnp.float8_e4m3fn).astype(F32) * scale
    return matrix.astype(float)


def three_products(x, w, dy):
    square = rounded(w, 128, 128)
    return rounded(x, 1, 128) @ square, rounded(dy, 1, 128) @ square.T, rounded(x, 128, 1).T @ rounded(dy, 128, 1)


def uneven(*shape, seed):
    """Magnitudes vary, so that a block of another shape rounds to other numbers."""
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) * np.exp2(rng.uniform(-3, 3, shape))).astype(F32)


def pulled_back(product, x, w, dy):
    result, pull_back = jax.vjp(product, x, w)
    return result, *pull_back(dy)


class RecipeTest(parameterized.TestCase):
    def test_dense(self):
        x, w, dy = uneven(M, K, seed=0), uneven(K, N, seed=1), uneven(M, N, seed=2)

        def product(x, w):
            return pg.matmul(x.reshape(5, -1, K), w.T, transpose_rhs=True, recipe="fp8", backend="xla").reshape(M, N)

        assert_near(jax.jit(functools.partial(pulled_back, product))(x, w, dy), three_products(x, w, dy))

    def test_grouped(self):
        x, w, dy = uneven(M, K, seed=0), uneven(3, K, N, seed=1), uneven(M, N, seed=2)
        y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
        for expert, rows in ((0, slice(3, 150)), (2, slice(150, 170))):
            y[rows], dx[rows], dw[expert] = three_products(x[rows], w[expert], dy[rows])
        x[:3] = dy[170:] = w[1] = np.nan
        groups = pg.Groups.from_offsets(OFFSETS)
        product = functools.partial(pg.grouped_matmul, groups=groups, recipe="fp8", backend="xla")
        assert_near(jax.jit(functools.partial(pulled_back, product))(x, w, dy), (y, dx, dw))

    def test_a_bias_and_its_gradient_are_not_rounded(self):
        def total(bias):
            operands = jnp.ones((M, 8)), jnp.zeros((1, 8, N)), np.int32([M])
            return (pg.grouped_matmul(*operands, bias=bias, recipe="fp8") * dy).sum()

        dy, bias = uneven(M, N, seed=0), uneven(1, N, seed=1)
        assert_near(jax.jit(jax.value_and_grad(total))(bias), ((bias * dy).sum(), dy.sum(0, keepdims=True)))

    @parameterized.parameters((0, 4, 4), (4, 0, 4), (4, 4, 0))
    def test_empty_sizes(self, m, k, n):
        x, w, dy = np.ones((m, k), BF16), np.ones((k, n), BF16), np.ones((m, n), BF16)
        actual = jax.jit(functools.partial(pulled_back, functools.partial(pg.matmul, recipe="fp8")))(x, w, dy)
        self.assertEqual({each.dtype for each in actual}, {np.dtype(BF16)})
        assert_near(actual, (0 * dy, 0 * x, 0 * w))

    @parameterized.parameters(("sm_90", "hopper"), ("sm_100", "blackwell"))
    def test_the_product_and_dx_go_to_the_fp8_kernels(self, arch, backend):
        def total(x, w):
            return pg.grouped_matmul(x, w, np.int32([500, 12]), epilogue=pg.swiglu(), recipe="fp8").astype(F32).sum()

        with pg.testing.simulate(arch):
            entries = pg.explain(jax.grad(total), shaped(512, 256), shaped(2, 256, 512))
        self.assertEqual([entry.backend for entry in entries], [backend] * 2)
        self.assertTrue(all("fp8_1x128 x fp8_128x128" in entry.product for entry in entries), entries)

    def test_refusals(self):
        x = np.ones((4, 128), F32)
        with self.assertRaisesRegex(ValueError, "recipe: got 'mxfp8', expected None or 'fp8'"):
            pg.matmul(x, x.T, recipe="mxfp8")
        with self.assertRaisesRegex(TypeError, "w: got a QArray, expected a plain array"):
            pg.matmul(x, pg.quantize(x, "fp8_128x128"), transpose_rhs=True, recipe="fp8")
