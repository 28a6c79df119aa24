"""Times the CUDA-core kernels beside padding K for the tensor cores and beside XLA, on the GPU at hand.

python -m benchmarks.short_k [--k 7 12]
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_gemm as pg
from pallas_gemm._core.device import current_device
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing

KS = (1, 4, 7, 36, 1001)
WRONG = "wrong result"


@dataclasses.dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    experts: int | None = None
    extra: str = ""  # "residual", "gelu", "transposed" or "to float32".
    dtype: str = "bfloat16"
    transpose_rhs: bool = True

    @property
    def name(self) -> str:
        unusual = [self.extra, self.dtype * (self.dtype != "bfloat16"), "w as [K, N]" * (not self.transpose_rhs)]
        return " ".join(filter(None, [f"E={self.experts}" * bool(self.experts), f"M={self.m} N={self.n}", *unusual]))

    @property
    def padding_backend(self) -> str:
        return "skinny" if self.experts is None and self.m <= 32 and self.dtype != "float32" else "hopper"


def cases(k: int) -> list[Case]:
    """Dense and grouped, for prefill and for decode, and a LoRA's expansion added to its base."""
    plain = [Case(m, 4096, k, experts) for m, experts in ((8192, None), (16, None), (8192, 16), (256, 64))]
    return [*plain, Case(8192, 4096, k, 16, "residual"), Case(256, 4096, k, 64, "residual")]


def make_inputs(case: Case) -> tuple[Any, ...]:
    """`x`, `w`, the sizes of uneven groups, and a residual."""
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        """A pool of prime length, repeated: drawing every number would take longer than the benchmark."""
        return np.resize((scale * rng.standard_normal(100_003)).astype(jnp.bfloat16).astype(case.dtype), shape)

    popularity = np.exp(0.5 * rng.standard_normal(case.experts or 1))
    sizes = rng.multinomial(case.m, popularity / popularity.sum()).astype(np.int32)
    matrix = (case.n, case.k) if case.transpose_rhs else (case.k, case.n)
    w = normal(*([case.experts] if case.experts else []), *matrix, scale=case.k**-0.5)
    return normal(case.m, case.k), w, sizes, normal(case.m, case.n) if case.extra == "residual" else None


def product(case: Case, x: Any, w: Any, sizes: Any, base: Any, **options: Any) -> jax.Array:
    options |= {"transpose_rhs": case.transpose_rhs, "transpose_out": case.extra == "transposed"}
    if case.extra == "residual":
        options["epilogue"] = pg.Epilogue(lambda acc, base: 0.5 * acc + base, base)
    elif case.extra == "gelu":
        options["epilogue"] = jax.nn.gelu
    elif case.extra == "to float32":
        options["out_dtype"] = jnp.float32
    return pg.grouped_matmul(x, w, sizes, **options) if case.experts else pg.matmul(x, w, **options)


def error(case: Case, inputs: tuple[Any, ...], result: jax.Array) -> float:
    """Relative, against NumPy in float32, over 64 rows spread through the result."""
    x, w, sizes, base = inputs
    rows = np.linspace(0, case.m - 1, 64).astype(int)
    owners = np.searchsorted(sizes.cumsum(), rows, side="right")
    w = (w if case.transpose_rhs else w.mT).reshape(-1, case.n, case.k)
    widened = functools.lru_cache(maxsize=1)(lambda owner: w[owner].astype(np.float32))
    answer = np.stack([widened(owner) @ x[row].astype(np.float32) for row, owner in zip(rows, owners, strict=True)])
    if case.extra == "residual":
        answer = 0.5 * answer + base[rows].astype(np.float32)
    elif case.extra == "gelu":
        answer = 0.5 * answer * (1 + np.tanh(np.sqrt(2 / np.pi) * (answer + 0.044715 * answer**3)))
    got = (np.asarray(result).T if case.extra == "transposed" else np.asarray(result))[rows].astype(np.float32)
    return float(np.linalg.norm(got - answer) / np.linalg.norm(answer))


class Prepared(NamedTuple):
    case: Case
    calls: dict[str, Callable[[], jax.Array]]
    default_backend: str
    is_right: bool


def prepare(case: Case) -> Prepared:
    inputs = make_inputs(case)
    on_device = jax.device_put(inputs)

    def call_on(backend: str) -> Callable[[], jax.Array]:
        compiled = jax.jit(functools.partial(product, case, backend=backend))
        return lambda: compiled(*on_device).block_until_ready()

    calls = {"ffi": call_on("ffi"), "padded": call_on(case.padding_backend)}
    if case.experts is None:
        calls["xla"] = call_on("xla")
    is_right = all(error(case, inputs, call()) <= _cases.ERROR_LIMIT for call in calls.values())
    [entry] = pg.explain(functools.partial(product, case), *inputs)
    return Prepared(case, calls, entry.backend, is_right)


def timed_row(prepared: Prepared) -> list[str]:
    times = _timing.microseconds(prepared.calls)
    speedup = f"{times['padded'] / times['ffi']:.2f}" if prepared.is_right else WRONG
    cells = [f"{times[name]:.1f}" if name in times else "" for name in ("ffi", "padded", "xla")]
    return [prepared.case.name, str(prepared.case.k), *cells, speedup, prepared.default_backend]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--k", type=int, nargs="+", default=KS, help="the lengths of K to time")
    arguments = parser.parse_args()
    if current_device().arch != "sm_90":
        parser.error("this needs a Hopper GPU")
    rows = [timed_row(prepare(case)) for k in arguments.k for case in cases(k)]
    print(f"{jax.devices()[0].device_kind}; {_timing.method()}")
    print(format_table(["product", "K", "ffi us", "padded us", "XLA us", "over padded", "default"], rows))
    return int(any(WRONG in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
