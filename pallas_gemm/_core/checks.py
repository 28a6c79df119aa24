"""Checks of single arguments. Each error names the argument, what came and what was expected."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._formats import FNUZ, qarray

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn, jnp.float8_e5m2)))
_FLOAT_NAMES = "bfloat16, float16, float32, float8_e4m3fn or float8_e5m2"


@functools.cache
def _is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))


def would_wrap(value: np.ndarray) -> bool:
    """Whether it holds integers that JAX's narrower type for them cannot."""
    kept = jax.dtypes.canonicalize_dtype(value.dtype)
    return value.dtype.kind in "iu" and kept != value.dtype and bool((value.astype(kept) != value).any())


def array(name: str, value: Any) -> Any:
    """A JAX or NumPy array of real numbers, in a type that JAX will keep. Integers too wide for it become floats."""
    if isinstance(value, bool | int | float | np.generic):
        value = np.asarray(value, float if isinstance(value, int) and value.bit_length() > 63 else None)
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name}: got {type(value).__name__}, expected an array")
    if not _is_real(value.dtype):
        raise TypeError(f"{name}: got dtype {value.dtype}, expected real numbers")
    if isinstance(value, np.ndarray):
        return value.astype(np.float32 if would_wrap(value) else jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    return value


def matrix_operand(name: str, value: Any) -> Any:
    if isinstance(value, qarray.QArray):
        qarray.check(name, value)
    elif (value := array(name, value)).dtype not in (*FLOATS, FNUZ):
        raise TypeError(f"{name}: got dtype {value.dtype}, expected {_FLOAT_NAMES}, or {FNUZ}, or a QArray")
    if any(type(size) is not int and jax.export.is_symbolic_dim(size) for size in value.shape):
        raise TypeError(f"{name}: got the symbolic shape {value.shape}, expected static sizes, which tiles follow")
    return value


def one_or_pair(name: str, value: Any, gated: bool, convert: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        return (convert(name, value),)
    if not gated or len(value) != 2:
        raise ValueError(
            f"{name}: got a {type(value).__name__} of {len(value)},"
            " expected an array, or a (gate, up) pair together with a gated epilogue"
        )
    gate, up = (convert(name, part) for part in value)
    if _described(gate) != _described(up):
        raise ValueError(
            f"{name}: got gate {_described(gate)} and up {_described(up)}, expected the same shape and dtype"
        )
    return gate, up


def _described(value: Any) -> str:
    if not isinstance(value, qarray.QArray):
        return f"{value.dtype}{list(value.shape)}"
    return f"{value.format}{list(value.shape)}{'' if value.zeros is None else ' with zeros'}"


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"{name}: got {value!r}, expected True or False")
    return bool(value)


def recipe(value: Any, **operands: Any) -> str:
    if not isinstance(value, str) or value != "fp8":
        raise ValueError(f"recipe: got {value!r}, expected None or 'fp8'")
    for name, operand in operands.items():
        if isinstance(operand, qarray.QArray):
            raise TypeError(f"{name}: got a QArray, expected a plain array, which recipe='fp8' quantizes itself")
    return value


def common_dtype(*dtypes: np.dtype) -> np.dtype:
    """The type that holds all of `dtypes`; float8 and the bytes of a `QArray` have no vote."""
    voters = {dtype for dtype in dtypes if dtype.itemsize > 1} or {np.dtype(jnp.bfloat16)}
    return np.dtype(voters.pop() if len(voters) == 1 else jnp.float32)


def one_of_dtypes(name: str, requested: Any, allowed: Sequence[np.dtype], expected: str) -> np.dtype:
    try:
        dtype = jax.dtypes.canonicalize_dtype(requested)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in allowed:
        raise TypeError(f"{name}: got {requested!r}, expected {expected}")
    return dtype


def out_dtype(requested: Any, x_dtype: np.dtype, w_dtype: np.dtype) -> np.dtype:
    if requested is None:
        return common_dtype(x_dtype, w_dtype)
    return one_of_dtypes("out_dtype", requested, FLOATS, _FLOAT_NAMES)


def plane_splits(splits: Any, n: int) -> tuple[int, ...]:
    try:
        bounds = tuple(map(operator.index, splits))
    except TypeError:
        raise TypeError(f"plane_splits: got {splits!r}, expected a sequence of static integers") from None
    if list(bounds) != sorted(bounds) or any(not 0 <= bound <= n for bound in bounds):
        raise ValueError(f"plane_splits: got {bounds}, expected columns from 0 to N = {n} that never fall")
    return bounds


def require_shape(name: str, value: Any, allowed: Sequence[tuple[int, ...]], meaning: str) -> None:
    if value.shape not in allowed:
        shapes = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name}: got shape {value.shape}, expected {shapes}, {meaning}")
