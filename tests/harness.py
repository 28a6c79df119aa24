"""Runs a named backend on its device where there is one, and otherwise in the interpreter or in the emulator."""

import contextlib
import dataclasses
import sys
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests.quantized_oracle import WITH_ZEROS, format_of

_CAPABILITY = getattr(jax.devices()[0], "compute_capability", "")
ON_GPU, ON_HOPPER, ON_BLACKWELL = bool(_CAPABILITY), _CAPABILITY == "9.0", _CAPABILITY.startswith("10.")
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32

# Half a unit in the last place of the result, with some room for the order of a float32 sum.
_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-18}


def simulated_arch(backend):
    """None if the backend's own device is here."""
    arch, is_here = {
        "skinny": ("sm_90", ON_HOPPER or ON_BLACKWELL),
        "hopper": ("sm_90", ON_HOPPER),
        "blackwell": ("sm_100", ON_BLACKWELL),
        "triton": ("gfx942", ON_GPU),
        "hip": ("gfx942", ON_HOPPER or _CAPABILITY.startswith(("gfx942", "gfx950"))),
    }.get(backend, (None, True))
    return None if is_here else arch


def device_for(backend):
    return pg.testing.simulate(arch) if (arch := simulated_arch(backend)) else contextlib.nullcontext()


def emulator_for(backend, **options):
    from tests import absent_gpu  # Late, because importing Pallas is slow.
    from tests.emulator.device import emulated

    if ON_GPU or not absent_gpu.CAN_COMPILE:
        raise unittest.SkipTest("the emulator needs the `compile` dependency group, and no GPU")
    return emulated("sm_100" if backend == "blackwell" else "sm_90", **options)


class ProductTest(parameterized.TestCase):
    """Subclasses set `backend`, and may set a `config`."""

    backend = None
    config = None
    backends = ("xla", "hopper", "skinny")
    is_emulated = False

    def setUp(self):
        super().setUp()
        self.rng = np.random.default_rng(0)
        self.gpu = self.enterContext((emulator_for if self.is_emulated else device_for)(self.backend))

    def by_kernels(self, count, function, *args):
        """Calls `function`, which must launch that many Mosaic kernels."""
        if not self.is_emulated:
            self.assertEqual(jax.jit(function).lower(*args).as_text().count("@mosaic_gpu"), count)
            return jax.device_get(function(*args))
        self.gpu.launched.clear()
        result = jax.device_get(function(*args))
        self.assertLen(self.gpu.launched, count)
        return result

    def random(self, *shape, dtype=BF16, scale=1.0):
        """Values that bfloat16 holds exactly, and so does TensorFloat-32."""
        return (scale * self.rng.standard_normal(shape)).astype(BF16).astype(dtype)

    def matmul(self, *args, **kwargs):
        if self.backend == "skinny" and jax.tree.leaves(args[1])[0].dtype == F32:
            self.skipTest("the skinny kernel takes 16-bit weights only")
        return pg.matmul(*args, **{"backend": self.backend, "config": self.config, **kwargs})

    def grouped_matmul(self, *args, **kwargs):
        if self.backend == "skinny":
            self.skipTest("the skinny kernel takes no groups")
        return pg.grouped_matmul(*args, **{"backend": self.backend, "config": self.config, **kwargs})

    def assert_close(self, actual, expected, dtype=None):
        """Every element must be the expected one, rounded once."""
        self.assertEqual(actual.shape, expected.shape)
        if dtype is not None:
            self.assertEqual(actual.dtype, dtype)
        finite = np.abs(expected[np.isfinite(expected)])
        slack = 2e-5 * (np.sqrt(np.mean(finite**2)) if finite.size else 0)
        np.testing.assert_allclose(
            np.asarray(actual).astype(np.float64),
            expected,
            rtol=_ROUNDING[actual.dtype.name],
            atol=slack + 1e-7,
        )


def _add_subclass(tests, name, **attributes):
    subclass = type(tests)(name, (tests,), {"__test__": True, "__module__": tests.__module__, **attributes})
    setattr(sys.modules[tests.__module__], name, subclass)
    return subclass


def also_emulated(tests):
    """Adds a subclass of the test class `tests` that runs its backend's compiled PTX in the emulator.

    Both are slow without a GPU, so default_list.txt chooses among their tests.
    """
    _add_subclass(tests, f"Emulated{tests.__name__}", is_emulated=True)
    return pytest.mark.exhaustive(tests)


def on_every_backend(contract):
    """Replaces the test class `contract` with one subclass for each backend, and one more for each Mosaic backend."""
    for backend in contract.backends:
        tests = _add_subclass(contract, f"{backend.title()}{contract.__name__}Test", backend=backend)
        if backend in ("hopper", "skinny", "blackwell"):
            also_emulated(tests)
    contract.__test__ = False
    return contract


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def stored(kind, *shape):
    """The shapes of an operand in a format, perhaps with "+zeros", or in bfloat16 if that is None."""
    if kind is None:
        return shaped(*shape)
    q = jax.eval_shape(lambda array: pg.quantize(array, format_of(kind)), shaped(*shape))
    return dataclasses.replace(q, zeros=shaped(*q.scales.shape, dtype=jnp.uint8)) if kind in WITH_ZEROS else q
