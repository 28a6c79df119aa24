"""The contract on the "ffi" backend: its CUDA kernel on an NVIDIA GPU, and elsewhere its CPU handler."""

from tests.contract import test_dense, test_epilogue, test_grouped, test_quantized
from tests.kernels import test_pointwise


class OnFfi:
    backend = "ffi"
    __test__ = True


class FfiDenseTest(OnFfi, test_dense.Dense):
    pass


class FfiGroupedTest(OnFfi, test_grouped.Grouped):
    pass


class FfiEpilogueTest(OnFfi, test_epilogue.Epilogue):
    pass


class FfiQuantizedTest(OnFfi, test_quantized.Quantized):
    pass


class FfiPointwiseTest(OnFfi, test_pointwise.Pointwise):
    pass
