"""Operations on tiles that Pallas's Triton lowering lacks, each beside its twin for the interpreter."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.triton.launch import audit
from pallas_gemm._compat import triton_lowering

_LIBRARY_TWINS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "round": lax.round,
    "rint": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
}


def multiply_add(left: jax.Array, right: jax.Array, total: jax.Array, *, tf32: bool) -> jax.Array:
    if audit() is None:
        return triton_lowering.dot(left, right, total, tf32=tf32)
    return total + jnp.matmul(left.astype(jnp.float32), right.astype(jnp.float32), precision="highest")


def scale_add(sums: jax.Array, factors: jax.Array, total: jax.Array) -> jax.Array:
    if audit() is None:
        return triton_lowering.fma(sums, jnp.broadcast_to(factors, sums.shape), total)
    return sums * factors + total


def library_function(name: str, values: jax.Array) -> jax.Array:
    return triton_lowering.library_function(name, values) if audit() is None else _LIBRARY_TWINS[name](values)


def running_max(values: jax.Array) -> jax.Array:
    return triton_lowering.running_max(values) if audit() is None else lax.cummax(values)
