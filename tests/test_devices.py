"""`backend=None` gives a result on GPUs of any name and maker."""

import functools
import types
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm import _dispatch
from pallas_gemm._core import device
from tests import absent_gpu
from tests.harness import BF16, shaped


def everything(x, w, ids):
    """A dense product, `moe` with quantized rows, and the gradients of both."""

    def loss(x, w):
        weights = jnp.ones(ids.shape)
        return pg.moe(pg.matmul(x, w[0]), w, w, ids, weights, activation=None).sum(dtype=jnp.float32)

    return jax.value_and_grad(loss, (0, 1))(x, w), pg.dequantize(pg.quantize(x, "fp8_1x128"))


def gpu(name, runtime, **attributes):
    client = types.SimpleNamespace(platform_version=runtime)
    return type("Gpu", (), dict(platform="gpu", device_kind=name, client=client, **attributes))()


class OtherMakersTest(parameterized.TestCase):
    @parameterized.parameters(
        (gpu("Intel(R) Arc(TM) B580", "oneapi 2025", compute_capability="BMG"), "gpu"),
        (gpu("Intel(R) Max 1550", "PJRT C API\noneapi", compute_capability="12.6", core_count=64), "gpu"),
        (gpu("Another", "", compute_capability=""), "gpu"),
        (gpu("Another", "", compute_capability=None), "gpu"),
        (gpu("Another", ""), "gpu"),
        (gpu("Radeon RX 7900", "rocm 70000", compute_capability="gfx1100", core_count=48), "gfx1100"),
    )
    def test_xla_runs_everything_and_the_others_say_why_not(self, stand_in, arch):
        args = np.ones((8, 16), BF16), np.ones((2, 16, 16), BF16), np.zeros((8, 1), np.int32)
        self.addCleanup(jax.clear_caches)
        jax.clear_caches()
        with mock.patch.object(device, "describe", return_value=device.describe(stand_in)):
            entries = pg.explain(everything, *args)
        self.assertEqual({entry.backend for entry in entries}, {"xla"})
        self.assertLen(entries[0].rejected, 7)
        for reason in entries[0].rejected.values():
            self.assertIn(f"the device is {arch}", reason)

    def test_result(self):
        intel = device.describe(gpu("Intel(R) Arc(TM) B580", "oneapi 2025", compute_capability="BMG"))
        self.addCleanup(jax.clear_caches)
        with mock.patch.object(device, "describe", return_value=intel), jax.default_device("cpu"):
            args = np.ones((3, 16), BF16), np.ones((2, 16, 16), BF16), np.zeros((3, 1), np.int32)
            (loss, (dx, _)), x = jax.jit(everything)(*args)
        self.assertEqual((loss, dx.min(), dx.max(), x.sum()), (3 * 16**4, 16**3, 16**3, 48))

    def test_default_config_that_cannot_work_gives_the_next_backend(self):
        hopper, operand = _dispatch.load_backend("hopper"), shaped(264, 264)
        with pg.testing.simulate("sm_90"), mock.patch.object(hopper, "config_fault", return_value="too large"):
            [entry] = pg.explain(pg.matmul, operand, operand)
            with self.assertRaisesRegex(ValueError, "too large"):
                pg.explain(functools.partial(pg.matmul, backend="hopper"), operand, operand)
        self.assertEqual(entry.backend, "xla")
        self.assertIn("too large", entry.rejected["hopper"])


@unittest.skipUnless(absent_gpu.CAN_COMPILE, "needs the `compile` dependency group")
class OddNamesTest(parameterized.TestCase):
    @parameterized.parameters(("GRID A100D-40C", 80, "triton"), ("Orin", 87, "triton"), ("GH200 120GB", 90, "mosaic"))
    def test_nvidia_gpu_gets_its_kernels(self, name, capability, kernel):
        with mock.patch.dict(absent_gpu._GPUS, {capability: (name, 108, 163)}):
            [stand_in] = absent_gpu.devices(capability, 1)
        placed = functools.partial(jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(stand_in))
        args = placed((256, 128), BF16), placed((2, 128, 128), BF16), placed((256, 1), jnp.int32)
        with jax.default_device(stand_in):
            self.assertEqual(device.current_device().capability, capability)
            program = jax.jit(everything).lower(*args).as_text()
        self.assertRegex(program, rf"custom_call @\S*{kernel}")
