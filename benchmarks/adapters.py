"""Times what `nn.MultiLoRA` adds to its base product at decode, on the GPU at hand. It needs Flax.

python -m benchmarks.adapters
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_gemm import nn
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._measure import with_progress


class Case(NamedTuple):
    tokens: int
    adapters: int
    rank: int
    features: int
    widths: tuple[int, ...]


# Q, K and V of Llama-8B, Qwen2.5-7B and Llama-70B, and Llama-8B's last projection.
CASES = (
    Case(32, 16, 16, 4096, (4096, 1024, 1024)),
    Case(4, 16, 16, 4096, (4096, 1024, 1024)),
    Case(64, 32, 8, 3584, (3584, 512, 512)),
    Case(16, 8, 64, 8192, (8192, 1024, 1024)),
    Case(32, 16, 32, 14336, (4096,)),
)


def _answer(layer: nn.MultiLoRA, x: jax.Array, ids: jax.Array, case: Case) -> np.ndarray:
    assert layer.base_module is not None
    rows, a, b = (np.asarray(each, np.float32) for each in (x, layer.lora_a[...], layer.lora_b[...]))
    added = []
    for row, adapter in zip(rows, np.asarray(ids), strict=True):
        planes, columns = np.split(row @ a[adapter], len(case.widths)), np.cumsum(case.widths[:-1], dtype=int)
        added.append(np.concatenate([*map(np.matmul, planes, np.split(b[adapter], columns, axis=1))]))
    return np.asarray(layer.base_module(x), np.float32) + added


def checked_calls(case: Case) -> dict[str, Callable[[], jax.Array]]:
    """The base alone, and with the adapters."""
    rngs, normal = nnx.Rngs(0), nnx.initializers.normal(case.rank**-0.5)
    base = nn.Linear(case.features, sum(case.widths), use_bias=False, param_dtype=jnp.bfloat16, rngs=rngs)
    sizes = case.features, case.rank, case.widths, case.adapters
    layer = nn.MultiLoRA(*sizes, base_module=base, b_initializer=normal, param_dtype=jnp.bfloat16, rngs=rngs)
    x = _cases.normal(0, (case.tokens, case.features), 1.0)
    ids = jnp.asarray(np.random.default_rng(0).integers(case.adapters, size=case.tokens), jnp.int32)
    run = jax.jit(lambda module, *args: module(*args))
    if (error := _cases.error(run(layer, x, ids), jnp.asarray(_answer(layer, x, ids, case)))) > _cases.ERROR_LIMIT:
        sys.exit(f"the layer is wrong on {case}: a row has a relative error of {error:.1e}")
    return {"base": lambda: run(base, x).block_until_ready(), "all": lambda: run(layer, x, ids).block_until_ready()}


def main() -> None:
    if not _timing.on_gpu():
        sys.exit("this needs a GPU")
    rows = []
    for case in with_progress(CASES):
        times = _timing.microseconds(checked_calls(case))
        rows.append([*map(str, case), f"{times['base']:.1f}", f"{times['all'] - times['base']:.1f}"])
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; microseconds of {_timing.method()}")
    print(format_table([*Case._fields, "base", "added"], rows))


if __name__ == "__main__":
    main()
