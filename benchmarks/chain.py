"""Times a chain of 32 dependent layers in one `jit`, by wall time, beside XLA, on the GPU at hand.

python -m benchmarks.chain
"""

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

import pallas_gemm as pg
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing

LAYERS = 32
SHAPES = ((8, 4096), (1, 2048), (16, 7168))  # Rows, and the width of each square layer.
_ROUNDS = 21
_TOKENS = 20  # A decoder queues one call after another, and waits only for the last.
_ERROR_LIMIT = 0.03  # Each layer rounds to bfloat16, and the chains round differently.

type Layer = Callable[[jax.Array, jax.Array], jax.Array]


def chain(layer: Layer, x: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(layer, weights, x)


def layers(x: Any, w: Any) -> dict[str, Layer]:
    default = functools.partial(pg.matmul, transpose_rhs=True)
    config = pg.explain(functools.partial(default, backend="skinny"), x, w)[0].config
    assert isinstance(config, pg.configs.SkinnyConfig)
    return {
        "XLA": lambda x, w: x @ w.mT,
        "off": functools.partial(default, config=dataclasses.replace(config, dependent_launch="off")),
        "on": default,
    }


def microseconds(calls: dict[str, Callable[[], jax.Array]], queued: int) -> dict[str, float]:
    """The median wall time of a call, when `queued` of them are made before waiting."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(queued - 1):
                call()
            call().block_until_ready()
            times[name].append((time.perf_counter() - start) * 1e6 / queued)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> int:
    if not _timing.on_gpu():
        sys.exit("this needs a GPU")
    rows = []
    for m, width in SHAPES:
        x = _cases.normal(0, (m, width), 1.0)
        weights = [_cases.normal(seed + 1, (width, width), width**-0.5) for seed in range(LAYERS)]
        calls: dict[str, Callable[[], jax.Array]] = {
            name: functools.partial(jax.jit(functools.partial(chain, layer)), x, weights)
            for name, layer in layers(x, weights[0]).items()
        }
        answer = calls["XLA"]().astype("float32")
        for name, call in calls.items():
            if (error := _cases.error(call(), answer)) > _ERROR_LIMIT:
                sys.exit(f"wrong result: M={m} N=K={width} with dependent launch {name} is off by {error:.1e}")
        for queued in (_TOKENS, 1):
            times = microseconds(calls, queued)
            figures = [*(f"{value:.1f}" for value in times.values()), f"{times['XLA'] / times['on']:.3f}"]
            rows.append([f"M={m} N=K={width}", str(queued), *figures])
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; wall time of {LAYERS} layers, median of {_ROUNDS}")
    print(format_table(["shape", "calls queued", "XLA us", "dependent launch off", "on", "XLA over on"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
