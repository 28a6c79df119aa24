"""The interpreter must notice a broken kernel, or its passing the others would mean little."""

import dataclasses
import pathlib
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_gemm as pg
from pallas_gemm._backends import mosaic
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm.configs import HopperConfig
from tests.harness import BF16


def release_on_arrival(ring, slot, turn=0, wait=Ring.wait_until_full, release=Ring.release):
    wait(ring, slot, turn)
    if ring.slots == 2:
        release(ring, slot)


def release_only_tiles(ring, slot, release=Ring.release):
    if ring.slots != 2:
        release(ring, slot)


def with_two_buffers(*args, plan_of=Plan.of, **options):
    return dataclasses.replace(plan_of(*args, **options), store_buffers=2)


class OtherGpusTest(parameterized.TestCase):
    @parameterized.parameters("sm_80", "sm_89", "sm_120", "gfx950")
    def test_grouped_product_runs_on_their_kernel(self, arch):
        args = np.ones((24, 32), BF16), np.ones((2, 32, 16), BF16), np.array([3, 20], np.int32)
        with pg.testing.simulate(arch):
            [entry], result = pg.explain(pg.grouped_matmul, *args), pg.grouped_matmul(*args)
        self.assertEqual(entry.backend, "triton")
        self.assertIn(f"the device is {arch}", entry.rejected["hopper"])
        np.testing.assert_array_equal(result[:, 0], [32] * 23 + [0])


class SimulateTest(parameterized.TestCase):
    def product(self):
        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        x, w = np.ones((96, 256), BF16), np.ones((256, 128), BF16)
        with pg.testing.simulate("sm_90"):
            return np.asarray(pg.matmul(x, w, config=HopperConfig(tile_m=96, stages=2)))

    def test_only_the_operations_have_twins(self):
        """Everything above them is then the same code in the interpreter and on a GPU."""
        root = pathlib.Path(mosaic.__path__[0])
        asking = {file.relative_to(root).parts[0] for file in root.rglob("*.py") if "interpreting" in file.read_text()}
        self.assertEqual(asking, {"ops"})

    def test_sound_kernel(self):
        np.testing.assert_array_equal(self.product(), 256)

    def test_stage_released_before_it_is_read(self):
        with (
            mock.patch.multiple(Ring, wait_until_full=release_on_arrival, release=release_only_tiles),
            self.assertRaisesRegex(Exception, "(?i)race"),
        ):
            self.product()

    def test_store_buffer_reused_too_soon(self):
        wait = plgpu.wait_smem_to_gmem

        def wait_only_at_the_end(pending, wait_read_only):
            if not wait_read_only:
                wait(pending)

        with (
            mock.patch.object(plgpu, "wait_smem_to_gmem", wait_only_at_the_end),
            mock.patch.object(Plan, "of", with_two_buffers),
            self.assertRaisesRegex(Exception, "(?i)race"),
        ):
            self.product()
