"""`dx` reads quantized weights as they are stored, and sums across their blocks."""

import dataclasses
import functools

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import BlackwellConfig, HopperConfig
from tests import oracle
from tests.extended_products import ExtendedTest, backward_product, backward_terms, needs_blackwell_or_no_gpu, numbers
from tests.harness import BF16, F16, F32, also_emulated
from tests.quantized_oracle import KINDS, fitting_k


def _rounded(w, dtype):
    """The weights as a kernel multiplies them: rounded once."""
    return numbers(w).astype(F32).astype(dtype)


class AcrossBlocksTest(ExtendedTest):
    def check(self, config, kind, dtype=BF16, k=136, n=272, change=lambda w: w):
        x, w = self.random(self.M, k, dtype=dtype), change(self.operand(kind, self.EXPERTS, k, fitting_k(n, kind)))
        [actual] = self.grouped(config, x, w, transpose_rhs=False, out_dtype=np.dtype(F32))
        expected = self.sums(x, _rounded(w, dtype), transpose_rhs=False)
        # A product of two scales can round a rare weight the other way.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=(5e-3 if kind == "nvfp4" else 2e-5) * expected.std())

    def check_narrow_and_shared_scales(self):
        def narrow(w):
            return dataclasses.replace(w, scales=w.scales.astype(BF16))

        def shared(w):
            return dataclasses.replace(w, global_scale=w.global_scale[:1, :1])

        for kind, change in [("int8_1xK", narrow), ("int4_1x64", narrow), ("nvfp4", shared)]:
            with self.subTest(kind):
                self.check(None, kind, k=40, n=64, change=change)

    def check_backward_product(self):
        """The MoE block's, with gathered rows and several results."""
        x, w = self.random(60, 72), self.operand("mxfp4", self.EXPERTS, 72, 128)
        rows = self.rng.integers(0, 60, self.M, np.int32)
        operands = self.random(self.M, 128), self.random(self.M, 128), self.random(self.M, 1, dtype=F32)
        results = self.grouped(None, x, w, rows=rows, operands=operands, transpose_rhs=False, **backward_product())
        terms = backward_terms(oracle.sigmoid, self.sums(x[rows], w, transpose_rhs=False), *map(oracle.wide, operands))
        self.assert_filled(results[0], np.hstack(terms[:2]), BF16)

    def check_gradient_of_a_dense_product(self):
        x, w, cotangent = self.random(24, 96), self.operand("int4_1x32+zeros", 75, 96), self.random(24, 75)
        product = functools.partial(pg.matmul, transpose_rhs=True, backend=self.backend)
        actual = jax.jit(lambda x, w, cotangent: jax.vjp(lambda x: product(x, w), x)[1](cotangent)[0])(x, w, cotangent)
        self.assert_close(actual, oracle.dense(cotangent, _rounded(w, BF16)), BF16)
        if self.is_emulated:  # The kernel itself loads the zero points.
            self.assertIn("ld.global.u8", self.gpu.launched[-1].ptx)


@also_emulated
class HopperAcrossBlocksTest(AcrossBlocksTest):
    backend = "hopper"

    @parameterized.parameters(*KINDS)
    def test_format(self, kind):
        self.check(HopperConfig(tile_m=48, row_step=48), kind)

    @parameterized.named_parameters(
        ("default", None, "mxfp4", BF16),
        ("pair", HopperConfig(tile_m=32, tile_n=256, pingpong=False, cluster_m=2), "nvfp4", F16),
        ("low", HopperConfig(tile_m=16, tile_n=64, row_step=8), "int4_1xK+zeros", F16),
    )
    def test_config(self, config, kind, dtype):
        self.check(config, kind, dtype)

    def test_split_of_k(self):
        x, w = self.random(20, 264), self.operand("fp8_128x128", 1, 264, 200)
        [actual] = self.run_extended(HopperConfig(tile_m=32, split_k=3), x, w, transpose_rhs=False)
        self.assert_close(actual, oracle.dense(x, _rounded(w, BF16)[0]), BF16)

    def test_narrow_and_shared_scales(self):
        self.check_narrow_and_shared_scales()

    def test_backward_product(self):
        self.check_backward_product()

    def test_gradient_of_a_dense_product(self):
        self.check_gradient_of_a_dense_product()


@also_emulated
@needs_blackwell_or_no_gpu
class BlackwellAcrossBlocksTest(AcrossBlocksTest):
    backend = "blackwell"

    @parameterized.parameters(*KINDS)
    def test_format(self, kind):
        self.check(BlackwellConfig(tile_m=96, tile_n=128, tile_k=64, pair=False), kind)

    @parameterized.named_parameters(
        ("default", None, "mxfp4", BF16),
        ("wide", BlackwellConfig(tile_m=32, tile_n=512, w_swizzle=32), "nvfp4", F16),
        ("cluster", BlackwellConfig(tile_m=32, tile_n=256, pair=False, cluster_m=2), "fp8_1xK", F16),
    )
    def test_config(self, config, kind, dtype):
        self.check(config, kind, dtype)

    def test_narrow_and_shared_scales(self):
        self.check_narrow_and_shared_scales()

    def test_backward_product(self):
        self.check_backward_product()

    def test_gradient_of_a_dense_product(self):
        self.check_gradient_of_a_dense_product()
