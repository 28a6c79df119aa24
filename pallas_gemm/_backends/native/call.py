"""Passes a product to a handler. ffi/call.h is the other side."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.native.library import Library
from pallas_gemm._backends.operands import as_float
from pallas_gemm._core import Arrays, Problem, grouping
from pallas_gemm._formats import Format

_GATINGS = (None, "halves", "interleaved")

Role = enum.IntEnum("Role", "X W SCALES GLOBAL_SCALE BIAS OPERAND FILL SIZES OFFSETS IDS ACTIVE", start=0)


def _factor(role: Role, operand: Any, format: Format | None) -> Iterator[tuple[Role, Any]]:
    if format is None:
        yield role, operand
        return
    yield role, operand.values
    yield Role.SCALES, operand.scales if format.scale_dtype is None else operand.scales.view(format.scale_dtype)
    yield Role.GLOBAL_SCALE, operand.global_scale


def _arguments(problem: Problem, arrays: Arrays) -> Iterator[tuple[Role, Any]]:
    """Each array with its role, and None for one that is absent."""
    yield from _factor(Role.X, arrays.x, problem.x_format)
    for w in arrays.w:
        yield from _factor(Role.W, w, problem.w_format)
    yield from ((Role.BIAS, as_float(bias, jnp.float32)) for bias in arrays.bias)
    yield from ((Role.OPERAND, operand) for operand in arrays.operands)
    yield Role.FILL, None if arrays.fill is None else as_float(arrays.fill, problem.out_dtype)
    if (groups := arrays.groups) is not None:
        yield from ((Role.SIZES, groups.sizes), (Role.OFFSETS, groups.offsets))
        yield from ((Role.IDS, groups.expert_ids), (Role.ACTIVE, groups.num_active))


def product(
    library: Library, problem: Problem, arrays: Arrays, epilogue: Iterable[tuple[str, int, int]], **own: int | bytes
) -> jax.Array:
    """`own` holds the attributes that only this handler has."""
    roles, arguments = zip(*(pair for pair in _arguments(problem, arrays) if pair[1] is not None), strict=True)
    formats = filter(None, [problem.x_format, *[problem.w_format] * len(arrays.w)])
    blocks = [size.bit_length() - 1 for format in formats for size in (format.block_rows, format.k_unit)]
    code = [(library.operations.index(name), *rest) for name, *rest in epilogue]
    integers = {"roles": roles, "blocks": blocks, "k": problem.k, "experts": problem.experts}
    integers |= {"groups": problem.groups or 0, "size_cap": grouping.size_cap(problem.m)}
    integers |= {"plane_splits": problem.plane_splits, "gating": _GATINGS.index(problem.gating)}
    return jax.ffi.ffi_call(library.target, problem.out)(
        *arguments,
        code=np.array(code, np.uint32).reshape(-1),
        transpose_rhs=problem.transpose_rhs,
        transpose_out=problem.transpose_out,
        **{name: value if isinstance(value, bytes) else np.int32(value) for name, value in (integers | own).items()},
    )
