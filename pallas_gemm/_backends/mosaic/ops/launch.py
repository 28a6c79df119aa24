"""Launches a warp-specialized kernel, on the device or in Pallas's interpreter.

The interpreter cannot run PTX. So each operation that lowers to our own PTX has a twin in plain Pallas,
next to it, and asks `interpreting()` which of the two to trace.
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
from pallas_gemm._compat import mosaic_lowering

CLUSTER_AXIS = "cluster"
RANK_AXIS = "rank"
_THREAD_AXIS = "thread"
INT = jax.ShapeDtypeStruct((), jnp.int32)

_REGISTERS = 512  # For one thread of each warpgroup together.

_interpreting = contextvars.ContextVar("interpreting", default=False)


def interpreting() -> bool:
    return _interpreting.get()


def warpgroup() -> Any:
    return lax.axis_index(_THREAD_AXIS)


def declare_accumulators(count: int) -> None:
    """Call it before the kernel's first branch."""
    if not interpreting():
        mosaic_lowering.native(lambda _: ptx.declare_accumulators(count))


def gather_warps() -> None:
    """Waits for the warpgroup's other warps. In the interpreter they are one thread."""
    if not interpreting():
        mosaic_lowering.native(lambda _: mgpu.warpgroup_barrier())


def commit_shared() -> None:
    """Lets TMA see what this thread has written to shared memory. Unlike Pallas's own, it waits for no other."""
    if interpreting():
        plgpu.commit_smem()
    else:
        mosaic_lowering.native(lambda _: ptx.fence_proxy_async())


def plain_loop[C](count: Any, body: Callable[[Any, C], C], carry: C) -> C:
    """A `fori_loop` from 0 that LLVM cannot see through, and so neither peels nor unrolls.

    If it peels a mainloop's first step, ptxas may wait after every wgmma.
    """
    if interpreting():
        return lax.fori_loop(0, count, body, carry)

    def hidden(index: Any) -> Any:
        return mosaic_lowering.native(
            lambda _, index: ptx.opaque_copy(ptx.Int.of(index)).as_scalar(), index, results=INT
        )

    def step(state: tuple[Any, C]) -> tuple[Any, C]:
        index = hidden(state[0])
        return index + 1, body(index, state[1])

    return lax.while_loop(lambda state: state[0] < count, step, (jnp.int32(0), carry))[1]


def run_roles(
    consumer: Callable[[Any], None], consumers: int, helpers: Sequence[Callable[[], None]], helper_registers: int = 40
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
            warp = mosaic_lowering.native(lambda _: (ptx.Int(mgpu.warp_idx(sync=True)) % 4).as_scalar(), results=INT)
        for index, helper in enumerate(helpers):
            pl.when(warp == index)(helper)

    lax.cond(thread < consumers, consume, help_out)


def launch(
    body: Callable[..., None],
    inputs: Any,
    *,
    out: Any,
    scratch: Callable[[], Any],
    clusters: int,
    cluster_size: int,
    threads: int,
    name: str,
    simulated: bool,
    stand_ins: Sequence[jax.ShapeDtypeStruct] = (),
) -> Any:
    """Runs `body(input refs, output refs, scratch refs, *stand_ins)`. The first three are pytrees.

    `stand_ins` are buffers in global memory for twins to use.
    """
    out_types, out_tree = jax.tree.flatten((out, list(stand_ins)))
    leaves, tree = jax.tree.flatten(inputs)
    # Copies that share a modelled TMA thread are ordered, which would hide races between them.
    checks = plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=1024) if simulated else None

    def call(*leaves: jax.Array) -> Any:
        token = _interpreting.set(simulated)
        try:
            scratch_types, scratch_tree = jax.tree.flatten(scratch())

            def flat_body(*refs: Any) -> None:
                count = len(leaves)
                outputs, scratch_refs = refs[count : count + len(out_types)], refs[count + len(out_types) :]
                input_refs = jax.tree.unflatten(tree, refs[:count])
                out_refs, stand_in_refs = jax.tree.unflatten(out_tree, outputs)
                body(input_refs, out_refs, jax.tree.unflatten(scratch_tree, scratch_refs), *stand_in_refs)

            with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
                results = plgpu.kernel(
                    flat_body,
                    out_type=out_types,
                    scratch_types=scratch_types,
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
            return jax.tree.unflatten(out_tree, results)[0]
        finally:
            _interpreting.reset(token)

    if not simulated:
        # Without the barrier, XLA fails to compile a program that updates a slice of the result.
        return lax.optimization_barrier(call(*leaves))
    from pallas_gemm._compat.interpreter import Interpreter  # Late, so that a real kernel does not depend on it.

    # A callback keeps the interpreter's ordered effects out of the caller's program.
    return jax.pure_callback(Interpreter(call), out, *leaves)
