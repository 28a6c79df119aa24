"""The shapes that the commands run, with seeded inputs and their float32 answers."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_gemm as pg


@dataclasses.dataclass(frozen=True)
class Case:
    family: str
    m: int
    n: int
    k: int
    experts: int | None = None  # None for a dense product.
    batch: int | None = None  # Of both operands of a dense product.
    x_format: str | None = None
    w_format: str | None = None
    swiglu: bool = False  # With a bias and the SwiGLU epilogue.
    dtype: str = "bfloat16"  # Of operands that have no format.
    w_has_zeros: bool = False
    w_scale_dtype: str | None = None  # In place of the type that `quantize` gives.

    @property
    def shape(self) -> str:
        sizes = {"E": self.experts, "B": self.batch, "M": self.m, "N": self.n, "K": self.k}
        return " ".join(f"{name}={size}" for name, size in sizes.items() if size is not None)

    def __str__(self) -> str:
        return f"{self.family} {self.shape}"

    @property
    def flops(self) -> int:
        return 2 * (self.batch or 1) * self.m * self.n * self.k


class Inputs(NamedTuple):
    x: Any
    w: Any  # [N, K], led by the experts or the batch if there are any.
    sizes: jax.Array | None
    bias: jax.Array | None


def blockwise(m: int, n: int, k: int, experts: int | None = None) -> Case:
    return Case("grouped FP8" if experts else "FP8", m, n, k, experts, x_format="fp8_1x128", w_format="fp8_128x128")


def weights_in(format: str, m: int, n: int, k: int, experts: int | None = None) -> Case:
    return Case(f"{format} weights", m, n, k, experts, w_format=format)


MODEL_CASES = (
    Case("dense", 4096, 4096, 4096),
    Case("dense", 8192, 8192, 8192),
    Case("dense", 2048, 28672, 8192),
    Case("dense", 512, 7168, 7168),
    Case("skinny", 1, 256, 7168),
    Case("skinny", 16, 2112, 7168),
    Case("skinny", 8, 4096, 4096),
    Case("skinny", 1, 14336, 4096),
    Case("skinny", 32, 4096, 14336),
    Case("skinny", 16, 512, 128, batch=128),
    Case("grouped", 8192, 14336, 4096, experts=8),
    Case("grouped", 32768, 1536, 2048, experts=128),
    Case("grouped", 32768, 2048, 768, experts=128),
    Case("grouped", 16384, 4096, 7168, experts=32),
    Case("grouped decode", 256, 1536, 2048, experts=128),
    Case("grouped decode", 512, 4096, 7168, experts=32),
    blockwise(4096, 7168, 16384),
    blockwise(4096, 4096, 7168),
    blockwise(4096, 24576, 1536),
    blockwise(64, 7168, 16384),
    blockwise(16384, 4096, 7168, experts=32),
    blockwise(16384, 7168, 2048, experts=32),
    blockwise(512, 4096, 7168, experts=32),
    weights_in("mxfp4", 256, 5760, 2880, experts=128),
    weights_in("mxfp4", 16384, 5760, 2880, experts=32),
)

# What a CPU finishes in seconds.
SMALL_CASES = (
    Case("dense", 512, 512, 512),
    Case("skinny", 4, 512, 512, batch=2),
    Case("grouped", 1024, 384, 512, experts=16),
    Case("grouped decode", 32, 384, 512, experts=16),
    blockwise(256, 384, 512),
    weights_in("mxfp4", 32, 384, 512, experts=16),
)


# Tuning what runs once would take longer than the benchmark.
_quickly_compiled = functools.partial(
    jax.jit, compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
)


@functools.partial(jax.jit, static_argnums=1)
def normal(seed: int, shape: tuple[int, ...], scale: float) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def uneven_sizes(case: Case) -> jax.Array | None:
    """Rows are dealt at random to experts of uneven popularity, so groups are unequal and unaligned."""
    if case.experts is None:
        return None
    rng = np.random.default_rng(0)
    popularity = np.exp(0.5 * rng.standard_normal(case.experts))
    return jnp.asarray(rng.multinomial(case.m, popularity / popularity.sum()), jnp.int32)


def make_inputs(case: Case) -> Inputs:
    batch = () if case.batch is None else (case.batch,)
    lead, sizes = (() if case.experts is None else (case.experts,)), uneven_sizes(case)
    bias = normal(2, (*lead, case.n), 1.0) if case.swiglu else None
    x, w = normal(0, (*batch, case.m, case.k), 1.0), normal(1, (*batch, *lead, case.n, case.k), case.k**-0.5)
    x, w = (
        pg.quantize(array, format) if format else array.astype(case.dtype)
        for array, format in ((x, case.x_format), (w, case.w_format))
    )
    if case.w_scale_dtype:
        w = dataclasses.replace(w, scales=w.scales.astype(case.w_scale_dtype))
    if case.w_has_zeros:
        w = dataclasses.replace(w, zeros=jax.random.randint(jax.random.key(3), w.scales.shape, 6, 11, jnp.uint8))
    return Inputs(x, w, sizes, bias)


def plain(operand: Any, dtype: Any = jnp.bfloat16) -> jax.Array:
    return pg.dequantize(operand, dtype) if isinstance(operand, pg.QArray) else operand


def ours(inputs: Inputs, **options: Any) -> jax.Array:
    x, w, sizes, bias = inputs
    options = {"transpose_rhs": True, "bias": bias, "epilogue": None if bias is None else pg.swiglu(), **options}
    return pg.matmul(x, w, **options) if sizes is None else pg.grouped_matmul(x, w, sizes, **options)


def _finish(product: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return product
    gate, up = jnp.split(product + bias, 2, axis=-1)
    return jax.nn.silu(gate) * up


def for_xla(inputs: Inputs) -> Inputs:
    """`lax.ragged_dot` wants bfloat16 `[E, K, N]`, and is not charged for the copies."""
    return inputs if inputs.sizes is None else inputs._replace(x=plain(inputs.x), w=plain(inputs.w).mT)


def with_xla(inputs: Inputs) -> jax.Array:
    x, w, sizes, bias = inputs
    if sizes is None:
        return _finish(plain(x) @ plain(w).mT, bias)
    row_bias = None if bias is None else jnp.repeat(bias, sizes, axis=0, total_repeat_length=len(x))
    return _finish(lax.ragged_dot(x, w, sizes), row_bias)


def float32_answer(inputs: Inputs) -> jax.Array:
    if inputs.sizes is None:
        return _quickly_compiled(_exact)(inputs.x, inputs.w, inputs.bias)
    return _quickly_compiled(_exact_by_expert, static_argnums=1)(inputs, int(np.max(inputs.sizes)))


def _exact(x: Any, w: Any, bias: jax.Array | None) -> jax.Array:
    x, w = plain(x, jnp.float32), plain(w, jnp.float32)
    precision = None if x.dtype == w.dtype == jnp.bfloat16 else "highest"
    return _finish(jnp.matmul(x, w.mT, precision=precision, preferred_element_type=jnp.float32), bias)


def _exact_by_expert(inputs: Inputs, longest: int) -> jax.Array:
    """Each expert writes `longest` rows, and the next one overwrites those past its group."""
    x = jnp.pad(plain(inputs.x, jnp.float32), ((0, longest), (0, 0)))
    assert inputs.sizes is not None

    def write(out: jax.Array, expert: Any) -> tuple[jax.Array, None]:
        start, w, bias = expert
        rows = _exact(lax.dynamic_slice_in_dim(x, start, longest), w, bias)
        return lax.dynamic_update_slice_in_dim(out, rows, start, 0), None

    out = jnp.zeros((len(x), inputs.w.shape[1] // (1 if inputs.bias is None else 2)), jnp.float32)
    return lax.scan(write, out, (jnp.cumsum(inputs.sizes) - inputs.sizes, inputs.w, inputs.bias))[0][:-longest]


@_quickly_compiled
def _worst_row(result: jax.Array, answer: jax.Array) -> jax.Array:
    errors = jnp.linalg.norm(result.astype(jnp.float32) - answer, axis=-1) / jnp.linalg.norm(answer, axis=-1)
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def error(result: jax.Array, answer: jax.Array) -> float:
    """The relative error of the worst row, so that one wrong row cannot hide among thousands."""
    return float(_worst_row(result, answer))


# Rounding to bfloat16 gives about 0.002.
ERROR_LIMIT = 0.01
