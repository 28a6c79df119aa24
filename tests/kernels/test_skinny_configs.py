"""The skinny kernel over the corners of its config."""

import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import SkinnyConfig
from tests import oracle
from tests.harness import BF16, F16, F32, ON_HOPPER, ProductTest, also_emulated, shaped
from tests.oracle import wide

CONFIGS = {
    # name: config, rows of x
    "one_row": (SkinnyConfig(tile_n=16, tile_k=128, stages=2, split_k=2), 1),
    "one_stage": (SkinnyConfig(tile_n=32, tile_k=64, stages=1, dependent_launch="off"), 7),
    "warps_along_n": (SkinnyConfig(tile_n=256, tile_k=64, stages=2, split_k=3), 20),
    "deep_stage": (SkinnyConfig(tile_n=16, tile_k=2048, stages=1, dependent_launch="release_at_end"), 9),
    "split_past_the_end_of_k": (SkinnyConfig(tile_n=128, tile_k=128, split_k=8), 13),
    "two_row_tiles": (SkinnyConfig(tile_n=64, tile_k=64, stages=3, split_k=2), 70),
    "unswapped_narrow": (SkinnyConfig(tile_n=8, tile_k=256, swap=False, split_k=2), 5),
    "unswapped_wide": (SkinnyConfig(tile_n=128, tile_k=64, swap=False), 33),
}

DIRECT = {
    # name: config, rows of x, K
    "dot": (SkinnyConfig(method="dot", tile_n=2, tile_k=1024, stages=2), 1, 3076),
    "dot_of_many_warps": (SkinnyConfig(method="dot", tile_n=4, tile_k=3072, stages=1), 3, 3072),
    "dot_of_eight_columns": (SkinnyConfig(method="dot", tile_n=8, tile_k=1024), 4, 72),
    "short": (SkinnyConfig(method="short", tile_n=128, tile_k=128), 16, 128),
    "short_in_rounds": (SkinnyConfig(method="short", tile_n=128, tile_k=64, stages=2), 9, 300),
    "short_with_two_row_tiles": (SkinnyConfig(method="short", tile_n=128, tile_k=64, stages=1), 70, 40),
}


@also_emulated
class SkinnyConfigTest(ProductTest):
    backend = "skinny"

    @parameterized.product(name=list(CONFIGS), transpose_rhs=[False, True])
    def test_product(self, name, transpose_rhs):
        config, m = CONFIGS[name]
        n = config.tile_n + 11
        x, w, bias = self.random(2, m, 584), self.random(2, 584, n), self.random(n)
        result = self.matmul(
            x, w.mT if transpose_rhs else w, bias=bias, transpose_rhs=transpose_rhs, out_dtype=F32, config=config
        )
        self.assert_close(result, oracle.dense(x, w) + wide(bias))

    @parameterized.product(name=list(DIRECT), dtypes=[(BF16, BF16), (F16, F16), (BF16, F32)])
    def test_direct_product(self, name, dtypes):
        (config, m, k), (dtype, out_dtype) = DIRECT[name], dtypes
        n = config.tile_n + (3 if dtype == F16 else 4)
        x, w, bias = self.random(2, m, k, dtype=dtype), self.random(2, n, k, dtype=dtype), self.random(n)
        result = self.matmul(x, w, bias=bias, transpose_rhs=True, out_dtype=out_dtype, config=config)
        self.assert_close(result, oracle.dense(x, w.mT) + wide(bias), out_dtype)

    @parameterized.product(name=["dot", "dot_of_eight_columns", "short"], layout=["halves", "interleaved", "pair"])
    def test_direct_gated(self, name, layout):
        config, m, k = DIRECT[name]
        n = config.tile_n // 2 + 4
        x, w, bias = self.random(m, k), self.random(2 * n, k, scale=k**-0.5), self.random(2 * n)
        acc = oracle.dense(x, w.T) + wide(bias)
        halves = (acc[:, ::2], acc[:, 1::2]) if layout == "interleaved" else np.hsplit(acc, 2)
        options = {"epilogue": pg.swiglu("interleaved" if layout == "interleaved" else "halves"), "config": config}
        given = tuple(np.vsplit(w, 2)) if layout == "pair" else w
        self.assert_close(self.matmul(x, given, bias=bias, transpose_rhs=True, **options), oracle.swiglu(*halves))

    @parameterized.parameters(
        ({"method": "dots"}, 1, "method: got 'dots', expected one of 'ring'"),
        ({"method": "dot"}, 5, "method: got 'dot', expected 'ring' or 'short' for more than 4 rows"),
        ({"method": "dot", "tile_k": 1024}, 1, "tile_n: got 64, expected a power of two from 1 to 8"),
        ({"method": "dot", "tile_n": 1}, 1, "tile_k: got 128, expected a multiple of 1024"),
        ({"method": "short", "split_k": 2}, 1, "split_k: got 2, expected 1 with method='short'"),
        ({"method": "short", "stages": 8}, 1, "stages: got 8, expected less: the loads take 384 of 128 registers"),
    )
    def test_impossible_method(self, fields, m, message):
        x, w, config = shaped(m, 4096), shaped(4096, 4096), SkinnyConfig(**fields)
        with self.assertRaisesRegex(ValueError, "config." + message):
            jax.eval_shape(lambda x, w: self.matmul(x, w, transpose_rhs=True, config=config), x, w)

    def test_direct_methods_need_weights_by_lines(self):
        with self.assertRaisesRegex(ValueError, r"expected 'ring' unless the weights are \[N, K\]"):
            self.matmul(self.random(1, 64), self.random(64, 64), config=SkinnyConfig(method="short"))

    def test_blocks_that_start_at_different_steps(self):
        x, w, config = self.random(3, 4096), self.random(72, 4096), SkinnyConfig(tile_n=16, tile_k=512, split_k=3)
        self.assert_close(self.matmul(x, w, transpose_rhs=True, config=config), oracle.dense(x, w.T))

    @parameterized.parameters(False, True)
    def test_tiles_that_fit_exactly(self, transpose_rhs):
        x, w = self.random(16, 512, dtype=F16), self.random(512, 64, dtype=F16)
        config = SkinnyConfig(tile_n=32, tile_k=128, split_k=2)
        result = self.matmul(x, w.T if transpose_rhs else w, transpose_rhs=transpose_rhs, config=config)
        self.assert_close(result, oracle.dense(x, w), F16)

    @parameterized.product(
        [
            {"config": SkinnyConfig(tile_n=32, split_k=2), "transpose_rhs": True},
            {"config": SkinnyConfig(tile_n=16, swap=False), "transpose_rhs": False},
            {"config": SkinnyConfig(tile_n=256, tile_k=64, stages=2, split_k=3), "transpose_rhs": False},
        ],
        layout=["halves", "interleaved", "pair"],
    )
    def test_gated(self, config, transpose_rhs, layout):
        n = config.tile_n // 2 + 8
        x, w, bias = self.random(11, 328), self.random(328, 2 * n), self.random(2 * n)
        acc = oracle.dense(x, w) + wide(bias)
        halves = (acc[:, ::2], acc[:, 1::2]) if layout == "interleaved" else np.hsplit(acc, 2)
        given = tuple(np.hsplit(w, 2)) if layout == "pair" else w
        result = self.matmul(
            x,
            jax.tree.map(np.transpose, given) if transpose_rhs else given,
            bias=bias,
            epilogue=pg.swiglu("interleaved" if layout == "interleaved" else "halves"),
            transpose_rhs=transpose_rhs,
            config=config,
        )
        self.assert_close(result, oracle.swiglu(*halves))

    def test_default_for_blackwell_in_the_interpreter(self):
        x, w = self.random(40, 1032), self.random(1032, 72)
        with pg.testing.simulate("sm_100"):
            self.assert_close(self.matmul(x, w), oracle.dense(x, w), BF16)

    def test_nan_stays_in_its_row_and_column(self):
        x, w = self.random(2, 3, 200), self.random(2, 200, 24)
        x[0, 2, 199], w[1, 0, 23] = np.nan, np.nan
        with np.errstate(invalid="ignore"):
            self.assert_close(self.matmul(x, w, config=SkinnyConfig(tile_n=16, split_k=2)), oracle.dense(x, w))

    def test_split_of_k_gives_the_same_bits_on_every_run(self):
        runs, n, k = (200, 4096, 4096) if ON_HOPPER else (2, 64, 512)
        x, w = jnp.asarray(self.random(8, k)), jnp.asarray(self.random(k, n))
        product = jax.jit(lambda x, w: self.matmul(x, w, out_dtype=F32, config=SkinnyConfig(split_k=4)))
        self.assertLen({np.asarray(product(x, w)).tobytes() for _ in range(runs)}, 1)

    @unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
    @parameterized.product(level=["release_at_end", "release_at_start", None], written=["x", "w", "bias"])
    def test_previous_kernel_wrote_an_operand(self, level, written):
        """A chain of permutations is exact, and each kernel is slow enough for the next to start beside it."""
        size, depth = 2048, 12
        config = level and SkinnyConfig(tile_n=256, tile_k=64, stages=2, dependent_launch=level)
        order = self.rng.permutation(size)
        permute, pick = np.eye(size, dtype=BF16)[:, order], np.eye(64, dtype=BF16)[::-1]

        @jax.jit
        def chain(rows, permute, pick):
            for _ in range(depth):
                rows = self.matmul(rows, permute, config=config)
                if written == "w":
                    rows = self.matmul(pick, rows, config=config)
                if written == "bias":
                    rows = self.matmul(pick[:1, :8], jnp.zeros((8, size), BF16), bias=rows[0], config=config)
            return rows

        for _ in range(20):
            expected = rows = self.random(1 if written == "bias" else 64, size)
            for _ in range(depth):
                expected = expected[::-1, order] if written == "w" else expected[:, order]
            np.testing.assert_array_equal(chain(rows, permute, pick), expected)

    @parameterized.parameters(
        ({"tile_n": 48}, "tile_n: got 48, expected a power of two from 16 to 256"),
        ({"tile_n": 8}, "tile_n: got 8, expected a power of two from 16"),
        ({"tile_n": 16, "tile_k": 64}, "tile_k: got 64, expected a power of two from 128"),
        ({"tile_n": 256, "tile_k": 1024}, "tile_k: got 1024, expected less: one stage of 540672 bytes"),
        ({"tile_n": 128, "tile_k": 256, "stages": 8}, "stages: got 8, expected at most 3"),
        ({"stages": 0}, "stages: got 0, expected 1 to 32"),
        ({"split_k": 9}, "split_k: got 9, expected 1 to 8"),
        ({"swap": 1}, "swap: got 1, expected True or False"),
        ({"dependent_launch": True}, "dependent_launch: got True, expected one of 'off'"),
    )
    def test_impossible_config_is_refused_while_tracing(self, fields, message):
        with self.assertRaisesRegex(ValueError, "config." + message):
            jax.eval_shape(
                lambda x, w: self.matmul(x, w, config=SkinnyConfig(**fields)), shaped(8, 4096), shaped(4096, 4096)
            )
