"""Times a decode step by wall time: 24 layers of Qwen3-30B-A3B's shape, without attention. It needs 32 GB.

python -m benchmarks.decode_step [TOKENS ...]
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_gemm as pg
from benchmarks import block_peers, peers, wall_time
from benchmarks.blocks import Block, make_inputs
from benchmarks.results import Result, report
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._measure import OURS

LAYERS = 24
_ERROR_LIMIT = 0.1  # Each layer rounds to bfloat16, and the contestants round differently.


class Layer(NamedTuple):
    """Weights are `[N, K]`. The queries stand in for the attention's result."""

    qkv: Any
    out: Any
    w_in: Any
    w_out: Any


def make_layers(block: Block, count: int) -> list[Layer]:
    hidden, width, experts = block.hidden, block.width, block.experts
    shapes = (5 * hidden // 2, hidden), (hidden, 2 * hidden), (experts, 2 * width, hidden), (experts, hidden, width)
    return [
        Layer(*(_cases.normal(4 * index + seed, shape, shape[-1] ** -0.5) for seed, shape in enumerate(shapes)))
        for index in range(1, count + 1)
    ]


def _gathering_moe(x: jax.Array, w_in: jax.Array, w_out: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    """Sums of products, into which XLA can fuse the gathers. The others are checked against this step."""
    gate, up = jnp.split(jnp.sum(w_in[ids] * x.astype(jnp.float32)[:, None, None], axis=3), 2, axis=2)
    hidden = weights[..., None] * jax.nn.silu(gate) * up
    return jnp.sum(w_out[ids] * hidden[:, :, None], axis=3).sum(axis=1).astype(x.dtype)


def _with_jax(matmul: Callable[..., Any], moe: Callable[..., Any], x: jax.Array, *rest: Any) -> Callable[[], Any]:
    """Each call takes the last one's result and donates it, as in a server, so that no address changes."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(x: jax.Array, layers: Sequence[Layer], ids: jax.Array, weights: jax.Array) -> jax.Array:
        for layer in layers:
            x += matmul(matmul(x, layer.qkv)[:, : layer.out.shape[1]], layer.out)
            wide = (x + moe(x, layer.w_in, layer.w_out, ids, weights)).astype(jnp.float32)
            x = (wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=1, keepdims=True))).astype(x.dtype)
        return x

    state = x.copy()

    def call() -> jax.Array:
        nonlocal state
        state = step(state, *rest)
        return state

    return call


def _with_vllm(x: jax.Array, layers: Sequence[Layer], ids: jax.Array, weights: jax.Array) -> Callable[[], Any]:
    """cuBLAS and vLLM's MoE kernel, in one CUDA graph."""
    import torch

    moe, (first, tensors, shares) = block_peers.vllm_block(ids), jax.tree.map(peers.tensor, (x, layers, weights))
    add_and_norm = torch.compile(lambda x, y: torch.nn.functional.rms_norm(x + y, x.shape[1:]), dynamic=False)

    def step(x: Any) -> Any:
        for layer in tensors:
            x = x.addmm(x.mm(layer.qkv.T)[:, : layer.out.shape[1]], layer.out.T)
            x = add_and_norm(x, moe(x, layer.w_in, layer.w_out, shares))
        return x

    step(first)  # Nothing may compile during the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step(first)

    def call() -> Any:
        graph.replay()
        return result

    return call


def _copied(result: Any) -> jax.Array:
    """The next call overwrites the result itself."""
    return jnp.array(result.tolist(), jnp.float32)


def measure(block: Block, layers: Sequence[Layer]) -> list[Result]:
    inputs, ids = make_inputs(block)
    arguments = inputs.x, layers, ids, inputs.weights
    matmul, moe = functools.partial(pg.matmul, transpose_rhs=True), functools.partial(pg.moe, transpose_rhs=True)
    calls = {
        OURS: _with_jax(matmul, moe, *arguments),
        "plain JAX": _with_jax(lambda x, w: x @ w.T, _gathering_moe, *arguments),
    }
    if graph := peers.attempt("vLLM", lambda: _with_vllm(*arguments)):
        calls["vLLM"] = graph
    firsts = {name: _copied(wall_time.waited(call())) for name, call in calls.items()}
    errors = {name: _cases.error(first, firsts["plain JAX"]) for name, first in firsts.items()}
    return [
        Result.checked(f"{way} step", block.shape, wall_time.microseconds(calls, queued), errors, _ERROR_LIMIT)
        for way, queued in (("queued", wall_time.QUEUED), ("waited", 1))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", nargs="*", type=int, default=[1, 16], help="default: 1 and 16")
    arguments = parser.parse_args()
    if not _timing.on_gpu():
        parser.error("this needs a GPU")
    blocks = [Block(128, 8, tokens, 2048, 768) for tokens in arguments.tokens]
    layers = make_layers(blocks[0], LAYERS)
    results = [result for block in blocks for result in measure(block, layers)]
    print(report(results), peers.title(wall_time.METHOD), sep="\n")
    return 0 if all(result.is_right for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
