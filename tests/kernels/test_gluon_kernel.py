"""The Gluon kernels' results. No interpreter runs them, so these need one of their GPUs."""

import unittest

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax

from pallas_gemm._backends import gluon
from pallas_gemm._core.device import current_device
from pallas_gemm.configs import GluonConfig
from tests import oracle
from tests.contract import test_dense
from tests.harness import BF16, F16, F32, ProductTest

HAS_ROLES = current_device().arch in ("sm_90", "gfx1250")
needs_gluon = unittest.skipIf(
    current_device().arch not in gluon.CHIPS or gluon.why_not_installed(), "needs the gluon extra and a GPU for it"
)
CONFIGS = {
    "small": GluonConfig(block_m=32, block_n=32, block_k=32, warp_m=16, warp_n=16, a_warps=1, b_warps=1, stages=2),
    "more_for_a": GluonConfig(warp_m=32, warp_k=64, a_warps=4, b_warps=2, consumer_warps=8),
    "more_for_b": GluonConfig(block_m=64, block_n=256, block_k=32, a_warps=1, b_warps=2, stages=5),
    "ping_pong": GluonConfig(block_k=32, warp_n=32, a_warps=0, b_warps=0, consumer_warps=8, stages=2),
}


@needs_gluon
class DenseTest(test_dense.Dense):
    __test__ = True
    backend = "gluon"

    def matmul(self, x, w, **options):
        if x.dtype != w.dtype or x.dtype == F32 or "epilogue" in options:
            self.skipTest("the Gluon kernel takes two 16-bit operands, and no epilogue")
        return super().matmul(x, w, **options)


@needs_gluon
class RingTest(ProductTest):
    backend = "gluon"

    @parameterized.product(name=[*CONFIGS], transpose_rhs=[False, True])
    def test_many_laps_on_every_multiprocessor(self, name, transpose_rhs):
        if CONFIGS[name].a_warps and not HAS_ROLES:
            self.skipTest("this GPU has no roles")
        dtype = F16 if transpose_rhs else BF16
        x, w, bias = self.random(1900, 1064, dtype=dtype), self.random(1064, 2312, dtype=dtype), self.random(2312)
        options = {"bias": bias, "transpose_rhs": transpose_rhs, "config": CONFIGS[name]}
        product = jax.jit(lambda x, w: self.matmul(x, w, **options))
        operands = jax.device_put((x, w.T if transpose_rhs else w))
        self.assert_close(product(*operands), oracle.dense(x, w) + oracle.wide(bias), dtype)
        self.assertLen({np.asarray(product(*operands)).tobytes() for _ in range(20)}, 1)

    def test_each_entry_has_its_own_bias_under_vmap(self):
        x, w, bias = self.random(3, 21, 40), self.random(3, 40, 72), self.random(3, 72, dtype=F32)
        result = jax.vmap(lambda x, w, bias: self.matmul(x, w, bias=bias))(x, w, bias)
        self.assert_close(result, oracle.dense(x, w) + oracle.wide(bias)[:, None])

    @pytest.mark.xdist_group("tens of gigabytes")
    def test_rows_past_2_to_the_32(self):
        m, last, w = 2**21 + 200, self.random(100, 2048), self.random(2048, 64)
        x = jax.jit(lambda last: lax.pad(last, BF16(0), [(m - 100, 0, 0), (0, 0, 0)]))(last)
        self.assert_close(self.matmul(x, w)[-100:], oracle.dense(last, w))
