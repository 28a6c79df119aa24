"""Sizes that only a real GPU can run in a test's time."""

import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax

import pallas_gemm as pg
from pallas_gemm.configs import HopperConfig, SkinnyConfig
from tests import oracle
from tests.contract import test_quantized
from tests.contract.test_quantized import numbers
from tests.harness import ON_HOPPER, ProductTest, on_every_backend

ONE_AT_A_TIME = pytest.mark.xdist_group("tens of gigabytes")


@jax.jit(static_argnums=(1, 2))
def _zeros_around(part, shape, start):
    return lax.dynamic_update_slice(jnp.zeros(shape, part.dtype), part, start)


@on_every_backend
@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class Large(ProductTest):
    backends = ("xla", "hopper", "triton")

    @parameterized.parameters(False, True)
    @ONE_AT_A_TIME
    def test_expert_offsets_past_2_to_the_32(self, transpose_rhs):
        x, last = self.random(40, 2048), self.random(2, 2048, 2048)
        w = _zeros_around(last.mT if transpose_rhs else last, (1026, 2048, 2048), (1024, 0, 0))
        groups = pg.Groups.from_sizes([10, 17, 13], [1025, 513, 1024])
        owner = oracle.row_experts(40, 2, sizes=[10, 17, 13], ids=[1, -1, 0])
        self.assert_close(
            self.grouped_matmul(x, w, groups, transpose_rhs=transpose_rhs), oracle.grouped(x, last, owner)
        )

    @parameterized.parameters(False, True)
    @ONE_AT_A_TIME
    def test_rows_past_2_to_the_32(self, transpose_out):
        m, width = 2**22 + 200, 1024
        last, w = self.random(100, width), self.random(2, width, width)
        x = _zeros_around(last, (m, width), (m - 100, 0))
        epilogue = pg.Epilogue(jnp.add, x)
        result = self.grouped_matmul(x, w, [m - 60, 60], epilogue=epilogue, transpose_out=transpose_out)
        tail = result[:, -100:].T if transpose_out else result[-100:]
        self.assert_close(tail, oracle.grouped(last, w, [0] * 40 + [1] * 60) + oracle.wide(last))


@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class LargeWeightsTest(test_quantized.QuantizedTest):
    @parameterized.parameters(
        (SkinnyConfig(), "bfloat16", "bfloat16"),
        (SkinnyConfig(method="dot", tile_n=2, tile_k=1024), "bfloat16", "bfloat16"),
        (SkinnyConfig(method="short", stages=1), "bfloat16", "bfloat16"),
        (HopperConfig(split_k=2), "bfloat16", "bfloat16"),
        (HopperConfig(swap=False), "bfloat16", "bfloat16"),
        (HopperConfig(), "fp8_1x128", "fp8_128x128"),
        (HopperConfig(), "bfloat16", "mxfp8"),
    )
    @ONE_AT_A_TIME
    def test_dense_weights_past_2_to_the_32(self, config, x_kind, w_kind):
        x, last = self.operand(x_kind, 4, 4096), self.operand(w_kind, 128, 4096)

        def at_the_end(leaf):
            leaf = leaf.view(np.uint8) if leaf.dtype == jnp.float8_e8m0fnu else leaf  # It has no zero.
            return _zeros_around(leaf, (len(leaf) * 8194, leaf.shape[1]), (len(leaf) * 8193, 0))

        result = self.matmul(x, jax.tree.map(at_the_end, last), transpose_rhs=True, config=config)
        self.assert_near(result[:, -128:], numbers(x) @ numbers(last).T)
