"""`pg.moe` on the device at hand, against loops in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests import oracle
from tests.harness import BF16, F16, F32, ON_HOPPER, device_for, shaped
from tests.moe_oracle import MoeTestCase, assert_near, by_loops, densely, inputs, pulled_back
from tests.quantized_oracle import random_qarray

ROUNDED_THRICE = 2.0**-7


def moe(*args, **options):
    return jax.jit(functools.partial(pg.moe, **options))(*args)


def rounded_to(format):
    def rounded(rows):
        plain = jax.lax.stop_gradient(jnp.asarray(rows, F32))
        return rows - plain + pg.dequantize(pg.quantize(plain[None], format))[0]

    return rounded


class ResultTest(MoeTestCase):
    @parameterized.parameters(
        {"lead": (13,)},
        {"lead": (2, 3, 4), "top_k": 1, "hidden": 7, "width": 3},
        {"lead": (), "experts": 1},
        {"lead": (150,), "experts": 300, "hidden": 8, "width": 4},
        {"lead": (0,)},
        {"top_k": 0},
        {"experts": 0},
        {"width": 0},
        {"hidden": 0},
    )
    def test_shapes(self, **sizes):
        args = inputs(**sizes)
        assert_near(moe(*args), by_loops(*args))

    @parameterized.parameters(([2],), ([-1, 5, 2**31 - 1, -(2**31), 258],), ([0, 4],))
    def test_lopsided_ids(self, choices):
        x, w_in, w_out, ids, weights = inputs()
        args = x, w_in, w_out, np.resize(np.int32(choices), ids.shape), weights
        assert_near(pg.moe(*args), by_loops(*args))

    @parameterized.parameters((np.int64, 2**32 + 1), (np.uint32, 2**32 - 1), (np.int8, -128))
    def test_ids_of_other_types_do_not_wrap(self, dtype, far):
        x, w_in, w_out, ids, weights = inputs()
        args = x, w_in, w_out, np.where(ids < 0, far, ids.astype(np.int64)).astype(dtype), weights
        assert_near(pg.moe(*args), by_loops(*args))

    def test_nan_stays_with_its_token_or_expert(self):
        x, w_in, w_out, ids, weights = inputs()
        ids[0], ids[1, 0] = 0, 2
        expected = by_loops(x, w_in, w_out, ids, weights)
        x[0], w_in[2], weights[(ids < 0) | (ids > 4)] = np.nan, np.nan, np.nan
        spoilt = (ids == 2).any(axis=1) | (np.arange(len(x)) == 0)
        result = np.asarray(pg.moe(x, w_in, w_out, ids, weights))
        self.assertTrue(np.isnan(result[spoilt]).all())
        assert_near(result[~spoilt], expected[~spoilt])

    def test_pairs_and_biases(self):
        x, w_in, w_out, ids, weights = inputs()
        bias_in, bias_out = w_in[:, 0] * 4, w_out[:, 0] * 4
        pairs = [tuple(np.split(each, 2, axis=-1)) for each in (w_in, bias_in)]
        result = moe(x, pairs[0], w_out, ids, weights, bias_in=pairs[1], bias_out=bias_out)
        assert_near(result, by_loops(x, w_in, w_out, ids, weights, bias_in=bias_in, bias_out=bias_out))

    @parameterized.parameters(
        (jax.nn.relu, lambda sums: np.maximum(sums, 0)),
        (None, lambda sums: sums),
        (pg.Epilogue(jnp.multiply, np.arange(16.0)), lambda sums: sums * np.arange(16)),
    )
    def test_ungated(self, activation, in_numpy):
        args = inputs(gated=False)
        assert_near(moe(*args, activation=activation), by_loops(*args, activation=in_numpy))

    @parameterized.parameters((BF16, BF16, None, BF16), (F16, F16, F32, F32), (BF16, F32, None, F32))
    def test_dtypes(self, x_dtype, w_dtype, out_dtype, expected):
        x, *rest = inputs(dtype=w_dtype)
        result = moe(x.astype(x_dtype), *rest, out_dtype=out_dtype)
        self.assertEqual(result.dtype, expected)
        assert_near(result, by_loops(x, *rest), ROUNDED_THRICE)

    def test_gpt_oss(self):
        x, w_in, w_out, ids, weights = inputs(hidden=64, width=32, dtype=BF16)
        stored = [pg.quantize(w.mT, "mxfp4") for w in (w_in, w_out)]
        biases = {"bias_in": w_in[:, 0] * 4, "bias_out": w_out[:, 0] * 4}
        activation = pg.swiglu("interleaved", alpha=1.702, limit=1.0, up_shift=1.0)
        result = moe(x, *stored, ids, weights, activation=activation, transpose_rhs=True, **biases)

        def in_numpy(sums):
            return oracle.swiglu(sums[0::2], sums[1::2], alpha=1.702, limit=1.0, up_shift=1.0)

        plain = [pg.dequantize(w).mT for w in stored]
        assert_near(result, by_loops(x, *plain, ids, weights, in_numpy, **biases), ROUNDED_THRICE)

    def test_int4_weights_with_zeros_and_int8_activations(self):
        x, *plain, ids, weights = inputs(hidden=64, width=32)
        stored = [random_qarray(np.random.default_rng(0), w.mT.shape, "int4_1x32+zeros") for w in plain]
        result = moe(x, *stored, ids, weights, quantize="int8_1xK", transpose_rhs=True, backend="xla")
        expected = densely(x, *(pg.dequantize(w).mT for w in stored), ids, weights, rounded=rounded_to("int8_1xK"))
        assert_near(result, expected, 5e-3)

    def test_quantized_activations(self):
        self.check_quantized_activations("fp8_128x128", by_row="fp8_1x128")

    @parameterized.parameters("mxfp8", "mxfp4", "nvfp4", "fp8_1xK", "int4_1x32", "int4_1xK")
    @pytest.mark.exhaustive
    def test_other_formats_of_activations(self, format):
        self.check_quantized_activations(format, by_row=format)

    def check_quantized_activations(self, format, by_row):
        x, w_in, w_out, ids, weights = inputs(hidden=160, width=32)
        stored = [pg.quantize(w.mT, format) for w in (w_in, w_out)]
        block = functools.partial(moe, x, *stored, ids, weights, quantize=format, transpose_rhs=True)
        expected = densely(x, *(pg.dequantize(w).mT for w in stored), ids, weights, rounded=rounded_to(by_row))
        assert_near(block(backend="xla"), expected, 5e-3)
        if ON_HOPPER and format == "fp8_128x128":  # Short FP8 sums move a hidden value across a tie of its rounding.
            assert_near(block(backend="hopper"), expected, 0.04)
        self.assertLen(pg.explain(functools.partial(pg.moe, quantize=format), x, w_in, w_out, ids, weights), 2)

    @pytest.mark.exhaustive
    def test_on_the_hopper_kernel(self):
        args = inputs(lead=(9,), top_k=2, experts=3, hidden=64, width=64, dtype=BF16)
        with device_for("hopper"):
            assert_near(moe(*args, backend="hopper"), by_loops(*args), ROUNDED_THRICE)

    def test_temporary_memory(self):
        tokens, top_k, width = 40960, 8, 512

        def temporary_bytes(experts):
            weights = shaped(experts, 1024, 2 * width, dtype=F32), shaped(experts, width, 1024, dtype=F32)
            choices = shaped(tokens, top_k, dtype=jnp.int32), shaped(tokens, top_k, dtype=F32)
            lowered = jax.jit(pg.moe).lower(shaped(tokens, 1024, dtype=F32), *weights, *choices)
            return lowered.compile().memory_analysis().temp_size_in_bytes

        few, many = temporary_bytes(16), temporary_bytes(512)
        self.assertLessEqual(few, 2 * tokens * top_k * (1024 + width) * 4)
        self.assertLessEqual(many, few * 1.001)


def gradients(block, args, **more):
    return jax.jit(functools.partial(pulled_back, block))(args, **more)


class TransformationTest(MoeTestCase):
    def test_gradients(self):
        args = inputs(lead=(3, 5))
        args[3][args[3] == 1] = 0
        biases = {"bias_in": args[1][:, 0], "bias_out": args[2][:, 0]}
        expected = jax.device_get(gradients(densely, args, **biases))
        args[4][args[3] < 0] = np.nan
        actual = gradients(pg.moe, args, **biases)
        assert_near(actual, expected)
        self.assertFalse(np.any(actual[1][1][1]) or np.any(actual[1][2][1]), "expert 1 has no rows")

    @pytest.mark.exhaustive
    def test_gradients_repeat_to_the_bit(self):
        args = inputs(lead=(500,), top_k=4, hidden=128, width=64, dtype=BF16)
        step = jax.jit(functools.partial(pulled_back, pg.moe))
        first = step(args)
        assert_near(first, gradients(densely, args), 2 * ROUNDED_THRICE)
        for _ in range(3):
            assert_near(step(args), first, tolerance=0)

    def test_gradient_adds_by_no_scatter(self):
        text = jax.jit(functools.partial(pulled_back, pg.moe)).lower(inputs()).as_text()
        scatters = [line for line in text.splitlines() if 'stablehlo.scatter"' in line]
        self.assertTrue(all("unique_indices = true" in line for line in scatters), scatters)
        self.assertLessEqual(len(scatters), 1, "only the one that inverts the order")

    @pytest.mark.exhaustive
    def test_second_derivative(self):
        x, w_in, w_out, ids, weights = inputs(lead=(4,), hidden=8, width=4)

        def curvature(block):
            slope = jax.grad(lambda a: jnp.sum(block(a[0], a[1], w_out, ids, a[2]) ** 2))
            point = x, w_in, weights
            return jax.jvp(slope, (point,), (point,))[1], jax.grad(lambda a: slope(a)[0].sum())(point)

        assert_near(*(jax.jit(functools.partial(curvature, block))() for block in (pg.moe, densely)), 1e-4)

    def test_straight_through(self):
        args = inputs(width=32)
        actual = gradients(jax.jit(functools.partial(pg.moe, quantize="mxfp4")), args)
        assert_near(actual, gradients(functools.partial(densely, rounded=rounded_to("mxfp4")), args))

    @pytest.mark.exhaustive
    def test_straight_through_with_quantized_weights_and_a_closure(self):
        x, w_in, w_out, ids, weights = inputs(width=32)
        stored = [pg.quantize(w.mT, "mxfp8") for w in (w_in, w_out)]

        @jax.jit
        def ours(x, slope):
            activation = pg.Epilogue(lambda gate, up: jax.nn.silu(gate) * up * slope, gated="halves")
            return pg.moe(x, *stored, ids, weights, activation=activation, quantize="mxfp8", transpose_rhs=True).sum()

        def theirs(x, slope):
            w_in, w_out = (pg.dequantize(w).mT for w in stored)
            w_in = w_in.at[..., 32:].multiply(slope)
            return densely(x, w_in, w_out, ids, weights, rounded=rounded_to("mxfp8")).sum()

        assert_near(*(jax.grad(loss, (0, 1))(x, 2.0) for loss in (ours, theirs)), 1e-4)

    @parameterized.parameters(((0, None, None, 0, 0),), ((None, 0, 0, None, None),), ((None, None, None, 0, None),))
    def test_vmap(self, axes):
        entries = [
            [other if axis == 0 else own for own, other, axis in zip(inputs(), inputs(seed=seed), axes, strict=True)]
            for seed in (1, 2)
        ]
        args = [np.stack(pair) if axis == 0 else pair[0] for *pair, axis in zip(*entries, axes, strict=True)]
        assert_near(jax.jit(jax.vmap(pg.moe, axes))(*args), np.stack([by_loops(*entry) for entry in entries]))

    @pytest.mark.exhaustive
    def test_export(self):
        args = inputs()
        exported = jax.export.export(jax.jit(functools.partial(pg.moe, backend="xla")), platforms=("cpu", "cuda"))
        assert_near(exported(*args).call(*args), by_loops(*args))


class ErrorTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"x": np.float32(1)}, ValueError, r"x: got shape \(\)"),
        ({"x": np.ones((13, 32), int)}, TypeError, "x: got dtype int32"),
        ({"expert_ids": np.ones((12, 3), int)}, ValueError, r"expert_ids: got shape \(12, 3\).*\(13, 32\)"),
        ({"expert_ids": np.ones((13, 3))}, TypeError, "expert_ids: got dtype float64, expected integers"),
        ({"expert_weights": np.ones((13, 1))}, ValueError, r"expert_weights: got shape \(13, 1\), expected \(13, 3\)"),
        ({"w_in": np.ones((5, 31, 32))}, ValueError, r"w_in: got shape \(5, 31, 32\).*\(13, 32\)"),
        ({"w_in": np.ones((32, 32))}, ValueError, r"w_in: got shape \(32, 32\), expected \(E, 32, 2I\)"),
        ({"w_in": np.ones((5, 32, 31))}, ValueError, "w_in: .*an even number"),
        ({"w_in": (np.ones((5, 32, 16)), np.ones((5, 32, 8)))}, ValueError, r"w_in: .*\[5, 32, 16\].*\[5, 32, 8\]"),
        ({"w_out": np.ones((4, 16, 32))}, ValueError, r"w_out: got shape \(4, 16, 32\).*w_in of shape \(5, 32, 32\)"),
        ({"activation": jax.nn.relu}, ValueError, r"w_out: .*expected \(5, 32, 32\).*an ungated activation"),
        ({"activation": "relu"}, TypeError, "activation: got str"),
        ({"activation": pg.Epilogue(jnp.add, pg.ROW)}, ValueError, "activation: got pg.ROW"),
        ({"activation": pg.Epilogue(jnp.add, np.ones((39, 1)))}, ValueError, r"activation: .*\(39, 1\)"),
        ({"bias_in": np.ones(32)}, ValueError, r"bias_in: got shape \(32,\), expected \(5, 32\)"),
        ({"bias_out": np.ones((5, 16))}, ValueError, r"bias_out: got shape \(5, 16\), expected \(5, 32\)"),
        ({"quantize": "int4"}, ValueError, "quantize: got 'int4'"),
        ({"quantize": "mxfp4"}, ValueError, "quantize: got K = 16, expected a multiple of 32"),
        ({"out_dtype": int}, TypeError, "out_dtype: got"),
        ({"backend": "fastest"}, ValueError, "backend: got 'fastest'"),
        ({"backend": "skinny"}, pg.UnsupportedError, "backend 'skinny' cannot run"),
    )
    def test_names_the_argument(self, changes, error, message):
        arguments = dict(zip(("x", "w_in", "w_out", "expert_ids", "expert_weights"), inputs(), strict=True))
        with self.assertRaisesRegex(error, message):
            pg.moe(**arguments | changes)

    def test_quantized_weights_need_transpose_rhs(self):
        x, w_in, *rest = inputs()
        with self.assertRaisesRegex(ValueError, "transpose_rhs: got False, expected True"):
            pg.moe(x, pg.quantize(w_in, "mxfp4"), *rest)
