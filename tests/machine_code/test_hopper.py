import re
import unittest

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import HopperConfig
from tests.absent_gpu import CAN_COMPILE, compile_for_h100
from tests.harness import BF16, F16, F32, shaped, stored
from tests.kernels.test_pointwise import FUNCTIONS


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class MachineCodeTest(parameterized.TestCase):
    def assert_one_clean_kernel(self, compiled, mma):
        self.assertEqual(compiled.launches, ["custom-call"])
        self.assertLess(compiled.temporary_bytes, 2**20)
        for instruction in (rf"HGMMA\.64x\d+x{mma}", "UTMALDG", "UTMASTG", "USETMAXREG"):
            self.assertTrue(re.search(instruction, compiled.sass), instruction)
        self.assertEqual(compiled.spilled_bytes, 0)
        self.assertNotIn("serialized", compiled.report)  # ptxas's word for wgmmas that no longer overlap.

    @parameterized.parameters(
        (BF16, True, "16.F32.BF16"),
        (F16, False, "16.F32 "),
        (F32, True, "8.F32.TF32"),
        (F32, False, "8.F32.TF32"),
    )
    @pytest.mark.exhaustive(off_device=True)
    def test_dense(self, dtype, transpose_rhs, mma):
        operand = shaped(4096, 4096, dtype=dtype)
        compiled = compile_for_h100(lambda x, w: pg.matmul(x, w, transpose_rhs=transpose_rhs), operand, operand)
        self.assert_one_clean_kernel(compiled, mma)
        self.assertIn("UTMALDG.3D.MULTICAST", compiled.sass)

    @parameterized.parameters((32768, None), (256, None), (32768, "halves"), (32768, "interleaved"))
    @pytest.mark.exhaustive(off_device=True)
    def test_grouped(self, m, gating):
        def product(x, w, sizes, bias):
            return pg.grouped_matmul(x, w, sizes, bias=bias, epilogue=gating and pg.swiglu(gating))

        args = shaped(m, 2048), shaped(128, 2048, 1536), shaped(128, dtype=jnp.int32), shaped(128, 1536)
        self.assert_one_clean_kernel(compile_for_h100(product, *args), "16.F32.BF16")

    @parameterized.parameters(
        ("fp8_1x128", "fp8_128x128", 16384, None, r"QGMMA\.64x128x32.F32.E4M3.E4M3"),
        ("fp8_1x128", "fp8_128x128", 16384, "interleaved", r"QGMMA\.64x128x32.F32.E4M3.E4M3"),
        (None, "mxfp4", 16384, None, r"HGMMA\.64x224x16.F32.BF16 R\d+, R"),
        (None, "mxfp4", 64, "interleaved", r"HMMA\.16816.F32.BF16"),
        (None, "nvfp4", 16384, "halves", r"HGMMA\.64x128x16.F32.BF16 R\d+, R"),
        (None, "int4_1x32", 16384, None, r"HGMMA\.64x\d+x16.F32.BF16 R\d+, R"),
        (None, "int8_1xK", 64, "halves", r"HMMA\.16816.F32.BF16"),
        ("fp8_1xK", "fp8_1xK", 16384, None, r"QGMMA\.64x128x32.F32.E4M3.E4M3"),
        ("fp8_1x128", "fp8_1x128", 16384, "halves", r"QGMMA\.64x128x32.F32.E4M3.E4M3"),
        (None, "mxfp8", 64, None, r"HMMA\.16816.F32.BF16"),
        (None, "fp8_1x128", 1024, None, r"HGMMA\.64x\d+x16.F32.BF16 R\d+, R"),
    )
    @pytest.mark.exhaustive(off_device=True)
    def test_quantized_operands_are_read_as_stored(self, x_format, w_format, m, gating, instruction):
        def product(x, w, sizes, bias):
            return pg.grouped_matmul(x, w, sizes, bias=bias, epilogue=gating and pg.swiglu(gating), transpose_rhs=True)

        x, w = stored(x_format, m, 2880), stored(w_format, 32, 5760, 2880)
        compiled = compile_for_h100(product, x, w, shaped(32, dtype=jnp.int32), shaped(32, 5760))
        self.assertRegex(compiled.sass, instruction)
        self.assertEqual((compiled.launches, compiled.temporary_bytes), (["custom-call"], 0))
        self.assertEqual(compiled.spilled_bytes, 0)
        self.assertNotIn("serialized", compiled.report)

    @parameterized.parameters((None, None), (None, "mxfp4"), ("fp8_1x128", "fp8_128x128"))
    @pytest.mark.exhaustive(off_device=True)
    def test_split_of_k_needs_no_memory(self, x_format, w_format):
        def product(x, w):
            return pg.matmul(x, w, transpose_rhs=True, config=HopperConfig(tile_m=64, pingpong=False, split_k=2))

        compiled = compile_for_h100(product, stored(x_format, 64, 8192), stored(w_format, 4096, 8192))
        self.assertIn("STAS", compiled.sass)  # A store into another block.
        self.assertEqual((compiled.launches, compiled.temporary_bytes, compiled.spilled_bytes), (["custom-call"], 0, 0))
        self.assertNotIn("serialized", compiled.report)

    @parameterized.parameters("hopper", "skinny")
    def test_slices_around_a_kernel_compile(self, backend):
        def layer(x, weights, cache, index):
            product = pg.matmul(x, weights[index], backend=backend)
            return product.at[-1].set(0), cache.at[index].set(pg.matmul(x, weights[0], backend=backend))

        args = shaped(8, 512), shaped(4, 512, 512), shaped(4, 8, 512), shaped(dtype=jnp.int32)
        self.assertEqual(compile_for_h100(layer, *args).hlo.count('custom_call_target="mosaic_gpu'), 2)

    def test_lora_expansion(self):
        def product(x, w, offsets, ids, active, base):
            groups = pg.Groups.from_offsets(offsets, ids, active)
            return pg.grouped_matmul(
                x, w, groups, plane_splits=(4096, 5120), fill=base, epilogue=pg.Epilogue(jnp.add, base)
            )

        integers = [shaped(*shape, dtype=jnp.int32) for shape in [(65,), (64,), ()]]
        compiled = compile_for_h100(product, shaped(8192, 3, 16), shaped(32, 16, 6144), *integers, shaped(8192, 6144))
        self.assert_one_clean_kernel(compiled, "16.F32.BF16")

    def test_every_step_of_an_epilogue_compiles(self):
        def product(x, w):
            everything = lambda acc: sum(function(acc) for function in FUNCTIONS.values())  # noqa: E731
            return pg.matmul(x, w, epilogue=everything, config=HopperConfig(tile_m=16, tile_n=64))

        compiled = compile_for_h100(product, shaped(16, 64), shaped(64, 64))
        self.assertEqual(compiled.launches, ["custom-call"])

    def test_odd_sizes_and_transposed_results_compile(self):
        def product(x, w, mask):
            epilogue = pg.Epilogue(lambda acc, mask, row: jnp.where(mask, acc, row), mask, pg.ROW)
            return pg.grouped_matmul(x, w, np.int32([500, 400]), epilogue=epilogue, transpose_out=True)

        compiled = compile_for_h100(product, shaped(1001, 77), shaped(2, 77, 333), shaped(333, dtype=bool))
        self.assertIn("HGMMA", compiled.sass)
        self.assertEqual(compiled.spilled_bytes, 0)
