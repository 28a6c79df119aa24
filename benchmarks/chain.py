"""Times a chain of 32 dependent layers in one `jit`, by wall time, beside XLA, on the GPU at hand.

python -m benchmarks.chain
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

import pallas_gemm as pg
from benchmarks import wall_time
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing

LAYERS = 32
SHAPES = ((8, 4096), (1, 2048), (16, 7168))  # Rows, and the width of each square layer.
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
        for queued in (wall_time.QUEUED, 1):
            times = wall_time.microseconds(calls, queued)
            figures = [*(f"{value:.1f}" for value in times.values()), f"{times['XLA'] / times['on']:.3f}"]
            rows.append([f"M={m} N=K={width}", str(queued), *figures])
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; {LAYERS} layers; {wall_time.METHOD}")
    print(format_table(["shape", "calls queued", "XLA us", "dependent launch off", "on", "XLA over on"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
