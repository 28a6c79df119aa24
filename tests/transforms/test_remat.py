"""The policies of `jax.checkpoint` keep our products when they would keep a dot."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import checkpoint_policies as policies
from jax import lax

import pallas_gemm as pg
from tests.moe_oracle import assert_near, densely, inputs, pulled_back
from tests.test_startup import output_of
from tests.transform_cases import CASES, K, M, N, assert_trees_close, loss

_DOTS, _UNBATCHED = policies.dots_saveable, policies.dots_with_no_batch_dims_saveable
_OFFLOAD = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
_POLICY_FIRST = """
import jax, jax.numpy as jnp
layer = jax.checkpoint(lambda x, w: jnp.tanh(pg.matmul(x, w)), policy=jax.checkpoint_policies.dots_saveable)
import pallas_gemm as pg
print(jax.eval_shape(lambda *a: jax.tree.leaves(jax.vjp(layer, *a)[1]), jnp.ones((3, 5)), jnp.ones((5, 7))))
"""


def repeated_products(function, policy, *args):
    """How many more products the gradient launches than it does without a checkpoint."""
    plain, checked = (
        len(pg.explain(jax.value_and_grad(each), *args))
        for each in (loss(function), jax.checkpoint(loss(function), policy=policy))
    )
    return checked - plain


class PolicyTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_matmul_precision("highest"))  # Or a GPU would round float32 operands.

    @parameterized.parameters(*CASES)
    @pytest.mark.exhaustive(off_device=True)
    def test_dots_are_not_repeated(self, name):
        case = CASES[name]
        self.assertEqual(repeated_products(case.ours, _DOTS, case.arrays()), 0)

    @parameterized.parameters(
        ("batched_and_transposed", _DOTS, 0),
        ("interleaved", _DOTS, 0),
        ("shared_weights", _UNBATCHED, 0),
        ("halves", _UNBATCHED, 0),
        ("batched_and_transposed", _UNBATCHED, 1),
        ("batched_and_transposed", _OFFLOAD, 1),
        ("grouped", None, 1),
        ("halves", policies.nothing_saveable, 1),
        ("grouped", policies.everything_saveable, 0),
        ("grouped", policies.save_only_these_names("other"), 1),
        ("halves", policies.save_from_both_policies(policies.save_only_these_names("other"), _UNBATCHED), 0),
    )
    def test_other_policies(self, name, policy, repeated):
        self.assertEqual(repeated_products(CASES[name].ours, policy, CASES[name].arrays()), repeated)

    @parameterized.parameters((("x",), 0), (("w",), 0), (("x", "w"), 1))
    def test_vmap_makes_a_batch_if_it_maps_both_factors(self, mapped, repeated):
        arrays = {key: np.stack([a, a]) if key in mapped else a for key, a in CASES["grouped"].arrays().items()}
        function = jax.vmap(CASES["grouped"].ours, ({key: 0 if key in mapped else None for key in arrays},))
        self.assertEqual(repeated_products(function, _UNBATCHED, arrays), repeated)

    def test_a_name_keeps_the_sums_of_moe_once(self):
        x, w_in, w_out, ids, weights = inputs((13,), top_k=3, width=24)
        policy = policies.save_only_these_names("pallas_gemm.moe.pre_activation")
        layer = jax.checkpoint(lambda *args: jnp.sin(pg.moe(*args, ids, weights)), policy=policy)
        kept = jax.make_jaxpr(lambda *args: jax.vjp(layer, *args)[1])(x, w_in, w_out).out_avals
        self.assertEqual(sum(aval.size for aval in kept if aval.shape[:1] == (39,)), 39 * 48)

    @parameterized.product(policy=[_DOTS, _OFFLOAD], name=["halves", "interleaved"])
    @pytest.mark.exhaustive(off_device=True)
    def test_a_kernel_that_keeps_its_epilogue(self, policy, name):
        arrays = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), CASES[name].arrays())
        with pg.testing.simulate("sm_100"):
            self.assertEqual([repeated_products(CASES[name].ours, each, arrays) for each in (policy, None)], [0, 1])

    @pytest.mark.exhaustive(off_device=True)
    def test_moe_under_the_experimental_remat(self):
        self.addCleanup(jax.config.update, "jax_remat3", jax.config.jax_remat3)
        jax.config.update("jax_remat3", True)
        layer = jax.checkpoint(lambda *args: jnp.sin(pg.moe(*args)), policy=_DOTS)
        ours = jax.jit(functools.partial(pulled_back, layer))(inputs())
        assert_near(ours, jax.jit(functools.partial(pulled_back, lambda *args: jnp.sin(densely(*args))))(inputs()))

    def test_quantized_weights(self):
        w = pg.quantize(np.ones((N, 32), np.float32), "mxfp4")
        x = np.ones((M, 32), np.float32)
        self.assertEqual(repeated_products(lambda x: pg.matmul(x, w, transpose_rhs=True), _UNBATCHED, x), 0)

    @parameterized.parameters("dense", "halves")
    @pytest.mark.exhaustive(off_device=True)
    def test_offloading(self, name):
        case = CASES[name]
        layer = jax.checkpoint(loss(case.ours), policy=_OFFLOAD)
        kept = jax.make_jaxpr(lambda a: jax.vjp(layer, a)[1])(case.arrays()).out_avals
        on_host = sum(aval.size for aval in kept if aval.memory_space == jax.memory.Space.Host)
        self.assertEqual(on_host, M * case.arrays()["w"].shape[-1])
        self.assertEqual(repeated_products(case.ours, _OFFLOAD, case.arrays()), 0)
        assert_trees_close(*(jax.jit(jax.grad(each))(case.arrays()) for each in (layer, loss(case.plain))))

    @pytest.mark.exhaustive(off_device=True)
    def test_second_derivative_of_layers_under_scan(self):
        x, ws = (np.random.default_rng(0).standard_normal(shape, np.float32) / 2 for shape in ((M, K), (3, K, K)))

        def model(product):
            layer = jax.checkpoint(lambda x, w: (jnp.sin(product(x, w)), None), policy=_DOTS)
            first = jax.grad(lambda ws: lax.scan(layer, x, ws)[0].sum())
            return jax.jit(jax.value_and_grad(lambda ws: jnp.sin(first(ws)).sum()))(ws)

        ours = model(lambda x, w: pg.matmul(x, w, epilogue=jnp.tanh))
        assert_trees_close(ours, model(lambda x, w: jnp.tanh(x @ w)), 1e-4)

    @pytest.mark.exhaustive(off_device=True)
    def test_a_policy_from_before_the_import(self):
        self.assertIn("(3, 7)", output_of(_POLICY_FIRST))
