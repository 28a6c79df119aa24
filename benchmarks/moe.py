"""Times `pg.moe` beside PyTorch on the GPU at hand, and reads its temporary memory.

python -m benchmarks.moe [models] [others] [few] [training]
"""

import argparse
import dataclasses
import functools
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves memory for PyTorch.

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_gemm as pg
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._measure import OURS, Contestant


@dataclasses.dataclass(frozen=True)
class Block:
    experts: int
    top_k: int
    tokens: int
    hidden: int
    width: int
    par: float = 1.0  # On an H200: PyTorch's time over that of the fastest library we know of.
    w_format: str | None = None
    x_format: str | None = None
    backward: bool = False

    def __str__(self) -> str:
        sizes = ", ".join(map(str, dataclasses.astuple(self)[:5]))
        return " ".join(filter(None, (sizes, self.x_format, self.w_format)))


_FP8: dict[str, Any] = {"w_format": "fp8_128x128", "x_format": "fp8_1x128"}
MODELS = (Block(128, 8, 4096, 2048, 768), Block(128, 8, 32, 2048, 768, par=1.44), Block(8, 2, 4096, 4096, 14336))
OTHERS = (
    Block(128, 8, 40960, 2048, 768),
    Block(64, 6, 300, 2048, 1408),
    Block(512, 10, 2000, 2048, 512),
    Block(32, 4, 16, 2880, 2880, w_format="mxfp4"),
    Block(128, 8, 4096, 2048, 768, **_FP8),
)
FEW = (
    *(Block(128, 8, tokens, 2048, 768) for tokens in (1, 4)),
    Block(512, 10, 1, 2048, 512),
    Block(8, 2, 1, 4096, 14336),
    *(Block(128, 8, tokens, 2048, 768, **_FP8) for tokens in (8, 16)),
    Block(64, 8, 1, 7168, 2048, **_FP8),
    Block(32, 4, 1, 2880, 2880, w_format="mxfp4"),
    Block(128, 8, 1, 2048, 768, w_format="int4_1x128"),
)
TRAINING = tuple(dataclasses.replace(block, backward=True) for block in MODELS if block.tokens > 1000)

# Rounding the hidden rows to FP8 magnifies the last bit of the first product.
_ERROR_LIMITS = {None: _cases.ERROR_LIMIT, "fp8_1x128": 0.03}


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
    return pg.moe(*inputs[:3], ids, inputs.weights, quantize=block.x_format, transpose_rhs=True)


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


def _step(function: Callable[..., jax.Array], block: Block, inputs: Inputs, ids: jax.Array) -> list[jax.Array]:
    """The result, or with `backward` the gradients of all inputs for a cotangent of `x`, and then the result."""
    if not block.backward:
        return [function(block, inputs, ids)]
    result, pull_back = jax.vjp(lambda inputs: function(block, inputs, ids), inputs)
    return [*pull_back(inputs.x.astype(result.dtype))[0], result]


def with_torch(block: Block, inputs: Inputs, ids: jax.Array) -> Contestant | None:
    """Two `torch._grouped_mm` in bfloat16 after a sort, with the steps around them under `torch.compile`."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    leaves = [torch.from_dlpack(_cases.plain(each).block_until_ready()) for each in inputs]
    x, w_in, w_out, weights = (leaf.requires_grad_(block.backward) for leaf in leaves)
    slots = torch.from_dlpack(ids).flatten()
    experts = torch.arange(block.experts, device=slots.device, dtype=slots.dtype)
    compiled = functools.partial(torch.compile, dynamic=False)
    torch._dynamo.config.recompile_limit = 64

    @compiled
    def gather(x: Any, order: Any) -> Any:
        counting = torch.arange(len(order), device=order.device)
        return x[order // block.top_k], torch.empty_like(order).scatter_(0, order, counting)

    @compiled
    def swiglu(sums: Any) -> Any:
        gate, up = sums.chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    @compiled
    def weighted_sum(rows: Any, places: Any, weights: Any) -> Any:
        return (rows[places.view_as(weights)] * weights[..., None]).sum(1).to(rows.dtype)

    def call() -> Any:
        keys, order = slots.sort()
        ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
        rows, places = gather(x, order)
        hidden = swiglu(torch._grouped_mm(rows, w_in.mT, offs=ends))
        result = weighted_sum(torch._grouped_mm(hidden, w_out.mT, offs=ends), places, weights)
        checked = torch.autograd.grad(result, leaves, x.detach())[0] if block.backward else result
        torch.cuda.synchronize()
        return checked

    return Contestant(call, jax.dlpack.from_dlpack)


class Contest(NamedTuple):
    block: Block
    calls: dict[str, Callable[[], Any]]
    error: float
    temporary_bytes: int


def prepare(block: Block) -> Contest:
    """Compiles and checks. Of a backward pass it checks the gradient of `x`, which goes through both products."""
    inputs, ids = make_inputs(block)
    compiled = jax.jit(functools.partial(_step, ours, block)).lower(inputs, ids).compile()
    answer = _cases._quickly_compiled(lambda *args: _step(in_float32, block, *args)[0])(inputs, ids)
    calls: dict[str, Callable[[], Any]] = {OURS: lambda: jax.block_until_ready(compiled(inputs, ids))}
    if peer := with_torch(block, inputs, ids):
        if block.x_format is None and (error := _cases.error(peer.to_jax(peer.call()), answer)) > _cases.ERROR_LIMIT:
            raise RuntimeError(f"PyTorch is off by {error:.1e} for {block}")
        calls["torch"] = peer.call
    analysis: Any = compiled.memory_analysis()
    return Contest(block, calls, _cases.error(calls[OURS]()[0], answer), analysis.temp_size_in_bytes)


def _report(name: str, blocks: Sequence[Block]) -> bool:
    rows, ratios, is_right = [], [], True
    for block in blocks:
        print(f"{name}: {block}", file=sys.stderr, flush=True)
        contest = prepare(block)
        times = _timing.microseconds(contest.calls)
        speedup = times.get("torch", np.nan) / times[OURS]
        ratios.append(speedup / block.par)
        row_bytes = 2 * block.tokens * block.top_k * (block.hidden + block.width)
        figures = times[OURS], times.get("torch", np.nan), speedup, ratios[-1], contest.temporary_bytes / row_bytes
        rows.append([str(block), f"{contest.error:.1e}", *(f"{figure:.2f}" for figure in figures)])
        is_right &= contest.error <= _ERROR_LIMITS[block.x_format]
    print(format_table(["E, top_k, T, H, I", "error", "us", "torch", "speedup", "over par", "memory / rows"], rows))
    if not np.isnan(ratios).any():
        print(f"{name}: {statistics.geometric_mean(ratios):.3f} of par")
    return is_right


def main() -> int:
    suites = {"models": MODELS, "others": OTHERS, "few": FEW, "training": TRAINING}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=list(suites), help="default: all")
    arguments = parser.parse_args()
    if not _timing.on_gpu():
        parser.error("this needs a GPU")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; {_timing.method()}")
    verdicts = [_report(name, suites[name]) for name in arguments.suites or suites]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
