"""Under differentiation, a Mosaic backend holds an activation and its derivative in its products."""

import functools
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from benchmarks import blocks
from pallas_gemm import _dispatch
from pallas_gemm._api.explain import launches_in
from tests.harness import BF16, F16, F32, ON_HOPPER, ProductTest, on_every_backend, shaped
from tests.moe_forms import FORMS, Form, gradients
from tests.moe_oracle import assert_near, inputs, pulled_back

ROUNDED_OFTEN = 2.0**-5
_NAME = "pallas_gemm.moe.pre_activation"
_KEEP = jax.checkpoint_policies.save_only_these_names(_NAME)
_OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=[_NAME], offload_src="device", offload_dst="pinned_host"
)


def _exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


def extensions(function, *args):
    """For each product but those for `dw`: how many results it writes at once, and whether it gathers its rows."""
    problems = (launch.problem for launch in launches_in(jax.make_jaxpr(function)(*args).jaxpr))
    return [(len(each.results), each.source_rows is not None) for each in problems if hasattr(each, "results")]


@on_every_backend
class FusedTraining(ProductTest):
    backends = ("hopper", "blackwell")

    @parameterized.parameters(
        ("halves", BF16, 3, 3),
        ("pair", F16, 3, 4),
        ("gpt_oss", BF16, 3, 4),
        ("operands", BF16, 2, 3),
        ("linear", BF16, 2, 3),
    )
    def test_block(self, name, dtype, forward_results, backward_results):
        form = FORMS[name]
        arrays = form.arrays(dtype)
        changing = {key: arrays[key] for key in ("x", "w_in", "w_out", "weights")}

        def ours(some):
            return gradients(lambda some: form.ours(arrays | some, backend=self.backend), some)

        self.assertEqual([count for count, _ in extensions(ours, changing)][:3], [forward_results, 0, backward_results])
        assert_near(ours(changing)[1], gradients(lambda some: form.plain(arrays | some), changing)[1], ROUNDED_OFTEN)

    def test_block_whose_activation_has_a_gradient(self):
        form = FORMS["gpt_oss"]
        arrays = jax.tree.map(lambda each: each.astype(BF16), form.arrays())
        ours = gradients(functools.partial(form.ours, backend=self.backend), arrays)
        assert_near(ours[1], gradients(form.plain, arrays)[1], ROUNDED_OFTEN)

    @parameterized.parameters("vmap", "second")
    def test_other_transformations_take_it_apart(self, how):
        form = FORMS["halves"]
        ours = gradients(functools.partial(form.ours, backend=self.backend), form.arrays(BF16), how)
        assert_near(ours, gradients(form.plain, form.arrays(BF16), how), ROUNDED_OFTEN)

    @parameterized.parameters("pair", "gpt_oss", "operands")
    def test_a_checkpoint_makes_the_activation_from_the_kept_sums(self, name):
        form = FORMS[name]
        arrays = form.arrays(BF16)
        changing = {key: arrays[key] for key in ("x", "w_out")}
        layer = jax.checkpoint(lambda some: jnp.square(form.ours(arrays | some, backend=self.backend)), policy=_KEEP)
        expected = gradients(lambda some: jnp.square(form.plain(arrays | some)), changing)
        assert_near(gradients(layer, changing)[1], expected[1], ROUNDED_OFTEN)

    def test_block_with_exact_gelu(self):
        form = Form(lambda a: {"activation": _exact_gelu}, lambda a, sums: _exact_gelu(sums), gated=False)
        ours = gradients(functools.partial(form.ours, backend=self.backend), form.arrays(BF16))
        assert_near(ours[1], gradients(form.plain, form.arrays(BF16))[1], ROUNDED_OFTEN)

    def test_block_under_the_recipe(self):
        args = inputs((9,), 2, 3, 128, 128, BF16)
        ours, expected = (
            jax.jit(functools.partial(pulled_back, functools.partial(pg.moe, recipe="fp8", backend=backend)))(args)
            for backend in (self.backend, "xla")
        )
        assert_near(ours, expected, 2.0**-4)  # A last bit moves some numbers across a tie of FP8.

    @parameterized.parameters(None, "fp8_1x128")
    def test_block_on_frozen_weights(self, quantize):
        x, *plain, ids, weights = inputs((9,), 2, 3, 128, 128, BF16)
        stored = [pg.quantize(w.mT, "fp8_128x128") for w in plain]

        def results(backend, x):
            def block(x):
                return pg.moe(x, *stored, ids, weights, quantize=quantize, transpose_rhs=True, backend=backend)

            return block(x), jax.vjp(block, x)[1](x)

        assert_near(*(jax.jit(results, static_argnums=0)(each, x) for each in (self.backend, "xla")), ROUNDED_OFTEN)

    @parameterized.parameters((jax.nn.gelu, False, 2), (pg.swiglu("interleaved"), True, 3), (pg.swiglu(), False, 3))
    def test_product(self, epilogue, is_grouped, results):
        if is_grouped:
            arrays = {"x": self.random(20, 64), "w": self.random(2, 64, 64, scale=1 / 8), "bias": self.random(2, 64)}
            product = functools.partial(pg.grouped_matmul, groups=pg.Groups.from_offsets(np.int32([1, 6, 17])))
        else:
            arrays = {"x": self.random(2, 10, 64), "w": self.random(64, 64, scale=1 / 8), "bias": self.random(64)}
            product = pg.matmul

        def on(backend, arrays):
            return gradients(lambda a: product(**a, epilogue=epilogue, backend=backend), arrays)

        self.assertEqual(extensions(functools.partial(on, self.backend), arrays)[0], (results, False))
        assert_near(on(self.backend, arrays), on("xla", arrays), 2.0**-7)


@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class FullSizeTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_bits_repeat(self, gathers):
        """A race may spoil one fragment in a million, so a small block or a norm over all rows does not show it."""
        inputs, ids = blocks.make_inputs(blocks.Block(128, 8, 16384, 2048, 768))

        @jax.jit
        def gradient(inputs):
            def block(x):
                return pg.moe(x, *inputs[1:3], ids, inputs.weights, transpose_rhs=True, backend="hopper")

            return jax.vjp(block, inputs.x)[1](inputs.x)[0]

        with mock.patch.object(_dispatch, "wants_to_gather", return_value=gathers):
            first = gradient(inputs)
        self.assertEqual([int((gradient(inputs) != first).sum()) for _ in range(50)], [0] * 50)


class ChoiceTest(parameterized.TestCase):
    def arguments(self, width=256, tokens=1024):
        weights = shaped(8, 512, 2 * width), shaped(8, width, 512)
        return shaped(tokens, 512), *weights, shaped(tokens, 2, dtype=jnp.int32), shaped(tokens, 2, dtype=F32)

    def step(self, width=256, tokens=1024, **options):
        args = self.arguments(width, tokens)
        return extensions(jax.grad(lambda *args: (pg.moe(*args, **options).astype(F32) ** 2).sum()), *args)

    @parameterized.parameters("sm_90", "sm_100")
    def test_both_products_of_the_tokens_are_fused(self, arch):
        with pg.testing.simulate(arch):
            self.assertEqual(self.step(), [(3, True), (0, False), (3, True), (0, False)])

    @parameterized.parameters(({}, False), ({"backend": "blackwell"}, True), ({"recipe": "fp8"}, True))
    def test_wide_experts_get_a_copy_of_the_tokens_by_default(self, options, gathers):
        with pg.testing.simulate("sm_100"):
            self.assertEqual(self.step(width=768, **options), [(3, gathers), (0, False), (3, gathers), (0, False)])

    @parameterized.parameters((768, True), (1024, False))
    def test_a_long_forward_product_gathers_for_wider_experts(self, width, gathers):
        with pg.testing.simulate("sm_90"):
            self.assertEqual(self.step(width, tokens=4096), [(3, gathers), (0, False), (3, False), (0, False)])

    @parameterized.parameters(jax.nn.gelu, _exact_gelu, jax.nn.mish, jax.nn.relu, jax.nn.softplus, jax.nn.elu)
    def test_derivatives_of_activations_are_fused(self, function):
        activation = pg.Epilogue(lambda gate, up: function(gate) * up, gated="halves")
        with pg.testing.simulate("sm_100"):
            self.assertEqual(self.step(activation=activation)[2], (3, True))

    @parameterized.parameters(("sm_90", None, True), ("sm_100", None, True), ("sm_90", "triton", False))
    def test_both_weight_gradients_gather_their_tokens(self, arch, backend, gathers):
        def total(weights, x, *routes):
            return pg.moe(x, *weights, *routes, backend=backend).astype(F32).sum()

        weights = shaped(8, 512, 512), shaped(8, 256, 512)
        args = weights, shaped(1024, 512), shaped(1024, 2, dtype=jnp.int32), shaped(1024, 2, dtype=F32)
        with pg.testing.simulate(arch):
            *_, (of_in, _), (of_out, _) = launches_in(jax.make_jaxpr(jax.grad(total))(*args).jaxpr)
        self.assertEqual((of_in.gathers, of_out.gathers), ((gathers, False), (False, gathers)))

    @parameterized.parameters((_KEEP, 1), (_OFFLOAD, 1), (None, 2))
    def test_the_name_spares_the_first_product_though_the_result_is_read(self, policy, first_products):
        layer = jax.checkpoint(lambda *args: jnp.sin(pg.moe(*args)).astype(F32).sum(), policy=policy)
        with pg.testing.simulate("sm_100"):
            found = extensions(jax.value_and_grad(layer), *self.arguments())
        self.assertLen(found, first_products + 4)  # The second runs twice, and two make `dx`.

    def test_a_dots_policy_keeps_a_fused_product(self):
        def total(x, w):
            return jnp.tanh(pg.matmul(x, w, epilogue=jax.nn.gelu).astype(F32)).sum()

        layer = jax.checkpoint(total, policy=jax.checkpoint_policies.dots_saveable)
        with pg.testing.simulate("sm_100"):
            found = extensions(jax.value_and_grad(layer), shaped(1024, 512), shaped(512, 512))
        self.assertEqual(found, [(2, False), (0, False)])
