import unittest

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from flax import nnx

from pallas_gemm import nn
from tests.absent_gpu import CAN_COMPILE, compile_for_h100
from tests.harness import BF16, shaped


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class MachineCodeTest(parameterized.TestCase):
    def test_adapters_at_decode_add_two_launches_and_nothing_else(self):
        def build():
            options = {"param_dtype": BF16, "rngs": nnx.Rngs(0)}
            base = nn.Linear(4096, 6144, use_bias=False, **options)
            return nn.MultiLoRA(4096, 16, (4096, 1024, 1024), 16, base_module=base, scale=[2.0] * 16, **options)

        arguments = jax.eval_shape(build), shaped(32, 4096), shaped(32, dtype=jnp.int32)
        compiled = compile_for_h100(nn.MultiLoRA.__call__, *arguments)
        self.assertEqual((compiled.launches, compiled.spilled_bytes), (["custom-call"] * 3, 0))
