"""MoE blocks to time, with seeded inputs and their float32 answers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_gemm as pg
from pallas_gemm.cli import _cases


@dataclasses.dataclass(frozen=True)
class Block:
    experts: int
    top_k: int
    tokens: int
    hidden: int
    width: int
    w_format: str | None = None
    x_format: str | None = None
    backward: bool = False
    recipe: str | None = None

    @property
    def family(self) -> str:
        if self.backward:
            return "FP8 MoE training" if self.recipe else "MoE training"
        return "FP8 MoE" if self.x_format else f"MoE, {self.w_format} weights" if self.w_format else "MoE"

    @property
    def shape(self) -> str:
        return f"E={self.experts} top_k={self.top_k} T={self.tokens} H={self.hidden} I={self.width}"

    def __str__(self) -> str:
        return f"{self.family} {self.shape}"


class Inputs(NamedTuple):
    x: jax.Array
    w_in: Any
    w_out: Any
    weights: jax.Array


def make_inputs(block: Block) -> tuple[Inputs, jax.Array]:
    """Each token draws its experts without replacement, by a popularity of `exp(0.5 * normal)`."""
    rng = np.random.default_rng(0)
    scores = 0.5 * rng.standard_normal(block.experts) + rng.gumbel(size=(block.tokens, block.experts))
    ids = jnp.asarray(np.argsort(-scores)[:, : block.top_k], jnp.int32)
    weights = jnp.asarray(rng.dirichlet(np.full(block.top_k, 4.0), block.tokens), jnp.float32)
    w_in = _cases.normal(1, (block.experts, 2 * block.width, block.hidden), block.hidden**-0.5)
    w_out = _cases.normal(2, (block.experts, block.hidden, block.width), block.width**-0.5)
    stored = (pg.quantize(w, block.w_format) if block.w_format else w for w in (w_in, w_out))
    return Inputs(_cases.normal(0, (block.tokens, block.hidden), 1.0), next(stored), next(stored), weights), ids


def ours(block: Block, inputs: Inputs, ids: jax.Array) -> jax.Array:
    return pg.moe(*inputs[:3], ids, inputs.weights, quantize=block.x_format, recipe=block.recipe, transpose_rhs=True)


def in_float32(block: Block, inputs: Inputs, ids: jax.Array) -> jax.Array:
    """Gives every token to every expert, with a weight of zero for most."""

    def times(rows: jax.Array, w: Any) -> jax.Array:
        if block.x_format:
            rows = pg.dequantize(pg.quantize(rows.astype(jnp.bfloat16), block.x_format))
        return jnp.matmul(rows, _cases.plain(w, jnp.float32).T, precision="highest")

    @jax.checkpoint
    def add(total: jax.Array, expert: Any) -> tuple[jax.Array, None]:
        index, w_in, w_out = expert
        gate, up = jnp.split(times(x, w_in), 2, axis=1)
        weight = jnp.where(ids == index, inputs.weights, 0).sum(axis=1, keepdims=True)
        return total + weight * times(jax.nn.silu(gate) * up, w_out), None

    x = inputs.x.astype(jnp.float32)
    return lax.scan(add, jnp.zeros_like(x), (jnp.arange(block.experts), inputs.w_in, inputs.w_out))[0]
