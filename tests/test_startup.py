"""What a program pays before its first product runs."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import jax
from absl.testing import parameterized
from jax.experimental.mosaic.gpu.fragmented_array import mgpu_lib

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.ops import launch
from tests.absent_gpu import CAN_COMPILE, compile_for_h100
from tests.harness import shaped

_IMPORT = """
import sys, jax, jax.numpy
before = set(sys.modules)
import pallas_gemm
from jax._src import xla_bridge
print(xla_bridge.backends_are_initialized(), *set(sys.modules) - before)
"""
_CACHED = """
import jax, numpy as np, pallas_gemm as pg
jax.monitoring.register_event_listener(lambda event, **_: print(event))
x, w = np.ones((64, 128), "bfloat16"), np.ones((2, 128, 128), "bfloat16")
product = jax.jit(lambda x, w, sizes: pg.grouped_matmul(x, w, sizes, epilogue=jax.nn.relu))
assert (np.asarray(product(x, w, np.int32([30, 34]))) == 128).all()
"""


def output_of(program, **environment):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


class StartupTest(parameterized.TestCase):
    def test_import_touches_no_device_and_loads_nothing_slow(self):
        started, *modules = output_of(_IMPORT).split()
        self.assertEqual(started, "False")
        slow = (
            "jax.experimental.pallas",
            "jax.experimental.mosaic",
            "flax",
            "triton",
            "safetensors",
        )
        self.assertEmpty([name for name in modules if name.startswith(slow)])

    def test_second_process_finds_the_program_in_the_persistent_cache(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        settings = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        self.assertIn("cache_misses", output_of(_CACHED, **settings))
        events = output_of(_CACHED, **settings)
        self.assertIn("cache_hits", events)
        self.assertNotIn("cache_misses", events)

    @unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
    @parameterized.parameters("skinny", "hopper")
    def test_layers_of_one_shape_compile_one_kernel(self, backend):
        def model(x, weights):
            for w in weights:
                x = pg.matmul(x, w, epilogue=lambda acc: jax.nn.relu(acc), backend=backend)
            return x

        with mock.patch.object(launch, "launch", wraps=launch.launch) as traced:
            compiled = compile_for_h100(model, shaped(24, 520), [shaped(520, 520)] * 32)
        self.assertEqual(compiled.launches.count("custom-call"), 32)
        self.assertEqual((traced.call_count, compiled.ptx.count(".entry")), (1, 1))

    @unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
    def test_ptxas_is_asked_its_version_once(self):
        compile_for_h100(pg.matmul, shaped(520, 520), shaped(520, 520))
        asked = mgpu_lib._mosaic_gpu_ext._get_ptxas_isa_version.cache_info()
        self.assertEqual(asked.misses, 1)
        self.assertGreater(asked.hits, 10)

    @unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
    def test_host_code_copies_descriptors_by_words(self):
        compiled = compile_for_h100(pg.matmul, shaped(520, 520), shaped(520, 520))
        [size] = re.findall(r"\.param \.align 64 \.b8 \w+\[(\d+)\]", compiled.ptx)
        self.assertIn(f"llvm.array<{int(size) // 8} x i64>", compiled.passes)
        self.assertNotIn(f"llvm.array<{size} x i8>", compiled.passes)
