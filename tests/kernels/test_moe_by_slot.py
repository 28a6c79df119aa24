"""The two kernels of `pg.moe` for few tokens, on a GPU or in the emulator, and their transformations."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental import checkify

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.skinny.slots import heuristics
from pallas_gemm.configs import SkinnyConfig
from tests import oracle
from tests.harness import BF16, F16, F32, ON_GPU, ProductTest
from tests.moe_oracle import assert_near, by_loops, densely, inputs, pulled_back
from tests.quantized_oracle import FORMATS, KINDS, dequantized, random_qarray

ROUNDED_TWICE = 2.0**-7
few = functools.partial(inputs, lead=(2,), top_k=3, experts=4, hidden=64, width=32, dtype=BF16)


def round_trip(rows, format, dtype=BF16):
    return np.asarray(pg.dequantize(pg.quantize(jnp.asarray(rows, dtype), format), dtype))


class BySlotTestCase(ProductTest):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(heuristics, "why_sorting_is_faster", return_value=None))

    def moe(self, *args, **options):
        arrays = {name: options.pop(name) for name in ("bias_in", "bias_out") if name in options}
        block = jax.jit(lambda args, arrays: pg.moe(*args, **arrays, **options))
        self.assertStartsWith(pg.explain(block, args, arrays)[0].product, "by slot")
        return self.by_kernels(2, block, args, arrays)


@pytest.mark.exhaustive
class BySlotTest(BySlotTestCase):
    backend = "skinny"
    is_emulated = not ON_GPU

    @parameterized.parameters(
        {"lead": (), "top_k": 8, "hidden": 1032, "width": 8},
        {"lead": (2, 2), "top_k": 1, "hidden": 7, "width": 3},
        {"lead": (1,), "top_k": 2, "hidden": 24, "width": 1096},
        {"top_k": 10, "dtype": F16},
        {"lead": (1,), "top_k": 11, "hidden": 136, "width": 72},
    )
    def test_shapes_and_layouts(self, **sizes):
        x, w_in, w_out, ids, weights = args = few(**sizes)
        ids.flat[0] = 1
        assert_near(self.moe(*args), by_loops(*args), ROUNDED_TWICE)
        assert_near(self.moe(x, w_in.mT, w_out.mT, ids, weights, transpose_rhs=True), by_loops(*args), ROUNDED_TWICE)

    def test_ids_out_of_range_add_nothing(self):
        x, w_in, w_out, ids, weights = few(lead=(4,))
        ids[:] = [1, 1, 2], [-1, 4, 2**31 - 1], [-(2**31), 2, 260], [2, 3, 1]
        biases = {"bias_in": w_in[:, 0] * 4, "bias_out": w_out[:, 0] * 4}
        expected = by_loops(x, w_in, w_out, ids, weights, **biases)
        for each in (w_in, w_out, *biases.values()):
            each[[0, 3]] = np.nan
        x[1], weights[(ids < 0) | (ids > 3)] = np.nan, np.nan
        result = self.moe(x, w_in, w_out, ids, weights, **biases)
        assert_near(result[:3], expected[:3], ROUNDED_TWICE)
        self.assertFalse(result[1].any())
        self.assertTrue(np.isnan(result[3]).all())

    def test_pairs_and_types(self):
        x, w_in, w_out, ids, weights = few()
        bias_in, weights = w_in[:, 0].astype(F32) * 4, weights.astype(BF16)
        pair, biases = (tuple(np.split(each, 2, axis=-1)) for each in (w_in, bias_in))
        result = self.moe(x, pair, w_out, ids, weights, bias_in=biases, out_dtype=F32)
        self.assertEqual(result.dtype, F32)
        assert_near(result, by_loops(x, w_in, w_out, ids, weights, bias_in=bias_in), ROUNDED_TWICE)

    def test_operands_of_the_activation(self):
        x, w_in, w_out, ids, weights = few(gated=False)
        of_experts, of_columns, half = np.float32([1, -2, 3, 0.5]), np.linspace(1, 2, 32, dtype=F32), jnp.float32(0.5)
        activation = pg.Epilogue(
            lambda sums, a, b, column: sums * a * b * half * (column % 3),
            pg.per_expert(of_experts),
            of_columns,
            pg.COLUMN,
        )
        scaled = w_in * (of_experts[:, None, None] * of_columns * 0.5 * (np.arange(32) % 3))
        expected = by_loops(x, scaled, w_out, ids, weights, activation=lambda sums: sums)
        assert_near(self.moe(x, w_in, w_out, ids, weights, activation=activation), expected, ROUNDED_TWICE)

    @parameterized.parameters(*KINDS)
    def test_quantized_weights(self, kind):
        x, w_in, w_out, ids, weights = few(hidden=256, width=128)
        x, biases = x / 16, {"bias_in": w_in[:, 0] * 8, "bias_out": w_out[:, 0] * 64}
        stored = [random_qarray(self.rng, w.mT.shape, kind) for w in (w_in, w_out)]
        clamp = {"alpha": 1.702, "limit": 3.0, "up_shift": 1.0}
        result = self.moe(
            x, *stored, ids, weights, activation=pg.swiglu("interleaved", **clamp), transpose_rhs=True, **biases
        )
        plain = [dequantized(w).mT for w in stored]
        expected = by_loops(x, *plain, ids, weights, lambda s: oracle.swiglu(s[0::2], s[1::2], **clamp), **biases)
        assert_near(result, expected, 2 * ROUNDED_TWICE)

    @parameterized.product(
        [{"dtype": BF16, "w_dtype": BF16}, {"dtype": F16, "w_dtype": F16}, {"dtype": BF16, "w_dtype": jnp.float8_e5m2}],
        format=[each for each in FORMATS if each != "fp8_128x128"],
    )
    def test_quantize_rounds_as_pg_quantize_does(self, format, dtype, w_dtype):
        """The weights pass the first product's input on, times a power of two for each column."""
        k = 168 if format == "fp8_1x128" else 256
        x = self.random(3, k, dtype=dtype) * (2.0 ** self.rng.integers(-3, 3, (3, k))).astype(dtype)
        x[1, :128], x[2, 5] = 0, np.inf
        factors, same = (2.0 ** self.rng.integers(-2, 2, k)).astype(dtype), np.eye(k, dtype=dtype)[None]
        choices = np.zeros((3, 1), np.int32), np.ones((3, 1), F32)
        stored = (same * factors).astype(w_dtype), same.astype(w_dtype)
        result = self.moe(x, *stored, *choices, activation=None, quantize=format, transpose_rhs=True)
        expected = round_trip(round_trip(x[:2], format, dtype) * factors, format, dtype)
        np.testing.assert_array_equal(result[:2].astype(F32), expected.astype(F32))
        self.assertTrue(np.isnan(result[2]).all())

    @parameterized.parameters(("fp8_128x128", 136), ("fp8_1x128", 64), ("int8_1xK", 40))
    def test_slots_of_one_expert_share_its_weights(self, kind, width):
        x, w_in, w_out, ids, weights = few(lead=(7,), top_k=5, hidden=144, width=width)
        x = x * (2.0 ** np.arange(-40, 30, 10))[:, None].astype(BF16)  # float16 could not hold these.
        ids[:] = -1
        ids.flat[[0, 1, 7, 31, 33]], ids.flat[[12, 34]], ids.flat[[18, 21, 27]] = 2, 0, 3
        stored = [random_qarray(self.rng, w.mT.shape, kind) for w in (w_in, w_out)]
        activation = pg.Epilogue(jnp.subtract, gated="halves")
        result = self.moe(x, *stored, ids, weights, activation=activation, transpose_rhs=True)
        expected = by_loops(x, *(dequantized(w).mT for w in stored), ids, weights, lambda s: s[:width] - s[width:])
        assert_near(list(result), list(expected), ROUNDED_TWICE)

    def test_fp8_weights_and_activations(self):
        x, w_in, w_out, ids, weights = few(hidden=384, width=128)
        stored = [pg.quantize(w.mT, "fp8_128x128") for w in (w_in, w_out)]
        result = self.moe(x, *stored, ids, weights, quantize="fp8_128x128", transpose_rhs=True)
        plain = [dequantized(w).mT for w in stored]
        expected = by_loops(x, *plain, ids, weights, rounded=lambda row: round_trip(row[None], "fp8_1x128")[0])
        assert_near(result, expected, 0.03)  # A hidden value may cross a tie of its rounding.

    @parameterized.parameters(
        SkinnyConfig(method="dot", tile_n=8, tile_k=2048, stages=1),
        SkinnyConfig(method="short", tile_n=128, tile_k=64, stages=2),
        SkinnyConfig(tile_n=128, tile_k=64, stages=2, split_k=2),
    )
    def test_every_mainloop_takes_several_turns(self, config):
        x, w_in, w_out, ids, weights = args = few(lead=(1,), top_k=9, hidden=136, width=200)
        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        unsplit = dataclasses.replace(config, split_k=1)
        with mock.patch.object(heuristics, "default_config", lambda slots, _: unsplit if slots.adds else config):
            result = self.moe(x, w_in.mT, w_out.mT, ids, weights, transpose_rhs=True)
        assert_near(result, by_loops(*args), ROUNDED_TWICE)

    @parameterized.parameters(None, "fp8_1x128")
    def test_bits_repeat_at_full_size(self, format):
        if self.is_emulated:
            self.skipTest("the emulator has one order of events")
        x, w_in, w_out, ids, weights = args = few(lead=(4,), top_k=8, experts=16, hidden=2048, width=768)
        block = jax.jit(functools.partial(pg.moe, transpose_rhs=True, quantize=format))
        placed = jax.device_put((x, w_in.mT, w_out.mT, ids, weights))
        first = self.by_kernels(2, block, *placed)
        assert_near(first, by_loops(*args), 0.1 if format else ROUNDED_TWICE)
        for _ in range(100):
            block(-placed[0], *placed[1:])  # It leaves other values in the temporary memory.
            np.testing.assert_array_equal(block(*placed), first)

    def test_eagerly(self):
        args = few()
        assert_near(self.by_kernels(2, pg.moe, *args), by_loops(*args), ROUNDED_TWICE)
        self.assertEmpty(jax.make_jaxpr(pg.moe)(*args).effects)

    def test_strict_modes_and_checkify(self):
        x, w_in, w_out, ids, weights = args = few(lead=(1,), top_k=2)
        stored = [pg.quantize(w.mT, "fp8_1x128") for w in (w_in, w_out)]
        block = checkify.checkify(jax.checkpoint(functools.partial(pg.moe, transpose_rhs=True)))
        with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            error, result = self.by_kernels(2, jax.jit(block), x, *stored, ids.astype(np.int64), weights.astype(float))
        error.throw()
        assert_near(result, by_loops(*args), 0.1)

    def test_transformations_sort(self):
        args, block = few(), jax.jit(pg.moe)
        for transformed in (
            functools.partial(pg.moe, backend="xla"),
            lambda *args: pulled_back(block, args),
            jax.vmap(block, (0, None, None, 0, 0)),
        ):
            products = [entry.product for entry in pg.explain(transformed, *args)]
            self.assertNotEmpty(products)
            self.assertNotIn("slot", "".join(products))
        assert_near(jax.vmap(block, (0, None, None, 0, 0))(*args), by_loops(*args), ROUNDED_TWICE)
        assert_near(*(jax.jit(functools.partial(pulled_back, f))(args) for f in (block, densely)), 2 * ROUNDED_TWICE)

    def test_transpose(self):
        x, w_in, w_out, ids, weights = few()

        def transposed(block):
            linear = jax.linear_transpose(lambda w_out: block(x, w_in, w_out, ids, weights).astype(F32), w_out)
            return linear(x.astype(F32))

        assert_near(transposed(jax.jit(pg.moe)), transposed(densely), 2 * ROUNDED_TWICE)

    def test_inside_shard_map_and_scan(self):
        x, w_in, w_out, ids, weights = args = few()
        whole, by_expert = jax.P(), jax.P("experts")

        @jax.shard_map(in_specs=(whole, by_expert, by_expert, whole, whole), out_specs=whole)
        def sharded(x, w_in, w_out, ids, weights):
            own = ids - jax.lax.axis_index("experts") * len(w_in)
            _, [y] = jax.lax.scan(lambda _, w: (None, pg.moe(x, *w, own, weights)), None, (w_in[None], w_out[None]))
            return jax.lax.psum(y, "experts")

        with jax.set_mesh(jax.make_mesh((1,), ("experts",))):
            placed = x, *jax.device_put((w_in, w_out), by_expert), ids, weights
            assert_near(self.by_kernels(2, jax.jit(sharded), *placed), by_loops(*args), ROUNDED_TWICE)
            self.assertNotIn("slot", str(pg.explain(pg.moe, *placed)))


@pytest.mark.exhaustive
class EmulatedBlackwellTest(BySlotTestCase):
    backend = "blackwell"
    is_emulated = True

    @parameterized.parameters(("nvfp4", "nvfp4"), ("fp8_128x128", "fp8_1x128"))
    def test_prepared_weights(self, kind, format):
        x, w_in, w_out, ids, weights = few(hidden=128, width=128)
        stored = [pg.prepare(pg.quantize(w.mT, kind)) for w in (w_in, w_out)]
        result = self.moe(x, *stored, ids, weights, quantize=format, transpose_rhs=True)
        plain = [np.asarray(pg.dequantize(w)).mT for w in stored]
        expected = by_loops(x, *plain, ids, weights, rounded=lambda row: round_trip(row[None], format)[0])
        assert_near(result, expected, 0.05)
