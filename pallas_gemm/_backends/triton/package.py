"""The kernel's way through the Triton package: the operations of `triton_lowering` as source, and the launch.

It needs nothing of Pallas's lowering. A ref is an array that is only ever pointed to.
"""

import functools
import hashlib
import linecache
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.triton.printer import Printer, inline_p, print_kernel, type_name
from pallas_gemm._compat import triton_launcher
from pallas_gemm._core import Device
from pallas_gemm.configs import TritonConfig

_POINTEES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32", "uint32": "u32", "bool": "i1"}


def _pointee(dtype: np.dtype) -> str:
    """Any other array holds bytes. Triton refuses a pointer to a float8 that the GPU lacks."""
    return "u8" if dtype.itemsize == 1 and dtype != jnp.bool else _POINTEES[dtype.name]


def printed(name: str, kernel: Callable[..., None], arrays: Sequence[Any]) -> tuple[str, tuple[str, ...]]:
    """The source of `kernel(block, *refs)`, and the types that its arguments point to."""
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]
    source = print_kernel(name, jax.make_jaxpr(kernel)(jax.ShapeDtypeStruct((), jnp.int32), *types).jaxpr)
    assert "tl.store" in source  # A store has no effect that JAX knows of, so a later jax might drop it.
    return source, tuple(_pointee(each.dtype) for each in arrays)


def _module(source: str) -> dict[str, Any]:
    """Triton reads a kernel's source back by its file's name. That enters the machine code, so it is no real path."""
    name = f"<pallas_gemm {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), names := {"__name__": __name__})
    return names


@functools.cache
def _built(name: str, source: str, pointees: tuple[str, ...], warps: int, stages: int, device: Device) -> Any:
    from triton.compiler import ASTSource

    kernel = _module(source)[name]
    return triton_launcher.build(ASTSource, kernel, pointees, {}, device, num_warps=warps, num_stages=stages)


def call(
    name: str,
    kernel: Callable[..., None],
    inputs: Sequence[jax.Array],
    out: jax.ShapeDtypeStruct,
    blocks: int,
    config: TritonConfig,
    device: Device,
) -> jax.Array:
    binary = _built(name, *printed(name, kernel, [*inputs, out]), config.warps, config.stages, device)
    return triton_launcher.launch(binary, name, inputs, out, blocks)


def _inline(write: Callable[..., str], *args: Any, result: Any) -> Any:
    """Prints `write(printer, *args)`, which gets a name in the place of each array. `result` is a pytree."""
    (leaves, tree), (results, result_tree) = jax.tree.flatten(args), jax.tree.flatten(result)
    avals = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in results)

    def write_flat(printer: Printer, *names: str) -> str:
        return write(printer, *jax.tree.unflatten(tree, names))

    return jax.tree.unflatten(result_tree, inline_p.bind(*leaves, write=write_flat, results=avals))


def _formatted(template: str, *args: Any, result: Any) -> jax.Array:
    return _inline(lambda _, *names: template.format(*names), *args, result=result)


def _pointers(ref: Any, tile: Any) -> Callable[[str, Sequence[str], Sequence[str | None]], str]:
    """The corner's address has 64 bits, and offsets from it have 32 where those suffice."""
    shape = (*ref.shape[:-1], ref.shape[-1] * ref.dtype.itemsize // tile.dtype.itemsize)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def write(root: str, corner: Sequence[str], offsets: Sequence[str | None]) -> str:
        moving = [(offset, stride) for offset, stride in zip(offsets, strides, strict=True) if offset is not None]
        reach = sum(size * stride for size, (_, stride) in zip(tile.shape, moving, strict=True)) * tile.dtype.itemsize
        terms = [f"{index}.to(tl.int64) * {stride}" for index, stride in zip(corner, strides, strict=True)]
        terms += [f"{offset}.to(tl.int{32 << (reach >= 2**31)}) * {stride}" for offset, stride in moving]
        return " + ".join([f"{root}.to(tl.pointer_type({type_name(tile.dtype)}))", *terms])

    return write


def load(ref: Any, corner: Sequence[Any], offsets: Sequence[Any], mask: Any, result: jax.ShapeDtypeStruct) -> jax.Array:
    pointers = _pointers(ref, result)

    def write(_: Printer, mask: str | None, *address: Any) -> str:
        # Only with a literal zero does Triton copy a masked tile straight to shared memory.
        zero = mask and f"tl.full([], 0, {type_name(result.dtype)})"
        return f"tl.load({pointers(*address)}, {mask}, {zero})"

    return _inline(write, mask, ref, corner, offsets, result=result)


def store(ref: Any, corner: Sequence[Any], offsets: Sequence[Any], mask: Any, values: jax.Array) -> None:
    pointers = _pointers(ref, values)

    def write(_: Printer, values: str, mask: str | None, *address: Any) -> str:
        return f"tl.store({pointers(*address)}, {values}, {mask})"

    _inline(write, values, mask, ref, corner, offsets, result=None)


def dot(left: jax.Array, right: jax.Array, total: jax.Array | None, *, tf32: bool) -> jax.Array:
    # With a limit on FP8's short sums, Triton waits for each instruction and adds. Only a running total needs that.
    short_terms = None if total is None else left.shape[1] if left.dtype.itemsize == 1 else 0
    # `input_precision="tf32"` would raise on a GPU that has none.
    precision = "allow_tf32=True" if tf32 else "input_precision='ieee'"
    template = f"tl.dot({{}}, {{}}, {{}}, {precision}, max_num_imprecise_acc={short_terms})"
    return _formatted(template, left, right, total, result=jax.ShapeDtypeStruct((len(left), right.shape[1]), "float32"))


def dot_scaled(left: Any, right: Any, encodings: tuple[str, str], total: jax.Array) -> jax.Array:
    """Each operand is its values and its scales, or None. The scales have K last on both sides."""
    template = "tl.dot_scaled({{}}, {{}}, {!r}, {{}}, {{}}, {!r}, {{}})".format(*encodings)
    return _formatted(template, *left, *right, total, result=total)


def fma(left: jax.Array, right: jax.Array, addend: jax.Array) -> jax.Array:
    return _formatted("tl.fma({}, {}, {})", left, right, addend, result=addend)


def library_function(name: str, values: jax.Array) -> jax.Array:
    return _formatted(f"libdevice.{name}({{}})", values, result=values)


def inline_ptx(
    text: str, constraints: str, pack: int, *tiles: jax.Array, result: jax.ShapeDtypeStruct, may_move: bool = True
) -> jax.Array:
    def write(_: Printer, *names: str) -> str:
        operands = f"[{', '.join(names)}], {type_name(result.dtype)}"
        return f"tl.inline_asm_elementwise({text!r}, {constraints!r}, {operands}, {may_move}, {pack})"

    return _inline(write, *tiles, result=result)


def scan[T](combine: Callable[[T, T], T], values: T) -> T:
    scalars = jax.tree.map(lambda each: jax.ShapeDtypeStruct((), each.dtype), values)
    jaxpr = jax.make_jaxpr(combine)(scalars, scalars).jaxpr

    def write(printer: Printer, values: T) -> str:
        return f"tl.associative_scan(({', '.join(jax.tree.leaves(values))}), 0, {printer.function(jaxpr)})"

    return _inline(write, values, result=values)
