"""Compiles a Gluon kernel with Triton, and launches it through jax-triton.

jax-triton 0.4 cannot compile these kernels itself. It launches the consumers' warps without the producers', leaves out
the passes that make a ping-pong schedule, and takes every AMD warp to have 64 threads. So it is handed the compiled
kernel, through the cache that it keeps on each kernel function.
"""

import functools
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import triton
from jax import lax
from jax_triton import triton_lib
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonASTSource

from pallas_gemm._backends.gluon import kernels
from pallas_gemm._backends.gluon.limits import blocks
from pallas_gemm._backends.gluon.plan import Plan, make_plan
from pallas_gemm._backends.operands import aligned, as_float
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm.configs import GluonConfig

_POINTERS = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}


@functools.cache
def compiled(kernel: Any, plan: Plan, dtypes: tuple[str, ...]) -> Any:
    is_nvidia = plan.arch == "sm_90"
    target = GPUTarget("cuda", 90, 32) if is_nvidia else GPUTarget("hip", plan.arch, plan.warp_threads)
    types = dict(zip(kernel.arg_names, [*map(_POINTERS.get, dtypes), "constexpr"], strict=True))
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(dtypes))}
    options = {"num_warps": plan.config.consumer_warps, "enable_fp_fusion": False}
    if is_nvidia:  # JAX's ptxas assembles it, and may be older than Triton's.
        options["ptx_version"] = 83
    return triton.compile(GluonASTSource(kernel, types, {"plan": plan}, hints), target, options)


class _Handover(dict):
    """A cache for jax-triton that always has the kernel."""

    def __init__(self, binary: Any) -> None:
        self._binary = binary

    def get(self, *_: Any) -> Any:
        binary, about = self._binary, self._binary.metadata
        if about.target.backend == "cuda":
            code, capability, launchers_warp = binary.asm["ptx"], about.target.arch, 32
        else:  # jaxlib's launcher reads this file and deletes it.
            with tempfile.NamedTemporaryFile(dir=triton_lib._HSACO_TMPDIR.name, delete=False) as file:
                file.write(binary.asm["hsaco"])
            code, capability, launchers_warp = file.name, 0, 64
        warps = about.num_warps * about.target.warp_size // launchers_warp
        return triton_lib.triton_kernel_call_lib.TritonKernel(
            about.name, warps, 1, about.shared, code, "", capability
        ), ()


def run(problem: Problem, arrays: Arrays, config: GluonConfig, device: Device) -> jax.Array:
    plan = make_plan(problem, config, device, biases=sum(map(len, arrays.bias)))
    x, w = aligned(arrays.x.reshape(problem.batch, problem.m, problem.k)), aligned(arrays.w[0])
    [bias] = arrays.bias or [x]  # Without a bias, the kernel ignores that argument.
    inputs = x, w, as_float(bias, jnp.float32)
    kernel = kernels.pallas_gemm_roles if config.a_warps else kernels.pallas_gemm_ping_pong
    handle = gluon.jit(kernel.fn)
    handle._jT_kernel_cache = _Handover(
        compiled(kernel, plan, tuple(each.dtype.name for each in (*inputs, problem.out)))
    )
    result = jax_triton.triton_call(
        *inputs,
        kernel=handle,
        out_type=problem.out,
        grid=blocks(problem, config),
        compute_capability=device.capability or None,
        name="pallas_gemm_gluon",
        plan=plan,
    )
    return lax.optimization_barrier(result)  # As for Mosaic: XLA must not update a slice of it in place.
