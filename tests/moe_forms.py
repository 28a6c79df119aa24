"""The forms of the MoE block, each beside the same in jax.numpy, and the ways to differentiate them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import pallas_gemm as pg
from tests.moe_oracle import inputs

E, H, WIDTH = 3, 64, 32
IDS = inputs(lead=(9,), top_k=2, experts=E)[3]


@dataclasses.dataclass(frozen=True)
class Form:
    options: Callable  # From the arrays to arguments of `pg.moe` that differ from the plain ones.
    activation: Callable  # From the arrays and the sums `[tokens, E, columns]`.
    sides: dict = dataclasses.field(default_factory=dict)  # The shapes of further arrays.
    gated: bool = True

    def arrays(self, dtype=np.float32):
        x, w_in, w_out, _, weights = inputs((9,), 2, E, H, WIDTH, dtype, self.gated)
        rng = np.random.default_rng(1)
        sides = {name: rng.uniform(0.5, 1.5, shape).astype(np.float32) for name, shape in self.sides.items()}
        return {"x": x, "w_in": w_in, "w_out": w_out, "weights": weights, **sides}

    def ours(self, a, **more):
        usual = {name: a[name] for name in ("x", "w_in", "w_out", "bias_in", "bias_out") if name in a}
        return pg.moe(**usual | self.options(a), expert_ids=IDS, expert_weights=a["weights"], **more)

    def plain(self, a):
        a = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), a)
        sums = jnp.einsum("th,ehi->tei", a["x"], a["w_in"]) + a.get("bias_in", 0)
        rows = jnp.einsum("tei,eih->teh", self.activation(a, sums), a["w_out"]) + a.get("bias_out", 0)
        shares = jnp.where(IDS[..., None] == np.arange(E), a["weights"][..., None], 0).sum(axis=1)
        return (rows * shares[..., None]).sum(axis=1)


def _halves(_, sums):
    return jax.nn.silu(sums[..., :WIDTH]) * sums[..., WIDTH:]


def _clamped(_, sums):
    gate, up = jnp.minimum(sums[..., 0::2], 2.0), jnp.clip(sums[..., 1::2], -2.0, 2.0)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def _with_operands(a):
    def activation(sums, by_expert, by_column, column):
        return jnp.tanh(sums * by_expert) * by_column * a["scalar"] + column / 64

    return {"activation": pg.Epilogue(activation, pg.per_expert(a["by_expert"]), a["by_column"], pg.COLUMN)}


def _as_checkpoints_store_it(a):
    pair = tuple(jnp.split(a["w_in"].mT, 2, axis=1))
    return {"w_in": pair, "w_out": a["w_out"].mT, "transpose_rhs": True}


FORMS = {
    "halves": Form(lambda a: {}, _halves),
    "pair": Form(_as_checkpoints_store_it, _halves, {"bias_in": (E, 2 * WIDTH)}),
    "gpt_oss": Form(
        lambda a: {"activation": pg.swiglu("interleaved", alpha=1.702, limit=2.0, up_shift=1.0)},
        _clamped,
        {"bias_in": (E, 2 * WIDTH), "bias_out": (E, H)},
    ),
    "operands": Form(
        _with_operands,
        lambda a, sums: jnp.tanh(sums * a["by_expert"][:, None]) * a["by_column"] * a["scalar"] + np.arange(WIDTH) / 64,
        {"by_expert": (E,), "by_column": (WIDTH,), "scalar": ()},
        gated=False,
    ),
    "unfused": Form(
        lambda a: {"activation": lambda sums: jnp.sin(sums) * a["by_column"]},
        lambda a, sums: jnp.sin(sums) * a["by_column"],
        {"by_column": (WIDTH,)},
        gated=False,
    ),
    "linear": Form(lambda a: {"activation": None}, lambda a, sums: sums, gated=False),
}


def gradients(block, arrays, how="reverse"):
    def loss(a):
        result = block(a).astype(jnp.float32)
        return jnp.sum(result * jnp.cos(jnp.arange(result.size).reshape(result.shape)) + result**2 / 8)

    def batched(a):
        return jax.vmap(lambda x: loss(a | {"x": x}))(jnp.stack([a["x"], -a["x"]])).sum()

    def curvature(a):
        return jax.jvp(jax.grad(loss), (a,), (a,))[1], jax.grad(lambda a: jax.jvp(loss, (a,), (a,))[1])(a)

    ways = {
        "reverse": jax.value_and_grad(loss),
        "forward": lambda a: jax.jvp(block, (a,), (jax.tree.map(jnp.cos, a),)),
        "vmap": jax.grad(batched),
        "second": curvature,
    }
    return jax.jit(ways[how])(arrays)
