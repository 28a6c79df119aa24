"""Checks a caller's epilogue, and traces it. A repeated eager call reuses the trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_gemm._compat.jax_tracing import trace_cache
from pallas_gemm._core import checks
from pallas_gemm._epilogue import Epilogue, Index, PerExpert, closure, tracing
from pallas_gemm._epilogue.program import Program
from pallas_gemm._formats.qarray import require_broadcast

type Reading = tuple[core.ClosedJaxpr, Program | str]  # A string says why no kernel can hold the epilogue.


def as_epilogue(name: str, value: object) -> Epilogue | None:
    if value is None or isinstance(value, Epilogue):
        return value
    if not callable(value):
        raise TypeError(f"{name}: got {type(value).__name__}, expected a function or a pg.Epilogue")
    return Epilogue(value)


def with_checked_operands(epilogue: Epilogue | None, shape: Any, experts: int | None) -> Epilogue | None:
    if epilogue is None or not epilogue.operands:
        return epilogue

    def checked(position: int, operand: Any) -> Any:
        name = f"epilogue operand {position}"
        if isinstance(operand, Index):
            return operand
        if not isinstance(operand, PerExpert):
            operand = checks.array(name, operand)
            require_broadcast(name, operand.shape, shape)
            return operand
        if experts is None:
            raise ValueError(f"{name}: got pg.per_expert, expected an array, since matmul has no experts")
        array = checks.array(name, operand.array)
        allowed: list[tuple[int, ...]] = [(experts,), (experts, 1), (experts, shape[-1])]
        checks.require_shape(name, array, allowed, "a scalar or a row for each expert")
        return PerExpert(array)

    operands = [checked(position, operand) for position, operand in enumerate(epilogue.operands)]
    return Epilogue(epilogue.fn, *operands, gated=epilogue.gated)


def read(epilogue: Epilogue, shape: tuple[int, ...], may_reuse: bool) -> Reading:
    """A trace that may be differentiated is never reused, because a snapshot leaves out custom derivatives."""
    if may_reuse and (snapshot := closure.snapshot(epilogue.fn)):
        return _read_once(snapshot, _dtypes(epilogue), shape)
    return _read(epilogue.fn, _dtypes(epilogue), shape)


def retrace(epilogue: Epilogue, like: jax.core.ShapedArray) -> core.ClosedJaxpr:
    """Traces it again, for inputs with the mesh axes of `like`."""
    return _trace(epilogue.fn, _dtypes(epilogue), like)


def _dtypes(epilogue: Epilogue) -> tuple[jax.typing.DTypeLike, ...]:
    operands = (np.int32 if isinstance(each, Index) else jax.tree.leaves(each)[0].dtype for each in epilogue.operands)
    return (*[np.float32] * (2 if epilogue.gated else 1), *operands)


@trace_cache(max_size=1024)
def _read_once(snapshot: closure.Snapshot, dtypes: tuple[jax.typing.DTypeLike, ...], shape: tuple[int, ...]) -> Reading:
    return _read(snapshot.fn, dtypes, shape)


def _read(fn: Callable[..., Any], dtypes: tuple[jax.typing.DTypeLike, ...], shape: tuple[int, ...]) -> Reading:
    traced = _trace(fn, dtypes, jax.core.ShapedArray(shape, jnp.float32))
    tracing.check_elementwise(traced.jaxpr, shape)
    _refuse_wrapped_integers(fn, traced)
    return traced, tracing.to_program(traced.jaxpr, traced.consts)


def _trace(
    fn: Callable[..., Any], dtypes: tuple[jax.typing.DTypeLike, ...], like: jax.core.ShapedArray
) -> core.ClosedJaxpr:
    # A new lambda, or JAX would reuse an earlier trace of a function whose closure has since changed.
    trace = jax.make_jaxpr(lambda *values: fn(*values), return_shape=True)
    try:
        traced, result = trace(*(like.update(dtype=dtype) for dtype in dtypes))
    except (OverflowError, TypeError, ValueError) as error:
        raise TypeError(
            f"epilogue: got a function that fails on {len(dtypes)} traced array(s) of shape {like.shape},"
            f" expected one of the accumulator and the operands: {error}"
        ) from error
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"epilogue: got a function that returns {type(result).__name__}, expected one array")
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise TypeError(f"epilogue: got a function that returns {result.dtype}, expected real numbers")
    return traced


def _refuse_wrapped_integers(fn: Callable[..., Any], traced: core.ClosedJaxpr) -> None:
    """JAX refuses a Python integer that it cannot hold, but wraps one of NumPy's without a word."""
    for value in closure.reachable_by_attributes(fn):
        if isinstance(value, np.ndarray | np.integer) and _has_wrapped(fn, traced, np.asarray(value)):
            raise ValueError(
                f"epilogue: got a function that closes over {value!r}, which JAX wraps to 32 bits,"
                " expected floats, or an operand of pg.Epilogue"
            )


def _has_wrapped(fn: Callable[..., Any], traced: core.ClosedJaxpr, wide: np.ndarray) -> bool:
    if not checks.would_wrap(wide):
        return False
    narrow = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype))
    if wide.ndim and any(np.array_equal(each, narrow.astype(np.float32)) for each in _constants(traced)):
        return True

    def count(traced: core.ClosedJaxpr) -> int:
        wrapped = narrow[narrow != wide].astype(np.float32)
        return sum(int(np.isin(each, wrapped).sum()) for each in _constants(traced))

    # The function may have such a number for another reason, as 2^32 wraps to 0. Then it has it in 64 bits too.
    if found := count(traced):
        with contextlib.suppress(TypeError), jax.enable_x64(True):
            found -= count(_trace(fn, tuple(each.dtype for each in traced.in_avals), traced.in_avals[0]))
    return found > 0


def _constants(traced: core.ClosedJaxpr) -> Iterator[np.ndarray]:
    known = [const for const in traced.consts if not isinstance(const, jax.core.Tracer)]
    return (np.asarray(each).astype(np.float32) for each in (*known, *_literals(traced.jaxpr)))


def _literals(jaxpr: core.Jaxpr) -> Iterator[jax.typing.ArrayLike]:
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for inner in core.subjaxprs(jaxpr):
        yield from _literals(inner)
