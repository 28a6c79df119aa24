import contextlib
import io
import json
import subprocess
import sys
from unittest import mock

import jax
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm import cli
from pallas_gemm.cli import _timing


def run(*argv):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return cli.main(argv), out.getvalue(), err.getvalue()


@pytest.mark.slow
class CommandTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(cli, "MODEL_CASES", cli.SMALL_CASES))

    def test_module_checks_each_kind_of_product(self):
        done = subprocess.run([sys.executable, "-m", "pallas_gemm"], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertContainsInOrder(
            ["backend", "error", "dense", "skinny", "grouped", "SwiGLU", "decode", "FP8", "mxfp4", "int8", "zeros"],
            done.stdout,
        )

    @parameterized.parameters(0.0, float("nan"))
    @pytest.mark.exhaustive
    def test_one_wrong_row_fails_the_command(self, value):
        right = pg.matmul
        with mock.patch.object(pg, "matmul", lambda *args, **kwargs: right(*args, **kwargs).at[-1].set(value)):
            jax.clear_caches()
            self.addCleanup(jax.clear_caches)
            status, _, errors = run()
        self.assertEqual(status, 1)
        self.assertIn("wrong result: dense", errors)

    def with_a_profiler_that(self, behaves):
        self.enterContext(mock.patch.object(_timing, "on_gpu", lambda: True))
        self.enterContext(mock.patch.dict(_timing._clocks, clear=True))
        self.enterContext(mock.patch.object(_timing, "_larger_than_l2", lambda: jax.numpy.ones((8, 8))))
        self.enterContext(mock.patch.object(cli, "_one_of_each_kind", lambda: cli.SMALL_CASES[:2]))
        if behaves == "raises":
            self.enterContext(mock.patch.object(jax.profiler, "trace", side_effect=RuntimeError("already started")))
        elif behaves == "stops":
            outcomes = [[1.0] * _timing.ROUNDS, RuntimeError("recorded 0 of 9")]
            self.enterContext(mock.patch.object(_timing, "_busy_times", side_effect=outcomes))
        else:
            self.enterContext(jax.default_device("cpu"))

    @parameterized.parameters(
        ("sees no kernel", "; wall clock time", "recorded 0 of 9"),
        ("raises", "; wall clock time", "already started"),
        ("stops", "flushed, then wall clock time", "recorded 0 of 9"),
    )
    def test_without_the_profiler_it_checks_and_names_its_clock(self, behaves, title, cause):
        self.with_a_profiler_that(behaves)
        status, table, errors = run()
        self.assertEqual(status, 0)
        self.assertContainsInOrder([title, "error", *(case.family for case in cli.SMALL_CASES[:2])], table)
        self.assertEqual(errors.count(cause), 1)

    def test_bench_table(self):
        status, table, progress = run("bench")
        self.assertEqual(status, 0)
        self.assertContainsInOrder(["XLA us", "speedup", "dense", "skinny", "grouped", "grouped decode"], table)
        self.assertIn("2/6", progress)

    @pytest.mark.exhaustive
    def test_bench_json(self):
        status, text, _ = run("bench", "--json")
        rows = json.loads(text)["results"]
        self.assertEqual((status, len(rows)), (0, 6))
        for row in rows:
            self.assertLess(row["error"], 0.01)
            self.assertAlmostEqual(row["speedup"], row["xla_microseconds"] / row["microseconds"])
