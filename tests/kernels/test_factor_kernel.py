"""All three ways to round a weight gradient's factor to FP8 give the same numbers."""

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.auxiliary import factor_kernel
from pallas_gemm._core import WeightGradient
from pallas_gemm._core.device import current_device
from pallas_gemm._core.factor_blocks import Blocks, rescaled
from pallas_gemm._core.weight_gradient import Gathered
from tests.harness import BF16, F16, F32, ON_HOPPER, ProductTest, also_emulated

_ROWS = 300


def _blocks():
    types = {"dtype": np.dtype(BF16), "out_dtype": np.dtype(BF16), "precision": None}
    problem = WeightGradient(m=_ROWS, p=1, q=1, experts=2, groups=3, **types)
    return Blocks.of(problem, pg.Groups.from_offsets(np.int32([2, 150, 160, 290]), np.int32([1, -1, 0])))


def _factor(rng, width, dtype):
    """It has ties, subnormals, a column of zeros, and numbers that are not finite."""
    factor = (rng.standard_normal((_ROWS, width)) * 4.0 ** rng.integers(-6, 6, (_ROWS, width))).astype(dtype)
    factor[:, 0], factor[:, 1], factor[2, 1] = 0, (np.arange(_ROWS) - 150) / 2**10, 448
    factor[140, 2], factor[200, 3], factor[150:160] = np.nan, np.inf, np.nan
    return factor


class RoundedTest(parameterized.TestCase):
    def test_plain_rows_hold_the_quantized_numbers(self):
        @jax.jit
        def both(factor):
            blocks = _blocks()
            rows, units = blocks.rounded(factor, np.dtype(F32))
            units = rescaled(np.full((2, 1, 1), 64, F32), units, np.ones((2, 1), F32))[..., 0]
            return rows, units, pg.dequantize(blocks.quantized(factor), F32).mT.reshape(rows.shape)

        rows, units, expected = jax.device_get(both(_factor(np.random.default_rng(0), 9, F32)))
        rows, expected = (each[:512].reshape(2, 256, 9) for each in (rows, expected))
        is_spoiled = np.isnan(expected).any(axis=1, keepdims=True)  # Such a column's sums are NaN either way.
        np.testing.assert_array_equal(np.isnan(rows).any(axis=1, keepdims=True), is_spoiled)
        units, expected = (np.where(is_spoiled, np.nan, each) for each in (units[:, None], expected))
        np.testing.assert_array_equal(rows * units, expected)


@also_emulated
class KernelTest(ProductTest):
    backend = "hopper"

    @parameterized.parameters((BF16, 136, False), (F16, 8, True), (F32, 68, True))
    def test_same_bits_as_xla(self, dtype, width, gathers):
        if not (ON_HOPPER or self.is_emulated):
            self.skipTest("the kernel has no twin for the interpreter")
        factor = _factor(self.rng, width, dtype)
        factor = Gathered(factor, self.rng.integers(-5, _ROWS + 5, _ROWS, np.int32)) if gathers else factor
        with jax.default_device("cpu"):
            expected = jax.jit(lambda factor: _blocks().quantized(factor))(factor)
        function = jax.jit(lambda factor: factor_kernel.quantized(_blocks(), factor, current_device()))
        actual = self.by_kernels(1, function, factor)
        np.testing.assert_array_equal(actual.scales, expected.scales)
        np.testing.assert_array_equal(np.asarray(actual.values).astype(F32), np.asarray(expected.values).astype(F32))
