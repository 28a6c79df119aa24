"""What jaxlib's launcher is told of a kernel that the Triton package has compiled."""

import functools
import tempfile
import unittest
from unittest import mock

import jax
from absl.testing import parameterized
from jaxlib import gpu_triton

import pallas_gemm as pg
from pallas_gemm._compat import triton_launcher
from pallas_gemm.configs import TritonConfig
from tests import absent_gpu
from tests.harness import shaped
from tests.triton_compiler import CAN_COMPILE, HAS_PACKAGE, chosen_for, field, kernel_call, lower_with_package

OPERANDS = shaped(40, 32), shaped(32, 32)
PRODUCT = functools.partial(pg.matmul, config=TritonConfig(tile_m=16, tile_n=32, warps=2, triton_package=True))


@unittest.skipUnless(HAS_PACKAGE, "needs the Triton package")
class RocmTest(parameterized.TestCase):
    @parameterized.parameters(("gfx942", 2), ("gfx1250", 1))
    def test_program_holds_the_code_and_no_temporary_path(self, arch, warps_of_64):
        program, [binary] = lower_with_package(arch, PRODUCT, *OPERANDS)
        call = kernel_call(program)
        self.assertEqual(field(call, 1, 1, 11, 1), binary.asm["hsaco"])
        self.assertEqual((field(call, 1, 1, 2), field(call, 1, 2)), (warps_of_64, 3))
        self.assertNotIn(f"{tempfile.gettempdir()}/tmp".encode(), call)

    def test_exported_program_holds_the_code(self):
        unchecked = [jax.export.DisabledSafetyCheck.custom_call(triton_launcher.TARGET)]
        with chosen_for("gfx942"):
            exported = jax.export.export(jax.jit(PRODUCT), platforms=["rocm"], disabled_checks=unchecked)(*OPERANDS)
        self.assertStartsWith(field(kernel_call(exported.mlir_module()), 1, 1, 11, 1), b"\x7fELF")

    def test_half_of_the_launchers_warp_is_refused(self):
        product = functools.partial(pg.matmul, config=TritonConfig(tile_m=16, tile_n=32, warps=1, triton_package=True))
        with chosen_for("gfx1250"), self.assertRaisesRegex(ValueError, "warps: got 1, expected at least 2"):
            jax.eval_shape(product, *OPERANDS)


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class CudaTest(parameterized.TestCase):
    def test_message_is_what_jaxlib_would_write(self):
        program, [binary] = lower_with_package("sm_80", PRODUCT, *OPERANDS)
        kernel = gpu_triton.TritonKernel("pallas_gemm_triton", 2, 1, binary.metadata.shared, binary.asm["ptx"], "", 80)
        call = gpu_triton.TritonKernelCall(kernel, 3, 1, 1, [gpu_triton.create_array_parameter(0, 16)] * 3)
        self.assertEqual(kernel_call(program), call.to_proto("pallas_gemm_triton", b""))

    def test_xla_compiles_the_program(self):
        self.assertEqual(absent_gpu.compile_for(120, PRODUCT, *OPERANDS).launches, ["custom-call"])

    def test_launcher_prefers_the_image_to_the_text(self):
        """ROCm's launcher has the same source. Without an image, it would take the text for a file's name."""
        _, [binary] = lower_with_package("gfx942", PRODUCT, *OPERANDS)

        def compile_launch():
            out = shaped(40, 32)
            return absent_gpu.compile_for(
                80, lambda *args: triton_launcher.launch(binary, "a", args, out, 3), *OPERANDS
            )

        self.assertEqual(compile_launch().launches, ["custom-call"])
        with mock.patch.dict(binary.asm, hsaco=b""), self.assertRaisesRegex(Exception, "ptxas"):
            compile_launch()
