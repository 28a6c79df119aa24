"""The contract suite on the Blackwell kernel: on that GPU, and otherwise in the interpreter and in the emulator."""

import unittest

import pytest

from tests.contract import test_dense, test_epilogue, test_grouped, test_quantized
from tests.harness import ON_BLACKWELL, ON_GPU
from tests.kernels import test_blackwell_configs

_SUITES = (
    test_dense.Dense,
    test_grouped.Grouped,
    test_epilogue.Epilogue,
    test_quantized.Quantized,
    test_blackwell_configs.Configs,
)


@pytest.mark.exhaustive
@unittest.skipIf(ON_GPU and not ON_BLACKWELL, "another GPU adds nothing to a run on the CPU")
class OnBlackwell:
    __test__ = False
    backend = "blackwell"


class Emulated(OnBlackwell):
    is_emulated = True


for suite in _SUITES:
    for way in (OnBlackwell, Emulated):
        name = f"{suite.__name__}{way.__name__}Test"
        globals()[name] = type(suite)(name, (way, suite), {"__test__": True, "__module__": __name__})
del suite, way
