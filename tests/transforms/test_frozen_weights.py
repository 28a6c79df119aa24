"""`dx` through quantized weights never dequantizes all of many experts at once."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._primitives import across_blocks
from tests.harness import BF16, F32, device_for, shaped
from tests.moe_oracle import assert_near
from tests.quantized_oracle import random_qarray


def dx(x, w, groups, dy, **options):
    product = functools.partial(pg.grouped_matmul, w=w, groups=groups, transpose_rhs=True, out_dtype=F32, **options)
    return jax.vjp(product, x)[1](dy)[0]


class FrozenWeightsTest(parameterized.TestCase):
    def test_xla_needs_room_for_one_expert(self):
        def temporary_bytes(experts):
            w = pg.QArray(*(shaped(experts, 512, width, dtype=jnp.uint8) for width in (256, 16)), "mxfp4")
            args = shaped(16, 512), w, shaped(experts, dtype=jnp.int32), shaped(16, 512, dtype=F32)
            compiled = jax.jit(functools.partial(dx, backend="xla")).lower(*args).compile()
            return compiled.memory_analysis().temp_size_in_bytes

        self.assertLess(temporary_bytes(128), 3 * 512 * 512 * 4)

    @parameterized.parameters("nvfp4", "int4_1x32+zeros")
    def test_a_kernel_gets_a_few_experts_in_each_turn(self, format):
        rng = np.random.default_rng(0)
        w, dy = random_qarray(rng, (5, 32, 64), format), rng.integers(-4, 5, (12, 32)).astype(F32)
        ids = np.int32([4, 0, -1, 3, 2, 4])
        groups = pg.Groups.from_sizes(np.full(6, 2, np.int32), ids)
        expected = np.einsum("mn,mnk->mk", dy, np.asarray(pg.dequantize(w, BF16), F32)[ids.repeat(2)])
        expected[4:6] = 0
        with (
            device_for("triton"),
            mock.patch.object(across_blocks, "_COPY_BYTES", 2 * 32 * 64 * 2),
            mock.patch.object(across_blocks, "decode", wraps=across_blocks.decode) as decode,
        ):
            actual = jax.jit(functools.partial(dx, backend="triton"))(np.zeros((12, 64), BF16), w, groups, dy)
        self.assertEqual({call.args[0].shape for call in decode.call_args_list}, {(2, 32, 64)})
        assert_near(actual, expected, 2.0**-8)
