"""Compiles a Gluon kernel with Triton, and launches it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from triton.experimental.gluon._runtime import GluonASTSource

from pallas_gemm._backends.gluon import kernels
from pallas_gemm._backends.gluon.limits import blocks
from pallas_gemm._backends.gluon.plan import Plan, make_plan
from pallas_gemm._backends.operands import aligned, as_float
from pallas_gemm._compat import triton_launcher
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm.configs import GluonConfig

_POINTEES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@functools.cache
def _built(plan: Plan, pointees: tuple[str, ...], device: Device) -> Any:
    kernel = kernels.pallas_gemm_roles if plan.config.a_warps else kernels.pallas_gemm_ping_pong
    warps = plan.config.consumer_warps  # Triton adds the producers.
    return triton_launcher.build(GluonASTSource, kernel, pointees, {"plan": plan}, device, num_warps=warps)


def run(problem: Problem, arrays: Arrays, config: GluonConfig, device: Device) -> jax.Array:
    plan = make_plan(problem, config, device, biases=sum(map(len, arrays.bias)))
    x, w = aligned(arrays.x.reshape(problem.batch, problem.m, problem.k)), aligned(arrays.w[0])
    [bias] = arrays.bias or [x]  # Without a bias, the kernel ignores that argument.
    inputs = x, w, as_float(bias, jnp.float32)
    binary = _built(plan, tuple(_POINTEES[each.dtype.name] for each in (*inputs, problem.out)), device)
    return triton_launcher.launch(binary, "pallas_gemm_gluon", inputs, problem.out, blocks(problem, config))
