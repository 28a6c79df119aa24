"""Random products on every backend, and a long run of group patterns on a GPU."""

import functools
import os
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests import oracle
from tests.contract import test_quantized
from tests.contract.test_quantized import BLOCKWISE, numbers, replaced
from tests.harness import BF16, ON_BLACKWELL, ON_GPU, ON_HOPPER, on_every_backend
from tests.random_products import Draw, group_pattern, some_config

EXPERTS = 5
# For each kernel. Set it lower under compute-sanitizer.
PATTERNS = int(os.environ.get("PALLAS_GEMM_TEST_PATTERNS", 1000))


@pytest.mark.exhaustive
@on_every_backend
class RandomProducts(test_quantized.QuantizedTest):
    backends = ("xla", "hopper", "skinny", "blackwell", "triton", "ffi")

    @parameterized.parameters(range(16))
    def test_seed(self, seed):
        if self.backend == "blackwell" and ON_GPU and not ON_BLACKWELL:
            self.skipTest("another GPU adds nothing to a run on the CPU")
        rng = self.rng = np.random.default_rng([seed, *self.backend.encode()])
        draw = Draw.of(rng, 1200 if ON_GPU else 260, self.backend)
        x = self.operand(draw.kinds[0], draw.m, draw.k)
        w = self.operand(draw.kinds[1], EXPERTS, *((draw.n, draw.k) if draw.transpose_rhs else (draw.k, draw.n)))
        rest = (
            group_pattern(rng, draw.m, max(draw.groups, 1), EXPERTS),
            self.random(draw.n) if draw.has_bias else None,
            self.random(draw.m, draw.n),
        )
        with self.skipping_refused_formats():
            config = some_config(rng, self.backend, draw.product, x, w, *rest)
        with self.subTest(f"{draw} {config}"):
            result = jax.jit(functools.partial(draw.product, config=config))(x, w, *rest)
            expected = draw.answer(numbers(x), numbers(w).mT if draw.transpose_rhs else numbers(w), *rest)
            is_wide = draw.kinds[1] in ("bfloat16", "float16", "float32")
            (self.assert_close if is_wide else self.assert_near)(result, expected)


def poisoned(operand, is_used):
    """NaN along the first axis, wherever nothing should be read."""
    if isinstance(operand, pg.QArray):
        scales = operand.scales
        return replaced(
            operand, scales=poisoned(scales if scales.dtype == jnp.float32 else scales.view(jnp.uint8), is_used)
        )
    nan = 0xFF if operand.dtype == jnp.uint8 else jnp.nan
    return jnp.where(jnp.expand_dims(is_used, range(1, operand.ndim)), operand, nan)


@unittest.skipUnless(ON_HOPPER or ON_BLACKWELL, "needs a Hopper or Blackwell GPU")
class GroupPatternsTest(test_quantized.QuantizedTest):
    backend = "hopper" if ON_HOPPER else "blackwell"

    @parameterized.parameters(
        # The kinds of x and w, groups, M, N, K
        ("bfloat16", "bfloat16", 8, 6000, 1160, 328),
        ("bfloat16", "bfloat16", 3, 3000, 520, 4104),
        ("bfloat16", "bfloat16", 40, 5000, 1032, 136),
        ("bfloat16", "bfloat16", 300, 700, 331, 264),
        ("float32", "float32", 12, 900, 648, 100),
        (*BLOCKWISE, 6, 4000, 2312, 640),
        (*BLOCKWISE, 60, 300, 1416, 384),
        ("bfloat16", "mxfp4", 7, 3000, 1800, 352),
        ("bfloat16", "mxfp4", 70, 150, 2056, 544),
        ("bfloat16", "nvfp4", 24, 1000, 1288, 272),
        ("bfloat16", "int4_1x32+zeros", 24, 1000, 1288, 288),
        ("fp8_1xK", "fp8_1xK", 6, 2000, 1416, 400),
    )
    def test_poisoned(self, x_kind, w_kind, count, m, n, k):
        x, w = self.operand(x_kind, m, k), self.operand(w_kind, EXPERTS, n, k)
        answers = jnp.asarray(np.float32(numbers(x)) @ np.float32(numbers(w)).mT)
        tolerance = (0.025 if isinstance(w, pg.QArray) else 1e-4) * float(np.std(answers))

        @functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
        def product(old_memory, x, w, pattern):
            return self.grouped_matmul(x, w, pg.Groups.from_offsets(*pattern), transpose_rhs=True, out_dtype=BF16)

        @jax.jit
        def inputs(x, w, owner):
            nans = jnp.full((m, n), jnp.nan, BF16)
            return nans, nans + 0, poisoned(x, owner >= 0), poisoned(w, (owner == jnp.arange(EXPERTS)[:, None]).any(1))

        @jax.jit
        def wrong_elements(result, again, answers, owner):
            expected = jnp.where(owner[:, None] >= 0, answers[owner, jnp.arange(m)], 0)
            return (~jnp.isclose(result, expected, rtol=2.0**-7, atol=tolerance) | (result != again)).sum()

        x, w = jax.device_put((x, w))
        for _ in range(PATTERNS):
            offsets, ids, active = pattern = group_pattern(self.rng, m, count, EXPERTS)
            owner = np.int32(oracle.row_experts(m, EXPERTS, offsets=offsets, ids=ids, active=active))
            *memories, spoiled_x, spoiled_w = inputs(x, w, owner)
            results = [product(memory, spoiled_x, spoiled_w, pattern) for memory in memories]
            self.assertTrue(memories[0].is_deleted())  # So the result has taken its place.
            self.assertEqual(int(wrong_elements(*results, answers, owner)), 0, pattern)
