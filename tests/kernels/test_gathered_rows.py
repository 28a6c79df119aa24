"""A kernel gathers the rows of `x` itself, and reads no others."""

import numpy as np
from absl.testing import parameterized

from pallas_gemm.configs import BlackwellConfig, HopperConfig
from tests import oracle
from tests.extended_products import (
    ExtendedTest,
    backward_product,
    backward_terms,
    needs_blackwell_or_no_gpu,
    numbers,
)
from tests.harness import BF16, F32, also_emulated

_PLAIN = "bfloat16", "bfloat16"
_FP8 = "fp8_1x128", "fp8_128x128"
_TOKENS = 200


class GatherTest(ExtendedTest):
    def indices(self):
        """Some repeat, and some lie far outside the source."""
        rows = self.rng.integers(0, _TOKENS, self.M, np.int32)
        rows[[3, 20, 21, 92, 140]] = -1, _TOKENS, 2**31 - 1, -(2**31), 2**24
        return rows

    def check(self, config, kinds=_PLAIN, k=200, n=136):
        x, w, rows = self.operand(kinds[0], _TOKENS, k), self.operand(kinds[1], self.EXPERTS, n, k), self.indices()
        [actual] = self.grouped(config, x, w, rows=rows)
        is_exact = kinds[0] == kinds[1] and "float" in kinds[0]
        self.assert_filled(actual, self.sums(numbers(x)[rows.clip(0, _TOKENS - 1)], w), BF16, 0 if is_exact else 0.02)

    def check_dense(self, config):
        x, w, rows = self.random(_TOKENS, 203), self.random(1, 203, 136), self.indices()
        [actual] = self.run_extended(config, x, w, rows=rows, transpose_rhs=False)
        self.assert_close(actual, oracle.dense(x[rows.clip(0, _TOKENS - 1)], w[0]), BF16)

    def check_backward_product(self, kinds):
        """With whole operands and scales, the fewest warps are left to gather."""
        x, w, rows = self.operand(kinds[0], _TOKENS, 72), self.operand(kinds[1], self.EXPERTS, 128, 72), self.indices()
        saved, weights = self.random(self.M, 256), self.random(self.M, 1, dtype=F32)
        of_saved, *_ = self.grouped(
            None, x, w, rows=rows, operands=(*np.hsplit(saved, 2), weights), **backward_product()
        )
        sums = self.sums(numbers(x)[rows.clip(0, _TOKENS - 1)], w)
        terms = backward_terms(oracle.sigmoid, sums, *np.hsplit(oracle.wide(saved), 2), weights)
        self.assert_filled(of_saved, np.hstack(terms[:2]), BF16, 0 if kinds == _PLAIN else 0.02)


@also_emulated
class HopperGatherTest(GatherTest):
    backend = "hopper"

    @parameterized.named_parameters(
        ("default", {"stages": 2}, {}),
        ("pair_along_m", HopperConfig(tile_m=32, pingpong=False, cluster_m=2), {}),
        ("pair_along_n", HopperConfig(tile_m=48, tile_n=64, cluster_n=2), {}),
        ("wide", HopperConfig(tile_m=192, tile_n=256, pingpong=False), {}),
        ("float32", None, {"kinds": ("float32", "float32"), "k": 44}),
        ("fp8", None, {"kinds": _FP8, "k": 1200}),
        ("fp8_by_row", None, {"kinds": ("fp8_1xK", "fp8_1xK")}),
        ("mxfp4", None, {"kinds": ("bfloat16", "mxfp4"), "k": 288}),
        ("mxfp4_by_mma", HopperConfig(tile_m=16, tile_n=64, row_step=8), {"kinds": ("bfloat16", "mxfp4"), "k": 288}),
    )
    def test_groups(self, config, options):
        self.check(config, **options)

    @parameterized.parameters(1, 3)
    def test_dense(self, split_k):
        self.check_dense(HopperConfig(tile_m=80, split_k=split_k))

    @parameterized.named_parameters(("plain", _PLAIN), ("fp8", _FP8))
    def test_backward_product(self, kinds):
        self.check_backward_product(kinds)


@also_emulated
@needs_blackwell_or_no_gpu
class BlackwellGatherTest(GatherTest):
    backend = "blackwell"

    @parameterized.named_parameters(
        ("pair", BlackwellConfig(tile_m=64, row_step=16, stages=2), {}),
        ("pieces", BlackwellConfig(tile_m=96, mma_n=48, tile_k=16), {"k": 40}),
        ("unswapped", BlackwellConfig(tile_m=256, tile_n=64, swap=False, tile_k=32), {}),
        ("cluster", BlackwellConfig(tile_m=64, tile_n=128, pair=False, cluster_n=2, tile_k=128), {}),
        ("fp8", None, {"kinds": _FP8, "k": 400}),
        ("fp8_by_row", None, {"kinds": ("fp8_1xK", "fp8_1xK")}),
        ("mxfp4", None, {"kinds": ("bfloat16", "mxfp4"), "k": 288}),
        ("block_scaled", None, {"kinds": ("nvfp4", "nvfp4"), "k": 288}),
    )
    def test_groups(self, config, options):
        self.check(config, **options)

    def test_dense(self):
        self.check_dense(None)

    @parameterized.named_parameters(("plain", _PLAIN), ("fp8", _FP8))
    def test_backward_product(self, kinds):
        self.check_backward_product(kinds)
