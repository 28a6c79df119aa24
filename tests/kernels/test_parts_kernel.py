"""The kernel that adds up the parts of a weight gradient whose rows were split."""

import jax
import numpy as np
from absl.testing import parameterized

from pallas_gemm._backends.mosaic.auxiliary import parts_kernel
from pallas_gemm._core.device import current_device
from pallas_gemm._core.row_splits import RowSplits
from tests.harness import BF16, F16, F32, ON_HOPPER, ProductTest, also_emulated


@also_emulated
class PartsTest(ProductTest):
    backend = "hopper"

    @parameterized.parameters((BF16, (13, 88), 1), (F16, (1, 8), 1), (F32, (8, 130), 1), (F32, (3, 7), 0))
    def test_an_expert_gets_its_own_parts_alone(self, dtype, shape, kernels):
        if not (ON_HOPPER or self.is_emulated):
            self.skipTest("the kernel has no twin for the interpreter")
        shares, parts = np.int32([0, 0, 9, 12, 12, 16]), self.random(21, *shape, dtype=F32)
        parts[15] = np.nan
        expected = np.add.reduceat(parts.astype(float), [0, 1, 11, 15, 16])
        total = jax.jit(lambda *args: parts_kernel.total(*args, np.dtype(dtype), current_device()))
        self.assert_close(self.by_kernels(kernels, total, RowSplits(None, shares), parts), expected, dtype)
