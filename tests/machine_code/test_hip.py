"""The HIP kernel's machine code for each chip. `.ci/hip` installs a clang, and names it in HIPCXX."""

import dataclasses
import os
import pathlib
import re
import subprocess
import tempfile
import unittest
from unittest import mock

import jax
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.hip import builds, limits
from pallas_gemm._backends.native import compilers
from pallas_gemm._core import device
from pallas_gemm.configs import HipConfig
from tests.harness import shaped

# These are near the limit of registers on AMD, with 8 and with 16 warps.
WIDEST = HipConfig(block_m=256, block_n=160, warp_m=128, warp_n=80, stages=2)
CROWDED = HipConfig(block_m=256, consumer_warps=8, a_warps=4, b_warps=4, stages=2)
VARIANTS = {
    "large": builds.Variant("bfloat16", "bfloat16", False, limits.LARGE),
    "large_nk": builds.Variant("float16", "float32", True, limits.LARGE),
    "small": builds.Variant("float16", "float16", False, limits.SMALL),
    "small_nk": builds.Variant("bfloat16", "float32", True, limits.SMALL),
}
AT_THE_LIMITS = {
    "widest": builds.Variant("bfloat16", "bfloat16", False, WIDEST),
    "crowded": builds.Variant("bfloat16", "float32", False, CROWDED),
}


def real(arch):
    return dataclasses.replace(device.SIMULATED_DEVICES[arch], simulated=False)


def compiled(variant, arch, *flags):
    """What the compiler wrote, and what it said."""
    with tempfile.TemporaryDirectory() as folder:
        command, path = compilers.commands(builds.of_kernel(variant, real(arch)))[0], pathlib.Path(folder, "kernel")
        done = subprocess.run([*command, *flags, "-o", path], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return path.read_bytes(), done.stderr


def lowered(arch):
    """The program of a product on "hip", as a machine with that chip would lower it."""
    product = jax.jit(lambda x, w: pg.matmul(x, w, backend="hip"))
    jax.clear_caches()
    with mock.patch.object(device, "describe", return_value=real(arch)):
        traced = product.trace(shaped(33, 67), shaped(67, 131))
        text = traced.lower(lowering_platforms=(real(arch).platform,)).as_text()
    jax.clear_caches()
    return text


@unittest.skipUnless(os.environ.get("HIPCXX"), "needs a clang in HIPCXX")
class AmdTest(parameterized.TestCase):
    @parameterized.product(arch=["gfx942", "gfx950"], name=[*VARIANTS, *AT_THE_LIMITS])
    def test_mfma_and_no_spills(self, arch, name):
        variant = (VARIANTS | AT_THE_LIMITS)[name]
        config, code = variant.config, compiled(variant, arch, "-S", "-Wall", "-Werror")[0].decode()
        terms, suffix = 16 if arch == "gfx942" else 32, "bf16" if variant.dtype == "bfloat16" else "f16"
        products = re.findall(r"\bv_mfma\w+", code)
        self.assertEqual(set(products), {f"v_mfma_f32_16x16x{terms}_{suffix}"})
        self.assertGreaterEqual(len(products), config.warp_m * config.warp_n * config.warp_k // (16 * 16 * terms))
        for field in ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size", "group_segment_fixed_size"):
            self.assertEqual(re.findall(rf"\.{field}: +(\d+)", code), ["0"], field)
        self.assertLen(re.findall(r"\bs_barrier\b", code), 1)  # After that, the roles meet only at the counters.
        for instruction in ("global_load_dwordx4", "ds_write_b128", "ds_read_b128", "ds_add_u32", "s_sleep"):
            self.assertIn(instruction, code)
        self.assertNotIn("flat_", code.replace("flat_work", "").replace("flat_scratch", ""))

    @parameterized.parameters("gfx942", "gfx950")
    def test_program_is_one_call_that_holds_its_kernel(self, arch):
        text = lowered(arch)
        self.assertEqual(re.findall(r"custom_call @(\w+)", text), ["pallas_gemm_ffi_hip_rocm"])
        self.assertIn(f"amdgcn-amd-amdhsa--{arch}", text)
        self.assertNotIn("stablehlo.pad", text)
        self.assertNotIn(tempfile.gettempdir() + "/", text)


@pytest.mark.exhaustive(off_device=True)
@unittest.skipIf(compilers.why_none("sm_90"), "needs nvcc")
class HopperTest(parameterized.TestCase):
    @parameterized.parameters(*VARIANTS)
    def test_no_spills(self, name):
        _, report = compiled(VARIANTS[name], "sm_90", "--resource-usage")
        self.assertIn(" 0 bytes stack frame, 0 bytes spill stores", report)

    def test_program_is_one_call(self):
        self.assertEqual(re.findall(r"custom_call @(\w+)", lowered("sm_90")), ["pallas_gemm_ffi_hip_cuda"])
