"""Products of quantized and float8 operands, on every backend that takes them."""

import contextlib
import dataclasses
import re
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import HopperConfig
from tests import oracle
from tests.harness import BF16, F16, F32, ON_HOPPER, ProductTest, also_emulated, on_every_backend, shaped, stored
from tests.oracle import wide
from tests.quantized_oracle import KINDS, bits, dequantized, fitting_k, random_qarray

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
BLOCKWISE = ("fp8_1x128", "fp8_128x128")
FP8_FORMATS = (*BLOCKWISE, "fp8_1xK")


def numbers(operand):
    return dequantized(operand) if isinstance(operand, pg.QArray) else wide(operand)


replaced = dataclasses.replace


class QuantizedTest(ProductTest):
    def operand(self, kind, *shape):
        return random_qarray(self.rng, shape, kind) if kind in KINDS else self.random(*shape, dtype=jnp.dtype(kind))

    @contextlib.contextmanager
    def skipping_refused_formats(self):
        try:
            yield
        except ValueError as error:
            refusal = re.search("no decoder for int|no scale for all of K", str(error))
            if refusal and self.backend == "ffi":
                self.skipTest(str(error))
            raise

    def matmul(self, *args, **kwargs):
        with self.skipping_refused_formats():
            return super().matmul(*args, **kwargs)

    def grouped_matmul(self, *args, **kwargs):
        with self.skipping_refused_formats():
            return super().grouped_matmul(*args, **kwargs)

    def assert_near(self, actual, expected, tolerance=0.025):
        """Operands may be rounded to 16 bits, so an element's error is measured against the size of all."""
        self.assertEqual(actual.shape, expected.shape)
        size = np.sqrt(np.nanmean(expected**2))
        np.testing.assert_allclose(wide(actual), expected, rtol=tolerance, atol=tolerance * size)

    def check_dense(self, x, w, **options):
        result = self.matmul(x, w, transpose_rhs=True, **options)
        self.assert_near(result, numbers(x) @ numbers(w).mT)
        return result

    def check_grouped(self, x, w, sizes, **options):
        owner = oracle.row_experts(len(x), len(w), sizes=sizes)
        result = self.grouped_matmul(x, w, np.int32(sizes), transpose_rhs=True, **options)
        self.assert_near(result, oracle.grouped(numbers(x), numbers(w).mT, owner, options.get("plane_splits", ())))

    def check_decoded_exactly(self, w, dtype, config):
        result = self.matmul(np.eye(w.shape[1], dtype=dtype), w, transpose_rhs=True, config=config)
        self.assert_close(result, numbers(w).T, dtype)

    def check_ends_of_e8m0(self, format):
        w = pg.quantize(np.full((5, 32), 4, F32), format, scale_rounding="floor")
        w = replaced(w, scales=np.uint8([[0], [1], [127], [200], [255]]))
        x = np.eye(2, 32, dtype=BF16) * BF16(2.0**20)
        result = self.matmul(x, w, transpose_rhs=True, out_dtype=F32)
        self.assertTrue((result[:, 0] > 0).all() and np.isnan(result[:, 4]).all())
        np.testing.assert_array_equal(result, (wide(x) @ dequantized(w).T).astype(F32))


@on_every_backend
class Quantized(QuantizedTest):
    backends = ("xla", "hopper")

    @parameterized.parameters(*KINDS, E4M3, E5M2)
    def test_every_weight_is_decoded_exactly(self, kind):
        """Times the identity, so that one wrong or misplaced weight shows."""
        w = self.operand(kind, 136, k := fitting_k(288, kind))
        for dtype in (BF16, F16) if kind in ("mxfp4", "fp8_128x128", E5M2, "int8_1xK", "int4_1x64+zeros") else (BF16,):
            result = self.matmul(np.eye(k, dtype=dtype)[16:], w, transpose_rhs=True)
            self.assert_close(result, numbers(w).T[16:], dtype)

    @parameterized.parameters(*KINDS)
    def test_grouped_weights(self, kind):
        k = fitting_k(160, kind)
        self.check_grouped(self.random(70, k), self.operand(kind, 4, 72, k), [3, 0, 41, 19])

    @parameterized.product(x_format=FP8_FORMATS, w_format=FP8_FORMATS)
    def test_fp8_by_fp8(self, x_format, w_format):
        self.check_grouped(self.operand(x_format, 140, 328), self.operand(w_format, 2, 136, 328), [9, 130])

    @parameterized.parameters(
        ("bfloat16", "fp8_1xK", 77),
        ("bfloat16", "int8_1xK", 77),
        ("float16", "int4_1xK+zeros", 78),
        ("int4_1xK", "int4_1xK+zeros", 40),
        ("int4_1xK+zeros", "int8_1xK", 262),
    )
    def test_k_ends_anywhere_under_one_scale(self, x_kind, w_kind, k):
        """A byte of 0 past the end of K stands for -8 in INT4."""
        self.check_dense(self.operand(x_kind, 5, k), self.operand(w_kind, 24, k))

    @parameterized.parameters(448, 576)
    def test_blockwise_with_a_partial_edge_block(self, n):
        self.check_dense(self.operand("fp8_1x128", 70, 328), self.operand("fp8_128x128", n, 328))

    def test_blockwise_with_more_scales_than_a_warp_has_lanes(self):
        self.check_dense(self.operand("fp8_1x128", 5, 66 * 128), self.operand("fp8_128x128", 136, 66 * 128))

    def test_blockwise_groups_start_at_any_row(self):
        x, w = self.operand("fp8_1x128", 150, 256), self.operand("fp8_128x128", 5, 136, 256)
        self.check_grouped(x, w, [1, 69, 0, 5, 70])

    @parameterized.parameters(
        *(("mxfp4", 96), ("mxfp4", 2880), ("mxfp8", 96), ("nvfp4", 48), ("fp8_1x128", 96), ("fp8_128x128", 77)),
        *(("int4_1x32+zeros", 96), ("int4_1x64", 192), ("int8_1xK", 200)),
    )
    def test_scales_past_the_end_of_k_are_not_read(self, format, k):
        """The byte after a row's scales is the next row's first, which is NaN here."""
        x, w = self.random(3, k), self.operand(format, 130, k)
        scales = w.scales.copy()
        bits(scales)[1::2] = 0xFF
        self.check_dense(x, replaced(w, scales=scales))

    @parameterized.parameters(
        (E4M3, E4M3),
        (E5M2, E4M3),
        (E4M3, "fp8_128x128"),
        ("fp8_128x128", E5M2),
        ("fp8_1xK", E4M3),
        ("int8_1x128", "fp8_128x128"),
        ("fp8_1x128", "int8_1x128"),
        ("int8_1xK", "int8_1xK"),
        ("int4_1x32+zeros", "int4_1x128"),
        ("int4_1x64+zeros", "bfloat16"),
        ("mxfp8", "mxfp4"),
        ("nvfp4", "nvfp4"),
        ("mxfp4", "bfloat16"),
        ("fp8_128x128", "float16"),
    )
    def test_pairing_in_a_batch(self, x_kind, w_kind):
        k = fitting_k(160, x_kind, w_kind)
        result = self.check_dense(self.operand(x_kind, 2, 9, k), self.operand(w_kind, 2, 24, k))
        self.assertEqual(result.dtype, F16 if w_kind == "float16" else BF16)

    @parameterized.parameters("bfloat16", E4M3)
    def test_float8_weights_by_columns(self, x_kind):
        x, w = self.operand(x_kind, 20, 200), self.operand(E4M3, 200, 144)
        self.assert_close(self.matmul(x, w), oracle.dense(x, w), BF16)

    def test_float8_sums_move_to_float32(self):
        """The tensor cores' own accumulator would drop the small terms once the large one is in it."""
        x, w = np.ones((2, 1024), jnp.dtype(E4M3)), np.full((8, 1024), 2.0**-6, jnp.dtype(E4M3))
        x[:, :128], w[:, :128] = 16, 16
        np.testing.assert_array_equal(self.matmul(x, w, transpose_rhs=True, out_dtype=F32), 2**15 + 14)

    @parameterized.parameters("mxfp4", "mxfp8")
    def test_ends_of_e8m0(self, format):
        self.check_ends_of_e8m0(format)

    def test_zero_blocks_and_values_just_over_448(self):
        x, w = self.random(4, 256, dtype=F32), self.random(136, 256, dtype=F32)
        x[0, :128], x[1, 0], w[:128, 128:], w[130, 5] = 0, 449, 0, 465
        self.assertTrue(np.isfinite(wide(self.check_dense(*map(pg.quantize, (x, w), BLOCKWISE)))).all())

    @parameterized.parameters(
        ("bfloat16", "nvfp4", "pair", 40),
        ("bfloat16", "nvfp4", "interleaved", 72),
        ("bfloat16", "mxfp4", "halves", 72),
        ("bfloat16", "int4_1x32+zeros", "interleaved", 72),
        ("bfloat16", "int4_1xK+zeros", "halves", 72),
        ("bfloat16", "int8_1xK", "pair", 40),
        ("fp8_1xK", "fp8_1xK", "interleaved", 72),
        (*BLOCKWISE, "pair", 136),
        (*BLOCKWISE, "interleaved", 136),
        (*BLOCKWISE, "halves", 192),
        (*BLOCKWISE, "halves", 88),  # Up starts inside a block of 64 columns.
    )
    def test_gated_with_bias(self, x_kind, format, layout, n):
        x, bias, sizes = self.operand(x_kind, 30, 160), self.random(2, 2 * n), [11, 19]
        parts = (
            [self.operand(format, 2, n, 160) for _ in "gu"]
            if layout == "pair"
            else [self.operand(format, 2, 2 * n, 160)]
        )
        if format == "nvfp4" and layout == "pair":  # Each has one global scale, and they differ.
            parts = [replaced(part, global_scale=scale / 448) for part, scale in zip(parts, (1.0, 0.3), strict=True)]
        owner = oracle.row_experts(30, 2, sizes=sizes)
        acc = oracle.grouped(numbers(x), np.concatenate([*map(numbers, parts)], axis=1).mT, owner) + wide(bias)[owner]
        gate, up = (acc[:, ::2], acc[:, 1::2]) if layout == "interleaved" else np.hsplit(acc, 2)
        epilogue = pg.Epilogue(lambda gate, up: gate - 2 * up, gated="halves" if layout == "pair" else layout)
        w = tuple(parts) if layout == "pair" else parts[0]
        result = self.grouped_matmul(x, w, sizes, bias=bias, epilogue=epilogue, transpose_rhs=True)
        self.assert_near(result, gate - 2 * up)

    @parameterized.parameters((False, F32), (True, BF16))
    def test_blockwise_with_operands_and_fill(self, transpose_out, dtype):
        x, w = self.operand("fp8_1x128", 90, 128), self.operand("fp8_128x128", 2, 80, 128)
        added, fill = self.random(90, 80), self.random(90, 80)
        owner = oracle.row_experts(90, 2, sizes=[70, 7, 9], ids=[1, -1, 0])
        result = self.grouped_matmul(
            x,
            w,
            pg.Groups.from_sizes([70, 7, 9], [1, -1, 0]),
            fill=fill.T if transpose_out else fill,
            epilogue=pg.Epilogue(
                lambda acc, added, row, column: acc + added + (row - column), added, pg.ROW, pg.COLUMN
            ),
            transpose_rhs=True,
            transpose_out=transpose_out,
            out_dtype=dtype,
        )
        expected = oracle.grouped(numbers(x), numbers(w).mT, owner) + wide(added) + np.subtract(*np.indices((90, 80)))
        self.assert_near(result.T if transpose_out else result, oracle.filled(expected, owner, fill), 0.005)

    @parameterized.parameters(
        (*BLOCKWISE, 64), (*BLOCKWISE, 100), ("bfloat16", "mxfp4", 37), ("fp8_1xK", "fp8_1xK", 37)
    )
    def test_planes(self, x_kind, format, split):
        x, w = self.operand(x_kind, 21, 2, 256), self.operand(format, 2, 200, 256)
        self.check_grouped(x, w, [13, 8], plane_splits=(split,))

    @parameterized.product(
        dtype=[BF16, F16], kinds=[BLOCKWISE, ("fp8_1xK", "fp8_1xK"), ("int8_1xK", "int4_1x32+zeros")]
    )
    def test_narrow_scales(self, dtype, kinds):
        x, w = (self.operand(kind, 136, 256) for kind in kinds)
        self.check_dense(*(replaced(q, scales=q.scales.astype(dtype)) for q in (x, w)))

    @parameterized.parameters((), (1,), (3, 1, 1), (24, 1))
    def test_global_scale_broadcasts(self, *shape):
        w = self.operand("nvfp4", 3, 24, 64)
        w = replaced(w, scales=bits(w.scales), global_scale=self.rng.uniform(0.001, 0.004, shape))
        self.check_grouped(self.random(12, 64), pg.prepare(w), [5, 3, 4])

    def test_nan_stays_in_its_row_and_expert(self):
        x, w = self.operand("fp8_1x128", 20, 256), self.operand("fp8_128x128", 3, 24, 256)
        x.scales[6, 1], bits(x.values)[8, 0], w.scales[2, 0, 0] = np.nan, 0x7F, np.nan
        self.check_grouped(x, w, [7, 8, 5])

    @parameterized.product(
        kinds=[("bfloat16", "mxfp4"), BLOCKWISE, ("fp8_1xK", "int4_1xK+zeros")],
        shape=[(0, 8, 32), (4, 0, 32), (4, 8, 0)],
    )
    def test_empty(self, kinds, shape):
        (x_kind, format), (m, n, k) = kinds, shape
        result = self.matmul(self.operand(x_kind, m, k), self.operand(format, n, k), transpose_rhs=True)
        np.testing.assert_array_equal(result, np.zeros((m, n)))


@also_emulated
class HopperConfigTest(QuantizedTest):
    backend = "hopper"

    @parameterized.parameters(
        (*BLOCKWISE, HopperConfig(tile_m=128, tile_n=256, pingpong=False, cluster_m=2, row_step=64, stages=4)),
        (*BLOCKWISE, HopperConfig(tile_m=128, tile_n=256, pingpong=False, cluster_n=2, row_step=32, stages=3)),
        (*BLOCKWISE, HopperConfig(tile_m=192, tile_n=64, row_step=64)),
        (*BLOCKWISE, HopperConfig(tile_m=64, tile_n=192, stages=2)),
        ("bfloat16", "mxfp4", HopperConfig(tile_m=128, tile_n=256, pingpong=False, cluster_m=2, row_step=64)),
        ("bfloat16", "nvfp4", HopperConfig(tile_m=32, tile_n=256, pingpong=False, cluster_n=2)),
        ("bfloat16", "mxfp4", HopperConfig(tile_m=16, tile_n=256, pingpong=False, cluster_m=2, row_step=8)),
        ("bfloat16", "nvfp4", HopperConfig(tile_m=256, tile_n=64, row_step=128)),
        ("float16", "mxfp8", HopperConfig(tile_m=64, tile_n=128, cluster_m=2, row_step=32, stages=2)),
    )
    def test_grouped(self, x_kind, format, config):
        self.check_grouped(
            self.operand(x_kind, 333, 672), self.operand(format, 3, 328, 672), [201, 3, 126], config=config
        )

    @parameterized.parameters(
        (*BLOCKWISE, 70, HopperConfig(tile_m=64, tile_n=64, split_k=2)),
        (*BLOCKWISE, 70, HopperConfig(tile_m=128, tile_n=128, pingpong=False, row_step=64, split_k=3)),
        ("bfloat16", "mxfp4", 9, HopperConfig(tile_m=16, tile_n=128, pingpong=False, row_step=8, split_k=4)),
        ("bfloat16", "nvfp4", 40, HopperConfig(tile_m=48, tile_n=64, split_k=2)),
        ("float16", "fp8_128x128", 9, HopperConfig(tile_m=16, tile_n=64, split_k=8)),
    )
    def test_split_of_k(self, x_kind, format, m, config):
        self.check_dense(self.operand(x_kind, m, 2336), self.operand(format, 136, 2336), config=config)

    @parameterized.parameters(
        (BF16, 9, HopperConfig(tile_m=64, tile_n=128)),
        (F16, 17, HopperConfig(tile_m=128, tile_n=256, pingpong=False, row_step=64, stages=3)),
        (BF16, 5, HopperConfig(tile_m=192, tile_n=128, pingpong=False, row_step=64, stages=5)),
        (F16, 11, HopperConfig(tile_m=64, tile_n=64, stages=13)),
    )
    def test_narrow_weight_scales(self, dtype, steps, config):
        """Their count is odd, so they do not end on a word. The last two leave little room for their ring."""
        x, w = self.operand("fp8_1x128", 200, 128 * steps), self.operand("fp8_128x128", 3, 264, 128 * steps)
        self.check_grouped(x, replaced(w, scales=w.scales.astype(dtype)), [130, 1, 69], config=config)

    @parameterized.product(
        [
            {"dtype": BF16, "config": HopperConfig(tile_m=16, tile_n=256, pingpong=False)},
            {"dtype": F16, "config": HopperConfig(tile_m=16, tile_n=64)},
            {"dtype": F16, "config": HopperConfig(tile_m=128, tile_n=256, pingpong=False)},
            {"dtype": BF16, "config": HopperConfig(tile_m=192, tile_n=128, pingpong=False)},
        ],
        kind=[*KINDS, E5M2],
    )
    def test_each_instruction_decodes_exactly(self, dtype, config, kind):
        if not (ON_HOPPER or self.is_emulated):
            self.skipTest("the interpreter runs one twin for all of these")
        self.check_decoded_exactly(self.operand(kind, 264, fitting_k(544, kind)), dtype, config)

    @unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
    @parameterized.parameters(("bfloat16", "mxfp4", 100), ("bfloat16", "nvfp4", 3000), (*BLOCKWISE, 3000))
    def test_long_run_on_every_multiprocessor(self, x_kind, format, m):
        """Warps drift apart over many stages. Some scales are too large for MXFP4's quicker decoder."""
        x, w = self.operand(x_kind, m, 1088), self.operand(format, 16, 4224, 1088)
        if format == "mxfp4":
            bits(w.scales)[:, ::97, ::11] = 129
        sizes = self.rng.multinomial(m, np.full(16, 1 / 16))
        product = jax.jit(lambda x, w: self.grouped_matmul(x, w, sizes, transpose_rhs=True))
        parts = np.split(numbers(x).astype(F32), sizes.cumsum()[:-1])
        expected = np.concatenate([part @ numbers(w[expert]).astype(F32).T for expert, part in enumerate(parts)])
        x, w = jax.device_put((x, w))
        self.assert_near(product(x, w), expected)
        self.assertLen({np.asarray(product(x, w)).tobytes() for _ in range(30)}, 1)

    @parameterized.parameters(
        (BLOCKWISE, HopperConfig(tile_m=96), "tile_m: got 96, expected a multiple of 64"),
        (BLOCKWISE, HopperConfig(tile_m=192), "tile_m: got 192, expected at most 128"),
        (BLOCKWISE, HopperConfig(tile_m=64, tile_n=256), "tile_n: got 256, expected less"),
        (("bfloat16", "mxfp4"), HopperConfig(tile_m=144), "tile_m: got 144, expected at most 128"),
    )
    def test_impossible_config(self, kinds, config, message):
        with self.assertRaisesRegex(ValueError, message):
            self.check_dense(*(self.operand(kind, 256, 128) for kind in kinds), config=config)


class ArgumentTest(QuantizedTest):
    backend = "xla"

    def test_quantized_weights_need_transpose_rhs(self):
        with self.assertRaisesRegex(ValueError, "transpose_rhs: got False, expected True, because a QArray"):
            self.matmul(self.random(4, 32), self.operand("mxfp4", 32, 32))

    def test_gate_and_up_need_one_format(self):
        pair = self.operand("mxfp4", 8, 32), self.operand("nvfp4", 8, 32)
        with self.assertRaisesRegex(ValueError, r"w: got gate mxfp4\[8, 32\] and up nvfp4\[8, 32\]"):
            self.matmul(self.random(4, 32), pair, epilogue=pg.swiglu(), transpose_rhs=True)

    def test_gate_and_up_need_zeros_alike(self):
        pair = self.operand("int4_1x32", 8, 32), self.operand("int4_1x32+zeros", 8, 32)
        with self.assertRaisesRegex(ValueError, r"and up int4_1x32\[8, 32\] with zeros"):
            self.matmul(self.random(4, 32), pair, epilogue=pg.swiglu(), transpose_rhs=True)

    @parameterized.parameters(("int8_1x128", "no decoder for int8"), ("fp8_1xK", "no scale for all of K"))
    def test_a_backend_says_what_it_cannot_decode(self, format, reason):
        with self.assertRaisesRegex(ValueError, reason):
            pg.matmul(self.random(4, 128), self.operand(format, 8, 128), transpose_rhs=True, backend="ffi")

    def test_leaves_that_a_tree_map_spoiled_are_refused(self):
        w = jax.tree.map(lambda leaf: leaf[:, :16], self.operand("mxfp8", 8, 1024))
        with self.assertRaisesRegex(ValueError, "w.values: got K = 16"):
            self.matmul(self.random(4, 16), w, transpose_rhs=True)

    def test_prepare_takes_only_a_qarray(self):
        with self.assertRaisesRegex(TypeError, "q: got ndarray, expected a QArray"):
            pg.prepare(self.random(4, 32))


class XlaTest(QuantizedTest):
    backend = "xla"

    @parameterized.parameters(*KINDS[:6], "int4_1xK+zeros")
    def test_float32_rows_keep_their_precision(self, kind):
        k = fitting_k(160, kind)
        x, w = self.rng.standard_normal((5, k)).astype(F32), self.operand(kind, 130, k)
        self.assert_close(self.matmul(x, w, transpose_rhs=True, precision="highest"), wide(x) @ numbers(w).T, F32)

    @parameterized.product(kind=[*KINDS[:6], "fp8_1xK", "int4_1x32+zeros", E4M3], grouped=[False, True])
    def test_one_expert_is_widened_at_a_time(self, kind, grouped):
        def product(x, w):
            if grouped:
                return self.grouped_matmul(x.reshape(-1, 256), w, np.full(64, 2), transpose_rhs=True)
            return self.matmul(x, w, transpose_rhs=True)

        w = stored(kind, 64, 256, 256) if kind in KINDS else shaped(64, 256, 256, dtype=kind)
        with jax.default_device("cpu"):  # On a GPU, the workspace of XLA's dot would hide the answer.
            compiled = jax.jit(product).lower(shaped(64, 2, 256), w).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 4 * 256 * 256 * 4)
