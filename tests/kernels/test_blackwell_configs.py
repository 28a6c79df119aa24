"""The Blackwell kernel over the corners of its config. contract/test_blackwell.py runs `Configs`."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import BlackwellConfig as Config
from tests import oracle
from tests.contract import test_quantized
from tests.contract.test_quantized import BLOCKWISE, E4M3, E5M2, numbers, replaced
from tests.harness import BF16, F32, shaped, stored
from tests.quantized_oracle import bits

SCALED = ("mxfp8", "mxfp4", "nvfp4")
SINGLE = {"pair": False, "tile_n": 128}
UNSWAPPED = {"swap": False, "tile_m": 256}

PLAIN = {
    "single": Config(**SINGLE, tile_m=48, row_step=16, out_width=16, stages=2, accumulator_stages=1, out_stages=1),
    "single_unswapped": Config(pair=False, swap=False, tile_m=256, tile_n=96, mma_n=48, stages=3),
    "single_sharing_both": Config(**SINGLE, tile_m=64, cluster_m=2, cluster_n=2, stages=2, panel_m=1),
    "pair": Config(tile_m=96, stages=2, sort_groups=True, out_stages=3),
    "pair_wide": Config(tile_m=64, tile_n=512, mma_n=32, accumulator_stages=3, out_width=64),
    "pair_unswapped": Config(**UNSWAPPED, tile_n=384, mma_n=192, stages=2),
    "pair_sharing_x": Config(tile_m=64, cluster_n=2, stages=2),
    "pair_sharing_w": Config(**UNSWAPPED, tile_n=64, cluster_m=2, stages=2),
    "narrow_swizzles": Config(tile_m=64, x_swizzle=32, w_swizzle=64, out_swizzle=32),
    "other_swizzles": Config(**UNSWAPPED, tile_n=128, tile_k=32, x_swizzle=64, w_swizzle=32, out_swizzle=32),
}


class Configs(test_quantized.QuantizedTest):
    __test__ = False

    @parameterized.product(name=list(PLAIN), transposed=[False, True])
    def test_grouped(self, name, transposed):
        transpose_out = transposed == (list(PLAIN).index(name) % 2 == 0)
        offsets, ids = [5, 6, 281, 281, 290, 319, 326], [2, 0, 1, -1, 1, 2]
        x, w, bias = self.random(336, 200), self.random(3, 200, 328), self.random(3, 328)
        owner = oracle.row_experts(336, 3, offsets=offsets, ids=ids)
        result = self.grouped_matmul(
            x,
            w.mT if transposed else w,
            pg.Groups.from_offsets(offsets, ids),
            bias=bias,
            fill=1,
            transpose_rhs=transposed,
            transpose_out=transpose_out,
            config=PLAIN[name],
        )
        expected = oracle.filled(oracle.grouped(x, w, owner) + oracle.wide(bias)[owner], owner, 1)
        self.assert_close(result.T if transpose_out else result, expected)

    @parameterized.product(
        config=[Config(**UNSWAPPED), Config(pair=False, swap=False, tile_n=128), Config(tile_m=64, tile_n=512)],
        layout=["halves", "interleaved"],
    )
    def test_gated_batch(self, config, layout):
        x, w = self.random(2, 135, 72), self.random(2, 72, 400)
        acc = oracle.dense(x, w)
        halves = np.split(acc, 2, axis=-1) if layout == "halves" else (acc[..., ::2], acc[..., 1::2])
        self.assert_close(self.matmul(x, w, epilogue=pg.swiglu(layout), config=config), oracle.swiglu(*halves))

    @parameterized.parameters(
        (*BLOCKWISE, Config(**UNSWAPPED, stages=2)),
        (*BLOCKWISE, Config(pair=False, swap=False, tile_n=128, cluster_m=2, cluster_n=2, stages=3)),
        (*BLOCKWISE, Config(tile_m=160, cluster_n=2, accumulator_stages=1)),
        (*BLOCKWISE, Config(**SINGLE, tile_m=16, row_step=16, out_width=16, cluster_m=2)),
        (E5M2, E4M3, Config(tile_m=64, tile_k=64)),
        *((format, format, Config(tile_m=192, stages=2)) for format in SCALED),
        *((format, format, Config(**SINGLE, tile_m=64, cluster_m=2)) for format in SCALED),
        *((format, format, Config(tile_m=32, row_step=16, stages=2)) for format in SCALED),
        *((format, format, Config(**SINGLE, tile_m=48, row_step=16, out_width=16, cluster_n=2)) for format in SCALED),
        ("nvfp4", "nvfp4", Config(tile_m=128, tile_n=512, tile_k=64)),
        ("mxfp8", "mxfp8", Config(tile_m=64, tile_k=256)),
        ("nvfp4", "nvfp4", Config(tile_m=224, tile_n=512)),  # It fills tensor memory.
        ("bfloat16", "mxfp4", Config(tile_m=192, stages=2)),
        ("bfloat16", "nvfp4", Config(**SINGLE, tile_m=16, row_step=16, out_width=16, cluster_m=2)),
        ("float16", "mxfp8", Config(tile_m=64, tile_n=512, tile_k=64)),
        ("bfloat16", "fp8_128x128", Config(tile_m=64, cluster_n=2)),
    )
    def test_quantized(self, x_kind, w_kind, config):
        x, w = self.operand(x_kind, 290, 1056), self.operand(w_kind, 3, 266, 1056)
        self.check_grouped(x, w, [201, 3, 83], config=config)

    @parameterized.parameters(*SCALED)
    def test_each_slice_of_k_has_its_own_scales(self, format):
        """One term makes each element, so one misplaced value or scale shows."""
        x = pg.quantize(np.diag(2.0 ** self.rng.integers(-3, 4, 288)).astype(F32)[16:], format)
        w = self.operand(format, 136, 288)
        self.assert_close(self.matmul(x, w, transpose_rhs=True), numbers(x) @ numbers(w).T)

    @parameterized.parameters(("mxfp8", "halves"), ("nvfp4", "interleaved"))
    def test_block_scaled_gating(self, format, layout):
        x, w = self.operand(format, 2, 21, 96), self.operand(format, 2, 148, 96)
        acc = numbers(x) @ numbers(w).mT
        gate, up = np.split(acc, 2, axis=-1) if layout == "halves" else (acc[..., ::2], acc[..., 1::2])
        epilogue = pg.Epilogue(lambda gate, up: gate - 2 * up, gated=layout)
        self.assert_near(self.matmul(x, w, transpose_rhs=True, epilogue=epilogue), gate - 2 * up)

    def test_block_scaled_planes(self):
        x, w = self.operand("nvfp4", 21, 2, 48), self.operand("nvfp4", 2, 200, 48)
        self.check_grouped(x, w, [13, 8], plane_splits=(37,))

    @parameterized.parameters(*SCALED)
    def test_nan_scale_stays_in_its_row_and_expert(self, format):
        x, w = self.operand(format, 20, 96), self.operand(format, 3, 24, 96)
        bits(x.scales)[7, 0] = bits(w.scales)[2, 0, 0] = 0xFF
        self.check_grouped(x, w, [7, 8, 5])

    @parameterized.parameters(("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("bfloat16", "mxfp4"))
    def test_prepared_weights(self, x_kind, format):
        x, w = self.operand(x_kind, 12, 96), self.operand(format, 2, 3, 22, 96)
        product = jax.jit(lambda w: self.grouped_matmul(x, w, np.int32([5, 3, 4]), transpose_rhs=True))
        expected = oracle.grouped(numbers(x), numbers(w[1]).mT, oracle.row_experts(12, 3, sizes=[5, 3, 4]))
        self.assert_near(product(pg.prepare(w)[1]), expected)

    def test_prepared_weights_cut_inside_a_word(self):
        x, w = self.operand("mxfp8", 4, 96), self.operand("mxfp8", 8, 192)
        second_half = jax.tree.map(lambda leaf: leaf[:, leaf.shape[1] // 2 :], pg.prepare(w))
        self.assert_near(self.matmul(x, second_half, transpose_rhs=True), numbers(x) @ numbers(w)[:, 96:].T)

    def test_negative_nvfp4_scale_is_not_taken_for_positive(self):
        x, w = self.operand("nvfp4", 4, 64), self.operand("nvfp4", 8, 64)
        scales = bits(w.scales).copy()
        scales[3, 1] = 0xB8
        expected = numbers(x) @ numbers(w).T
        expected[:, 3] = np.nan
        self.assert_near(self.matmul(x, replaced(w, scales=scales), transpose_rhs=True), expected)


class ChoiceTest(parameterized.TestCase):
    def explain(self, x_format=None, w_format=None, m=4096, **options):
        def product(x, w, sizes):
            return pg.grouped_matmul(x, w, sizes, transpose_rhs=True, **options)

        with pg.testing.simulate("sm_100"):
            args = stored(x_format, m, 2048), stored(w_format, 8, 4096, 2048), shaped(8, dtype=jnp.int32)
            return pg.explain(product, *args)[0]

    @parameterized.parameters((None, None), BLOCKWISE, ("nvfp4", "nvfp4"), (None, "mxfp4"))
    def test_long_groups_get_pairs_and_short_ones_short_tiles(self, *formats):
        long, short = self.explain(*formats, m=32768), self.explain(*formats, m=32)
        self.assertEqual((long.backend, long.config.pair, long.config.out_stages), ("blackwell", True, 2))
        shortest = 32 if formats == (None, "mxfp4") else 16  # A pair that decodes has no narrower instruction.
        self.assertEqual((short.backend, short.config.swap, short.config.tile_m), ("blackwell", True, shortest))

    @parameterized.parameters(
        (None, Config(tile_n=128), "tile_n: got 128, expected 256 or 512"),
        (None, Config(tile_m=264), "tile_m: got 264, expected a multiple of 16, up to 256"),
        (None, Config(swap=False), "tile_m: got 128, expected 256 or 512"),
        (None, Config(mma_n=48), "mma_n: got 48, expected .* that divides tile_m"),
        (None, Config(cluster_m=2, cluster_n=2), "cluster_n: got 2, .* at most 4 blocks"),
        (None, Config(cluster_m=3), "cluster_m: got 3, expected 1 or 2"),
        (None, Config(stages=9), "stages: got 9, expected None, or 2 to 8, the most that shared memory"),
        (None, Config(stages=1), "stages: got 1"),
        (None, Config(accumulator_stages=5), "accumulator_stages: got 5, expected None, or 1 to 4"),
        (None, Config(out_stages=0), "out_stages: got 0, expected 1 to 8"),
        (None, Config(tile_m=48), "out_width: got 32, expected a divisor of tile_m"),
        (None, Config(tile_k=24), "tile_k: got 24"),
        (None, Config(tile_k=32, x_swizzle=128), r"x_swizzle: got 128, expected None or one of \(32, 64\)"),
        (None, Config(row_step=8), "row_step: got 8, expected a multiple of 16"),
        (None, Config(pair=1), "pair: got 1, expected True or False"),
        (None, Config(tile_m=256, tile_n=512, tile_k=256), "tile_k: got 256, .* two stages to fit shared memory"),
        (("mxfp8", "mxfp8"), Config(**UNSWAPPED), "swap: got False, expected True for block-scaled"),
        (("mxfp8", "mxfp8"), Config(tile_m=256, tile_n=512), "tile_m: got 256, .* 512 columns of tensor memory"),
        (("mxfp4", "mxfp4"), Config(tile_k=64), r"tile_k: got 64, expected None or one of \(128, 256\)"),
        (BLOCKWISE, Config(**UNSWAPPED, tile_n=512), "tile_n: got 512, expected at most 256"),
    )
    def test_impossible_config(self, formats, config, message):
        with self.assertRaisesRegex(ValueError, message):
            self.explain(*formats or (), config=config)

    def test_prepared_array_fits_the_specs_of_a_plain_one(self):
        q, mesh = pg.quantize(np.ones((8, 96), F32), "nvfp4"), jax.make_mesh((1,), ("n",))
        with pg.testing.simulate("sm_100"):
            prepared = pg.prepare(q)
        self.assertLen(jax.tree.leaves(prepared), 4)
        rows = jax.NamedSharding(mesh, jax.P("n"))
        placed = jax.device_put(prepared, pg.QArray(rows, rows, "nvfp4", rows))
        np.testing.assert_array_equal(jax.jit(pg.dequantize)(placed), pg.dequantize(q))

    def test_sm_120_goes_elsewhere(self):
        device = mock.Mock(platform="gpu", compute_capability="12.0", core_count=170, device_kind="RTX 5090")
        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        with mock.patch.object(jax, "local_devices", lambda backend: [device]):
            [choice] = pg.explain(pg.matmul, shaped(4096, 4096), shaped(4096, 4096, dtype=BF16))
        self.assertNotEqual(choice.backend, "blackwell")
        self.assertIn("needs an SM100 or SM103 GPU, and the device is sm_120", choice.rejected["blackwell"])
