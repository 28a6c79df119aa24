"""The contract on the "ffi" backend: its CUDA kernel on an NVIDIA GPU, and elsewhere its CPU handler."""

from tests import (
    test_contract_dense,
    test_contract_epilogue,
    test_contract_grouped,
    test_contract_quantized,
    test_pointwise,
)


class OnFfi:
    backend = "ffi"
    __test__ = True


class FfiDenseTest(OnFfi, test_contract_dense.Dense):
    pass


class FfiGroupedTest(OnFfi, test_contract_grouped.Grouped):
    pass


class FfiEpilogueTest(OnFfi, test_contract_epilogue.Epilogue):
    pass


class FfiQuantizedTest(OnFfi, test_contract_quantized.Quantized):
    pass


class FfiPointwiseTest(OnFfi, test_pointwise.Pointwise):
    pass
