"""The one-pass kernels for blockwise FP8 must give what jax.numpy gives on a CPU."""

import unittest

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core.device import current_device
from pallas_gemm._formats import FORMATS
from pallas_gemm._primitives.quantize import Quantize
from tests.absent_gpu import CAN_COMPILE, compile_for_h100
from tests.harness import BF16, F16, F32, ON_HOPPER, ProductTest, also_emulated, shaped


def by_rows(array):
    return pg.quantize(array, "fp8_1x128")


def by_squares(array):
    return pg.quantize(array, "fp8_128x128")


def transposed(array):
    """As the recipe quantizes `[K, N]` weights."""
    operation = Quantize(device=current_device(), format=FORMATS["fp8_128x128"], rounding="exact")
    return pg.QArray(*jax.jit(operation.encode_transposed)(array), "fp8_128x128")


class QuantizeKernelTest(parameterized.TestCase):
    @unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
    @parameterized.parameters(
        (by_rows, 7168, BF16), (jax.vmap(by_rows, 1), 2880, F32), (by_squares, 2880, BF16), (transposed, 7168, BF16)
    )
    def test_one_clean_kernel(self, function, k, dtype):
        compiled = compile_for_h100(function, shaped(1, 4096, k, dtype=dtype))
        self.assertEqual(compiled.launches, ["custom-call"])
        self.assertLessEqual(compiled.temporary_bytes, 16)  # jax 0.11 counts as much as two pointers to the results.
        self.assertEqual(compiled.spilled_bytes, 0)


@also_emulated
class ResultTest(ProductTest):
    backend = "hopper"

    def check(self, function, array, reference=None, kernels=1):
        if not (ON_HOPPER or self.is_emulated):
            self.skipTest("the kernel has no twin for the interpreter")
        with jax.default_device("cpu"), pg.testing.simulate("sm_90"):  # A simulation leaves this to jax.numpy.
            expected = (reference or function)(array)
        actual = self.by_kernels(kernels, function, array)
        np.testing.assert_array_equal(actual.scales, expected.scales)
        np.testing.assert_array_equal(np.asarray(actual.values).astype(F32), np.asarray(expected.values).astype(F32))

    def uneven(self, shape, dtype):
        return (self.rng.standard_normal(shape) * 4.0 ** self.rng.integers(-6, 6, (*shape[:-1], 1))).astype(dtype)

    @parameterized.parameters((BF16, (1000, 2880)), (BF16, (37, 336)), (F16, (3, 7, 48)), (F32, (333, 1024)))
    def test_same_bits_as_the_cpu(self, dtype, shape):
        array = self.uneven(shape, dtype)
        rows = array.reshape(-1, shape[-1])
        rows[0], rows[1, 0], rows[2, 5], rows[3, -1], rows[4, 2] = 0, -0.0, np.nan, np.inf, 449
        self.check(by_rows, array)

    @parameterized.product(
        dtype=(BF16, F16, F32), shape=((2, 144, 272), (2, 131, 272), (2, 144, 264)), transposes=(False, True)
    )
    def test_square_blocks(self, dtype, shape, transposes):
        array = self.uneven(shape, dtype)
        array[0, :128, :128], array[0, 77, 201], array[0, -1, 2], array[1, 5, -1] = -0.0, -np.nan, -np.inf, -60000
        function = transposed if transposes else by_squares
        reference = (lambda array: by_squares(array.mT)) if transposes else None
        self.check(function, array, reference, kernels=int(shape[-1] % 16 == 0))
