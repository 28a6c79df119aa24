"""Runs printed source in Triton's own interpreter. That patches the language, so it gets a process of its own."""

import atexit
import concurrent.futures
import functools
import math
import multiprocessing
import os
import pathlib
import runpy
import tempfile

import ml_dtypes
import numpy as np

_LIBRARY = {
    **{name: getattr(np, name) for name in ("ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p", "rint")},
    **{name: getattr(np, name) for name in ("atan2", "pow", "sin", "sqrt", "tanh")},
    **{name: np.vectorize(getattr(math, name), otypes=[np.float32]) for name in ("erf", "erfc")},
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _start():
    """The interpreter has no device library, and no sound arithmetic on bfloat16 and float8."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    narrow = {
        tl.bfloat16: ml_dtypes.bfloat16,
        tl.float8e4nv: ml_dtypes.float8_e4m3fn,
        tl.float8e4b8: ml_dtypes.float8_e4m3fnuz,
        tl.float8e5: ml_dtypes.float8_e5m2,
    }
    stored_as, builder = interpreter._get_np_dtype, interpreter.InterpreterBuilder

    def numbers(handle):
        return handle.data.view(narrow.get(handle.dtype.scalar, handle.data.dtype))

    def handle_of(values, dtype):
        return interpreter.TensorHandle(
            values.astype(narrow.get(dtype, stored_as(dtype))).view(stored_as(dtype)), dtype
        )

    def binary(self, left, right, operation, usual=builder.binary_op):
        if left.dtype.scalar != tl.bfloat16:
            return usual(self, left, right, operation)
        result = operation(numbers(left), numbers(right))
        return handle_of(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def dot(self, left, right, total, *_):
        return handle_of(numbers(left).astype(np.float32) @ numbers(right).astype(np.float32) + total.data, tl.float32)

    def from_library(function, *tiles):
        return tl.tensor(handle_of(function(*(tile.handle.data for tile in tiles)), tl.float32), tiles[0].type)

    builder.cast_impl = builder.create_fp_to_fp = lambda self, value, to, *_: handle_of(numbers(value), to.scalar)
    builder.binary_op, builder.create_dot = binary, dot
    interpreter._mxfp_value_handle_to_float32 = lambda handle: numbers(handle).astype(np.float32)
    for name, function in _LIBRARY.items():
        setattr(libdevice, name, functools.partial(from_library, function))
    np.seterr(all="ignore")


def _run(name, source, pointees, inputs, out, blocks):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def pointer(array, pointee):
        type = tl.str_to_ty(f"*{pointee}", None)
        return tl.tensor(TensorHandle(np.uint64([array.ctypes.data]), type), type)

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "kernel.py")
        path.write_text(source)
        runpy.run_path(path)[name][(blocks,)](*map(pointer, [*inputs, out], pointees))
    return out


@functools.cache
def _process():
    process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
    atexit.register(process.shutdown)
    return process


def run(name, source, pointees, out, blocks, *inputs):
    """What no block stores is NaN."""
    inputs, out = list(map(np.ascontiguousarray, inputs)), np.full(out.shape, np.nan, out.dtype)
    return _process().submit(_run, name, source, pointees, inputs, out, blocks).result()
