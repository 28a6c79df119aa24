"""`pallas_gemm.lax.dot_general` as the `dot_general=` of Flax's layers."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from flax import linen, nnx

import pallas_gemm as pg
from tests.harness import F32
from tests.transform_cases import assert_trees_close


class FlaxTest(parameterized.TestCase):
    def check(self, apply, count):
        """`apply(dot_general, x)` runs a layer."""
        x = np.random.default_rng(0).standard_normal((2, 3, 8), F32)
        ours, theirs = (
            jax.value_and_grad(lambda x, lax=lax: jnp.sin(apply(lax.dot_general, x)).sum()) for lax in (pg.lax, jax.lax)
        )
        with jax.default_matmul_precision("highest"):
            assert_trees_close(jax.jit(ours)(x), jax.jit(theirs)(x))
        self.assertLen(pg.explain(lambda x: apply(pg.lax.dot_general, x), x), count)

    def test_nnx(self):
        def apply(dot, x):
            heads = nnx.LinearGeneral(8, (2, 4), dot_general=dot, kernel_init=_ramp, rngs=nnx.Rngs(0))(x)
            x = nnx.LinearGeneral((2, 4), 6, axis=(-2, -1), dot_general=dot, kernel_init=_ramp, rngs=nnx.Rngs(0))(heads)
            return nnx.Linear(6, 5, dot_general=dot, kernel_init=_ramp, rngs=nnx.Rngs(0))(x)

        self.check(apply, 3)

    def test_linen(self):
        def apply(dot, x):
            layers = linen.DenseGeneral((2, 4), dot_general=dot), linen.Dense(5, dot_general=dot)
            for layer, shape in zip(layers, ((8, 2, 4), (4, 5)), strict=True):
                x = layer.apply({"params": {"kernel": _ramp(None, shape), "bias": jnp.ones(shape[1:])}}, x)
            return x

        self.check(apply, 2)


def _ramp(key, shape, dtype=F32):
    return jnp.asarray(np.sin(np.arange(np.prod(shape))).reshape(shape) / 2, dtype)
