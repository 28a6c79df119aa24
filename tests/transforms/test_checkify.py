"""A program has no effect of ours, and `checkify` still reports bad groups."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from flax import nnx
from jax import P, lax
from jax.experimental import checkify

import pallas_gemm as pg
from pallas_gemm import nn

X, W = np.ones((4, 8), np.float32), np.ones((2, 8, 8), np.float32)
GOOD, NEGATIVE, LONG = np.int32([3, 1]), np.int32([3, -1]), np.int32([3, 2])


def total(sizes, x=X, w=W, **options):
    return pg.grouped_matmul(x, w, sizes, **options).sum()


def after_good_ones(sizes):
    return jnp.stack([GOOD, sizes])


PROGRAMS = {
    "jit": jax.jit(total),
    "vmap": lambda sizes: jax.vmap(total)(after_good_ones(sizes)),
    "scan": lambda sizes: lax.map(total, after_good_ones(sizes)),
    "cond": lambda sizes: lax.cond(sizes[0] > 0, total, lambda _: 0.0, sizes),
    "dx": lambda sizes: jax.grad(jax.jit(total), 1)(sizes, X),
    "dw": lambda sizes: jax.grad(jax.checkpoint(total), 2)(sizes, X, W),
    "dbias": lambda sizes: jax.grad(lambda bias: total(sizes, bias=bias, epilogue=pg.swiglu()))(W[:, 0]),
    "unfused": lambda sizes: total(sizes, epilogue=lambda acc: acc * X),
}


class CheckifyTest(parameterized.TestCase):
    def check(self, program):
        self.assertEmpty(jax.jit(program).trace(GOOD).jaxpr.effects)
        checked = jax.jit(checkify.checkify(program))
        self.assertIsNone(checked(GOOD)[0].get())
        self.assertIn("negative size", checked(NEGATIVE)[0].get())
        self.assertIn("pass the 4 rows", checked(LONG)[0].get())

    @parameterized.parameters(*PROGRAMS)
    def test_under_a_transformation(self, name):
        self.check(PROGRAMS[name])

    def test_on_explicit_axes(self):
        with jax.set_mesh(jax.make_mesh((1,), ("a",))):
            self.check(lambda sizes: jax.vmap(total)(jax.reshard(after_good_ones(sizes), P("a"))))

    def test_in_shard_map(self):
        mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
        self.check(jax.shard_map(lambda sizes: total(sizes)[None], mesh=mesh, in_specs=P("a"), out_specs=P("a")))

    def test_concrete_groups_add_no_check(self):
        error, _ = checkify.checkify(lambda x: total(GOOD, x))(X)
        self.assertEmpty(jax.tree.leaves(error))

    def test_a_batch_of_offsets(self):
        product = jax.vmap(lambda active: total(pg.Groups.from_offsets(jnp.int32([0, 3, 2]), None, active)))
        checked = jax.jit(checkify.checkify(product))
        self.assertIsNone(checked(np.int32([0, 1]))[0].get())
        self.assertIn("fall", checked(np.int32([1, 2]))[0].get())

    def test_layers_and_their_gradients_have_no_effect(self):
        experts = nn.MoE(32, 32, 2, 1, use_bias=True, activation_format="mxfp8", rngs=nnx.Rngs(0))
        adapters = nn.MultiLoRA(32, 2, 32, 2, rngs=nnx.Rngs(0))
        step = jax.value_and_grad(lambda layers, x, ids: layers[1](layers[0](x), ids).sum())
        self.assertEmpty(jax.jit(step).trace((experts, adapters), jnp.ones((2, 32)), GOOD).jaxpr.effects)
