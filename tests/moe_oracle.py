"""What the MoE block means, and inputs for it. It shares no code with the package."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from tests.oracle import swiglu, wide


def halves(sums):
    return swiglu(*np.split(sums, 2))


def by_loops(x, w_in, w_out, ids, weights, activation=halves, bias_in=None, bias_out=None, rounded=lambda row: row):
    """In float64, for `[E, K, N]` weights. `rounded` is applied to the left operand of each product."""
    x, w_in, w_out, weights = map(wide, (x, w_in, w_out, weights))
    out = np.zeros(x.shape)
    for slot in np.ndindex(ids.shape):
        if 0 <= (expert := int(ids[slot])) < len(w_in):
            sums = rounded(x[slot[:-1]]) @ w_in[expert] + (0 if bias_in is None else wide(bias_in[expert]))
            row = rounded(activation(sums)) @ w_out[expert] + (0 if bias_out is None else wide(bias_out[expert]))
            out[slot[:-1]] += weights[slot] * row
    return out


def densely(x, w_in, w_out, ids, weights, bias_in=0, bias_out=0, rounded=lambda rows: rows):
    """For JAX to differentiate: every token goes through every expert."""
    x, w_in, w_out, weights = (jnp.asarray(each, jnp.float32) for each in (x, w_in, w_out, weights))
    gate, up = jnp.split(jnp.einsum("...h,ehi->...ei", rounded(x), w_in, precision="highest") + bias_in, 2, axis=-1)
    rows = jnp.einsum("...ei,eih->...eh", rounded(jax.nn.silu(gate) * up), w_out, precision="highest") + bias_out
    shares = jnp.where(ids[..., None] == jnp.arange(len(w_in)), weights[..., None], 0).sum(axis=-2)
    return (rows * shares[..., None]).sum(axis=-2)


def inputs(lead=(13,), top_k=3, experts=5, hidden=32, width=16, dtype=np.float32, gated=True, seed=0):
    """`x, w_in, w_out, ids, weights`. Some ids repeat within a token, and some are out of range on each side."""
    rng = np.random.default_rng(seed)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(jnp.bfloat16).astype(dtype)

    return (
        normal(*lead, hidden),
        normal(experts, hidden, width * (2 if gated else 1), scale=max(hidden, 1) ** -0.5),
        normal(experts, width, hidden, scale=max(width, 1) ** -0.5),
        rng.integers(-1, experts + 1, (*lead, top_k), np.int32),
        rng.uniform(0.2, 1.5, (*lead, top_k)).astype(np.float32),
    )


def assert_near(actual, expected, tolerance=1e-5):
    """Each leaf, to a share of its largest value."""
    for got, wanted in zip(*(map(wide, jax.tree.leaves(each)) for each in (actual, expected)), strict=True):
        atol = tolerance * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=atol, equal_nan=False, strict=True)


def pulled_back(block, args, **more):
    """The result, and the gradients of all floating-point arguments."""
    x, w_in, w_out, ids, weights = args
    result, pull_back = jax.vjp(lambda *a: block(*a[:3], ids, a[3], **a[4]), x, w_in, w_out, weights, more)
    return result, pull_back(jnp.cos(x * 3).astype(result.dtype))


class MoeTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_matmul_precision("highest"))
