"""The contract suite on the Triton kernel: on the GPU at hand, and otherwise in the interpreter as for gfx942."""

import pytest

from tests.contract import test_dense, test_epilogue, test_grouped, test_quantized
from tests.kernels import test_pointwise


class OnTriton:
    __test__ = True
    backend = "triton"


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
