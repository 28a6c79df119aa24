"""`quantize` and `dequantize` against the float64 oracle."""

import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._formats import FORMATS, codec
from pallas_gemm._formats.codec import corrected_quotient
from tests import quantized_oracle as oracle
from tests.absent_gpu import CAN_COMPILE, compile_for_h100
from tests.harness import shaped

E4M3 = jnp.float8_e4m3fn
ALL_BYTES = np.arange(256, dtype=np.uint8)


def largest(format):
    return {"int8": 127.0, "int4": 7.0}.get(format[:4], 6.0 if format.endswith("fp4") else 448.0)


def varied(*shape, dtype=np.float32):
    """Normal numbers whose size changes every 16 columns."""
    rng = np.random.default_rng(0)
    sizes = 2.0 ** rng.uniform(-5, 5, (*shape[:-1], -(-shape[-1] // 16)))
    return (rng.normal(size=shape) * sizes.repeat(16, -1)[..., : shape[-1]]).astype(dtype)


def block_amax(x, format):
    for axis, size in zip((-2, -1), oracle.BLOCKS[format], strict=True):
        x = np.maximum.reduceat(np.abs(x.astype(np.float64)), np.arange(0, x.shape[axis], size), axis)
    return x


def nearest_even(x, table):
    magnitudes = table[: len(table) // 2]
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    even_first = np.concatenate([magnitudes[0::2], magnitudes[1::2]])
    return np.copysign(even_first[np.abs(np.abs(x)[..., None] - even_first).argmin(-1)], x)


def value_table(format):
    if format.startswith("int"):
        return np.outer([1, -1], np.arange(largest(format) + 1)).ravel()
    return oracle.E2M1 if format.endswith("fp4") else oracle.E4M3


class DequantizeTest(parameterized.TestCase):
    @parameterized.product(kind=oracle.KINDS, shape=[(2, 130, 161), (0, 32), (4, 0)])
    def test_is_exact(self, kind, shape):
        q = oracle.random_qarray(np.random.default_rng(0), (*shape[:-1], oracle.fitting_k(shape[-1], kind)), kind)
        np.testing.assert_array_equal(pg.dequantize(q), oracle.dequantized(q).astype(np.float32), strict=True)

    @parameterized.product(format=["mxfp8", "mxfp4", "nvfp4"], as_bits=[False, True])
    def test_every_value_with_every_scale(self, format, as_bits):
        values = np.tile(ALL_BYTES, (256, 1)).view(E4M3 if format == "mxfp8" else np.uint8)
        scales = np.tile(ALL_BYTES[:, None], (1, {"mxfp8": 8, "mxfp4": 16, "nvfp4": 32}[format]))
        if not as_bits:
            scales = scales.view(E4M3 if format == "nvfp4" else jnp.float8_e8m0fnu)
        q = pg.QArray(values, scales, format, 0.25 if format == "nvfp4" else None)
        with np.errstate(over="ignore"):
            expected = oracle.dequantized(q).astype(np.float32)
        subnormal = (expected != 0) & (np.abs(expected) < 2.0**-126)  # A device may flush these.
        np.testing.assert_array_equal(np.asarray(pg.dequantize(q))[~subnormal], expected[~subnormal])

    def test_e8m0_bytes_0_and_255(self):
        q = pg.QArray(np.full((2, 16), 0x66, np.uint8), np.array([[0], [255]], np.uint8), "mxfp4")
        np.testing.assert_array_equal(pg.dequantize(q)[:, 0], [4 * 2.0**-127, np.nan])

    def test_even_k_is_the_low_nibble(self):
        q = pg.QArray(np.full((1, 16), 0xF1, np.uint8), np.array([[127]], np.uint8), "mxfp4")
        np.testing.assert_array_equal(pg.dequantize(q)[0, :2], [0.5, -6])

    @parameterized.parameters((None, [-7, 7]), (np.uint8([[3]]), [-2, 12]))
    def test_an_int4_code_loses_its_zero_point(self, zeros, expected):
        q = pg.QArray(np.uint8([[0xF1]]), np.float16([[0.5]]), "int4_1xK", zeros=zeros)
        np.testing.assert_array_equal(2 * pg.dequantize(q)[0], expected)

    @parameterized.parameters(jnp.bfloat16, jnp.float16)
    def test_16_bit_scales_and_results(self, dtype):
        q = oracle.random_qarray(np.random.default_rng(0), (130, 130), "fp8_128x128")
        q = pg.QArray(q.values, q.scales.astype(dtype), q.format)
        np.testing.assert_array_equal(pg.dequantize(q, dtype), oracle.dequantized(q).astype(dtype), strict=True)


class QuantizeTest(parameterized.TestCase):
    def assert_values_are_nearest(self, q, x):
        scales = oracle.spread(oracle.decoded_scales(q), x.shape, q.format).astype(np.float32)
        scaled = x.astype(np.float32) / (1 if q.global_scale is None else np.asarray(q.global_scale)) / scales
        np.testing.assert_array_equal(
            oracle.decoded_values(q), nearest_even(scaled.astype(float), value_table(q.format))
        )

    def test_an_approximate_quotient_is_corrected(self):
        """A GPU's division may be off by two units in the last place."""
        numerator, denominator = varied(2, 4096)
        exact = numerator / denominator
        estimate = (exact.view(np.int32) + np.arange(4096, dtype=np.int32) % 5 - 2).view(np.float32)
        np.testing.assert_array_equal(jax.jit(corrected_quotient)(numerator, denominator, estimate), exact)

    @parameterized.parameters(
        *[(format, rounding) for format in oracle.FORMATS[:2] for rounding in (None, "up", "floor")],
        *[(format, rounding) for format in ("mxfp8", "mxfp4") for rounding in (None, "floor")],
        *[(format, None) for format in oracle.FORMATS[5:]],
        *[(format, rounding) for format in ("int8_1xK", "int4_1x32") for rounding in ("up", "floor")],
    )
    def test_scales_and_values(self, format, rounding):
        x = varied(2, 130, oracle.fitting_k(160, format), dtype=jnp.bfloat16)
        q = pg.quantize(x, format, scale_rounding=rounding)
        amax = block_amax(x, format)
        expected = {
            "exact": amax / largest(format),
            "up": 2 ** np.ceil(np.log2(amax / largest(format))),
            "floor": 2 ** (np.floor(np.log2(amax)) - np.floor(np.log2(largest(format)))),
        }[rounding or ("up" if format.startswith("mx") else "exact")]
        np.testing.assert_allclose(oracle.decoded_scales(q), expected, rtol=2.0**-22)
        self.assertIsNone(q.zeros)
        self.assert_values_are_nearest(q, x)

    @parameterized.parameters((None,), (0.03,), (np.array([0.02, 0.5]).reshape(2, 1, 1),))
    def test_nvfp4(self, given):
        x = varied(2, 9, 96)
        q = pg.quantize(x, "nvfp4", global_scale=given)
        global_scale = np.abs(x).max(-1, keepdims=True) / (448 * 6) if given is None else given
        self.assertEqual(q.global_scale.shape, (2, 9, 1))
        np.testing.assert_allclose(q.global_scale, np.broadcast_to(global_scale, (2, 9, 1)), rtol=2.0**-22)
        expected = nearest_even(block_amax(x, "nvfp4") / global_scale / 6, oracle.E4M3)
        np.testing.assert_array_equal(oracle.decoded_scales(q), expected)
        self.assert_values_are_nearest(q, x)

    def test_nvfp4_rounded_up_clips_nothing(self):
        x = varied(9, 96)
        q = pg.quantize(x, "nvfp4", scale_rounding="up")
        needed = block_amax(x, "nvfp4") / np.asarray(q.global_scale) / 6
        np.testing.assert_array_equal(oracle.decoded_scales(q), np.minimum(2 ** np.ceil(np.log2(needed)), 448))

    @parameterized.parameters("mxfp8", "mxfp4", "int8_1xK", "int4_1x32")
    def test_every_tie_and_its_neighbours(self, format):
        magnitudes = np.unique(np.abs(value_table(format)[np.isfinite(value_table(format))])).astype(np.float32)
        ties = (magnitudes[1:] + magnitudes[:-1]) / 2
        points = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        x = np.full((len(points), 32), largest(format), np.float32)
        x[:, 0], x[:, 1] = points, -points
        np.testing.assert_array_equal(pg.dequantize(pg.quantize(x, format)), nearest_even(x, value_table(format)))

    def test_just_over_448_saturates_or_takes_the_next_scale(self):
        x = np.array([448, np.nextafter(np.float32(448), np.inf), 465, 511], np.float32)[:, None].repeat(32, 1)
        np.testing.assert_array_equal(pg.dequantize(pg.quantize(x, "mxfp8", scale_rounding="floor")), 448)
        np.testing.assert_array_equal(oracle.decoded_scales(pg.quantize(x, "mxfp8"))[:, 0], [1, 2, 2, 2])

    @parameterized.product(format=oracle.FORMATS, rounding=[None, "floor"])
    def test_finite_input_never_gives_nan(self, format, rounding):
        sizes = np.array([0, 1e-45, 1e-38, 1e-30, 449, 465, 1e30, np.finfo(np.float32).max], np.float32)
        x = np.zeros((len(sizes), 1, 256), np.float32)
        x[..., :3] = sizes[:, None, None] * np.array([1, -1, 1e-9], np.float32)
        q = pg.quantize(x, format, scale_rounding=rounding)
        for result in (oracle.dequantized(q), np.asarray(pg.dequantize(q))):
            self.assertFalse(np.isnan(result).any())
            np.testing.assert_array_equal(result[x == 0], 0)
        np.testing.assert_allclose(oracle.dequantized(q)[3:, 0, 0], sizes[3:], rtol=0.25)

    def test_a_tiny_global_scale_saturates(self):
        q = pg.quantize(np.full((1, 16), 1e30, np.float32), "nvfp4", global_scale=2.0**-100)
        np.testing.assert_array_equal(oracle.dequantized(q), 448 * 6 * 2.0**-100)

    @parameterized.parameters("mxfp8", "mxfp4")
    def test_the_smallest_scale_round_trips(self, format):
        x = np.full((1, 32), 2.0**-125, np.float32)
        q = pg.quantize(x, format)
        self.assertEqual(oracle.bits(q.scales).item(), 0)
        np.testing.assert_array_equal(pg.dequantize(q), x)

    @parameterized.parameters(*oracle.FORMATS)
    def test_nan_and_infinity_spoil_their_own_block(self, format):
        x = np.ones((3, 1, 2**16), np.float32)  # XLA reduces large arrays by another path.
        x[0, 0, 5], x[1, 0, 5] = np.nan, -np.inf
        q = pg.quantize(x, format, global_scale=1.0 if format == "nvfp4" else None)
        expected = np.zeros(x.shape, bool)
        expected[:2, :, : oracle.BLOCKS[format][1]] = True
        np.testing.assert_array_equal(np.isnan(pg.dequantize(q)), expected)

    @parameterized.product(format=oracle.FORMATS, shape=[(0, 128), (3, 0)])
    def test_empty(self, format, shape):
        self.assertEqual(pg.quantize(np.zeros(shape, np.float32), format).shape, shape)

    @parameterized.parameters(*oracle.FORMATS)
    def test_same_bits_under_vmap_and_x64(self, format):
        x = varied(2, 3, 128)
        expected = oracle.dequantized(pg.quantize(x, format))
        with jax.enable_x64(True):
            result = jax.jit(jax.vmap(lambda x: pg.dequantize(pg.quantize(x, format))))(x)
        np.testing.assert_array_equal(result, expected.astype(np.float32), strict=True)


class DifferentiationTest(parameterized.TestCase):
    @parameterized.parameters((lambda f: f,), (jax.jit,), (jax.checkpoint,))
    def test_quantize_raises(self, wrap):
        with self.assertRaisesRegex(TypeError, "pg.quantize cannot be differentiated"):
            jax.grad(wrap(lambda x: pg.dequantize(pg.quantize(x, "mxfp4")).sum()))(varied(2, 32))

    @parameterized.parameters((lambda f: f,), (jax.jit,), (jax.checkpoint,))
    def test_stopped_input_is_a_constant(self, wrap):
        x = varied(2, 32)
        gradient = jax.grad(wrap(lambda x: (x * pg.dequantize(pg.quantize(jax.lax.stop_gradient(x), "mxfp4"))).sum()))
        np.testing.assert_array_equal(gradient(x), oracle.dequantized(pg.quantize(x, "mxfp4")))

    def test_scales_get_no_gradient(self):
        q = oracle.random_qarray(np.random.default_rng(0), (2, 32), "fp8_1x128")
        np.testing.assert_array_equal(jax.grad(lambda q: pg.dequantize(q).sum())(q).scales, 0)


class ArgumentsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"format": "fp8"}, ValueError, "format: got 'fp8'"),
        ({"array": [[1.0]]}, TypeError, "array: got list"),
        ({"array": np.ones((2, 32), np.int32)}, TypeError, "array: got dtype int32"),
        ({"array": np.ones(32)}, ValueError, r"array: got shape \(32,\)"),
        ({"array": np.ones((2, 40))}, ValueError, "array: got K = 40, expected a multiple of 16"),
        ({"format": "int4_1xK", "array": np.ones((2, 7))}, ValueError, "array: got K = 7, expected a multiple of 2"),
        ({"format": "int8_1x128"}, ValueError, "array: got K = 32, expected a multiple of 128"),
        ({"scale_rounding": "down"}, ValueError, "scale_rounding: got 'down'"),
        ({"format": "mxfp4", "scale_rounding": "exact"}, ValueError, "scale_rounding: .*expected 'up' or 'floor'"),
        ({"format": "mxfp4", "global_scale": 1.0}, ValueError, "global_scale: .*has no global scale"),
        ({"global_scale": np.ones(2)}, ValueError, r"global_scale: got shape \(2,\)"),
        ({"global_scale": 0.0}, ValueError, "global_scale: got 0.0"),
        ({"global_scale": np.nan}, ValueError, "global_scale: got nan"),
    )
    def test_quantize_rejects(self, changes, error, message):
        with self.assertRaisesRegex(error, message):
            pg.quantize(**{"array": np.ones((2, 32)), "format": "nvfp4", **changes})

    def test_dequantize_rejects(self):
        with self.assertRaisesRegex(TypeError, "q: got ndarray, expected a QArray"):
            pg.dequantize(np.ones((2, 32)))
        with self.assertRaisesRegex(TypeError, "dtype: got 'int8'"):
            pg.dequantize(pg.quantize(np.ones((2, 32)), "mxfp4"), "int8")


class StrictPromotionTest(parameterized.TestCase):
    @parameterized.product(format=oracle.FORMATS[:7], scale_rounding=[None, "up", "floor"])
    def test_changes_nothing(self, format, scale_rounding):
        def round_trip():
            return pg.dequantize(pg.quantize(varied(4, 128), format, scale_rounding=scale_rounding))

        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            strict = round_trip()
        np.testing.assert_array_equal(strict, round_trip())


class MemoryTest(parameterized.TestCase):
    @parameterized.parameters(*FORMATS)
    def test_a_cpu_needs_little_and_gives_the_same_bits(self, format):
        """Rows and K both end inside a strip, and inside a block where they may."""
        rng, described = np.random.default_rng(0), FORMATS[format]
        array = (
            rng.standard_normal((2, 333, 544 if described.partial_blocks else 512))
            * 4.0 ** rng.integers(-40, 40, (2, 333, 1))
        ).astype(jnp.bfloat16)
        array[0, 0], array[0, 1, 3], array[1, -1, -1] = 0, np.nan, -np.inf
        given = [np.float32([[[0.5]], [[3.0]]])] * described.has_global_scale
        for scale in (None, *given):
            with jax.default_device("cpu"):
                compiled = jax.jit(lambda a, s: pg.quantize(a, format, global_scale=s)).lower(array, scale).compile()
                results = compiled(array, scale), codec.encode(array, scale, described, described.default_rounding)
            self.assertLess(compiled.memory_analysis().temp_size_in_bytes, array.nbytes / 4)
            for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
                np.testing.assert_array_equal(*(np.asarray(each).astype(np.float32) for each in (actual, expected)))

    @unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
    @parameterized.parameters(*FORMATS)
    def test_a_gpu_needs_little(self, format):
        shape = 2, 2880, 2880 if FORMATS[format].partial_blocks else 2048
        compiled = compile_for_h100(lambda array: pg.quantize(array, format), shaped(*shape))
        self.assertLess(compiled.temporary_bytes, 2 * np.prod(shape) / 4)
