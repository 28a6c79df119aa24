import concurrent.futures
import dataclasses
import json
import os
import pathlib
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._api.explain import launches_in
from pallas_gemm._backends import ffi, xla
from pallas_gemm._core.device import current_device
from pallas_gemm._dispatch import tuning_cache
from pallas_gemm.cli import _timing
from pallas_gemm.configs import XlaConfig
from tests.harness import BF16, shaped
from tests.test_cli import run

ARGS = shaped(64, 32), shaped(4, 32, 16), shaped(4, dtype=jnp.int32)
TUNE = "tune", "4,64,16,32", "--layout", "KN", "--candidates", "2"
# As version 1 stores it. Every later release must read this.
KEY = "batch=1 m=64 n=16 k=32 experts=4 groups=4 x=bfloat16 w=bfloat16 out=bfloat16"
ENTRY = {"backend": "xla", "config": {"tile_m": 24}, "microseconds": 1.5}


def version_1(entry=ENTRY, device="cpu cpu cores=1", version=1):
    return json.dumps({"version": version, "devices": {device: {KEY: [entry]}}})


def chosen(*args, **options):
    jax.clear_caches()
    return pg.explain(lambda *args: pg.grouped_matmul(*args, **options), *(args or ARGS))[0]


def tallest_is_fastest(calls):
    return {config: 1000 / config.tile_m if config.backend == "xla" else 1e6 for config in calls}


class CacheTestCase(parameterized.TestCase):
    """It tunes on the CPU, into a file of its own."""

    def setUp(self):
        super().setUp()
        self.file = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory())) / "tuning.json"
        self.enterContext(mock.patch.dict(os.environ, PALLAS_GEMM_TUNING_FILE=str(self.file)))
        self.enterContext(jax.default_device("cpu"))
        self.enterContext(mock.patch.object(_timing, "on_gpu", lambda: False))
        self.addCleanup(jax.clear_caches)


class TuningTest(CacheTestCase):
    def setUp(self):
        super().setUp()
        self.default = chosen().config

    def with_candidates(self, *heights):
        self.enterContext(
            mock.patch.object(xla, "candidate_configs", lambda *_: [XlaConfig(tile_m=h) for h in heights])
        )
        self.enterContext(mock.patch.object(_timing, "microseconds", tallest_is_fastest))

    def test_winner_serves_this_problem_alone(self):
        self.with_candidates(300, 400, 500)
        status, table, progress = run(*TUNE)
        self.assertEqual(status, 0)
        self.assertContainsInOrder(["E=4 M=64", "tile_m=400", str(self.file)], table)
        self.assertIn("1/2", progress)
        self.assertEqual(chosen().config, XlaConfig(tile_m=400))
        self.assertEqual(chosen(epilogue=jax.nn.relu, backend="xla").config, XlaConfig(tile_m=400))
        self.assertEqual(chosen(config=XlaConfig(tile_m=8)).config, XlaConfig(tile_m=8))
        self.assertEqual(chosen(out_dtype=jnp.float32).config, self.default)

    def test_wrong_candidate_is_never_timed(self):
        self.with_candidates(300, 400)
        right = xla.run
        with mock.patch.object(xla, "run", lambda *args: right(*args) * (2 if args[2].tile_m == 400 else 1)):
            _, _, errors = run(*TUNE)
        self.assertRegex(errors, r"left out XlaConfig\(tile_m=400\).*its result is wrong")
        self.assertEqual(chosen().config, XlaConfig(tile_m=300))

    def test_real_timings_add_to_the_file(self):
        self.file.write_text(version_1(device="another"))
        self.assertEqual(run("tune", "8x32x64", "--gated", "--dtype", "float16", "--batch", "2")[0], 0)
        self.assertEqual(run("tune", "8,32,64", "--w-format", "mxfp4")[0], 0)
        devices = json.loads(self.file.read_text())["devices"]
        self.assertEqual(devices["another"], {KEY: [ENTRY]})
        self.assertLen(devices["cpu cpu cores=1"], 3)

    def test_weights_with_zeros_have_entries_of_their_own(self):
        self.assertEqual(run("tune", "8,32,64", "--w-format", "int4_1xK", "--w-zeros")[0], 0)
        [key] = json.loads(self.file.read_text())["devices"]["cpu cpu cores=1"]
        self.assertIn("w=int4_1xK zeros=True", key)

    def test_version_1(self):
        self.file.write_text(version_1())
        self.assertEqual(chosen().config, XlaConfig(tile_m=24))
        result = pg.grouped_matmul(np.ones((64, 32), BF16), np.ones((4, 32, 16), BF16), np.full(4, 16))
        np.testing.assert_array_equal(result, 32)

    @parameterized.parameters(
        ("hopper", {"tile_m": 128, "tile_n": 224, "swap": False}, {"split_k": 1}),
        ("skinny", {"tile_n": 32, "tile_k": 256, "stages": 4, "split_k": 2}, {"method": "ring"}),
    )
    def test_entry_from_before_a_field_was_added(self, backend, fields, added):
        self.file.write_text(version_1(ENTRY | {"backend": backend, "config": fields}))
        [launch] = launches_in(jax.make_jaxpr(pg.grouped_matmul)(*ARGS).jaxpr)
        [config] = tuning_cache.fastest_first(launch.problem, current_device())
        self.assertDictContainsSubset(fields | added, dataclasses.asdict(config))

    def test_tuned_problem_builds_no_other_backend(self):
        self.file.write_text(version_1())
        with mock.patch.object(ffi, "why_slow", return_value=None), mock.patch.object(ffi, "build") as build:
            self.assertEqual(chosen().backend, "xla")
        build.assert_not_called()

    def test_entry_of_another_device_is_not_used(self):
        self.file.write_text(version_1(device="NVIDIA H200 sm_90 cores=132"))
        self.assertEqual(chosen().config, self.default)

    @parameterized.parameters(
        (version_1(version=2), "has version 2"),
        (version_1()[:-9], "cannot be read"),
        ("", "cannot be read"),
        ("\0\xff", "cannot be read"),
        ("[1]", "cannot be read"),
        ('{"version": 1, "devices": {"cpu cpu cores=1": 3}}', "cannot be read"),
    )
    def test_unreadable_file_gives_the_defaults_and_is_kept(self, content, message):
        self.file.write_bytes(content.encode("latin-1"))
        with self.assertWarnsRegex(UserWarning, message):
            self.assertEqual(chosen().config, self.default)
        status, _, errors = run(*TUNE)
        self.assertEqual((status, self.file.read_bytes()), (1, content.encode("latin-1")))
        self.assertIn(message, errors)

    @parameterized.parameters(
        (ENTRY | {"backend": "other"}, "other"),
        (ENTRY | {"config": {"tile_z": 1}}, "tile_z"),
        (ENTRY | {"config": {"tile_m": [1]}}, "unhashable"),
        ({"microseconds": 0.5}, "backend"),
        (None, "TypeError"),
    )
    def test_unknown_entry_costs_only_itself_and_is_written_back(self, unknown, message):
        problems = {KEY: [unknown, ENTRY | {"note": "by hand"}], "other problem": [unknown], "driver": 595}
        content = {"version": 1, "owner": "ops", "devices": {"cpu cpu cores=1": problems, "a": 3}}
        self.file.write_text(json.dumps(content))
        with self.assertWarnsRegex(UserWarning, f"an entry for E=4 M=64.*{message}"):
            self.assertEqual(chosen().config, XlaConfig(tile_m=24))
            self.store(64)
        written = json.loads(self.file.read_text())
        entries = written["devices"]["cpu cpu cores=1"].pop(KEY)
        self.assertCountEqual(entries, [unknown, ENTRY | {"config": {"tile_m": 64}, "microseconds": 1.0}])
        del problems[KEY]
        self.assertEqual(written, content)

    @parameterized.parameters(
        ("PALLAS_GEMM_TUNING_FILE", "~/a/tuning.json", "a"),
        ("PALLAS_GEMM_CACHE_DIR", "~/a", "a"),
        ("XDG_CACHE_HOME", "~/a", "a/pallas_gemm"),
    )
    def test_tilde_is_the_home_folder(self, variable, value, folder):
        with mock.patch.dict(os.environ, {variable: value, "HOME": str(self.file.parent)}, clear=True):
            self.assertEqual(tuning_cache.path(), self.file.parent / folder / "tuning.json")

    def test_impossible_config_gives_the_default(self):
        self.file.write_text(version_1(ENTRY | {"config": {"tile_m": -1}}))
        with self.assertWarnsRegex(UserWarning, "tile_m: got -1"):
            self.assertEqual(chosen().config, self.default)

    def store(self, m):
        [launch] = launches_in(jax.make_jaxpr(pg.grouped_matmul)(*ARGS).jaxpr)
        tuning_cache.store(dataclasses.replace(launch.problem, m=m), current_device(), {XlaConfig(tile_m=m): 1.0})

    def test_writers_lose_no_entry(self):
        def store(m):
            with jax.default_device("cpu"):  # A thread does not inherit it.
                self.store(m)

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            list(threads.map(store, range(1, 25)))
        self.assertEqual(len(tuning_cache.read(current_device())[1]), 24)

    def test_failed_write_keeps_the_old_file(self):
        self.file.write_text(version_1())
        with mock.patch.object(os, "fsync", side_effect=OSError("disk full")), self.assertRaises(OSError):
            self.store(5)
        self.assertEqual(self.file.read_text(), version_1())

    @parameterized.parameters(
        (["2,8,16,32", "--batch", "2"], "--batch is for dense products"),
        (["8,15,32", "--gated"], "even N"),
        (["8,16,40", "--w-format", "mxfp4"], "multiple of 32"),
        (["8,16,33", "--w-format", "int4_1xK"], "multiple of 2"),
        (["8,16,32", "--w-format", "int8_1xK", "--w-zeros"], "needs an INT4 --w-format"),
        (["8,16,32", "--w-format", "mxfp4", "--layout", "KN"], "needs the layout NK"),
    )
    def test_bad_arguments(self, arguments, message):
        status, _, errors = run("tune", *arguments)
        self.assertEqual((status, self.file.exists()), (1, False))
        self.assertIn(message, errors)

    @parameterized.parameters("8,16", "8,0,4", "a,b,c", "1,2,3,4,5")
    def test_bad_shape(self, shape):
        with self.assertRaises(SystemExit):
            run("tune", shape)
