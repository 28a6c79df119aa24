"""On a jax that has changed under a backend, that backend steps aside with one warning."""

import functools
import pathlib
import sys
import tomllib
import unittest
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_gemm as pg
from pallas_gemm._compat import triton_launcher
from pallas_gemm._dispatch import jax_changes
from tests import absent_gpu
from tests.harness import shaped
from tests.test_startup import output_of
from tests.triton_compiler import HAS_PACKAGE, chosen_for, without_pallas_lowering

_WITHOUT_A_PRIVATE_NAME = """
import warnings, numpy as np, jax.experimental.pallas.mosaic_gpu, pallas_gemm as pg
from jax._src.pallas.mosaic_gpu import lowering
del lowering._ensure_fa

with pg.testing.simulate("sm_90"), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for m in (8, 264):
        x, w = np.ones((m, 256), "bfloat16"), np.ones((256, 256), "bfloat16")
        [entry] = pg.explain(pg.matmul, x, w)
        assert entry.backend == "xla" and "_ensure_fa" in entry.rejected["hopper"], entry
        assert (pg.matmul(x, w) == 256).all()
print(*(each.message for each in caught), sep="\\n")
"""


class ChangedJaxTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(jax_changes, "_warned", set()))
        jax_changes.why_broken.cache_clear()
        self.addCleanup(jax_changes.why_broken.cache_clear)

    def explain_twice(self, m):
        """JAX keeps traces, so each test has an `m` of its own."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            entries = [pg.explain(pg.matmul, shaped(rows, 520), shaped(520, 520))[0] for rows in (m, m + 8)]
        return entries[-1], [str(each.message) for each in caught]

    def test_private_name_that_is_gone(self):
        [warning] = output_of(_WITHOUT_A_PRIVATE_NAME).splitlines()
        self.assertRegex(warning, f"without Mosaic GPU.*jax {jax.__version__} .ImportError.*_ensure_fa")

    @unittest.skipUnless(absent_gpu.CAN_COMPILE, "needs the `compile` dependency group")
    @parameterized.parameters((True, 601), (False, 602))
    def test_newer_jax_must_build_a_kernel(self, has_changed, m):
        kernel = (lambda body: None) if has_changed else plgpu.kernel
        with (
            mock.patch.object(jax_changes, "NEWEST_CHECKED", (0, 1, 0)),
            mock.patch.object(plgpu, "kernel", kernel),
            jax.default_device(absent_gpu.devices(90, 1)[0]),
        ):
            entry, warned = self.explain_twice(m)
        self.assertEqual((entry.backend, len(warned)), ("xla", 1) if has_changed else ("hopper", 0))
        if has_changed:
            self.assertRegex(entry.rejected["hopper"], "TypeError.*unexpected keyword.*checked up to jax 0.1.0")

    @unittest.skipUnless(absent_gpu.CAN_COMPILE, "needs the `compile` dependency group")
    def test_adapters_at_decode_step_aside(self):
        from flax import nnx  # Late, because the newest jax may have no Flax.

        from pallas_gemm import nn

        layer = nnx.eval_shape(lambda: nn.MultiLoRA(520, 8, 520, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))

        def backends(rows):
            entries = pg.explain(nn.MultiLoRA.__call__, layer, shaped(rows, 520), shaped(rows, dtype=jnp.int32))
            return {entry.backend for entry in entries}

        with jax.default_device(absent_gpu.devices(90, 1)[0]):
            self.assertIn("skinny", backends(3))
            jax_changes.why_broken.cache_clear()
            with (
                mock.patch.dict(sys.modules, {"pallas_gemm._backends.mosaic.skinny.kernel": None}),
                mock.patch("pallas_gemm._backends.ffi.build", return_value="a build takes too long"),
                self.assertWarnsRegex(RuntimeWarning, "without Mosaic GPU"),
            ):
                self.assertNotIn("skinny", backends(5))

    @unittest.skipUnless(HAS_PACKAGE, "needs the Triton package")
    def test_triton_stays_without_the_lowering_of_pallas(self):
        with chosen_for("gfx942"), without_pallas_lowering():
            entry, warned = self.explain_twice(603)
        self.assertEqual((entry.backend, warned), ("triton", []))

    def test_triton_without_either_compiler_names_the_extra(self):
        missing = mock.patch.object(triton_launcher, "why_not_installed", triton_launcher.why_not_installed.__wrapped__)
        with (
            chosen_for("gfx942"),
            without_pallas_lowering(),
            missing,
            mock.patch("importlib.metadata.version") as found,
        ):
            found.return_value = "3.6.0"
            entry, [warning] = self.explain_twice(604)
            with self.assertRaisesRegex(pg.UnsupportedError, r"pallas-gemm\[triton\].*found 3.6.0"):
                pg.explain(functools.partial(pg.matmul, backend="triton"), shaped(604, 64), shaped(64, 64))
        self.assertEqual(entry.backend, "xla")
        self.assertRegex(warning, r"has no Triton lowering.*pallas-gemm\[triton\]")
        self.assertIn(entry.rejected["triton"], warning)

    def test_gpu_extras_end_at_the_newest_checked_jax(self):
        project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
        major, minor, patch = jax_changes.NEWEST_CHECKED
        for extra in ("cuda", "cuda12", "rocm"):
            self.assertIn(f",<{major}.{minor}.{patch + 1};", project["optional-dependencies"][extra][0])
