"""Building on first use: the cache, many processes at once, and machines where it cannot be done."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm import _dispatch
from pallas_gemm._backends.ffi import build_for
from pallas_gemm._backends.native import compilers, library, store
from pallas_gemm._dispatch import tuning_cache
from pallas_gemm.configs import FfiConfig
from tests.harness import shaped

CPU, HOPPER = build_for("cpu"), build_for("sm_90")
_USER = """
import numpy as np, pallas_gemm as pg
print(pg.matmul(np.ones((1, 3), "float32"), np.ones((3, 2), "float32"), backend="ffi").tolist())
"""


def obtain(build):
    return store.obtain(build, library._opened)


def halved(x, w):
    """A product for which "ffi" is the default on a GPU."""
    return pg.matmul(x, w, epilogue=lambda acc: 0.5 * acc)


@pytest.mark.slow
class BuildTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_device("cpu"))
        self.assertIsInstance(library.load(CPU, "cpu"), library.Library)
        self.real = store.path_of(CPU)
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.cached = self.folder / "cache" / "ffi" / self.real.name
        self.enterContext(mock.patch.dict(os.environ, PALLAS_GEMM_CACHE_DIR=str(self.folder / "cache")))
        self.enterContext(mock.patch.dict(library._outcomes, clear=True))

    def script(self, name, body):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\necho >> {self.folder}/runs\nfor last; do :; done\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def use_quick_compiler(self, seconds=0):
        """It writes half of the real library, waits, and writes it whole."""
        os.environ["CXX"] = self.script(
            "cxx", f"head -c 999 {self.real} > $last; sleep {seconds}; cp {self.real} $last"
        )

    def runs(self):
        return len((self.folder / "runs").read_text())

    def check_failure(self, columns, *phrases):
        """Each test has its own `columns`, or JAX would reuse another's trace."""
        x, w = np.ones((8, 3), "float16"), np.ones((3, columns), "float16")
        with self.assertRaises(pg.UnsupportedError) as caught:
            pg.matmul(x, w, backend="ffi")
        with pg.testing.simulate("sm_90"):
            [entry] = pg.explain(halved, x, w)
            self.assertNotIn("pallas_gemm_ffi", jax.jit(halved).lower(x, w).as_text())
        self.assertNotEqual(entry.backend, "ffi")
        for phrase in phrases:
            self.assertIn(phrase, str(caught.exception))
            self.assertIn(phrase, entry.rejected["ffi"])
        np.testing.assert_array_equal(pg.matmul(x, w), 3)

    def test_no_compiler(self):
        os.environ["CXX"] = str(self.folder / "absent")
        self.check_failure(88, "needs a C++ compiler", "apt install g++")

    def test_failed_build_shows_the_message_and_is_tried_once(self):
        os.environ["CXX"] = self.script("cxx", "echo 'fatal error: stdint.h: No such file' >&2; exit 1")
        self.check_failure(104, "stdint.h: No such file", "apt install g++")
        self.assertEqual(self.runs(), 1)
        self.assertEqual([path.suffix for path in self.cached.parent.iterdir()], [".lock"])

    def test_tuning_without_a_compiler(self):
        os.environ["CXX"] = str(self.folder / "absent")
        x, w = shaped(8, 3), shaped(3, 120)
        with pg.testing.simulate("sm_90"):
            with mock.patch.object(tuning_cache, "fastest_first", return_value=[FfiConfig()]) as tuned:
                [entry] = pg.explain(halved, x, w)
            self.assertIn("needs a C++ compiler", entry.rejected["ffi"])
            self.assertNotIn("ffi", [entry.backend, *_dispatch.tunable_backends(*tuned.call_args.args)])

    def test_build_that_gives_no_library(self):
        os.environ["CXX"] = self.script("cxx", "echo rubbish > $last")
        self.assertIn("cannot be loaded", library.load(CPU, "cpu"))
        self.assertFalse(self.cached.exists())

    def test_no_nvcc(self):
        os.environ["CUDACXX"] = str(self.folder / "absent")
        self.assertRegex(library.load(HOPPER, "cuda"), "needs nvcc.*the extra `cuda`")

    def test_next_nvcc_is_tried(self):
        paths = [self.script("old", "echo unsupported; exit 1"), self.script("new", f"cp {self.real} $last")]
        with mock.patch.object(compilers, "_nvcc_paths", return_value=list(map(pathlib.Path, paths))):
            self.assertTrue(obtain(HOPPER).pallas_gemm_operations())
        self.assertEqual(self.runs(), 2)

    def test_processes_that_start_together_build_once(self):
        self.use_quick_compiler(seconds=3)
        environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
        users = [
            subprocess.Popen([sys.executable, "-c", _USER], stdout=subprocess.PIPE, env=environment) for _ in range(3)
        ]
        self.assertEqual([json.loads(user.communicate(timeout=200)[0]) for user in users], [[[3, 3]]] * 3)
        self.assertEqual(self.runs(), 1)

    def test_filled_cache_needs_no_compiler(self):
        self.cached.parent.mkdir(parents=True)
        shutil.copy(self.real, self.cached)
        os.environ["CXX"] = str(self.folder / "absent")
        self.assertTrue(obtain(CPU).pallas_gemm_operations())

    @parameterized.parameters(
        lambda whole: b"",
        lambda whole: b"rubbish",
        lambda whole: whole[: len(whole) // 3],
        lambda whole: whole[:-1],
        lambda whole: whole[:8192] + bytes(4096) + whole[12288:],
    )
    def test_damaged_file_is_built_again_and_never_loaded(self, damage):
        self.cached.parent.mkdir(parents=True)
        self.cached.write_bytes(damage(self.real.read_bytes()))
        self.use_quick_compiler()
        with mock.patch.object(library, "_opened", wraps=library._opened) as opened:
            obtain(CPU)
        self.assertNotIn(mock.call(self.cached), opened.call_args_list)
        self.assertEqual(self.cached.read_bytes(), self.real.read_bytes())

    def test_cache_that_cannot_be_written(self):
        (self.folder / "cache").write_text("a file in the folder's place")
        self.use_quick_compiler()
        self.assertTrue(obtain(CPU).pallas_gemm_operations())

    def test_changed_source_gets_a_new_file(self):
        sources = pathlib.Path(shutil.copytree(compilers.SOURCES, self.folder / "sources"))
        with mock.patch.object(compilers, "SOURCES", sources):
            self.assertEqual(store.path_of(CPU).name, self.real.name)
            (sources / "numbers.h").write_text("")
            self.assertNotEqual(store.path_of(CPU).name, self.real.name)


class HandlerTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"k": 4}, "shape does not fit"),
        ({"roles": [0, 99]}, "unknown role"),
        ({"groups": 2}, "no sizes or offsets"),
        ({"plane_splits": [9]}, "plane splits"),
        ({"code": [0, 3, 0]}, "missing operand"),
    )
    def test_call_that_would_leave_its_arrays_is_refused(self, changes, message):
        given = {"roles": [0, 1], "blocks": [], "plane_splits": [], "code": [], "k": 3, "experts": 1, "groups": 0}
        given |= {"size_cap": 9, "gating": 0, "tile_m": 1, "tile_k": 1, "warps": 1, **changes}
        attributes = {name: (np.uint32 if name == "code" else np.int32)(value) for name, value in given.items()}
        call = jax.ffi.ffi_call(library.load(CPU, "cpu").target, shaped(1, 2, 5))
        x, w = np.ones((2, 1, 3), "float32"), np.ones((1, 3, 5), "float32")
        with jax.default_device("cpu"), self.assertRaisesRegex((ValueError, jax.errors.JaxRuntimeError), message):
            call(x, w, transpose_rhs=False, transpose_out=False, **attributes).block_until_ready()


@unittest.skipIf(compilers.why_none("sm_90"), "needs nvcc")
@pytest.mark.slow
class CudaBuildTest(parameterized.TestCase):
    def test_builds_for_hopper_without_spills(self):
        with tempfile.TemporaryDirectory() as folder:
            built = pathlib.Path(folder, "sm_90.so")
            command = [*compilers.commands(HOPPER)[0], "--resource-usage", "-o", built]
            report = subprocess.run(command, capture_output=True, text=True)
            self.assertEqual(report.returncode, 0, report.stderr)
            self.assertTrue(library._opened(built).pallas_gemm_product)
        self.assertIn(" 0 bytes spill", report.stderr)
        self.assertNotRegex(report.stderr, r"[1-9]\d* bytes spill")
