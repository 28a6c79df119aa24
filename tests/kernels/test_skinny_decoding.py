"""The skinny kernel's mainloop for 8-bit and 4-bit weights, over formats and the corners of its config."""

import unittest

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.skinny import backend
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm._formats import FORMATS
from pallas_gemm.configs import SkinnyConfig
from tests.contract.test_quantized import E4M3, E5M2, QuantizedTest, numbers, replaced
from tests.harness import BF16, F16, F32, ON_HOPPER, also_emulated
from tests.oracle import wide
from tests.quantized_oracle import KINDS, bits, fitting_k


@also_emulated
class SkinnyDecodingTest(QuantizedTest):
    backend = "skinny"

    def check_exactly(self, w, dtype, config):
        """Rows of the identity pick weights from every run of a span."""
        picked = np.linspace(0, w.shape[1] - 1, 29).astype(int)
        result = self.matmul(np.eye(w.shape[1], dtype=dtype)[picked], w, transpose_rhs=True, config=config)
        self.assert_close(result, numbers(w).T[picked], dtype)

    @parameterized.product(kind=[*KINDS, E4M3, E5M2], dtype=[BF16, F16])
    def test_decodes_exactly(self, kind, dtype):
        config = SkinnyConfig(tile_n=64, tile_k=512, stages=2)
        self.check_exactly(self.operand(kind, 72, fitting_k(1100, kind)), dtype, config)

    @parameterized.product(kind=["int4_1x32", "int4_1x128+zeros"], scale_dtype=[BF16, F16], dtype=[BF16, F16])
    def test_int4_with_narrow_scales(self, kind, scale_dtype, dtype):
        """Some warps have scales too large for the quicker decoder."""
        w = self.operand(kind, 64, 512)
        w.scales[40:, 1] *= -256
        self.check_exactly(replaced(w, scales=w.scales.astype(scale_dtype)), dtype, SkinnyConfig(tile_k=256))

    @parameterized.parameters(
        ("int4_1x128", 1, SkinnyConfig(tile_n=16, tile_k=1024, stages=1)),
        ("int4_1x64+zeros", 16, SkinnyConfig(tile_n=128, tile_k=256, stages=2, split_k=2)),
        ("mxfp4", 9, SkinnyConfig(tile_n=256, tile_k=256, stages=3, split_k=3)),
        ("nvfp4", 33, SkinnyConfig(tile_n=32, tile_k=2048, stages=1)),
        ("fp8_128x128", 70, SkinnyConfig(tile_n=64, tile_k=128, stages=4, split_k=8)),
        ("int8_1xK", 3, SkinnyConfig(tile_n=64, tile_k=1024, stages=2)),
    )
    def test_tile(self, kind, m, config):
        k = fitting_k(2300, kind)
        self.check_dense(self.random(2, m, k), self.operand(kind, 2, 136, k), config=config)

    @parameterized.parameters(("int4_1x128", 4096), ("mxfp4", 8192))
    def test_ctas_that_start_at_different_steps(self, kind, k):
        config = SkinnyConfig(tile_n=64, tile_k=512, stages=3, split_k=2)
        self.check_dense(self.random(4, k), self.operand(kind, 200, k), config=config)

    @parameterized.parameters(
        ("nvfp4", "pair"), ("nvfp4", "interleaved"), ("int4_1x32+zeros", "halves"), ("int4_1xK+zeros", "pair")
    )
    def test_gated_with_bias(self, kind, layout):
        x, bias = self.random(5, 288), self.random(2 * 88)
        parts = [self.operand(kind, 88, 288) for _ in "gu"] if layout == "pair" else [self.operand(kind, 176, 288)]
        sums = wide(x) @ np.concatenate([*map(numbers, parts)]).T + wide(bias)
        gate, up = (sums[:, ::2], sums[:, 1::2]) if layout == "interleaved" else np.hsplit(sums, 2)
        epilogue = pg.Epilogue(lambda gate, up: gate - 2 * up, gated="halves" if layout == "pair" else layout)
        w = tuple(parts) if layout == "pair" else parts[0]
        self.assert_near(self.matmul(x, w, bias=bias, epilogue=epilogue, transpose_rhs=True), gate - 2 * up)

    @parameterized.parameters(("mxfp4", 96), ("int4_1x32+zeros", 96), ("fp8_128x128", 77), ("int4_1xK", 78))
    def test_nothing_past_the_end_of_k_counts(self, kind, k):
        """The byte after a row's scales is the next row's first, which is NaN here."""
        w = self.operand(kind, 130, k)
        bits(w.scales)[1::2] = 0xFF
        self.check_dense(self.random(3, k), w)

    @parameterized.parameters("mxfp4", "mxfp8")
    def test_ends_of_e8m0(self, format):
        self.check_ends_of_e8m0(format)

    @parameterized.parameters((0, 8, 32), (4, 0, 32), (4, 8, 0))
    def test_empty(self, m, n, k):
        result = self.matmul(self.random(m, k), self.operand("int4_1x32+zeros", n, k), transpose_rhs=True)
        np.testing.assert_array_equal(result, np.zeros((m, n)))

    @unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
    @parameterized.parameters(("int4_1x128", 16), ("mxfp4", 1), ("fp8_128x128", 7))
    def test_bits_repeat_on_every_multiprocessor(self, kind, m):
        x, w = self.random(m, 4096), self.operand(kind, 8200, 4096)
        product, expected = jax.jit(lambda x, w: self.matmul(x, w, transpose_rhs=True)), wide(x) @ numbers(w).T
        x, w = jax.device_put((x, w))
        self.assert_near(product(x, w), expected)
        self.assertLen({np.asarray(product(x, w)).tobytes() for _ in range(50)}, 1)

    @parameterized.parameters(
        (SkinnyConfig(tile_k=128), "tile_k: got 128, expected at least 256"),
        (SkinnyConfig(tile_k=256, tile_n=32), "tile_n: got 32, expected 64 to 256"),
        (SkinnyConfig(tile_k=256, swap=False), "swap: got False, expected True"),
        (SkinnyConfig(method="short"), "method: got 'short', expected 'ring'"),
    )
    def test_impossible_config(self, config, message):
        with self.assertRaisesRegex(ValueError, message):
            self.check_dense(self.random(4, 256), self.operand("mxfp4", 64, 256), config=config)

    def test_refuses_float32_rows(self):
        with self.assertRaisesRegex(pg.UnsupportedError, "cannot hold the float32 of x"):
            self.check_dense(self.random(4, 256, dtype=F32), self.operand("mxfp4", 64, 256))


class DefaultTest(parameterized.TestCase):
    @parameterized.parameters("sm_90", "sm_120")
    def test_every_shape_gets_a_config_that_works(self, arch):
        rng, device = np.random.default_rng(0), Device("cuda", arch, cores=132)
        for _ in range(300):
            m, n, k = (int(2**power) for power in rng.uniform(0, [8, 15, 10]))
            format = FORMATS[rng.choice(["mxfp4", "fp8_128x128"])]
            problem = Problem(
                **dict.fromkeys(("x_dtype", "out_dtype"), np.dtype(BF16)),
                batch=1,
                m=m,
                n=2 * n,
                k=32 * k,
                experts=1,
                groups=None,
                w_dtype=format.values_dtype,
                w_format=format,
                precision=None,
                transpose_rhs=True,
                transpose_out=False,
                gating=rng.choice([None, "halves"]),
            )
            self.assertIsNone(backend.config_fault(problem, backend.default_config(problem, device), device), problem)
