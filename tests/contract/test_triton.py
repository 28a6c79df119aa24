"""The contract suite on the Triton kernel: on the GPU at hand, and otherwise in the interpreter as for gfx942.

The classes named `Printed...` run the source that the Triton package gets, without a GPU in that package's interpreter.
"""

import jax
import pytest

from tests.contract import test_dense, test_epilogue, test_gradient, test_grouped, test_quantized
from tests.harness import ON_GPU
from tests.kernels import test_pointwise
from tests.triton_compiler import HAS_PACKAGE, printed_for, without_pallas_lowering


class OnTriton:
    __test__ = True
    backend = "triton"


class Printed:
    arch = "gfx942"

    def setUp(self):
        if not HAS_PACKAGE:
            self.skipTest("needs the Triton package")
        super().setUp()
        if ON_GPU:  # JAX keeps traces.
            jax.clear_caches()
            self.addCleanup(jax.clear_caches)
        self.enterContext(without_pallas_lowering() if ON_GPU else printed_for(self.arch))


@pytest.mark.exhaustive
class DenseTest(OnTriton, test_dense.Dense):
    pass


@pytest.mark.exhaustive
class GroupedTest(OnTriton, test_grouped.Grouped):
    pass


@pytest.mark.exhaustive
class EpilogueTest(OnTriton, test_epilogue.Epilogue):
    pass


@pytest.mark.exhaustive
class QuantizedTest(OnTriton, test_quantized.Quantized):
    pass


@pytest.mark.exhaustive
class PointwiseTest(OnTriton, test_pointwise.Pointwise):
    pass


@pytest.mark.exhaustive
class PrintedDenseTest(Printed, OnTriton, test_dense.Dense):
    pass


@pytest.mark.exhaustive
class PrintedGroupedTest(Printed, OnTriton, test_grouped.Grouped):
    pass


@pytest.mark.exhaustive
class PrintedEpilogueTest(Printed, OnTriton, test_epilogue.Epilogue):
    pass


@pytest.mark.exhaustive
class PrintedQuantizedTest(Printed, OnTriton, test_quantized.Quantized):
    pass


@pytest.mark.exhaustive
class PrintedPointwiseTest(Printed, OnTriton, test_pointwise.Pointwise):
    pass


@pytest.mark.exhaustive
class PrintedGradientTest(Printed, OnTriton, test_gradient.Gradient):
    pass
