"""What `pg.moe` keeps for its backward pass, and the gradients of each of its forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax, test_util

import pallas_gemm as pg
from tests.harness import BF16, F16, F32, shaped
from tests.moe_forms import FORMS, gradients
from tests.moe_oracle import MoeTestCase, assert_near, densely, inputs, pulled_back
from tests.transform_cases import reversed_gradient

PRE_ACTIVATION = "pallas_gemm.moe.pre_activation"


def size_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shapes(tokens, experts=128, top_k=8, hidden=2048, width=768):
    weights = shaped(experts, hidden, 2 * width), shaped(experts, width, hidden)
    return shaped(tokens, hidden), *weights, shaped(tokens, top_k, dtype=jnp.int32), shaped(tokens, top_k, dtype=F32)


def pull_back(block, x, w_in, w_out, ids, weights):
    return jax.vjp(lambda *arrays: block(*arrays[:3], ids, arrays[3]), x, w_in, w_out, weights)[1]


class MemoryTest(parameterized.TestCase):
    @parameterized.parameters(
        (16384, {}),
        (163840, {"recipe": "fp8"}),
        (16384, {"quantize": "mxfp8", "bias_in": np.ones((128, 1536), BF16), "bias_out": np.ones((128, 2048), BF16)}),
    )
    def test_keeps_only_the_pre_activations(self, tokens, options):
        args = shapes(tokens)
        kept = jax.eval_shape(functools.partial(pull_back, functools.partial(pg.moe, **options)), *args)
        self.assertBetween((size_of(kept) - size_of(args)) / (tokens * 8 * 1536 * 2), 0.99, 1.02)

    def test_keeps_no_more_under_vmap(self):
        x, w_in, w_out, ids, weights = shapes(64)
        args = shaped(3, *x.shape), w_in, w_out, *(shaped(3, *each.shape, dtype=each.dtype) for each in (ids, weights))
        kept = jax.eval_shape(functools.partial(pull_back, jax.vmap(pg.moe, (0, None, None, 0, 0))), *args)
        self.assertBetween((size_of(kept) - size_of(args)) / (3 * 64 * 8 * 1536 * 2), 0.99, 1.02)

    @parameterized.parameters(((PRE_ACTIVATION,), 1), (("another",), 2))
    def test_a_policy_keeps_them_by_name(self, names, first_products):
        layer = jax.checkpoint(pg.moe, policy=jax.checkpoint_policies.save_only_these_names(*names))
        gradient = jax.value_and_grad(lambda *args: layer(*args).astype(F32).sum())
        products = [entry.product for entry in pg.explain(gradient, *shapes(64))]
        self.assertEqual(sum("N=1536 K=2048" in each for each in products), first_products, products)

    def test_a_step_is_two_products_forward_and_four_backward(self):
        gradient = jax.value_and_grad(lambda *args: pg.moe(*args).astype(F32).sum(), (0, 1, 2, 4))
        with pg.testing.simulate("sm_90"):
            self.assertEqual([entry.backend for entry in pg.explain(gradient, *shapes(4096))], ["hopper"] * 6)


class GradientTest(MoeTestCase):
    def check_form(self, name, how):
        form = FORMS[name]
        assert_near(gradients(form.ours, form.arrays(), how), gradients(form.plain, form.arrays(), how), 1e-4)

    @parameterized.parameters(("pair", "reverse"), ("gpt_oss", "vmap"), ("operands", "reverse"), ("halves", "forward"))
    def test_forms(self, name, how):
        self.check_form(name, how)

    @parameterized.product(name=list(FORMS), how=["reverse", "forward", "vmap", "second"])
    @pytest.mark.exhaustive
    def test_every_form(self, name, how):
        self.check_form(name, how)

    @parameterized.parameters("x", "w_in", "w_out", "weights", "bias_in", "bias_out")
    @pytest.mark.exhaustive
    def test_one_argument_alone(self, name):
        form = FORMS["gpt_oss"]
        arrays = form.arrays()
        for how in ("reverse", "forward"):
            alone = (lambda some, f=f: f(arrays | some) for f in (form.ours, form.plain))
            assert_near(*(gradients(f, {name: arrays[name]}, how) for f in alone), 1e-4)

    @pytest.mark.exhaustive
    def test_finite_differences(self):
        form = FORMS["halves"]
        test_util.check_grads(jax.jit(form.ours), (form.arrays(),), order=2, eps=3e-3, atol=2e-2, rtol=2e-2)

    def test_a_nan_stays_with_its_token_and_its_experts(self):
        args = inputs()
        args[3][0] = 0
        expected = jax.device_get(jax.jit(functools.partial(pulled_back, densely))(args)[1])
        args[0][0] = np.nan
        dx, dw_in, dw_out, dweights, _ = jax.jit(functools.partial(pulled_back, pg.moe))(args)[1]
        self.assertTrue(all(np.isnan(each[0]).all() for each in (dx, dw_in, dw_out, dweights)))
        assert_near(*([each[1:] for each in side] for side in ((dx, dw_in, dw_out, dweights), expected[:4])))

    def test_routing_weights_apply_before_float16_overflows(self):
        x, w_in, w_out = (np.full(*each, F16) for each in [((1, 64), 1), ((1, 64, 128), 0.5), ((1, 64, 64), 2)])

        def block(x, weight):
            return pg.moe(x, w_in, w_out, np.int32([[0]]), weight)

        np.testing.assert_array_equal(block(x, np.float32([[2**-3]])), 2**14)
        # Unweighted, the activation's cotangent is 2^17.
        result, pull_back = jax.vjp(jax.jit(block), x, np.float32([[2**-14]]))
        dx, dweight = pull_back(np.full((1, 64), 2**10, F16))
        assert_near((result, dx, dweight), (np.full((1, 64), 8), np.full((1, 64), 2**14), np.float32([[2**33]])))

    def test_the_activation_keeps_its_own_derivative(self):
        x, *rest = inputs(gated=False)
        slopes = (
            jax.jit(jax.grad(lambda x, f=f: pg.moe(x, *rest, activation=f).sum()))(x) for f in (reversed_gradient, None)
        )
        assert_near(next(slopes), -next(slopes))

    def test_the_activation_is_read_when_the_block_is_called(self):
        (x, *rest), slope = inputs(gated=False), 3.0
        block = jax.jit(lambda x: pg.moe(x, *rest, activation=lambda sums: sums * slope).sum())
        total = block(x)
        slope = 5.0
        assert_near(jnp.vdot(jax.grad(block)(x), x), total, 1e-4)


@functools.partial(jax.jit, static_argnames="block")
def through_fp8(rows, block):
    rounded = pg.dequantize(pg.quantize(lax.stop_gradient(rows).reshape(-1, *rows.shape[-2:]), block))
    return rounded.reshape(rows.shape)


class RecipeTest(MoeTestCase):
    def test_rounds_rows_and_weights(self):
        x, w_in, w_out, ids, weights = args = inputs(lead=(40,), hidden=160, width=96)
        stored = (through_fp8(w, "fp8_128x128") for w in (w_in, w_out))
        by_row = functools.partial(through_fp8, block="fp8_1x128")
        expected = jax.jit(functools.partial(densely, rounded=by_row))(x, *stored, ids, weights)
        block = functools.partial(pg.moe, recipe="fp8", backend="xla")
        result, cotangents = jax.jit(functools.partial(pulled_back, block))(args)
        assert_near(result, expected, 5e-3)
        for ours, exact in zip(cotangents[:4], jax.jit(functools.partial(pulled_back, densely))(args)[1], strict=False):
            self.assertBetween(np.linalg.norm(ours - exact) / np.linalg.norm(exact), 0.01, 0.1)

    def test_all_six_products_are_fp8(self):
        gradient = jax.value_and_grad(lambda *args: pg.moe(*args, recipe="fp8").astype(F32).sum(), (0, 1, 2))
        self.assertEqual(["fp8" in entry.product for entry in pg.explain(gradient, *shapes(64))], [True] * 6)

    def test_refusals(self):
        x, w_in, w_out, *choices = inputs(hidden=32, width=32)
        with self.assertRaisesRegex(ValueError, "quantize: got 'mxfp8', expected None, since recipe='fp8'"):
            pg.moe(x, w_in, w_out, *choices, recipe="fp8", quantize="mxfp8")
        with self.assertRaisesRegex(TypeError, "w_out: got a QArray"):
            pg.moe(x, w_in.mT, pg.quantize(w_out, "mxfp8"), *choices, recipe="fp8", transpose_rhs=True)
