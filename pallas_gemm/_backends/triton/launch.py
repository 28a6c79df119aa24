"""Launches a Triton kernel: through Pallas's lowering, through the Triton package, or in Pallas's interpreter.

The operations that Pallas lacks have a form for each compiler, which `native()` gives. The interpreter can run neither,
so each has a twin in plain Pallas, which is traced if there is an `audit()`. The twins also record what a GPU would get
wrong in silence.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.extend import core
from jax.interpreters import mlir

from pallas_gemm._backends.triton import compilers, package
from pallas_gemm._core import Device, Ref, Scalar
from pallas_gemm.configs import TritonConfig

type Body = Callable[[Scalar, Any, Ref], None]


class Audit(NamedTuple):
    """Refs that the interpreter's loads and stores report to."""

    stores: Ref  # How often each element of the result was stored.
    strays: Ref  # Whether any access lay outside its array.


_target: contextvars.ContextVar[Audit | ModuleType] = contextvars.ContextVar("target")


def audit() -> Audit | None:
    """Returns None unless the kernel is traced for the interpreter."""
    return target if isinstance(target := _target.get(), Audit) else None


def native() -> Any:
    """Returns `triton_lowering` or `package`, whichever the kernel is traced for."""
    return _target.get()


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

    def kernel(target: Audit | ModuleType, block: Scalar, *refs: Ref) -> None:
        token = _target.set(target)
        try:
            body(block, jax.tree.unflatten(tree, refs[:-1]), refs[-1])
        finally:
            _target.reset(token)

    with _standard_settings():
        if device.simulated:
            return _interpreted(kernel, leaves, out, blocks)
        if compilers.uses_package(config):
            return package.call(name, functools.partial(kernel, package), leaves, out, blocks, config, device)
    return _lowered_by_pallas(name, kernel, leaves, out, blocks, config, device)


def _lowered_by_pallas(
    name: str,
    kernel: Callable[..., None],
    inputs: list[jax.Array],
    out: jax.ShapeDtypeStruct,
    blocks: int,
    config: TritonConfig,
    device: Device,
) -> jax.Array:
    from jax.experimental.pallas import triton as pltriton  # Late, because not every jax has it.

    from pallas_gemm._compat import triton_lowering

    def named(*refs: Ref) -> None:
        kernel(triton_lowering, pl.program_id(0), *refs)

    named.__name__ = name
    if device.capability:
        triton_lowering.introduce_gpu(device.name, device.capability)
    params = pltriton.CompilerParams(num_warps=config.warps, num_stages=config.stages)
    call = pl.pallas_call(named, out, grid=(blocks,), compiler_params=params, name=name)
    # As for Mosaic: XLA must not update a slice of the result in place.
    return lax.optimization_barrier(_quiet_call_p.bind(*inputs, call=call, out=out))


def _interpreted(
    kernel: Callable[..., None], inputs: list[jax.Array], out: jax.ShapeDtypeStruct, blocks: int
) -> jax.Array:
    count, records = len(inputs), (jnp.zeros(out.shape, jnp.int32), jnp.zeros(1, bool))

    def audited(*refs: Ref) -> None:
        kernel(Audit(*refs[-2:]), pl.program_id(0), *refs[:count], refs[-3])

    result, stores, strays = pl.pallas_call(
        audited, (out, *records), grid=(blocks,), input_output_aliases={count: 1, count + 1: 2}, interpret=True
    )(*inputs, *records)
    return jax.pure_callback(_audited, out, result, stores.max(), strays[0])


def _audited(result: jax.Array, most_stores: jax.Array, strayed: jax.Array) -> np.ndarray:
    if np.asarray(strayed):
        raise RuntimeError("the interpreter found an access outside an array in the kernel")
    if np.asarray(most_stores) > 1:
        raise RuntimeError("the interpreter found a race in the kernel: two stores to one element")
    return np.asarray(result)
