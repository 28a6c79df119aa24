"""The HIP kernel's results: on one of its GPUs, and in its form for the CPU as each of them."""

import dataclasses
import functools
import pathlib
import shutil
import tempfile
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.hip import builds
from pallas_gemm._backends.native import compilers
from pallas_gemm._core import device
from pallas_gemm.configs import HipConfig
from tests import oracle
from tests.contract import test_dense
from tests.contract.test_large import ONE_AT_A_TIME, _zeros_around
from tests.harness import BF16, F16, F32, ProductTest, simulated_arch
from tests.oracle import wide
from tests.random_products import size, some_config

ON_ITS_GPU = simulated_arch("hip") is None
TINY = HipConfig(block_m=32, block_n=32, warp_m=16, warp_n=16, stages=2)
CONFIGS = {
    "tiny": TINY,
    "large": HipConfig(),
    "one_of_each": dataclasses.replace(TINY, warp_m=32, warp_n=32, a_warps=1, b_warps=1, consumer_warps=1, stages=1),
    "uneven": HipConfig(
        block_m=48, block_n=80, block_k=96, warp_m=16, warp_n=80, a_warps=3, b_warps=1, consumer_warps=3, stages=2
    ),
    "deep": dataclasses.replace(TINY, block_n=64, block_k=128, warp_k=64, a_warps=1, b_warps=7, consumer_warps=8),
    "many_stages": dataclasses.replace(TINY, stages=7),
}


class OnHip(ProductTest):
    """With no `arch`, it runs on the GPU that is here, or else as gfx942."""

    __test__ = False
    backend = "hip"
    arch = None

    def setUp(self):
        super().setUp()
        if self.arch or not ON_ITS_GPU:
            self.enterContext(jax.default_device("cpu"))
            self.enterContext(pg.testing.simulate(self.arch or "gfx942"))

    def use_cores(self, count):
        """In a simulation, so that a block of a small product takes many tiles."""
        few = {arch: dataclasses.replace(each, cores=count) for arch, each in device.SIMULATED_DEVICES.items()}
        self.enterContext(mock.patch.dict(device.SIMULATED_DEVICES, few))
        jax.clear_caches()
        self.addCleanup(jax.clear_caches)


class Contract(OnHip, test_dense.Dense):
    def matmul(self, x, w, **options):
        if F32 in (x.dtype, w.dtype) or "epilogue" in options:
            self.skipTest("the HIP kernel takes two 16-bit operands, and no epilogue")
        return super().matmul(x, w, **options)

    @parameterized.parameters(BF16, F16, F32)
    def test_each_entry_has_its_own_bias(self, bias_dtype):
        x, w, bias = self.random(3, 21, 40), self.random(3, 40, 70), self.random(3, 70, dtype=bias_dtype)
        with jax.enable_x64(True):
            result = jax.vmap(lambda x, w, bias: self.matmul(x, w, bias=bias))(x, w, bias)
        self.assert_close(result, oracle.dense(x, w) + wide(bias)[:, None], BF16)

    @parameterized.product(k=[40, 37], transpose_rhs=[False, True])
    def test_infinities_and_nan_stay_in_their_rows_and_columns(self, k, transpose_rhs):
        """The loads past an edge repeat the last line and the last terms, which must not reach a sum."""
        x, w = np.abs(self.random(19, k)) + 1, np.abs(self.random(k, 24)) + 1
        x[-1, -1], w[-1, -1], x[3, 0] = np.inf, np.inf, np.nan
        x, w = x.astype(BF16), w.astype(BF16)
        result = self.matmul(x, w.T if transpose_rhs else w, transpose_rhs=transpose_rhs)
        self.assert_close(result, oracle.dense(x, w))

    @parameterized.parameters((None,), (TINY,))
    def test_gradients(self, config):
        x, w, cotangent = self.random(24, 40), self.random(40, 56), self.random(24, 56)
        dx, dw = jax.vjp(functools.partial(self.matmul, config=config), jnp.asarray(x), jnp.asarray(w))[1](cotangent)
        self.assert_close(dx, oracle.dense(cotangent, w.T))
        self.assert_close(dw, oracle.dense(x.T, cotangent))

    @parameterized.product(name=[*CONFIGS], transpose_rhs=[False, True])
    def test_many_laps_and_many_tiles_for_each_block(self, name, transpose_rhs):
        config = CONFIGS[name]
        if self.arch or not ON_ITS_GPU:
            self.use_cores(3)
            m, n = 2 * config.block_m + 5, config.block_n + 8
        else:
            m, n = 1900, 2312
        k = (2 * config.stages + 1) * config.block_k + 8
        x, w = self.random(m, k), self.random(k, n)
        result = self.matmul(x, w.T if transpose_rhs else w, transpose_rhs=transpose_rhs, config=config)
        self.assert_close(result, oracle.dense(x, w))

    @parameterized.parameters(11, 16)
    def test_panels_and_chiplets_leave_out_no_tile(self, cores):
        self.use_cores(cores)
        x, w = self.random(2, 10 * 32 + 1, 8), self.random(2, 8, 40)
        self.assert_close(self.matmul(x, w, config=TINY), oracle.dense(x, w))

    @parameterized.parameters(range(12))
    def test_seed(self, seed):
        rng = np.random.default_rng([seed, *str(self.arch).encode()])
        m, n, k = (size(rng, 1200 if ON_ITS_GPU and not self.arch else 260) for _ in range(3))
        if seed % 2:
            n, k = n + -n % 8, k + -k % 8
        dtype, out_dtype = (BF16, F16)[rng.integers(2)], (BF16, F16, F32)[rng.integers(3)]
        batch, transpose_rhs, transpose_out = rng.integers(1, 3), bool(rng.integers(2)), rng.random() < 0.25
        x, w, bias = self.random(batch, m, k, dtype=dtype), self.random(batch, k, n, dtype=dtype), self.random(n)

        def product(x, w, **options):
            options |= {"transpose_rhs": transpose_rhs, "transpose_out": transpose_out}
            return self.matmul(x, w.mT if transpose_rhs else w, bias=bias, out_dtype=out_dtype, **options)

        result = product(x, w, config=some_config(rng, "hip", product, x, w))
        self.assert_close(result.mT if transpose_out else result, oracle.dense(x, w) + wide(bias), out_dtype)


@pytest.mark.exhaustive
class HipTest(Contract):
    __test__ = True


@pytest.mark.exhaustive(off_device=True)
class AsGfx950Test(Contract):
    __test__ = True
    arch = "gfx950"


@pytest.mark.exhaustive(off_device=True)
class AsHopperTest(Contract):
    __test__ = True
    arch = "sm_90"


@unittest.skipUnless(ON_ITS_GPU, "needs a gfx942, gfx950 or Hopper GPU")
class LargeTest(OnHip):
    __test__ = True

    @parameterized.parameters(False, True)
    @ONE_AT_A_TIME
    def test_rows_and_result_past_2_to_the_32(self, transpose_out):
        m, last, w = 2**22 + 200, self.random(100, 1024), self.random(1024, 1024)
        result = self.matmul(_zeros_around(last, (m, 1024), (m - 100, 0)), w, transpose_out=transpose_out)
        self.assert_close(result[:, -100:].T if transpose_out else result[-100:], oracle.dense(last, w))

    def test_same_bits_on_many_runs(self):
        product, operands = jax.jit(self.matmul), jax.device_put((self.random(1900, 1064), self.random(1064, 2312)))
        self.assertLen({np.asarray(product(*operands)).tobytes() for _ in range(20)}, 1)


@pytest.mark.exhaustive(off_device=True)
class MutationTest(OnHip):
    """Each case spoils one line of the source, and the simulation must notice."""

    __test__ = True
    arch = "gfx942"

    def check(self, k):
        self.use_cores(4)  # Each block starts its warps in another order.
        x, w = self.random(69, k), self.random(k, 40)
        self.assert_close(self.matmul(x, w, config=TINY), oracle.dense(x, w))

    @parameterized.named_parameters(
        ("wait_for_a", "consumer.h", "rings_.a.wait_until_full(at_);", ""),
        ("wait_for_b", "consumer.h", "rings_.b.wait_until_full(at_);", ""),
        ("wait_of_vectors", "producer.h", "if (first == 0) ring_.wait_until_empty(at_);", ""),
        ("wait_of_elements", "producer.h", "    ring_.wait_until_empty(at_);", "", "Not equal", 329),
        ("last_producer", "ring.h", "(at.lap + 1) * kProducers", "(at.lap + 1) * kProducers - 1"),
        ("last_consumer", "ring.h", "at.lap * kConsumerWarps", "at.lap * kConsumerWarps - 1"),
        ("other_lanes", "ring.h", "sync_warp();  // One lane counts for all.", ""),
        ("first_barrier", "kernel.cc", "sync_block();", "", "Not equal|wait for one another"),
        ("arrival", "consumer.h", "rings_.b.mark_empty(at_);", "", "wait for one another"),
        ("order_of_operands", "chip.h", "a = w.part[0], b = x.part[0]", "b = w.part[0], a = x.part[0]"),
        ("last_line", "producer.h", "lesser(unit.line, lines - kUnitLines)", "unit.line", "outside its arrays"),
    )
    def test_is_noticed(self, file, old, new, message="Not equal", k=328):
        self.check(k)
        sources = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "ffi")
        path = pathlib.Path(shutil.copytree(compilers.SOURCES, sources), "hip", file)
        self.assertEqual(path.read_text().count(old), 1)
        path.write_text(path.read_text().replace(old, new))
        self.enterContext(mock.patch.object(compilers, "SOURCES", sources))
        self.enterContext(mock.patch.dict("os.environ", PALLAS_GEMM_CACHE_DIR=str(sources.parent / "cache")))
        self.enterContext(mock.patch.object(builds, "image", builds.image.__wrapped__))
        with self.assertRaisesRegex((AssertionError, jax.errors.JaxRuntimeError), message):
            self.check(k)
