"""What the kernels need of a product and its arrays, and the copies that provide it where it is lacking."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._core import Arrays, Output, Problem, WeightGradient
from pallas_gemm._core.checks import common_dtype
from pallas_gemm._core.problem import gate_and_up
from pallas_gemm._formats import FORMATS, Format, Side
from pallas_gemm._formats.codec import as_plain
from pallas_gemm._formats.qarray import QArray, map_leaves, with_leaves

ALIGNMENT_BYTES = 16  # Asynchronous copies move whole units of this size.
FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
FP8_TERMS = 128  # The most that a tensor core's short accumulator may sum, and the length of a block of scales.
QUANTIZED_RESULT = FORMATS["fp8_1x128"]
LARGEST_AXIS = 2**30  # Coordinates are int32, and tiles reach past an axis's end.
_PRESETS = {lax.DotAlgorithmPreset.TF32_TF32_F32: True, lax.DotAlgorithmPreset.F32_F32_F32: False}


def why_not(problem: Problem) -> str | None:
    if problem.out_dtype not in FLOATS:
        return f"the result is {problem.out_dtype}, and must be bfloat16, float16 or float32"
    if problem.w_dtype.itemsize > 1 and common_dtype(problem.x_dtype, problem.w_dtype) != problem.w_dtype:
        return f"w is {problem.w_dtype}, which cannot hold the {problem.x_dtype} of x"
    return why_too_long(problem.batch * problem.m, problem.n, problem.k, problem.groups or 0)


def why_not_extended(problem: Problem) -> str | None:
    """These are the limits of the Mosaic kernels, beyond those for a plain product."""
    if problem.source_rows is not None and problem.batch > 1:
        return "it gathers no rows for a batch"
    if problem.sums_across_blocks and (problem.gating or problem.plane_splits):
        return "it sums across the blocks of quantized weights only without gating and planes"
    return why_too_long(problem.source_rows or 0) or _why_not_these_results(problem)


def _why_not_these_results(problem: Problem) -> str | None:
    for result in problem.results:
        if result.dtype not in FLOATS:
            return f"a result is {result.dtype}, and must be bfloat16, float16 or float32"
        if result.format not in (None, QUANTIZED_RESULT):
            return f"it quantizes a result only to {QUANTIZED_RESULT.name!r}"
        if result.is_summed and (len(result.programs) > 1 or result.format):
            return "it sums only a plain result of one program"
        if result.format and len(result.programs) > 1 and problem.out_n % FP8_TERMS:
            return "a block of a quantized result would hold columns of two programs"
        if result.format and problem.out_n % ALIGNMENT_BYTES:
            return f"the columns of a quantized result must be a multiple of {ALIGNMENT_BYTES}"
    if problem.results and all(result.is_summed for result in problem.results):
        return "it sums a result only beside one that it stores"
    return why_too_long(*(output.n for output in problem.outputs))


def why_not_transposed(problem: WeightGradient) -> str | None:
    """These are the limits of the kernels whose tensor cores read both factors as they lie, or in FP8 blocks."""
    if problem.format is None and problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the factors of the gradient are {problem.dtype}, and it transposes only bfloat16 and float16"
    x_rows = problem.m // FP8_TERMS * problem.p if problem.format else 0  # Those of all blocks are one axis.
    return why_too_long(problem.m, problem.groups, x_rows) or why_not(problem.as_product)


def why_too_long(*axes: int) -> str | None:
    return "an axis is longer than 2^30" if max(axes) > LARGEST_AXIS else None


def why_no_decoder(problem: Problem, *encodings: str, scales_for_all_of_k: bool = False) -> str | None:
    if jnp.float8_e4m3fnuz in (problem.x_dtype, problem.w_dtype) and "e4m3fnuz" not in encodings:
        return "it has no decoder for float8_e4m3fnuz"
    for format in filter(None, (problem.x_format, problem.w_format)):
        if format.encoding.name not in encodings:
            return f"it has no decoder for {format.encoding.name}, the encoding of {format.name!r}"
        if format.block_k is None and not scales_for_all_of_k:
            return f"it takes no scale for all of K, which {format.name!r} has"
    return None


def why_not_on_tensor_cores(problem: Problem) -> str | None:
    """These are the limits of the kernels that take every type."""
    if not allows_tf32(problem.precision):
        return "its float32 products are TensorFloat-32, and the precision asks for something else"
    if problem.w_dtype.itemsize == 1 and problem.x_dtype.itemsize > 2:
        return f"8-bit and 4-bit weights are decoded to 16 bits, which cannot hold the {problem.x_dtype} of x"
    return why_no_decoder(problem, "e4m3", "e2m1", "int8", "int4", scales_for_all_of_k=True) or why_not(problem)


def fp8_meets_fp8(problem: Problem) -> bool:
    """Whether both operands are float8, with a float scale at most for each 128 terms, which can wait for the sums."""
    formats, dtypes = filter(None, (problem.x_format, problem.w_format)), (problem.x_dtype, problem.w_dtype)
    are_float8 = all(jnp.issubdtype(each, jnp.floating) and each.itemsize == 1 for each in dtypes)
    return are_float8 and all(each.block_k in (FP8_TERMS, None) for each in formats)


def multiplies_in_fp8(problem: Problem) -> bool:
    return fp8_meets_fp8(problem) and problem.transpose_rhs


def has_block_scales(format: Format | None) -> bool:
    return format is not None and format.block_k is not None


def has_scales_by_column(problem: Problem, columns: int) -> bool:
    """Whether `w` has block scales that differ within one of a tile's runs of so many columns."""
    starts = [start for _, start, _ in problem.planes] + [problem.out_n] * (problem.gating == "halves")
    is_shared = problem.w_format and problem.w_format.block_rows > 1 and not any(start % columns for start in starts)
    return has_block_scales(problem.w_format) and not is_shared


def allows_tf32(precision: Any) -> bool | None:
    """Returns None for an algorithm that no kernel has."""
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST not in precision
    return True if precision is None else _PRESETS.get(precision)


def prepared(problem: Problem, arrays: Arrays, x_dtype: np.dtype) -> Arrays:
    """`x` in `x_dtype`, `x` and `w` with aligned rows, and side arrays in types that a kernel loads."""
    weights, groups = arrays.w, arrays.groups
    up_is_unaligned = not problem.transpose_rhs and problem.out_n * problem.w_dtype.itemsize % ALIGNMENT_BYTES
    if problem.gating == "halves" and up_is_unaligned:
        weights = tuple(gate_and_up(weights, "halves"))
    if groups is not None and groups.num_active is not None:
        groups = dataclasses.replace(groups, num_active=groups.num_active.reshape(1))
    return Arrays(
        x=aligned(_prepared_x(arrays.x, x_dtype, arrays.rows)),
        w=tuple(map(aligned, weights)),
        bias=tuple(as_float(bias, jnp.float32) for bias in arrays.bias),
        operands=jax.tree.map(_as_operand, arrays.operands),
        groups=groups,
        fill=None if arrays.fill is None else as_float(arrays.fill, problem.out_dtype),
        rows=arrays.rows,
    )


def with_gathered_scales(x: QArray, rows: jax.Array | None) -> QArray:
    """Scales that a kernel does not gather are few beside the values, and get a row for each row of the result."""

    def gathered(_: Side, leaf: jax.Array) -> jax.Array:
        return leaf if rows is None or len(leaf) != len(x.values) else leaf[jnp.clip(rows, 0, len(leaf) - 1)]

    return map_leaves(x, lambda values: values, gathered)


def _prepared_x(x: Any, dtype: np.dtype, rows: jax.Array | None) -> Any:
    if not isinstance(x, QArray) or dtype.itemsize > 1:
        return as_plain(x, dtype)
    if FORMATS[x.format].block_k:
        return with_leaves(x, scales=x.scales.astype(jnp.float32))
    # A scale for all of K becomes a side array of the epilogue, which is led by the plane.
    return with_leaves(x, scales=with_gathered_scales(x, rows).scales.swapaxes(0, 1))


def scale_of_sums(operand: Any) -> Any:
    """The scale that a line has for all of K, if there is one. It applies to the sums, and not to each term."""
    if not isinstance(operand, QArray):
        return None
    return operand.global_scale if FORMATS[operand.format].block_k else operand.scales


def aligned(array: Any) -> Any:
    """Zeros are added to a row that is not whole units, and to an empty axis."""
    if isinstance(array, QArray):
        return map_leaves(
            array,
            aligned,
            lambda _, leaf: leaf if leaf.size else jnp.ones([max(size, 1) for size in leaf.shape], leaf.dtype),
        )
    unit = ALIGNMENT_BYTES // array.dtype.itemsize
    *lead, columns = array.shape
    padding = [*((0, int(size == 0)) for size in lead), (0, -columns % unit if columns else unit)]
    return jnp.pad(array, padding) if any(after for _, after in padding) else array


def as_float(array: jax.Array, dtype: Any) -> jax.Array:
    return array if array.dtype in FLOATS else array.astype(dtype)


def _as_operand(array: jax.Array) -> jax.Array:
    if array.dtype == jnp.uint32:
        return lax.bitcast_convert_type(array, jnp.int32)
    return array.astype(jnp.int32) if array.dtype == jnp.bool else array


def stores_by_tma(output: Output, columns: int) -> bool:
    """TMA needs aligned rows, and can stop short in a box's `columns` only at the array's edge."""
    unit = ALIGNMENT_BYTES // output.dtype.itemsize
    if output.is_transposed:
        return output.m % unit == 0
    return output.n % unit == 0 and all(end % columns == 0 for end in output.plane_ends[:-1])


def stored_column(problem: Problem, column: Any) -> Any:
    """Where a column of `[K, N]` weights lies among their stored values, or how many of those hold so many."""
    return column >> 1 if problem.w_bits == 4 else column


def gate_and_up_are_interleaved(problem: Problem, weights: Sequence[Any]) -> bool:
    return problem.gating == "interleaved" and len(weights) == 1


def weight_source(problem: Problem, weights: Sequence[Any], column: Any, is_up: int) -> tuple[Any, Any]:
    """The array of weights, and the column in it, behind a column of the result."""
    if gate_and_up_are_interleaved(problem, weights):
        return weights[0], 2 * column
    return (weights[is_up], column) if len(weights) == 2 else (weights[0], column + is_up * problem.out_n)
