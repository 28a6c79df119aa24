"""The operations of Triton that Pallas's lowering does not offer. They need JAX's private modules."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import state
from jax._src.lib.triton import dialect as tt
from jax._src.pallas.triton import lowering
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.extend import core
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math


def introduce_gpu(name: str, capability: int) -> None:
    """Pallas knows an NVIDIA GPU by its name, and raises for one such as "Orin". All it wants is the capability."""
    arch = f"{capability // 10}.{capability % 10}"
    info = pltriton.GpuInfo(gpu_version=None, arch_name=arch, compute_capability=capability)
    sys.modules[pltriton.GpuInfo.__module__].registry.setdefault(name, lambda: info)  # jax 0.12.1 moved the module.


_native_p = core.Primitive("pallas_gemm_triton")
_native_p.multiple_results = True


def _native(emit: Callable[..., Any], *args: Any, result: Any) -> Any:
    """Calls `emit(context, *args)` when the kernel is lowered. `result` is a pytree; if None, it writes to its ref."""
    (leaves, tree), (results, result_tree) = jax.tree.flatten(args), jax.tree.flatten(result)
    avals = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in results)
    return jax.tree.unflatten(result_tree, _native_p.bind(*leaves, emit=emit, tree=tree, results=avals))


@_native_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, emit: Any, tree: Any, results: Any) -> Any:
    access = state.ReadEffect(0) if results else state.WriteEffect(0)
    return results, {access} if isinstance(avals[0], jax.ref.AbstractRef) else set()


@lowering.register_lowering(_native_p)
def _lower(context: Any, *values: Any, emit: Any, tree: Any, results: Any) -> Any:
    leaves = map(lowering._ensure_ir_value, values, context.avals_in)
    return jax.tree.leaves(emit(context, *jax.tree.unflatten(tree, leaves)))


def _pointers(ref: Any, root: ir.Value, corner: Any, offsets: Any, tile: jax.ShapeDtypeStruct) -> ir.Value:
    """The corner's address has 64 bits, and offsets from it have 32 where those suffice.

    Pallas's own offsets have one width for both, and wrap in arrays of bytes between 2 and 4 GiB.
    """
    shape, itemsize = tile.shape, tile.dtype.itemsize
    viewed_shape = (*ref.shape[:-1], ref.shape[-1] * ref.dtype.itemsize // itemsize)
    strides = pl.strides_from_shape(viewed_shape)

    def scaled(index: ir.Value, stride: int, bits: int) -> ir.Value:
        # A masked tile may start before its array.
        index = lowering._ir_cast(index, ir.IntegerType.get_signless(bits), signed=True)
        return arith.muli(index, lowering._full(index.type, stride))

    for index, stride in zip(corner, strides, strict=True):
        root = lowering._add(root, scaled(index, stride, 64))
    moving = [(offset, stride) for offset, stride in zip(offsets, strides, strict=True) if offset is not None]
    reach = sum(size * stride for size, (_, stride) in zip(shape, moving, strict=True)) * itemsize
    pointers = lowering._bcast_to(root, shape)
    for offset, stride in moving:
        pointers = lowering._add(pointers, lowering._bcast_to(scaled(offset, stride, 32 << (reach >= 2**31)), shape))
    return pointers


def load(ref: Any, corner: Sequence[Any], offsets: Sequence[Any], mask: Any, result: jax.ShapeDtypeStruct) -> jax.Array:
    """`ref.view(result.dtype)[corner + offsets]`, and zero where the mask is false.

    An offset is None or broadcasts to the result.
    """

    def emit(context: Any, root: ir.Value, corner: Any, offsets: Any, mask: Any) -> ir.Value:
        element = lowering._dtype_to_ir_type(result.dtype)
        if result.dtype != context.avals_in[0].dtype:
            root = tt.bitcast(tt.PointerType.get(element, 1), root)
        pointers = _pointers(context.avals_in[0], root, corner, offsets, result)
        if mask is None:
            return lowering._load(pointers)
        return lowering._load(pointers, mask, lowering._bcast_to(lowering._zeros(element), result.shape))

    return _native(emit, ref, corner, offsets, mask, result=result)


def store(ref: Any, corner: Sequence[Any], offsets: Sequence[Any], mask: Any, values: jax.Array) -> None:
    tile = jax.ShapeDtypeStruct(values.shape, values.dtype)

    def emit(context: Any, root: ir.Value, corner: Any, offsets: Any, mask: Any, values: ir.Value) -> None:
        lowering._store(_pointers(context.avals_in[0], root, corner, offsets, tile), values, mask)

    _native(emit, ref, corner, offsets, mask, values, result=None)


def dot(left: jax.Array, right: jax.Array, total: jax.Array | None, *, tf32: bool) -> jax.Array:
    """`total + left @ right`. One call's FP8 terms may be summed with the tensor core's short accumulator."""
    total = jnp.zeros((len(left), right.shape[1]), jnp.float32) if total is None else total
    precision = tt.InputPrecision.TF32 if tf32 else tt.InputPrecision.IEEE
    short_terms = left.shape[1] if left.dtype.itemsize == 1 else 0

    def emit(_: Any, *values: ir.Value) -> ir.Value:
        return tt.dot(*values, input_precision=precision, max_num_imprecise_acc=short_terms)

    return _native(emit, left, right, total, result=total)


def fma(left: jax.Array, right: jax.Array, addend: jax.Array) -> jax.Array:
    """XLA does not fuse `left * right + addend` in a Triton kernel."""
    return _native(lambda _, *values: math.fma(*values), left, right, addend, result=addend)


def library_function(name: str, values: jax.Array) -> jax.Array:
    """A float32 function from the vendor's device library, by its name in C."""

    def emit(context: Any, values: ir.Value) -> ir.Value:
        symbol = f"__nv_{name}f" if context.context.platform == "cuda" else f"__ocml_{name}_f32"
        return tt.extern_elementwise(values.type, [values], libname="", libpath="", symbol=symbol, pure=True)

    return _native(emit, values, result=values)


def inline_ptx(
    text: str, constraints: str, pack: int, *tiles: jax.Array, result: jax.ShapeDtypeStruct, may_move: bool = True
) -> jax.Array:
    """Runs `text` on any `pack` elements of the tiles at a time."""

    def emit(_: Any, *values: ir.Value) -> ir.Value:
        element = lowering._dtype_to_ir_type(result.dtype)
        type = ir.RankedTensorType.get(result.shape, element) if result.shape else element
        return tt.ElementwiseInlineAsmOp([type], text, constraints, may_move, pack, values).results[0]

    return _native(emit, *tiles, result=result)


def scan[T](combine: Callable[[T, T], T], values: T) -> T:
    """`lax.associative_scan` of a pytree of vectors."""

    def emit(context: Any, values: T) -> list[ir.Value]:
        return list(lowering._associative_scan_lowering(combine, context, values, (0,)))

    return _native(emit, values, result=values)
