"""The contract suite on the Triton kernel: on the GPU at hand, and otherwise in the interpreter as for gfx942."""

import pytest

from tests import (
    test_contract_dense,
    test_contract_epilogue,
    test_contract_grouped,
    test_contract_quantized,
    test_pointwise,
)


class OnTriton:
    __test__ = True
    backend = "triton"


@pytest.mark.sampled(one_in=3)
class DenseTest(OnTriton, test_contract_dense.Dense):
    pass


@pytest.mark.sampled(one_in=2)
class GroupedTest(OnTriton, test_contract_grouped.Grouped):
    pass


@pytest.mark.sampled(one_in=2)
class EpilogueTest(OnTriton, test_contract_epilogue.Epilogue):
    pass


@pytest.mark.sampled(one_in=3)
class QuantizedTest(OnTriton, test_contract_quantized.Quantized):
    pass


@pytest.mark.sampled(one_in=5)
class PointwiseTest(OnTriton, test_pointwise.Pointwise):
    pass
