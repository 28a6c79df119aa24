"""The memory of a whole training step, in which XLA is free to keep more than the derivative asks for."""

import unittest

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests.absent_gpu import CAN_COMPILE, compile_for, process_for
from tests.harness import F32, shaped

TOKENS, TOP_K, H, WIDTH = 4096, 8, 1024, 256


def temporary_bytes(layers, backend):
    def loss(x, weights, ids, gates):
        for layer in weights:
            x = pg.moe(x, *layer, ids, gates, backend=backend)
        return (x.astype(F32) ** 2).sum()

    weights = [(shaped(16, H, 2 * WIDTH), shaped(16, WIDTH, H))] * layers
    choices = shaped(TOKENS, TOP_K, dtype=jnp.int32), shaped(TOKENS, TOP_K, dtype=F32)
    compiled = compile_for(90, jax.grad(loss, (0, 1, 3)), shaped(TOKENS, H), weights, *choices)
    return compiled.temporary_bytes


@pytest.mark.exhaustive(off_device=True)
@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class MachineCodeTest(parameterized.TestCase):
    @parameterized.parameters(None, "triton")
    def test_each_layer_adds_only_its_tokens_and_pre_activations(self, backend):
        two, four = (process_for(90).submit(temporary_bytes, layers, backend).result() for layers in (2, 4))
        self.assertLess((four - two) / 2, 1.1 * 2 * TOKENS * (H + TOP_K * 2 * WIDTH))
