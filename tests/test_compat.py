"""A change in one of JAX's private modules breaks only the code that needs that module."""

import sys
import types
import unittest
from unittest import mock

from absl.testing import parameterized
from jax.interpreters import mlir
from jaxlib.mlir import ir

from pallas_gemm._compat import compile_time
from tests.absent_gpu import CAN_COMPILE
from tests.test_startup import output_of

_WITHOUT_AN_INTERPRETER = """
import importlib, pkgutil, sys
for name in ("gpu_callbacks", "jaxpr_interpret", "shared_memory"):
    sys.modules[f"jax._src.pallas.mosaic_gpu.interpret.{name}"] = None
for name in ("thread_map", "utils"):
    sys.modules[f"jax._src.pallas.mosaic.interpret.{name}"] = None

import numpy as np, pallas_gemm as pg
from pallas_gemm._backends import mosaic
from tests.absent_gpu import compile_for

for module in pkgutil.walk_packages(mosaic.__path__, mosaic.__name__ + "."):
    importlib.import_module(module.name)
x, product = np.ones((128, 128), "bfloat16"), lambda x: pg.matmul(x, x, backend="blackwell")
print("tcgen05.mma" in compile_for(100, product, x).ptx, "pallas_gemm._compat.interpreter" in sys.modules)
try:
    with pg.testing.simulate("sm_100"):
        product(x)
except ImportError as error:
    print(error)
"""
_HOST_CODE = """
llvm.func @host(%given: !llvm.ptr) {{
  %one = llvm.mlir.constant(1 : i64) : i64
  %buffer = llvm.alloca %one x {type} : (i64) -> !llvm.ptr
  {uses}
  llvm.return
}}
"""
_LOAD = "llvm.load %buffer : !llvm.ptr -> {type}\n"
_BYTES = "!llvm.array<128 x i8>"


class InterpreterTest(parameterized.TestCase):
    @unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
    def test_only_a_simulation_needs_it(self):
        real, simulated = output_of(_WITHOUT_AN_INTERPRETER).splitlines()
        self.assertEqual(real, "True False")
        self.assertIn("interpret", simulated)


class CompileTimePatchTest(parameterized.TestCase):
    def patched(self, type=_BYTES, uses=_LOAD, arguments=lambda body: [body.operations[1].result]):
        """Returns the host code before and after Mosaic has called the patch."""
        scratch = types.SimpleNamespace(host_init=[])
        compile_time.copy_descriptors_by_words(types.SimpleNamespace(scratch=scratch))
        with mlir.make_ir_context():
            module = ir.Module.parse(_HOST_CODE.format(type=type, uses=uses.format(type=type)))
            before, [callback] = str(module), scratch.host_init
            callback(*arguments(module.body.operations[0].regions[0].blocks[0]))
            return before, str(module)

    def test_bytes_become_words(self):
        before, after = self.patched()
        self.assertEqual(after, before.replace("128 x i8", "16 x i64"))
        self.assertNotEqual(after, before)

    @parameterized.parameters(
        {"type": "!llvm.array<128 x i32>"},
        {"type": "!llvm.array<100 x i8>"},
        {"type": "i64"},
        {"uses": _LOAD * 2},
        {"uses": "llvm.ptrtoint %buffer : !llvm.ptr to i64"},
        {"arguments": lambda body: body.arguments},
        {"arguments": lambda body: [body.operations[1].result, 0]},
    )
    def test_other_host_code_is_left_alone(self, **change):
        self.assertEqual(*self.patched(**change))

    def test_other_launch_contexts_are_left_alone(self):
        for scratch in (None, types.SimpleNamespace(), types.SimpleNamespace(host_init={})):
            before = repr(scratch)
            compile_time.copy_descriptors_by_words(types.SimpleNamespace(scratch=scratch))
            self.assertEqual(repr(scratch), before)

    def test_no_version_is_cached_where_mosaic_asks_for_none(self):
        extension = types.SimpleNamespace()
        library = types.SimpleNamespace(_mosaic_gpu_ext=extension)
        for module in (None, types.SimpleNamespace(), types.SimpleNamespace(mgpu_lib=library)):
            with mock.patch.dict(sys.modules, {"jax.experimental.mosaic.gpu.fragmented_array": module}):
                compile_time.cache_ptxas_version()
        self.assertEmpty(vars(extension))
