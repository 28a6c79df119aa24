"""The Hopper kernel over the corners of its config, on problems with several tiles for each block."""

import functools
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.pipeline.scheduler import TileQueue
from pallas_gemm.configs import HopperConfig
from tests import oracle
from tests.harness import BF16, F32, ON_HOPPER, ProductTest, also_emulated

CONFIGS = {
    "pingpong": HopperConfig(tile_m=48, tile_n=64, stages=2),
    "pingpong_sharing_x": HopperConfig(tile_m=32, cluster_n=2, stages=3, sort_groups=True, panel_m=2),
    "pingpong_sharing_w": HopperConfig(tile_m=32, tile_n=192, row_step=32, cluster_m=2, panel_m=1),
    "cooperative": HopperConfig(tile_m=80, row_step=48, pingpong=False, stages=2, sort_groups=True),
    "cooperative_sharing_x": HopperConfig(tile_m=256, row_step=128, pingpong=False, cluster_n=2),
    "cooperative_sharing_w": HopperConfig(tile_m=32, tile_n=256, pingpong=False, cluster_m=2, stages=3),
}


@also_emulated
class HopperConfigTest(ProductTest):
    backend = "hopper"

    @parameterized.named_parameters(
        *((name, config, index % 2 == 0) for index, (name, config) in enumerate(CONFIGS.items()))
    )
    def test_grouped(self, config, transpose_rhs):
        offsets, ids = [5, 6, 141, 141, 170, 219, 236], [2, 0, 1, -1, 1, 2]
        x, w, bias = self.random(250, 200), self.random(3, 200, 264), self.random(3, 264)
        owner = oracle.row_experts(250, 3, offsets=offsets, ids=ids)
        groups = pg.Groups.from_offsets(offsets, ids)
        result = self.grouped_matmul(
            x,
            w.mT if transpose_rhs else w,
            groups,
            bias=bias,
            fill=1,
            transpose_rhs=transpose_rhs,
            config=config,
        )
        self.assert_close(result, oracle.filled(oracle.grouped(x, w, owner) + oracle.wide(bias)[owner], owner, 1))

    @parameterized.named_parameters(
        *((name, config, index % 2 == 1) for index, (name, config) in enumerate(CONFIGS.items()))
    )
    def test_batched(self, config, transpose_rhs):
        x, w = self.random(2, 135, 72), self.random(2, 72, 264)
        result = self.matmul(x, w.mT if transpose_rhs else w, transpose_rhs=transpose_rhs, out_dtype=F32, config=config)
        self.assert_close(result, oracle.dense(x, w))

    @parameterized.named_parameters(CONFIGS.items())
    def test_one_wave_needs_no_queue(self, config):
        x, w = self.random(2 * config.tile_m * config.cluster_m - 9, 328), self.random(328, config.tile_n - 8)
        with mock.patch.object(TileQueue, "scratch", side_effect=AssertionError):
            self.assert_close(self.matmul(x, w, config=config), oracle.dense(x, w))

    @parameterized.parameters(
        (HopperConfig(tile_m=32, tile_n=256, cluster_m=2), "halves"),
        (HopperConfig(tile_m=48, tile_n=256, pingpong=False, cluster_n=2), "halves"),
        (HopperConfig(tile_m=48, tile_n=256, pingpong=False, cluster_m=2), "interleaved"),
    )
    def test_gated(self, config, layout):
        x, w = self.random(70, 72), self.random(72, 400)
        acc = oracle.dense(x, w)
        halves = np.hsplit(acc, 2) if layout == "halves" else (acc[:, ::2], acc[:, 1::2])
        self.assert_close(self.matmul(x, w, epilogue=pg.swiglu(layout), config=config), oracle.swiglu(*halves))

    @parameterized.parameters(
        (HopperConfig(swap=False, tile_m=128, tile_n=96, pingpong=False, row_step=32), 264, BF16, False),
        (HopperConfig(swap=False, tile_m=64, tile_n=48, cluster_m=2), 200, F32, False),
        (HopperConfig(swap=False, tile_m=128, tile_n=32, cluster_n=2), 131, BF16, False),
        (HopperConfig(swap=False, tile_m=128, tile_n=80), 136, BF16, True),
    )
    def test_columns_on_the_flexible_side(self, config, n, out_dtype, transpose_out):
        x, w, bias = self.random(2, 135, 68), self.random(2, n, 68), self.random(n)
        options = {"bias": bias, "epilogue": jnp.abs, "out_dtype": out_dtype, "transpose_out": transpose_out}
        result = self.matmul(x, w, transpose_rhs=True, config=config, **options)
        self.assert_close(result.mT if transpose_out else result, abs(oracle.dense(x, w.mT) + oracle.wide(bias)))

    @parameterized.parameters(
        (HopperConfig(swap=False), False, r"swap: got False, expected True unless the weights are \[N, K\]"),
        (HopperConfig(swap=False, tile_m=48), True, "tile_m: got 48, expected a multiple of 64"),
        (HopperConfig(swap=0), True, "swap: got 0, expected True or False"),
    )
    def test_impossible_swap(self, config, transpose_rhs, message):
        with self.assertRaisesRegex(ValueError, message):
            self.matmul(self.random(64, 64), self.random(64, 64), transpose_rhs=transpose_rhs, config=config)

    @parameterized.parameters((16, BF16), (32, BF16), (8, F32))
    def test_transposed_groups(self, row_step, dtype):
        """Some fragments are whole and aligned, and go by TMA."""
        sizes = [64, 3, 45, 40]
        x, w = self.random(152, 40), self.random(4, 40, 72)
        config = HopperConfig(tile_m=64, row_step=row_step)
        result = self.grouped_matmul(x, w, sizes, transpose_out=True, out_dtype=dtype, config=config)
        self.assert_close(result.T, oracle.grouped(x, w, oracle.row_experts(152, 4, sizes=sizes)))

    @parameterized.parameters(
        (HopperConfig(tile_m=48, tile_n=64, split_k=2), False, None),
        (HopperConfig(tile_m=80, row_step=8, pingpong=False, split_k=3, stages=2), True, None),
        (HopperConfig(tile_m=32, split_k=4), True, "interleaved"),
        (HopperConfig(tile_m=16, tile_n=256, pingpong=False, split_k=8), False, "halves"),
        (HopperConfig(swap=False, tile_m=64, tile_n=96, row_step=32, split_k=2), True, None),
    )
    def test_split_of_k(self, config, transpose_rhs, layout):
        """K has five steps, so most splits have steps past its end, and some have whole blocks there."""
        x, w, bias = self.random(2, config.tile_m + 7, 264), self.random(2, 264, 144), self.random(144)
        acc = oracle.dense(x, w) + oracle.wide(bias)
        halves = np.split(acc, 2, axis=-1) if layout == "halves" else (acc[..., ::2], acc[..., 1::2])
        options = {"bias": bias, "epilogue": layout and pg.swiglu(layout), "transpose_rhs": transpose_rhs}
        result = self.matmul(x, w.mT if transpose_rhs else w, config=config, **options)
        self.assert_close(result, oracle.swiglu(*halves) if layout else acc)

    @parameterized.parameters(
        (HopperConfig(split_k=9), None, "split_k: got 9, expected 1 to 8"),
        (HopperConfig(split_k=2, cluster_m=2), None, "split_k: got 2, expected 1 for groups, and when cluster_m"),
        (HopperConfig(split_k=2), [200, 56], "split_k: got 2, expected 1 for groups"),
        (HopperConfig(split_k=4), None, "split_k: got 4, expected less, for two stages to fit"),
    )
    def test_impossible_split(self, config, sizes, message):
        x, w = self.random(256, 64), self.random(2, 64, 64)
        with self.assertRaisesRegex(ValueError, message):
            self.grouped_matmul(x, w, sizes, config=config) if sizes else self.matmul(x, w[0], config=config)

    @unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
    @parameterized.parameters(
        (HopperConfig(tile_m=64, tile_n=64, split_k=3), 500, 1000, 4104),
        (HopperConfig(tile_m=64, pingpong=False, split_k=2), 60, 8200, 2056),
        (HopperConfig(tile_m=256, pingpong=False, cluster_n=2, stages=3), 5000, 4104, 72),
        (HopperConfig(tile_m=64, pingpong=False, stages=4), 3001, 4104, 1032),
    )
    def test_bits_repeat_on_every_multiprocessor(self, config, m, n, k):
        """With sums that blocks exchange, and with stores that are paced."""
        x, w = self.random(m, k), self.random(k, n)
        product, expected = jax.jit(functools.partial(self.matmul, config=config)), oracle.dense(x, w)
        x, w = jax.device_put((x, w))
        first = product(x, w)
        self.assert_close(first, expected)
        self.assertTrue(all((product(x, w) == first).all() for _ in range(100)))

    def test_float32_with_shared_weights(self):
        x, w = self.random(70, 72, dtype=F32), self.random(72, 200, dtype=F32)
        config = HopperConfig(tile_m=32, cluster_m=2, stages=2)
        self.assert_close(self.matmul(x, w, config=config), oracle.dense(x, w))
