"""Launches a Triton kernel, on the device or in Pallas's interpreter.

The interpreter cannot run the operations of `triton_lowering`, so each has a twin in plain Pallas, and asks
`audit()` which of the two to trace. The twins also record what a GPU would get wrong in silence.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.extend import core
from jax.interpreters import mlir

from pallas_gemm._compat import triton_lowering
from pallas_gemm._core import Device, Ref, Scalar
from pallas_gemm.configs import TritonConfig

type Body = Callable[[Scalar, Any, Ref], None]


class Audit(NamedTuple):
    """Refs that the interpreter's loads and stores report to."""

    stores: Ref  # How often each element of the result was stored.
    strays: Ref  # Whether any access lay outside its array.


_audit: contextvars.ContextVar[Audit | None] = contextvars.ContextVar("audit", default=None)


def audit() -> Audit | None:
    """Returns None unless the kernel is traced for the interpreter."""
    return _audit.get()


@contextlib.contextmanager
def _standard_settings() -> Iterator[None]:
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        yield


def _lower_quietly(context: Any, *values: Any, call: Callable[..., jax.Array], out: Any) -> Any:
    """JAX warns of its Triton lowering's end whenever it lowers a kernel, which our callers can do nothing about."""
    with warnings.catch_warnings(), _standard_settings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
        return mlir.lower_fun(call, multiple_results=False)(context, *values)


_quiet_call_p = core.Primitive("pallas_gemm_triton_call")
_quiet_call_p.def_abstract_eval(lambda *_, call, out: jax.core.ShapedArray(out.shape, out.dtype))
mlir.register_lowering(_quiet_call_p, _lower_quietly)


def launch(
    name: str, body: Body, inputs: Any, out: jax.ShapeDtypeStruct, blocks: int, config: TritonConfig, device: Device
) -> jax.Array:
    """Runs `body(block, input refs, result's ref)` for each block. The inputs are a pytree."""
    leaves, tree = jax.tree.flatten(inputs)
    # Pallas takes no empty array, and the kernel reads nothing from one.
    leaves = [leaf if leaf.size else jnp.zeros((1,) * leaf.ndim, leaf.dtype) for leaf in leaves]
    count, simulated = len(leaves), device.simulated

    def kernel(*refs: Ref) -> None:
        token = _audit.set(Audit(*refs[-2:]) if simulated else None)
        try:
            body(pl.program_id(0), jax.tree.unflatten(tree, refs[:count]), refs[-3 if simulated else -1])
        finally:
            _audit.reset(token)

    kernel.__name__ = name
    if not simulated:
        if device.capability:
            triton_lowering.introduce_gpu(device.name, device.capability)
        params = pltriton.CompilerParams(num_warps=config.warps, num_stages=config.stages)
        call = pl.pallas_call(kernel, out, grid=(blocks,), compiler_params=params, name=name)
        # As for Mosaic: XLA must not update a slice of the result in place.
        return lax.optimization_barrier(_quiet_call_p.bind(*leaves, call=call, out=out))
    with _standard_settings():
        records = jnp.zeros(out.shape, jnp.int32), jnp.zeros(1, bool)
        result, stores, strays = pl.pallas_call(
            kernel, (out, *records), grid=(blocks,), input_output_aliases={count: 1, count + 1: 2}, interpret=True
        )(*leaves, *records)
    return jax.pure_callback(_audited, out, result, stores.max(), strays[0])


def _audited(result: jax.Array, most_stores: jax.Array, strayed: jax.Array) -> np.ndarray:
    if np.asarray(strayed):
        raise RuntimeError("the interpreter found an access outside an array in the kernel")
    if np.asarray(most_stores) > 1:
        raise RuntimeError("the interpreter found a race in the kernel: two stores to one element")
    return np.asarray(result)
