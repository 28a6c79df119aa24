"""The one-pass kernel for "fp8_1x128" must give what jax.numpy gives on a CPU."""

import unittest

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests.absent_gpu import CAN_COMPILE, compile_for_h100
from tests.harness import BF16, F16, F32, ON_HOPPER, ProductTest, also_emulated, shaped


def quantize(array):
    return pg.quantize(array, "fp8_1x128")


class QuantizeKernelTest(parameterized.TestCase):
    @unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
    @parameterized.parameters((quantize, 7168, BF16), (jax.vmap(quantize, 1), 2880, F32))
    def test_one_clean_kernel(self, function, k, dtype):
        compiled = compile_for_h100(function, shaped(1, 4096, k, dtype=dtype))
        self.assertEqual(compiled.launches, ["custom-call"])
        self.assertLessEqual(compiled.temporary_bytes, 16)  # jax 0.11 counts as much as two pointers to the results.
        self.assertEqual(compiled.spilled_bytes, 0)


@also_emulated
class ResultTest(ProductTest):
    backend = "hopper"

    @parameterized.parameters((BF16, (1000, 2880)), (BF16, (37, 336)), (F16, (3, 7, 48)), (F32, (333, 1024)))
    def test_same_bits_as_the_cpu(self, dtype, shape):
        if not (ON_HOPPER or self.is_emulated):
            self.skipTest("the kernel has no twin for the interpreter")
        rng = self.rng
        array = (rng.standard_normal(shape) * 4.0 ** rng.integers(-6, 6, (*shape[:-1], 1))).astype(dtype)
        rows = array.reshape(-1, shape[-1])
        rows[0], rows[1, 0], rows[2, 5], rows[3, -1], rows[4, 2] = 0, -0.0, np.nan, np.inf, 449
        with jax.default_device("cpu"), pg.testing.simulate("sm_90"):  # A simulation leaves this to jax.numpy.
            expected = quantize(array)
        actual = self.by_kernels(1, quantize, array)
        np.testing.assert_array_equal(actual.scales, expected.scales)
        np.testing.assert_array_equal(np.asarray(actual.values).astype(F32), np.asarray(expected.values).astype(F32))
