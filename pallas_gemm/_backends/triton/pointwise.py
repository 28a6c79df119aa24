"""Evaluates an epilogue's program on tiles, with XLA's results where Triton's own would differ.

Every float is held as float32, and rounded after each step whose type is narrower.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.triton.arithmetic import library_function
from pallas_gemm._epilogue.program import Constant, Program, Step


def _keeping_nan(operation: Any) -> Callable[..., jax.Array]:
    return lambda left, right: jnp.where((left != left) | (right != right), left + right, operation(left, right))


def _divide(operation: Any, by_zero: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    return lambda left, right: jnp.where(right == 0, by_zero(left), operation(left, jnp.where(right == 0, 1, right)))


def _shift(operation: Any) -> Callable[..., jax.Array]:
    return lambda value, bits: jnp.where(bits.astype(jnp.uint32) < 32, operation(value, bits & 31), 0)


def _shift_keeping_sign(value: jax.Array, bits: jax.Array) -> jax.Array:
    return lax.shift_right_arithmetic(value, jnp.minimum(bits.astype(jnp.uint32), 31).astype(bits.dtype))


_FLOAT: dict[str, Callable[..., jax.Array]] = {
    **{name: functools.partial(library_function, name) for name in ("erf", "erfc", "round")},
    "round_even": functools.partial(library_function, "rint"),
    "max": _keeping_nan(lax.max),
    "min": _keeping_nan(lax.min),
    "neg": lambda value: value * -1,  # Pallas subtracts from 0, which loses the sign of a zero.
    "sign": lambda value: jnp.where(value > 0, 1, jnp.where(value < 0, -1, value)),
}
_INTEGER: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    "abs": lambda value: jnp.where(value < 0, -value, value),
    "div": _divide(lax.div, lambda left: ~jnp.zeros_like(left)),
    "rem": _divide(lax.rem, lambda left: left),
    "shift_left": _shift(lax.shift_left),
    "shift_right_arithmetic": _shift_keeping_sign,
    "shift_right_logical": _shift(lax.shift_right_logical),
}


def _is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _held(dtype: np.dtype) -> Any:
    return jnp.float32 if _is_float(dtype) else dtype


def _convert(value: jax.Array, dtype: np.dtype) -> jax.Array:
    if not (_is_float(value.dtype) and jnp.issubdtype(dtype, jnp.integer)):
        return value.astype(_held(dtype))
    # Pallas clamps to the largest integer as a float, which rounds up and out of range.
    largest = dtype.type(np.iinfo(dtype).max)
    return jnp.where(value >= float(largest), largest, jnp.where(value != value, 0, value).astype(dtype))


def _apply(step: Step, *values: jax.Array) -> jax.Array:
    if step.name == "convert":
        result = _convert(values[0], step.dtype)
    else:
        table = _FLOAT if _is_float(values[-1].dtype) else _INTEGER
        result = (table.get(step.name) or getattr(lax, step.name))(*values)
    return result.astype(step.dtype).astype(_held(step.dtype))


def evaluate(program: Program, inputs: Sequence[jax.Array]) -> jax.Array:
    """The program's result as float32, from tiles that broadcast against the first."""
    shape = inputs[0].shape

    def constant(constant: Constant) -> jax.Array:
        if constant.dtype == bool:
            return jnp.full(shape, int(constant.value), jnp.int32) != 0
        return jnp.full(shape, constant.value.astype(_held(constant.dtype)))

    tiles = [jnp.broadcast_to(value.astype(_held(value.dtype)), shape) for value in inputs]
    return program.fold(tiles, constant, _apply).astype(jnp.float32)
