"""When "hip" runs, what it refuses, and what it says on a machine that cannot build it."""

import dataclasses
import functools
import os
import pathlib
import tempfile
import types
from unittest import mock

import jax
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm import _dispatch
from pallas_gemm._api.explain import launches_in
from pallas_gemm._backends import hip
from pallas_gemm._backends.hip import builds, limits
from pallas_gemm._core import device
from pallas_gemm._dispatch import tuning_cache
from pallas_gemm.configs import HipConfig
from tests.harness import F16, F32, shaped, stored

X, W = shaped(200, 64), shaped(64, 72)


def real(arch):
    return dataclasses.replace(device.SIMULATED_DEVICES[arch], simulated=False)


def problem_of(x=X, w=W):
    [launch] = launches_in(jax.make_jaxpr(functools.partial(pg.matmul, backend="xla"))(x, w).jaxpr)
    return launch.problem


class OnGfx942(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_device("cpu"))
        self.enterContext(pg.testing.simulate("gfx942"))


class ChoiceTest(OnGfx942):
    @parameterized.parameters(*limits.CHIPS)
    def test_is_never_the_default_and_builds_nothing(self, arch):
        with pg.testing.simulate(arch), mock.patch.object(hip, "build", side_effect=AssertionError("built")):
            [entry] = pg.explain(pg.matmul, X, W)
        self.assertNotEqual(entry.backend, "hip")
        if arch != "sm_90":
            self.assertIn("named or tuned", entry.rejected["hip"])

    @parameterized.parameters(("gfx942", True), ("gfx950", True), ("sm_90", False))
    def test_is_tuned_on_amd(self, arch, is_tuned):
        with mock.patch.object(hip, "build", return_value=None):
            tunable = _dispatch.tunable_backends(problem_of(), device.SIMULATED_DEVICES[arch])
        self.assertEqual("hip" in tunable, is_tuned)

    def test_runs_when_tuned(self):
        with mock.patch.object(tuning_cache, "fastest_first", return_value=[limits.SMALL]):
            [entry] = pg.explain(pg.matmul, shaped(8, 24), shaped(24, 40))
        self.assertEqual((entry.backend, entry.config), ("hip", limits.SMALL))

    @parameterized.parameters(
        ("two bfloat16 or two float16", pg.matmul, shaped(8, 8, dtype=F32), shaped(8, 8, dtype=F32)),
        ("two bfloat16 or two float16", pg.matmul, shaped(8, 8), shaped(8, 8, dtype=F16)),
        ("two bfloat16", functools.partial(pg.matmul, transpose_rhs=True), shaped(8, 32), stored("mxfp4", 8, 32)),
        ("no epilogue", functools.partial(pg.matmul, epilogue=jax.nn.relu), X, W),
        ("no epilogue", functools.partial(pg.matmul, epilogue=pg.Epilogue(lambda _, up: up, gated="halves")), X, W),
        ("no groups", pg.grouped_matmul, X, shaped(2, 64, 72), shaped(2, dtype="int32")),
        ("the result is float8", functools.partial(pg.matmul, out_dtype="float8_e4m3fn"), X, W),
    )
    def test_refusals(self, reason, product, *args):
        with self.assertRaisesRegex(pg.UnsupportedError, reason):
            pg.explain(functools.partial(product, backend="hip"), *args)


class ConfigTest(OnGfx942):
    @parameterized.parameters(
        ({"block_m": 100}, "block_m: got 100, expected a multiple of 16"),
        ({"block_k": 64.0}, "block_k: got 64.0"),
        ({"warp_k": 16}, "warp_k: got 16, expected a multiple of 32"),
        ({"warp_n": 48}, "warp_n: got 48, expected a divisor of block_n, which is 128"),
        ({"warp_k": 64}, "warp_k: got 64, expected a divisor of block_k"),
        ({"a_warps": 0}, "a_warps: got 0, expected an integer from 1"),
        ({"consumer_warps": 8}, "consumer_warps: got 8, expected 4"),
        ({"b_warps": 11}, "b_warps: .* at most 16 warps, and this has 17"),
        ({"stages": 4}, "stages: .* 65600 bytes of LDS .* gfx942 has 65536"),
        ({"block_k": 64, "stages": 2}, "block_k: .* bytes of LDS"),
        ({"warp_m": 128, "warp_n": 128, "consumer_warps": 1}, "warp_n: .* registers"),
    )
    def test_fault_names_the_field_and_its_limit(self, fields, message):
        with self.assertRaisesRegex(ValueError, f"config.{message}"):
            pg.explain(functools.partial(pg.matmul, config=HipConfig(**fields)), X, W)

    def test_gfx950_has_more_lds(self):
        self.assertIsNone(hip.config_fault(problem_of(), HipConfig(block_k=64, stages=4), real("gfx950")))

    @parameterized.product(arch=limits.CHIPS, m=[1, 4096])
    def test_candidates_start_with_the_default(self, arch, m):
        problem = problem_of(shaped(m, 64), shaped(64, 4096))
        configs = hip.candidate_configs(problem, real(arch))
        self.assertEqual(configs[0], limits.SMALL if m == 1 else limits.LARGE)
        self.assertGreater(len(configs), 5)


class BuildTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, PALLAS_GEMM_CACHE_DIR=str(self.folder)))
        self.enterContext(mock.patch.object(builds, "image", builds.image.__wrapped__))

    def script(self, name, body):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\nfor last; do :; done\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def refusal(self, arch):
        jax.clear_caches()
        self.enterContext(mock.patch.object(device, "describe", return_value=real(arch)))
        with self.assertRaises(pg.UnsupportedError) as caught:
            pg.explain(functools.partial(pg.matmul, backend="hip"), X, W)
        return str(caught.exception)

    @parameterized.parameters(
        ("gfx942", "HIPCXX", "needs clang.*rocm-llvm.*clang and lld 20"),
        ("sm_90", "CUDACXX", "needs nvcc.*the extra `cuda`"),
    )
    def test_no_compiler(self, arch, variable, message):
        os.environ[variable] = str(self.folder / "absent")
        self.assertRegex(self.refusal(arch), message)

    def test_clang_that_is_too_old(self):
        os.environ["HIPCXX"] = self.script("clang", "echo \"error: invalid target ID 'gfx950'\"; exit 1")
        self.assertRegex(self.refusal("gfx950"), "(?s)a clang that knows gfx950.*invalid target ID")

    def test_build_that_gives_no_kernel(self):
        os.environ["HIPCXX"] = self.script("clang", "echo rubbish > $last")
        self.assertIn("no kernel", self.refusal("gfx942"))

    def test_newest_clang_on_the_path_that_works_is_used_and_its_kernel_is_kept(self):
        for name, body in (("clang", "exit 1"), ("clang-19", "ELF19"), ("clang-20", "ELF20")):
            self.script(name, body if name == "clang" else f"printf '\\177{body}' > $last")
        os.environ.update(HIPCXX="", ROCM_PATH=str(self.folder), PATH=str(self.folder))
        build = builds.of_kernel(builds.Variant("float16", "float16", True, limits.LARGE), real("gfx942"))
        self.assertEqual(builds.image(build), b"\x7fELF20")
        os.environ["PATH"] = str(self.folder / "absent")
        self.assertEqual(builds.image(build), b"\x7fELF20")

    @parameterized.parameters(*limits.CHIPS)
    def test_bazel_builds_the_default_kernels_alike(self, arch):
        rules = []
        names = {"native": types.SimpleNamespace(genrule=lambda **rule: rules.append(rule), filegroup=dict)}
        exec((pathlib.Path(__file__).parents[1] / "bazel/hip.bzl").read_text(), names)  # Starlark is also Python.
        names["hip_kernels"]("all", [], arch)
        expected = [
            builds.of_kernel(builds.Variant(dtype, out_dtype, transpose_rhs, config), real(arch))
            for dtype in ("bfloat16", "float16")
            for out_dtype in ("bfloat16", "float16", "float32")
            for transpose_rhs in (False, True)
            for config in (limits.LARGE, limits.SMALL)
        ]
        self.assertCountEqual(
            [(*rule["outs"], *rule["cmd"].split()[1:-2]) for rule in rules],
            [(f"ffi/{build.file}", *build.flags, f"ffi/{build.sources[0]}") for build in expected],
        )
