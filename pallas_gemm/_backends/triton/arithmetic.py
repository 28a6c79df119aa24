"""Operations on tiles that Pallas's Triton lowering lacks, each beside its twin for the interpreter."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.triton.launch import audit, native
from pallas_gemm._core import Device, Scalar
from pallas_gemm._formats import Format, codec
from pallas_gemm._formats.qarray import QArray

_LIBRARY_TWINS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "round": lax.round,
    "rint": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
}


def multiply_add(left: jax.Array, right: jax.Array, total: jax.Array | None = None, *, tf32: bool = False) -> jax.Array:
    if audit() is None:
        return native().dot(left, right, total, tf32=tf32)
    product = jnp.matmul(left.astype(jnp.float32), right.astype(jnp.float32), precision="highest")
    return product if total is None else total + product


class Stored(NamedTuple):
    """A tile `[rows, K]` as it is stored: plain, or the bytes of an MX format with the bytes of its scales."""

    values: jax.Array
    scales: jax.Array | None = None
    format: Format | None = None


def multiply_add_scaled(left: Stored, right: Stored, total: jax.Array) -> jax.Array:
    """`total + left @ right.T`. Only the Triton package has this operation."""
    if audit() is None:
        encodings = tuple(each.format.encoding.name if each.format else "bf16" for each in (left, right))
        return native().dot_scaled((left.values, left.scales), (right.values.T, right.scales), encodings, total)

    def decoded(values: jax.Array, scales: jax.Array | None, format: Format | None) -> jax.Array:
        if format is None or scales is None:
            return values
        return codec.decode(QArray(values.view(format.values_dtype), scales, format.name), total.dtype)

    return multiply_add(decoded(*left), decoded(*right).T, total)


def scale_add(sums: jax.Array, factors: jax.Array, total: jax.Array) -> jax.Array:
    if audit() is None:
        return native().fma(sums, jnp.broadcast_to(factors, sums.shape), total)
    return sums * factors + total


def scale_add_at_once(sums: jax.Array, factors: jax.Array, total: jax.Array, warps: int, device: Device) -> jax.Array:
    """In PTX. Left to itself, ptxas starts the step's next product first, and spills to hold the sums of both."""
    if device.simulated:
        return scale_add(sums, factors, total)
    own = max(sums.size // (warps * device.warp_threads), 1)
    text = "".join(f"fma.rn.f32 ${i}, ${own + i}, ${2 * own + i}, ${3 * own + i}; " for i in range(own))
    text += "pmevent 0;"  # It only counts for a profiler, but ptxas moves nothing across it.
    registers, terms = ["=f"] * own + ["f"] * (3 * own), (sums, jnp.broadcast_to(factors, sums.shape), total)
    return native().inline_ptx(text, ",".join(registers), own, *terms, result=total, may_move=False)


def awaited(sums: jax.Array, device: Device) -> jax.Array:
    """Reads the sums in no instruction at all, so that Triton waits for their product and does not cut it in two."""
    return sums if device.simulated else native().inline_ptx("", "=f,0", 1, sums, result=sums)


def uniform(condition: Scalar, device: Device) -> Scalar:
    """Shows Hopper's assembler that a warp's threads agree. Under any other condition it may wait for each wgmma."""
    if device.arch != "sm_90" or device.simulated:
        return condition
    word = jnp.int32(condition)
    return native().inline_ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", 1, word, result=word) != 0


def library_function(name: str, values: jax.Array) -> jax.Array:
    return native().library_function(name, values) if audit() is None else _LIBRARY_TWINS[name](values)


def scan[T](combine: Callable[[T, T], T], values: T) -> T:
    return native().scan(combine, values) if audit() is None else lax.associative_scan(combine, values)


def previous(values: jax.Array, first: Scalar) -> jax.Array:
    """Triton cannot shift a tensor. But among values that never fall, the one before is the second largest so far."""

    def two_largest(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
        second = jnp.maximum(jnp.minimum(left[0], right[0]), jnp.maximum(left[1], right[1]))
        return [jnp.maximum(left[0], right[0]), second]

    return scan(two_largest, [values, jnp.full_like(values, first)])[1]
