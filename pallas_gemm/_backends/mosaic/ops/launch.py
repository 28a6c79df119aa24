"""Launches a warp-specialized kernel, on the device or in Pallas's interpreter.

The interpreter cannot run PTX. So an operation that a simulation needs has a twin in plain Pallas beside it, and
asks `interpreting()` which of the two to trace. A twin has the operation's meaning, but no registers or swizzles.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._compat import mosaic_lowering
from pallas_gemm._core import Ref, Scalar

CLUSTER_AXIS = "cluster"
RANK_AXIS = "rank"
_THREAD_AXIS = "thread"
INT = jax.ShapeDtypeStruct((), jnp.int32)

_REGISTERS = 512  # They are shared by one thread of each warpgroup.

_interpreting = contextvars.ContextVar("interpreting", default=False)


def interpreting() -> bool:
    return _interpreting.get()


def warpgroup() -> jax.Array:
    return lax.axis_index(_THREAD_AXIS)


def cta_rank() -> jax.Array:
    return lax.axis_index(RANK_AXIS)


def with_ints(emit: Callable[..., Any], *args: Ref | Scalar, results: Any = None, writes: Sequence[Ref] = ()) -> Any:
    """Calls `emit` when the kernel is lowered, with an `Int` for each scalar and for each shared buffer's address."""
    values = [jnp.int32(arg) if isinstance(arg, int) else arg for arg in args]
    return mosaic_lowering.native(lambda _, *args: emit(*map(Int.of, args)), *values, results=results, writes=writes)


def plain_loop[C](count: Scalar, body: Callable[[jax.Array, C], C], carry: C) -> C:
    """A `fori_loop` from 0 that LLVM cannot see through, and so neither peels nor unrolls.

    If it peels a mainloop's first step, ptxas may wait after every wgmma.
    """
    if interpreting():
        return lax.fori_loop(0, count, body, carry)

    def step(state: tuple[jax.Array, C]) -> tuple[jax.Array, C]:
        index = with_ints(lambda index: ptx.opaque_copy(index).as_scalar(), state[0], results=INT)
        return index + 1, body(index, state[1])

    return lax.while_loop(lambda state: state[0] < count, step, (jnp.int32(0), carry))[1]


def run_roles(
    consumer: Callable[[jax.Array], None],
    consumers: int,
    helpers: Sequence[Callable[[], None]],
    helper_registers: int = 40,
) -> None:
    """Runs `consumer(index)` on each of the first warpgroups, and each helper on one warp of the last."""
    thread = warpgroup()
    at_launch = _REGISTERS // (consumers + 1) // 8 * 8
    consumer_registers = min((at_launch * (consumers + 1) - helper_registers) // consumers // 8 * 8, 232)

    def consume() -> None:
        if not interpreting():
            plgpu.set_max_registers(consumer_registers, action="increase")
        consumer(thread)

    def help_out() -> None:
        if interpreting():  # It has no warps that run side by side, so each helper is a thread.
            warp = thread - consumers
        else:
            plgpu.set_max_registers(helper_registers, action="decrease")
            warp = with_ints(lambda: (Int(mgpu.warp_idx(sync=True)) % 4).as_scalar(), results=INT)
        for index, helper in enumerate(helpers):
            pl.when(warp == index)(helper)

    lax.cond(thread < consumers, consume, help_out)


def launch(
    body: Callable[..., None],
    inputs: object,
    *,
    out: Any,
    scratch: Callable[[], object],
    clusters: int,
    cluster_size: int,
    threads: int,
    name: str,
    simulated: bool,
) -> Any:
    """Runs `body(inputs, out, scratch)` on pytrees of refs. A `ShapeDtypeStruct` in `scratch` is global memory."""
    out_types, out_tree = jax.tree.flatten(out)
    leaves, tree = jax.tree.flatten(inputs)
    # Copies that share a modelled TMA thread are ordered, which would hide races between them.
    checks = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=1024) if simulated else None

    def call(*leaves: jax.Array) -> Any:
        token = _interpreting.set(simulated)
        try:
            types, scratch_tree = jax.tree.flatten(scratch())
            order = sorted(range(len(types)), key=lambda at: not isinstance(types[at], jax.ShapeDtypeStruct))
            in_global = [each for each in types if isinstance(each, jax.ShapeDtypeStruct)]

            def flat_body(*refs: Ref) -> None:
                first_out, first_scratch = len(leaves), len(leaves) + len(out_types)
                scratch_refs = [refs[first_scratch + order.index(at)] for at in range(len(types))]
                body(
                    jax.tree.unflatten(tree, refs[:first_out]),
                    jax.tree.unflatten(out_tree, refs[first_out:first_scratch]),
                    jax.tree.unflatten(scratch_tree, scratch_refs),
                )

            with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
                results = plgpu.kernel(
                    flat_body,
                    out_type=out_types + in_global,
                    scratch_types=[types[at] for at in order[len(in_global) :]],
                    grid=(clusters,),
                    grid_names=(CLUSTER_AXIS,),
                    cluster=(cluster_size,),
                    cluster_names=(RANK_AXIS,),
                    num_threads=threads,
                    thread_name=_THREAD_AXIS,
                    kernel_name=name,
                    compiler_params=plgpu.CompilerParams(
                        lowering_semantics=plgpu.LoweringSemantics.Lane,
                        unsafe_no_auto_barriers=True,
                        reduction_scratch_bytes=0,
                    ),
                    interpret=checks,
                )(*leaves)
            return jax.tree.unflatten(out_tree, results[: len(out_types)])
        finally:
            _interpreting.reset(token)

    if not simulated:
        # Without the barrier, XLA fails to compile a program that updates a slice of the result. With one
        # around several results, it prints a warning.
        return jax.tree.map(lax.optimization_barrier, call(*leaves))
    from pallas_gemm._compat.interpreter import Interpreter  # Late, so that a real kernel does not depend on it.

    # A callback keeps the interpreter's ordered effects out of the caller's program.
    return jax.pure_callback(Interpreter(call), out, *leaves)
