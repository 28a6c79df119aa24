"""`nn.MultiLoRA` for few ids, on a Hopper GPU or in the emulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from flax import nnx

import pallas_gemm as pg
from pallas_gemm import nn
from tests.harness import BF16, F16, F32, ON_GPU, ProductTest
from tests.moe_oracle import assert_near
from tests.oracle import wide


@pytest.mark.exhaustive
class AdaptersTest(ProductTest):
    backend = "hopper"
    is_emulated = not ON_GPU

    @parameterized.parameters(((5,), (), BF16), ((5,), (3,), F32), ((5,), (3, 48), None), ((5, 3), (3,), BF16))
    def test_two_launches(self, lead, scale_shape, base_dtype):
        inputs, widths, ids = 1032, (72, 8, 16), np.array([2, -1, 0, 2, 3], np.int32)
        x, base = self.random(*lead, inputs), self.random(*lead, 96, dtype=base_dtype or F32) * bool(base_dtype)
        a, b = self.random(3, inputs, 48, scale=inputs**-0.5), self.random(3, 16, 96, scale=0.25)
        scale, expected = self.rng.uniform(1, 2, scale_shape).astype(F32), wide(base)
        for row in (0, 2, 3):
            shrunk = np.split(wide(x[row]) @ wide(a[ids[row]]) * (scale[ids[row]] if scale.ndim else scale), 3, -1)
            parts = zip(shrunk, np.split(wide(b[ids[row]]), np.cumsum(widths)[:-1], -1), strict=True)
            expected[row] += np.concatenate([left @ right for left, right in parts], -1)
        a[1] = b[1] = x[1] = np.nan

        @jax.jit
        def serve(x, ids, a, b, scale, base):
            layer = nnx.eval_shape(lambda: nn.MultiLoRA(inputs, 16, widths, 3, rngs=nnx.Rngs(0)))
            layer.lora_a, layer.lora_b, layer.scale = nnx.LoRAParam(a), nnx.LoRAParam(b), nnx.data(scale)
            layer.base_module = base_dtype and (lambda _: base.astype(base_dtype))
            return layer(x, ids)

        arguments = x, ids, a, b, scale, jnp.asarray(base)
        self.assertEqual([entry.product[:7] for entry in pg.explain(serve, *arguments)], ["by slot"] * 2)
        result = self.by_kernels(2, serve, *arguments)
        self.assertEqual(result.dtype, base_dtype or BF16)
        assert_near(result, expected, 2.0**-7)
        np.testing.assert_array_equal(wide(result[[1, 4]]), expected[[1, 4]])

    @parameterized.parameters(
        (8, 64, (2056, 8), F16, 2),
        (24, 3, (16,), BF16, 2),
        (12, 64, (8, 8), BF16, 2),
        (88, 2001, (8, 16, 8), BF16, 2),  # A CTA has fewer threads than columns, and a thread two batches of lines.
        (12, 64, (8,), BF16, 0),
        (8, 64, (12, 20), BF16, 0),
    )
    def test_other_sizes(self, rank, inputs, widths, dtype, by_slot):
        x, ids = self.random(3, 2, inputs, dtype=dtype), np.int32([1, -(2**31), 0])
        options = {"param_dtype": dtype, "b_initializer": nnx.initializers.normal(0.25), "rngs": nnx.Rngs(0)}
        layer, serve = nn.MultiLoRA(inputs, rank, widths, 2, **options), jax.jit(nn.MultiLoRA.__call__)
        shrunk = np.split(wide(x) @ wide(layer.lora_a[...])[[1, 0, 0]], len(widths), -1)
        rights = np.split(wide(layer.lora_b[...])[[1, 0, 0]], np.cumsum(widths)[:-1], -1)
        expected = np.concatenate([*map(np.matmul, shrunk, rights)], -1) * (ids >= 0)[:, None, None]
        self.assertEqual(sum("by slot" in each.product for each in pg.explain(serve, layer, x, ids)), by_slot)
        assert_near(jax.device_get(serve(layer, x, ids)), expected, 2.0**-7)

    def test_a_gradient_leaves_out_rows_without_an_adapter(self):
        x, a, b = self.random(3, 64), self.random(2, 64, 16, scale=0.125), self.random(2, 16, 24, scale=0.25)

        def loss(a, b):
            layer = nnx.eval_shape(lambda: nn.MultiLoRA(64, 16, 24, 2, scale=2.0, rngs=nnx.Rngs(0)))
            layer.lora_a, layer.lora_b = nnx.LoRAParam(a), nnx.LoRAParam(b)
            return layer(x, np.array([1, -1, 1])).astype(F32).sum()

        gradient = jax.grad(jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable), (0, 1))
        total, expected = 2 * wide(x[::2]).sum(axis=0), [np.zeros(a.shape), np.zeros(b.shape)]
        expected[0][1], expected[1][1] = np.outer(total, wide(b[1]).sum(axis=1)), (total @ wide(a[1]))[:, None]
        assert_near(jax.device_get(jax.jit(gradient)(a, b)), expected, 2.0**-6)
