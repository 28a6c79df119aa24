"""XLA folds a transpose into the dot beside it. A CPU must be able to run what comes of that."""

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests.harness import BF16, F32

PRODUCTS = {
    "rows": (lambda x, w: pg.matmul(x[0].T, w[0]), "km,kn->mn"),
    "out": (lambda x, w: pg.matmul(x[0], w[0], transpose_out=True), "mk,kn->nm"),
    "all": (lambda x, w: pg.matmul(x.mT, w.mT).mT, "bkm,bnk->bnm"),
    "one_group": (lambda x, w: pg.grouped_matmul(x[0].T, w[:1], [16], transpose_out=True), "km,kn->nm"),
    "inner_axis": (jax.vmap(lambda x, w: pg.matmul(x, w), (2, 1)), "mkb,kbn->bmn"),
}


class TransposesTest(parameterized.TestCase):
    @parameterized.parameters(*PRODUCTS)
    def test_bfloat16_results_and_gradients(self, name):
        product, subscripts = PRODUCTS[name]
        x, w, cotangent = np.random.default_rng(0).integers(-2, 3, (3, 16, 16, 16)).astype(F32)

        def plain(x, w):
            return jax.numpy.einsum(subscripts, *((x, w) if "b" in subscripts else (x[0], w[0])))

        def with_gradients(function, dtype):
            def run(x, w, cotangent):
                result, pull_back = jax.vjp(function, x, w)
                return result, *pull_back(cotangent if result.ndim == 3 else cotangent[0])

            return jax.jit(run)(*(each.astype(dtype) for each in (x, w, cotangent)))

        for actual, expected in zip(with_gradients(product, BF16), with_gradients(plain, F32), strict=True):
            np.testing.assert_array_equal(actual.astype(F32), expected)
