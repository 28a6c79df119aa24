"""Leaves out each wait of the Blackwell kernel in turn. The interpreter must notice every one."""

import traceback
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_gemm as pg
from pallas_gemm.configs import BlackwellConfig
from tests.harness import BF16

_CONFIG = BlackwellConfig(tile_m=16, row_step=16, out_width=16, stages=2, accumulator_stages=1)
_FORMATS = {"plain": (None, None), "blockwise": ("fp8_1x128", "fp8_128x128"), "block_scaled": ("mxfp8", "mxfp8")}

# A wait is named by its role, the step of that role, and the ring's method that calls it.
_ROLES = ("deal", "load", "_lead", "_follow", "_transform", "_finish")
_CALLERS = ("push", "for_each_tile", "load_stage", "transform", "acquire", "relay", "with_accumulator", "with_stage")
_WAITS = {
    "plain": [
        "deal push wait_until_empty",
        "deal drain",
        *(f"{role} for_each_tile wait_until_full" for role in ("load", "_lead", "_follow", "_finish")),
        "load load_stage wait_until_empty",
        "load drain",
        "_lead acquire wait_until_empty",
        "_lead acquire wait_until_full",
        "_lead acquire",
        "_lead drain",
        "_follow relay wait_until_full",
        "_finish with_accumulator wait_until_full",
    ],
    "blockwise": ["_finish with_stage wait_until_full"],
    "block_scaled": [
        "_transform for_each_tile wait_until_full",
        "_transform transform wait_until_empty",
        "_transform transform wait_until_full",
        "_transform drain",
        "_lead acquire wait_until_full",
    ],
}


def _present_wait():
    names = [frame.name for frame in traceback.extract_stack() if "/_backends/" in frame.filename]
    kinds = (_ROLES, _CALLERS, ("wait_until_empty", "wait_until_full", "drain"))
    return " ".join(found[-1] for kind in kinds if (found := [name for name in names if name in kind]))


@pytest.mark.exhaustive(off_device=True)
@pytest.mark.slow
class BarrierTest(parameterized.TestCase):
    def product(self, mainloop, without=None):
        """Returns the waits that the kernel has."""
        waits, wait = set(), plgpu.barrier_wait

        def wait_unless_left_out(barrier):
            waits.add(_present_wait())
            if _present_wait() != without:
                wait(barrier)

        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        operands = np.ones((160, 256), BF16), np.ones((8, 256), BF16)
        x, w = (pg.quantize(a, format) if format else a for a, format in zip(operands, _FORMATS[mainloop], strict=True))
        with pg.testing.simulate("sm_100"), mock.patch.object(plgpu, "barrier_wait", wait_unless_left_out):
            np.testing.assert_array_equal(pg.matmul(x, w, transpose_rhs=True, config=_CONFIG), 256)
        return waits - {""}  # The meetings that Mosaic itself puts around a kernel.

    @parameterized.parameters(*_WAITS)
    def test_whole_kernel_passes_and_has_no_other_wait(self, mainloop):
        waits = self.product(mainloop)
        self.assertContainsSubset(_WAITS[mainloop], waits)
        self.assertContainsSubset(waits, _WAITS["plain"] + _WAITS[mainloop])

    @parameterized.parameters((mainloop, wait) for mainloop, waits in _WAITS.items() for wait in waits)
    def test_without(self, mainloop, wait):
        with self.assertRaises((AssertionError, jax.errors.JaxRuntimeError, RuntimeError, ValueError)):
            self.product(mainloop, without=wait)
