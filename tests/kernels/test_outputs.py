"""A kernel writes every result that its problem lists: side by side, summed along the rows, or quantized."""

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core.device import current_device
from pallas_gemm._dispatch import load_backend
from pallas_gemm.configs import BlackwellConfig, HopperConfig
from tests import oracle
from tests.extended_products import (
    ExtendedTest,
    backward_product,
    backward_terms,
    described,
    first_product,
    needs_blackwell_or_no_gpu,
    result,
)
from tests.harness import BF16, F16, F32, also_emulated
from tests.quantized_oracle import bits

_FP8 = "fp8_1x128", "fp8_128x128"
_PLAIN = "bfloat16", "bfloat16"


class OutputsTest(ExtendedTest):
    def operands(self, kinds, n, k=72):
        return self.operand(kinds[0], self.M, k), self.operand(kinds[1], self.EXPERTS, n, k)

    def check_first_product(self, config, gating="halves", n=128, dtype=BF16, kinds=_PLAIN):
        (x, w), bias = self.operands(kinds, 2 * n, 96), self.random(1, 2 * n)
        saved, activation = self.grouped(config, x, w, gating=gating, bias=(bias,), results=first_product(dtype))
        sums, slack = self.sums(x, w) + bias, 0 if kinds == _PLAIN else 0.02
        gate, up = np.hsplit(sums, 2) if gating == "halves" else (sums[:, 0::2], sums[:, 1::2])
        self.assert_filled(saved, np.hstack([gate, up]), dtype, slack)
        self.assert_filled(activation, oracle.swiglu(gate, up), BF16, slack)

    def check_backward_product(self, config, n=128, kinds=_PLAIN):
        (x, w), saved, weights = self.operands(kinds, n), self.random(self.M, 2 * n), self.random(self.M, 1, dtype=F32)
        of_saved, weighted, of_weights = self.grouped(
            config, x, w, operands=(*np.hsplit(saved, 2), weights), **backward_product()
        )
        terms = backward_terms(oracle.sigmoid, self.sums(x, w), *np.hsplit(oracle.wide(saved), 2), weights)
        slack = 0 if kinds == _PLAIN else 0.02
        self.assert_filled(of_saved, np.hstack(terms[:2]), BF16, slack)
        self.assert_filled(weighted, terms[2], BF16)
        self.assert_filled(of_weights, terms[3].sum(1, keepdims=True), F32, slack)

    def check_quantized(self, config, gating, n, kinds=_PLAIN, dtype=BF16, parts=1):
        """It has the bits that `pg.quantize` gives the plain result. One row is infinite, and one is zeros."""
        (x, w), factors = self.operands(kinds, n * (2 if gating else 1)), self.random(self.M, 1, dtype=F32)
        factors[10], factors[11] = np.inf, 0

        def function(*inputs):  # Past the last column, it gives its largest values.
            return (inputs[0] + inputs[-3] + 0.25 * inputs[-1]) * inputs[-2]

        functions, inputs = [function, lambda *inputs: inputs[0]][:parts], [F32] * (3 if gating else 2) + [np.int32]
        results = tuple(result(inputs, *functions, dtype=dtype, format=each) for each in (None, "fp8_1x128"))
        plain, quantized = self.grouped(
            config, x, w, gating=gating, results=results, operands=(factors, None), operand_kinds=("array", "column")
        )
        expected = jax.device_get(pg.quantize(plain, "fp8_1x128"))
        self.assertTrue(np.isnan(quantized.scales[10, 0]) and np.isfinite(quantized.scales[11:]).all())
        np.testing.assert_array_equal(quantized.scales, expected.scales)
        np.testing.assert_array_equal(*(np.delete(bits(q.values), 10, axis=0) for q in (quantized, expected)))

    def check_sum_ignores_columns_past_the_end(self, config, n):
        x, w = self.random(40, 32), self.random(1, n, 32)
        results = result(1, lambda sums: sums), result(1, lambda sums: sums + 1, dtype=F32, is_summed=True)
        _, total = self.run_extended(config, x, w, results=results)
        self.assert_close(total, (oracle.dense(x, w[0].T) + 1).sum(1, keepdims=True), F32)

    def check_refusals(self):
        x, w, same = self.random(8, 32), self.random(1, 72, 32), lambda sums: sums
        for results, reason in [
            ([result(1, same, dtype=np.int32)], "a result is int32"),
            ([result(1, same, format="mxfp8")], "only to 'fp8_1x128'"),
            ([result(1, same, format="fp8_1x128")], "multiple of 16"),
            ([result(1, same, same, format="fp8_1x128")], "two programs"),
            ([result(1, same), result(1, same, same, is_summed=True)], "of one program"),
            ([result(1, same, is_summed=True)], "only beside"),
        ]:
            problem, _ = described(x, w, results=tuple(results))
            self.assertIn(reason, load_backend(self.backend).why_not_extended(problem, current_device()))


@also_emulated
class HopperOutputsTest(OutputsTest):
    backend = "hopper"

    @parameterized.named_parameters(
        ("default", None, {}),
        ("interleaved", HopperConfig(tile_m=48, tile_n=256, pingpong=False), {"gating": "interleaved", "dtype": F32}),
        ("unaligned", HopperConfig(tile_m=48), {"n": 72}),
        ("fp8", None, {"kinds": _FP8}),
        ("mxfp4", None, {"kinds": ("bfloat16", "mxfp4")}),
    )
    def test_first_product(self, config, options):
        self.check_first_product(config, **options)

    @parameterized.named_parameters(
        ("default", None, {}),
        ("shared", HopperConfig(tile_m=48, tile_n=256, pingpong=False), {"n": 320}),
        ("unaligned", HopperConfig(tile_m=48), {"n": 75}),
        ("fp8", None, {"kinds": _FP8}),
    )
    def test_backward_product(self, config, options):
        self.check_backward_product(config, **options)

    @parameterized.named_parameters(
        ("plain", None, 304, {"dtype": F16}),
        ("interleaved", "interleaved", 128, {"parts": 2}),
        ("fp8", "halves", 144, {"kinds": _FP8}),
    )
    def test_quantized(self, gating, n, options):
        self.check_quantized(None, gating, n, **options)

    @parameterized.parameters(1, 2)
    def test_sum_ignores_columns_past_the_end(self, split_k):
        self.check_sum_ignores_columns_past_the_end(HopperConfig(tile_m=48, split_k=split_k), 136)

    def test_refusals(self):
        self.check_refusals()


@also_emulated
@needs_blackwell_or_no_gpu
class BlackwellOutputsTest(OutputsTest):
    backend = "blackwell"

    @parameterized.named_parameters(
        ("default", None, {"n": 192}),
        ("interleaved", BlackwellConfig(tile_m=64, pair=False), {"gating": "interleaved", "dtype": F32}),
        ("unswapped", BlackwellConfig(tile_n=128, pair=False, swap=False), {"n": 72}),
        ("fp8", None, {"kinds": _FP8}),
        ("mxfp4", None, {"kinds": ("bfloat16", "mxfp4")}),
    )
    def test_first_product(self, config, options):
        self.check_first_product(config, **options)

    @parameterized.named_parameters(
        ("pair", BlackwellConfig(tile_m=64), {"n": 320}),
        ("unswapped", BlackwellConfig(tile_n=128, pair=False, swap=False), {}),
        ("unaligned", None, {"n": 75}),
        ("fp8", None, {"kinds": _FP8}),
    )
    def test_backward_product(self, config, options):
        self.check_backward_product(config, **options)

    @parameterized.named_parameters(
        ("plain", None, 304, {"dtype": F16}),
        ("interleaved", "interleaved", 128, {"parts": 2}),
        ("fp8", "halves", 144, {"kinds": _FP8}),
    )
    def test_quantized(self, gating, n, options):
        self.check_quantized(None, gating, n, **options)

    def test_sum_ignores_columns_past_the_end(self):
        self.check_sum_ignores_columns_past_the_end(None, 136)

    def test_refusals(self):
        self.check_refusals()
