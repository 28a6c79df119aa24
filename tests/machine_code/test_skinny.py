import concurrent.futures
import dataclasses
import multiprocessing
import unittest

import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import SkinnyConfig
from tests.absent_gpu import CAN_COMPILE, compile_for, process_for
from tests.harness import BF16, F16, shaped, stored

# name: x, w, keywords
PRODUCTS = {
    "two_rows": (shaped(2, 4096), shaped(14336, 4096), {"transpose_rhs": True}),
    "split_k": (shaped(64, 8192), shaped(8192, 2048), {}),
    "batched": (shaped(8, 16, 512, dtype=F16), shaped(8, 520, 512, dtype=F16), {"transpose_rhs": True}),
    "gated": (shaped(33, 2880), shaped(5760, 2880), {"transpose_rhs": True, "epilogue": "interleaved"}),
    "decoding": (shaped(16, 4096), stored("int4_1x128", 28672, 4096), {"transpose_rhs": True}),
    "unswapped": (shaped(16, 4096), shaped(4096, 4096), {"config": SkinnyConfig(swap=False)}),
}


def build(capability, x, w, keywords):
    keywords = {**keywords, "epilogue": pg.swiglu(keywords["epilogue"]) if "epilogue" in keywords else None}
    return compile_for(capability, lambda x, w: pg.matmul(x, w, backend="skinny", **keywords), x, w)


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class MachineCodeTest(parameterized.TestCase):
    @parameterized.parameters(90, 100)
    @pytest.mark.exhaustive(off_device=True)
    def test_one_clean_kernel(self, capability):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            builds = {name: process.submit(build, capability, *product) for name, product in PRODUCTS.items()}
        for name, future in builds.items():
            with self.subTest(name):
                compiled = future.result()
                self.assertIn(f"sm_{capability}a", compiled.report)
                self.assertEqual(compiled.launches, ["custom-call"])
                self.assertEqual((compiled.temporary_bytes, compiled.spilled_bytes), (0, 0))
                self.assertIn("HMMA.16816.F32" + (".BF16" if PRODUCTS[name][0].dtype == BF16 else " "), compiled.sass)
                self.assertIn("LDGSTS.E.BYPASS.128", compiled.sass)
                self.assertEqual("STAS" in compiled.sass, name == "split_k")  # A store into another block.

    def test_sm_120(self):
        process = process_for(120)
        for compiled, product in (
            (process.submit(build, 120, *PRODUCTS["split_k"]), "HMMA"),
            (process.submit(build, 120, shaped(1, 4096), shaped(14336, 4096), {"transpose_rhs": True}), "FFMA"),
        ):
            self.assertIn(".target sm_120a", compiled.result().ptx)
            self.assertIn(product, compiled.result().sass)
            self.assertEqual((compiled.result().launches, compiled.result().spilled_bytes), (["custom-call"], 0))

    @parameterized.parameters(((1, 4096), (14336, 4096), "FFMA", 4), ((128, 16, 128), (128, 512, 128), "HMMA", 8))
    def test_direct_loads_are_all_in_flight_together(self, x, w, product, loads):
        compiled = build(90, shaped(*x), shaped(*w), {"transpose_rhs": True})
        self.assertEqual((compiled.launches, compiled.spilled_bytes), (["custom-call"], 0))
        self.assertEqual(compiled.sass[: compiled.sass.index(product)].count("LDG.E.NA.128"), loads)
        self.assertNotIn("SYNCS", compiled.sass)  # It has no barrier to set up.

    @parameterized.parameters(
        ("off", False, False),
        ("release_at_end", True, True),
        ("release_at_start", True, True),
        ("release_at_end_without_waiting", False, True),
    )
    def test_dependent_launch(self, level, waits, releases):
        config = dataclasses.replace(SkinnyConfig(), dependent_launch=level)
        sass = build(90, shaped(8, 4096), shaped(4096, 4096), {"config": config}).sass
        self.assertEqual(("ACQBULK" in sass, "PREEXIT" in sass), (waits, releases))
        first_work = min(sass.index("LDGSTS"), sass.index("HMMA"))
        if waits:
            self.assertLess(sass.index("ACQBULK"), first_work)
        if releases:
            self.assertEqual(sass.index("PREEXIT") < first_work, level == "release_at_start")
