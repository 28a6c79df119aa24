import functools
import re
import unittest

import jax.numpy as jnp
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests import absent_gpu
from tests.harness import ON_GPU, shaped, stored

BLOCKWISE = ("fp8_1x128", "fp8_128x128")
GROUPED = (
    ((None, None), 16384, None, [r"UTCHMMA\.2CTA"]),
    ((None, None), 16384, "halves", [r"UTCHMMA\.2CTA"]),
    ((None, None), 128, None, ["UTCHMMA"]),
    (BLOCKWISE, 16384, None, [r"UTCQMMA\.2CTA"]),
    (BLOCKWISE, 131072, None, [r"UTCQMMA\.2CTA"]),
    (BLOCKWISE, 16384, "interleaved", [r"UTCQMMA\.2CTA"]),
    (BLOCKWISE, 128, None, ["UTCQMMA"]),
    (("mxfp8", "mxfp8"), 16384, None, [r"UTCQMMA\.2CTA", "UTCCP"]),
    (("mxfp4", "mxfp4"), 16384, None, [r"UTCOMMA\.2CTA", "UTCCP"]),
    (("nvfp4", "nvfp4"), 16384, "halves", [r"UTCOMMA\.2CTA", "UTCCP"]),
    (("nvfp4", "nvfp4"), 128, None, ["UTCOMMA", "UTCCP", "STTM"]),
    ((None, "mxfp4"), 16384, None, [r"UTCHMMA\.2CTA", "STTM"]),
    ((None, "int4_1x32"), 128, None, ["UTCHMMA", "STTM"]),
    ((None, "int8_1xK"), 16384, "halves", [r"UTCHMMA\.2CTA", "STTM"]),
    (("fp8_1x128", "fp8_1x128"), 16384, None, [r"UTCQMMA\.2CTA"]),
    (("fp8_1xK", "fp8_1x128"), 128, "halves", ["UTCQMMA"]),
    (("fp8_1xK", "fp8_1xK"), 16384, None, [r"UTCQMMA\.2CTA"]),
    ((None, "nvfp4"), 128, "interleaved", ["UTCHMMA", "STTM"]),
)


def compile_grouped(capability, formats, m, gating):
    def product(x, w, sizes, bias):
        epilogue = gating and pg.swiglu(gating)
        return pg.grouped_matmul(x, w, sizes, bias=bias, epilogue=epilogue, transpose_rhs=True, backend="blackwell")

    x, w = stored(formats[0], m, 7168), stored(formats[1], 32, 4096, 7168)
    return absent_gpu.compile_for(capability, product, x, w, shaped(32, dtype=jnp.int32), shaped(32, 4096))


def compile_dense(capability, dtype, transpose_out):
    operand = shaped(8192, 8192, dtype=dtype)
    return absent_gpu.compile_for(
        capability, lambda x, w: pg.matmul(x, w, transpose_out=transpose_out), operand, operand
    )


def compile_prepared(prepares):
    w = pg.quantize(jnp.ones((8, 256, 2880)), "mxfp4")
    with pg.testing.simulate("sm_100"):
        w = pg.prepare(w) if prepares else w
    product = functools.partial(pg.grouped_matmul, transpose_rhs=True)
    return absent_gpu.compile_for(100, product, stored("mxfp4", 16, 2880), w, shaped(8, dtype=jnp.int32))


@pytest.mark.exhaustive(off_device=True)
@unittest.skipIf(ON_GPU or not absent_gpu.CAN_COMPILE, "needs the `compile` dependency group, and no GPU")
class MachineCodeTest(parameterized.TestCase):
    def check(self, compile, capability, *args, instructions):
        compiled = absent_gpu.process_for(capability).submit(compile, capability, *args).result()
        self.assertIn(f".target sm_{capability}a", compiled.ptx)
        for instruction in (*instructions, "UTMALDG", "UTMASTG", "LDTM", "UTCBAR"):
            self.assertTrue(re.search(instruction, compiled.sass), instruction)
        self.assertEqual(compiled.spilled_bytes, 0)
        self.assertEqual(compiled.launches.count("custom-call"), 1)
        return compiled

    @parameterized.parameters((capability, *case) for capability in (100, 103) for case in GROUPED)
    def test_grouped(self, capability, formats, m, gating, instructions):
        compiled = self.check(compile_grouped, capability, formats, m, gating, instructions=instructions)
        if formats[0] is None:
            self.assertEqual((compiled.launches, compiled.temporary_bytes), (["custom-call"], 0))

    @parameterized.parameters((100, "bfloat16", False), (103, "float16", True), (100, "float32", False))
    def test_dense(self, capability, dtype, transpose_out):
        self.check(compile_dense, capability, dtype, transpose_out, instructions=[r"UTCHMMA\.2CTA"])

    def test_prepared_scales_are_not_laid_out_again(self):
        plain, prepared = absent_gpu.process_for(100).map(compile_prepared, (False, True))
        self.assertIn("UTCOMMA", plain.sass)
        self.assertGreater(plain.temporary_bytes, 8 * 256 * 90)
        self.assertLess(prepared.temporary_bytes, 2 * 16 * 92)
