"""The Flax layers: their numbers, NNX's transformations, and Orbax."""

import contextlib
import dataclasses
import subprocess
import sys
import tempfile
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from absl.testing import parameterized
from flax import nnx
from jax.extend.core import jaxprs_in_params

import pallas_gemm as pg
from pallas_gemm import nn
from tests.harness import BF16, F32, ON_GPU
from tests.moe_oracle import MoeTestCase, assert_near, by_loops, densely
from tests.quantized_oracle import WITH_ZEROS, format_of

NORMAL = nnx.initializers.normal(0.3)
X = np.random.default_rng(0).standard_normal((2, 5, 32), np.float32)
IDS = np.array([[2, -1, 0, 2, 3], [0, 0, 2, -1, 2]])  # Adapter 1 has no rows, and there is no adapter 3.


def rngs(seed=0):
    return nnx.Rngs(jax.random.key(seed, impl="rbg"))  # It compiles far sooner than the default.


def built(make):
    return nnx.jit(make)(rngs())


@nnx.jit
def call(layer, *args):
    return layer(*args)


@nnx.jit
def gradients(layer, *args):
    return nnx.grad(lambda layer: jnp.sum(jnp.sin(layer(*args))))(layer)


class LinearTest(MoeTestCase):
    @parameterized.parameters(
        ({"bias_init": NORMAL}, X),
        ({"use_bias": False, "dtype": BF16}, X[0, 0]),
        ({"param_dtype": BF16, "preferred_element_type": F32}, X.astype(BF16)),
        ({"dot_general": lambda *args, **options: 2 * jax.lax.dot_general(*args, **options)}, np.int32(X)),
    )
    def test_is_nnx_linear(self, options, x):
        ours, theirs = built(lambda r: [kind(32, 7, rngs=nnx.clone(r), **options) for kind in (nn.Linear, nnx.Linear)])
        self.assertEqual(call(ours, x).dtype, call(theirs, x).dtype)
        self.assertEqual(*(jax.tree.structure(nnx.state(layer)) for layer in (ours, theirs)))
        tolerance = 2.0**-6 if BF16 in options.values() else 1e-5
        assert_near(*([call(layer, x), gradients(layer, x)] for layer in (ours, theirs)), tolerance)
        self.assertLen(pg.explain(ours, x), "dot_general" not in options)

    def test_recipe(self):
        def products(layer):
            gradient = jax.grad(lambda layer, x: layer(x).sum(), (0, 1))
            return [each.product for each in pg.explain(gradient, layer, X)]

        layer = nnx.eval_shape(lambda: nn.Linear(32, 7, recipe="fp8", rngs=rngs()))
        self.assertEqual(["fp8" in each for each in products(layer)], [True] * 3)
        layer.dot_general = lambda *_, **__: None
        with self.assertRaisesRegex(ValueError, "dot_general: .* for recipe='fp8'"):
            products(layer)
        with self.assertRaisesRegex(ValueError, "recipe: got 'fp4'"):
            nn.Linear(32, 7, recipe="fp4", rngs=rngs())

    def test_quantized_kernel_is_not_trained(self):
        layer = built(lambda rngs: nn.Linear(32, 7, bias_init=NORMAL, recipe="fp8", rngs=rngs))
        kernel = pg.dequantize(pg.quantize(layer.kernel[...].T, "mxfp4")).T
        layer.quantize("mxfp4")
        assert_near(call(layer, X), X @ kernel + layer.bias[...])
        self.assertEqual(list(gradients(layer, X)), ["bias"])


def routes_in_numpy(layer, normalize=True):
    scores = np.exp(X @ np.asarray(layer.router.kernel[...], np.float64))
    ids = np.argsort(-scores)[..., : layer.top_k]
    chosen = np.take_along_axis(scores, ids, -1)
    return ids, chosen / (chosen if normalize else scores).sum(axis=-1, keepdims=True)


class MoETest(MoeTestCase):
    def test_result_and_gradients(self):
        class Dense(nn.MoE):
            def __call__(self, x):
                weights, ids = jax.lax.top_k(x @ self.router.kernel[...], 2)
                return densely(x, self.w_in[...], self.w_out[...], ids, jax.nn.softmax(weights))

        ours, dense = built(lambda r: [kind(32, 8, 4, 2, rngs=nnx.clone(r)) for kind in (nn.MoE, Dense)])
        assert_near(call(ours, X), by_loops(X, ours.w_in[...], ours.w_out[...], *routes_in_numpy(ours)))
        assert_near(gradients(ours, X), gradients(dense, X))
        self.assertAlmostEqual(np.std(ours.w_in[...]), 32**-0.5, delta=0.02)

    def test_options(self):
        layer = built(lambda r: nn.MoE(32, 8, 4, 1, activation=jnp.tanh, use_bias=True, normalize=False, rngs=r))
        layer.bias_in[...], layer.bias_out[...] = jnp.asarray(X[0, :4, :8]), jnp.asarray(X[1, :4])
        routes = routes_in_numpy(layer, normalize=False)
        expected = by_loops(X, layer.w_in[...], layer.w_out[...], *routes, np.tanh, X[0, :4, :8], X[1, :4])
        assert_near(call(layer, X), expected)

    def test_a_sigmoid_router_tells_apart_scores_that_round_to_one(self):
        layer = nnx.eval_shape(lambda: nn.MoE(1, 2, 4, 1, scoring="sigmoid", rngs=rngs()))
        layer.router.kernel = nnx.Param(jnp.array([[20.0, 21, 23, 22]]))
        ids, weights = jax.jit(lambda x: layer.route(x))(np.float32([[1], [-10]]))
        np.testing.assert_array_equal([ids, weights], [[[2], [0]], [[1], [0]]])

    def test_quantizes_the_shared_expert_too_or_nothing(self):
        def quantized(shared_features):
            layer = nn.MoE(32, 32, 4, 2, shared_features=shared_features, recipe="fp8", rngs=rngs())
            with contextlib.suppress(ValueError):
                layer.quantize("mxfp4")
            return [isinstance(w, nn.Quantized) for w in (layer.w_in, layer.w_out, layer.shared.w_in)] + [
                not layer.recipe
            ]

        jax.eval_shape(lambda: self.assertEqual([quantized(64), quantized(40)], [[True] * 4, [False] * 4]))

    @parameterized.parameters(
        ({"scoring": "tanh"}, "scoring: got 'tanh', expected 'softmax' or 'sigmoid'"),
        ({"num_groups": 3}, "num_groups: got 3, expected a divisor of num_experts = 4"),
        ({"num_groups": 4, "top_groups": 1}, "top_groups: got 1, .* enough groups of 1 experts for top_k = 2"),
        ({"top_groups": 2}, "top_groups: got 2, expected at most num_groups = 1"),
        ({"recipe": "fp4"}, "recipe: got 'fp4'"),
        ({"recipe": "fp8", "activation_format": "mxfp8"}, "activation_format: got 'mxfp8', expected None"),
        ({"shared_features": -1}, "shared_features: got -1"),
        ({"kernel_init": nnx.with_partitioning(NORMAL, (None,) * 4)}, "initializer: got the partitioning"),
    )
    def test_bad_keywords(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            nnx.eval_shape(lambda: nn.MoE(32, 8, 4, 2, **options, rngs=rngs()))

    def test_recipe_is_for_all_but_the_router(self):
        layer = nnx.eval_shape(lambda: nn.MoE(32, 8, 4, 2, shared_features=8, recipe="fp8", rngs=rngs()))
        self.assertEqual(
            ["fp8" in each.product for each in pg.explain(nn.MoE.__call__, layer, X)], [False] + [True] * 4
        )

    def test_partitioned_initializers(self):
        def specs(names):
            init = nnx.with_partitioning(NORMAL, names, eager_sharding=False)
            moe = nn.MoE(32, 8, 4, 2, use_bias=True, shared_features=8, kernel_init=init, rngs=rngs())
            variables = moe.w_out, moe.bias_in, moe.shared.w_in, lora(6, rngs(), a_initializer=init).lora_a
            self.assertFalse(moe.router.kernel.has_metadata("out_sharding"))
            return [each.out_sharding for each in variables]

        def check():
            self.assertEqual(specs(("e", "i", "o")), [("e", "i", "o"), ("e", "o"), ("i", "o"), ("e", "i", "o")])
            self.assertEqual(specs(("i", "o")), [(None, "i", "o"), (None, "o"), ("i", "o"), (None, "i", "o")])

        jax.eval_shape(check)

    def test_balance_loss(self):
        layer, tokens = built(lambda rngs: nn.MoE(4, 2, 4, 1, rngs=rngs)), np.eye(4, dtype=F32)
        layer.router.kernel[...] = jnp.asarray(100 * tokens)
        assert_near(jax.jit(jax.vmap(layer.balance_loss))(np.stack([tokens, tokens[[2] * 4]])), np.array([1, 4]))

    def test_router_and_its_gradients_ask_for_all_of_float32(self):
        def precisions(jaxpr):
            for eqn in jaxpr.eqns:
                if "operation" in eqn.params:
                    yield eqn.params["operation"].precision
                for inner in jaxprs_in_params(eqn.params):
                    yield from precisions(inner)

        layer = nnx.eval_shape(lambda: nn.MoE(32, 8, 4, 2, dtype=BF16, rngs=rngs()))
        gradient = jax.grad(lambda layer, x: layer.route(x)[1][..., 0].sum(), (0, 1))
        with jax.default_matmul_precision("tensorfloat32"):
            found = list(precisions(jax.make_jaxpr(gradient)(layer, X.astype(BF16)).jaxpr))
        self.assertEqual(found, [(jax.lax.Precision.HIGHEST,) * 2] * 3)

    @unittest.skipUnless(ON_GPU, "only a GPU has TensorFloat-32")
    @parameterized.product(tokens=[1, 200, 4096], dtype=[BF16, F32])
    def test_router_tells_apart_scores_that_tie_in_tensorfloat32(self, tokens, dtype):
        layer = built(lambda rngs: nn.MoE(512, 8, 32, 1, dtype=dtype, rngs=rngs))
        layer.router.kernel[...] = jnp.broadcast_to(1 + jnp.arange(32.0) * 2**-17, (512, 32))
        np.testing.assert_array_equal(layer.route(jnp.eye(512, dtype=dtype)[np.arange(tokens) % 512])[0], 31)

    def test_errors(self):
        with self.assertRaisesRegex(ValueError, "top_k: got 5, expected 1 to num_experts = 4"):
            nn.MoE(32, 8, 4, 5, rngs=rngs())
        layer = nnx.eval_shape(lambda: nn.MoE(32, 8, 4, 2, rngs=rngs()))
        with self.assertRaisesRegex(ValueError, r"x: got shape \(2, 5, 8\), expected \(..., 32\)"):
            layer(X[..., :8])
        layer.w_in = nnx.Param(jnp.ones((2, 32, 16)))
        with self.assertRaisesRegex(ValueError, r"expert_axis: got None with 1 shard\(s\) of 2 experts"):
            call.lower(layer, X)


def lora(widths, rngs, **options):
    return nn.MultiLoRA(32, 4, widths, 3, b_initializer=NORMAL, rngs=rngs, **options)


def added_by_adapters(a, b, ids, widths):
    shrunk = jnp.split(jnp.einsum("...i,...ir->...r", X, a[ids]), len(widths), axis=-1)
    parts = zip(shrunk, jnp.split(b[ids], np.cumsum(widths)[:-1], axis=-1), strict=True)
    added = jnp.concatenate([jnp.einsum("...r,...ro->...o", *part) for part in parts], axis=-1)
    return added * ((ids >= 0) & (ids < 3))[..., None]


class MultiLoRATest(MoeTestCase):
    @parameterized.parameters((1, False), (7, True))
    def test_three_projections_on_a_base(self, repeats, is_sorted):
        x, ids = np.tile(X, (repeats, 1, 1)), np.tile(IDS, (repeats, 1))
        layer = built(lambda rngs: lora((10, 3, 3), rngs, scale=0.5, base_module=nn.Linear(32, 16, rngs=rngs)))

        def expected(a, b):
            once = X @ layer.base_module.kernel[...] + 0.5 * added_by_adapters(a, b, IDS, (10, 3, 3))
            return jnp.tile(once, (repeats, 1, 1))

        factors, actual = (layer.lora_a[...], layer.lora_b[...]), gradients(layer, x, ids)
        result = np.asarray(jax.jit(expected)(*factors))
        assert_near(call(layer, x, ids), result)
        wanted = jax.jit(jax.grad(lambda factors: jnp.sin(expected(*factors)).sum()))(factors)
        assert_near((actual["lora_a"], actual["lora_b"]), wanted)
        assert_near(actual["base_module"]["bias"], np.cos(result).sum(axis=(0, 1)))
        self.assertLen(pg.explain(layer, x, ids), 3, "the base, one product to shrink, and one to expand")
        self.assertEqual("pallas_gemm_routing" in str(jax.make_jaxpr(layer)(x, ids)), is_sorted)

    def test_one_id_a_sequence(self):
        layer = built(lambda rngs: lora(6, rngs))
        result = call(layer, X, np.array([-1, 2]))
        assert_near(result, np.stack([np.zeros((5, 6)), X[1] @ layer.lora_a[2] @ layer.lora_b[2]]))
        self.assertEqual(layer(X[:0], IDS[:0]).shape, (0, 5, 6))
        with self.assertRaisesRegex(ValueError, r"adapter_ids: got shape \(5,\).*\(2, 5, 32\)"):
            layer(X, IDS[0])

    def test_a_scale_for_each_adapter(self):
        for scale in ([0.5, 2, 3], jnp.array([0.5, 2, 3]), np.float32(2), jnp.full((1, 1), 2)):
            layer = lora(6, rngs(), scale=scale)
            of_rows = np.broadcast_to(np.ravel(scale), 3)[IDS.clip(0, 2), None]
            assert_near(
                call(layer, X, IDS), of_rows * added_by_adapters(layer.lora_a[...], layer.lora_b[...], IDS, [6])
            )

    def test_scales_are_state_even_if_they_were_traced(self):
        self.assertIn("scale", nnx.state(nnx.eval_shape(lambda: lora(6, rngs(), scale=[1, 2, 3]))))

    @parameterized.parameters(((10, 1),), ((3, 1),), ((6,),))
    def test_a_scale_never_runs_over_rows(self, shape):
        layer = nnx.eval_shape(lambda: lora(6, rngs()))
        layer.scale = nnx.data(jnp.ones(shape))
        for attempt in (lambda: call.lower(layer, X, IDS), lambda: lora(6, rngs(), scale=jnp.ones(shape))):
            with self.assertRaisesRegex(ValueError, r"scale: got shape .*\(3,\): one for each adapter"):
                attempt()

    @parameterized.parameters((1, 6), (6, 1), (4, 6))
    def test_base_of_another_width(self, ours, theirs):
        layer = nnx.eval_shape(lambda: lora(ours, rngs(), base_module=lambda x: x[..., :theirs]))
        with self.assertRaisesRegex(ValueError, rf"base_module: .*\(2, 5, {theirs}\), expected .* width, {ours}"):
            call.lower(layer, X, IDS)


class Bfloat16InputTest(MoeTestCase):
    """The parameters were float32, and so is the result."""

    def quantized(self, kind, rngs, **options):
        sizes, own = (
            ((32, 32), {"bias_init": NORMAL}) if kind is nn.Linear else ((32, 32, 4, 2), {"shared_features": 32})
        )
        layer = kind(*sizes, **own, **options, rngs=rngs)
        layer.quantize("mxfp4")
        return layer

    @parameterized.product(kind=[nn.Linear, nn.MoE], dtype=[None, F32])
    def test_stays_on_the_fast_kernels_unless_asked(self, kind, dtype):
        arguments = nnx.eval_shape(lambda: self.quantized(kind, rngs(), dtype=dtype)), X.astype(BF16)
        with pg.testing.simulate("sm_90"):
            backends = {each.backend for each in pg.explain(kind.__call__, *arguments) if "mxfp4" in each.product}
        self.assertEqual({each in ("skinny", "hopper") for each in backends}, {dtype is None})
        self.assertEqual(jax.eval_shape(kind.__call__, *arguments).dtype, F32)

    @parameterized.parameters((nn.Linear, 1e-5), (nn.MoE, 2.0**-6))
    @pytest.mark.exhaustive
    def test_result(self, kind, tolerance):
        layer, x = built(lambda rngs: self.quantized(kind, rngs)), X.astype(BF16)
        assert_near(call(layer, x), call(layer, x.astype(F32)), tolerance)


def as_a_checkpoint_has_it(variable):
    return nn.Quantized(variable[...].mT)


class PlainWeightTest(MoeTestCase):
    """The matrices are square, so that one which lies the wrong way still fits."""

    @parameterized.parameters(
        (lambda r: nn.Linear(32, 32, rngs=r), ["kernel"], ()),
        (lambda r: nn.MoE(32, 16, 4, 2, rngs=r), ["w_in"], ()),
        (lambda r: nn.MoE(32, 32, 4, 2, activation=jnp.tanh, rngs=r), ["w_out", "w_in"], ()),
        (lambda r: nn.MultiLoRA(32, 32, 32, 3, b_initializer=NORMAL, rngs=r), ["lora_b", "lora_a"], (IDS,)),
    )
    def test_is_out_by_in(self, make, names, args):
        layer = built(make)
        expected = call(layer, X, *args)
        for name in names:
            setattr(layer, name, as_a_checkpoint_has_it(getattr(layer, name)))
            assert_near(call(layer, X, *args), expected)

    def test_beside_a_quantized_one_and_quantized_later(self):
        layer = built(lambda rngs: nn.MoE(32, 32, 4, 2, rngs=rngs))
        layer.quantize("mxfp8")
        expected = call(layer, X)
        layer.w_out = nn.Quantized(pg.dequantize(layer.w_out.get_value()))
        layer.router.kernel = as_a_checkpoint_has_it(layer.router.kernel)
        assert_near(call(layer, X), expected)
        layer.quantize("mxfp8")
        assert_near(call(layer, X), expected)

    def test_float8(self):
        layer = built(lambda rngs: nn.Linear(32, 32, rngs=rngs))
        weight = np.asarray(layer.kernel[...]).astype("float8_e4m3fn")
        layer.kernel = nn.Quantized(jnp.asarray(weight))
        assert_near(call(layer, X), X @ weight.astype(F32).T)

    @parameterized.parameters(
        (lambda rngs: nn.Linear(32, 7, rngs=rngs), ["kernel"], ()),
        (lambda rngs: nn.MoE(32, 32, 4, 2, rngs=rngs), ["w_in", "w_out"], ()),  # Here w_out is square,
        (lambda rngs: nn.MoE(32, 16, 4, 2, rngs=rngs), ["w_in", "w_out"], ()),  # and here w_in.
        (lambda rngs: lora((16, 8), rngs), ["lora_a", "lora_b"], (IDS,)),
    )
    def test_a_shape_that_fits_only_as_flax_has_it(self, build, names, arguments):
        layer = built(build)
        expected = call(layer, X, *arguments)
        for name in names:
            setattr(layer, name, nn.Quantized(getattr(layer, name)[...]))
        np.testing.assert_array_equal(call(layer, X, *arguments), expected)

    def test_quantizes_such_a_kernel(self):
        layer = nn.Linear(32, 7, rngs=nnx.Rngs(0))
        layer.kernel = nn.Quantized(layer.kernel[...])
        layer.quantize("fp8_1xK")
        self.assertEqual(layer.kernel.get_value().shape, (7, 32))

    def test_errors(self):
        layer = built(lambda rngs: nn.Linear(32, 7, rngs=rngs))
        layer.kernel = as_a_checkpoint_has_it(layer.kernel)
        with self.assertRaisesRegex(ValueError, r"kernel: got shape \(7, 32\).*holds \[..., out, in\]"):
            layer(X[..., :7])
        layer.dot_general = lambda *_, **__: None
        with self.assertRaisesRegex(ValueError, "dot_general: got another function"):
            layer(X)


class Block(nnx.Module):
    def __init__(self, rngs, format=None):
        self.attend = lora((16, 16), rngs, base_module=nn.Linear(32, 32, rngs=rngs))
        self.experts = nn.MoE(32, 32, 4, 2, rngs=rngs)
        for layer in (self.attend.base_module, self.experts) if format else ():
            layer.quantize(format_of(format))
        if format in WITH_ZEROS:
            w_in = self.experts.w_in.get_value()
            zeros = jax.random.randint(rngs(), w_in.scales.shape, 0, 16, jnp.uint8)
            self.experts.w_in = nn.Quantized(dataclasses.replace(w_in, zeros=zeros))

    def __call__(self, x):
        return x + self.experts(self.attend(x, IDS))


@pytest.mark.slow
class WholeModelTest(MoeTestCase):
    def test_scan(self):
        self.check_scan(None)

    @parameterized.parameters("nvfp4", "int4_1x32+zeros")
    @pytest.mark.exhaustive
    def test_scan_over_quantized_weights(self, format):
        self.check_scan(format)

    def check_scan(self, format):
        stack = built(
            lambda rngs: nnx.vmap(lambda rngs: Block(rngs, format))(jax.vmap(nnx.Rngs)(jax.random.split(rngs(), 2)))
        )

        def scanned(stack):
            return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(jnp.asarray(X), stack)

        graph, state = nnx.split(stack)
        first, second = (nnx.merge(graph, jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], state)) for i in (0, 1))
        assert_near(nnx.jit(scanned)(stack), call(second, call(first, X)))

    @pytest.mark.exhaustive
    def test_gradient_of_a_scan(self):
        stack = built(lambda rngs: nnx.vmap(Block)(jax.vmap(nnx.Rngs)(jax.random.split(rngs(), 2))))

        def scanned(stack):
            return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(jnp.asarray(X), stack).sum()

        def unrolled(stack):
            first, second = (jax.tree.map(lambda leaf, i=i: leaf[i], stack) for i in (0, 1))
            return second(first(X)).sum()

        assert_near(*(nnx.jit(nnx.grad(loss))(stack) for loss in (scanned, unrolled)))

    def check_orbax(self, format):
        model = built(lambda rngs: Block(rngs, format))
        graph, shapes = nnx.split(nnx.eval_shape(lambda: Block(rngs(1), format)))
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/model", nnx.state(model))
            checkpointer.wait_until_finished()
            restored = nnx.merge(graph, checkpointer.restore(f"{folder}/model", shapes))
        self.assertEqual(restored.experts.w_in.get_value().format, format_of(format))
        for got, saved in zip(*map(jax.tree.leaves, (restored, model)), strict=True):
            self.assertEqual((got.dtype, np.asarray(got).tobytes()), (saved.dtype, np.asarray(saved).tobytes()))
        np.testing.assert_array_equal(call(restored, X), call(model, X))

    @parameterized.parameters("mxfp4", "int4_1x32+zeros")
    def test_orbax(self, format):
        self.check_orbax(format)

    @parameterized.parameters("fp8_1x128", "fp8_128x128", "mxfp8", "nvfp4", "fp8_1xK", "int8_1xK", "int4_1xK")
    @pytest.mark.exhaustive
    def test_orbax_with_other_formats(self, format):
        self.check_orbax(format)

    @pytest.mark.exhaustive
    def test_strict_settings(self):
        def build():
            base = nn.Linear(32, 32, dtype=F32, rngs=rngs())
            return lora(32, rngs(), base_module=base, scale=[1, 2, 3]), nn.MoE(32, 8, 4, 2, rngs=rngs())

        def loss(layers, x):
            return layers[0](x, IDS).sum() + layers[1](x).sum() + layers[1].balance_loss(x)

        layers = nnx.eval_shape(build)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
            self.assertEqual(jax.jit(jax.grad(loss, 1)).lower(layers, X.astype(BF16)).out_info.dtype, BF16)

    def test_flax_is_optional(self):
        program = "import sys; sys.modules['flax'] = None; import pallas_gemm; print('core'); import pallas_gemm.nn"
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        self.assertEqual(result.stdout, "core\n")
        self.assertIn("install pallas-gemm with its `flax` extra", result.stderr)
