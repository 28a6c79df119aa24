"""The JAX primitive behind every product. Its backend is chosen for each platform it is lowered to."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from pallas_gemm import _dispatch
from pallas_gemm._device import Device
from pallas_gemm._problem import Arrays, Problem, filled
from pallas_gemm.configs import Config


@dataclasses.dataclass(frozen=True)
class Request:
    problem: Problem
    device: Device  # The default device at the time of tracing.
    backend: str | None
    config: Config | None

    def choose(self) -> _dispatch.Choice:
        return _dispatch.choose(self.problem, self.device, self.backend, self.config)


product_p = core.Primitive("pallas_gemm_product")


def product(request: Request, arrays: Arrays) -> jax.Array:
    request.choose()  # Refuses a backend or config now, while the caller's line is on the stack.
    leaves, tree = jax.tree.flatten(arrays)
    return product_p.bind(*leaves, request=request, tree=tree)


def _abstract_eval(*avals: Any, request: Request, tree: Any) -> Any:
    return jax.core.ShapedArray(request.problem.out.shape, request.problem.out_dtype)


def _run(*leaves: jax.Array, request: Request, tree: Any) -> jax.Array:
    problem = request.problem
    if problem.out.size == 0:
        return jnp.zeros(problem.out.shape, problem.out_dtype)
    arrays = jax.tree.unflatten(tree, leaves)
    if problem.groups == 0 or problem.experts == 0:
        return filled(problem, arrays)
    choice = request.choose()
    return _dispatch.load_backend(choice.backend).run(problem, arrays, choice.config, request.device)


def _lower(platform: str, ctx: Any, *values: Any, request: Request, tree: Any) -> Any:
    if platform != request.device.platform and not request.device.simulated:
        request = dataclasses.replace(request, device=Device(platform, platform))
    run = functools.partial(_run, request=request, tree=tree)
    return mlir.lower_fun(run, multiple_results=False)(ctx, *values)


@functools.partial(jax.jit, static_argnames=("request", "tree"))
def _compiled(*leaves: jax.Array, request: Request, tree: Any) -> jax.Array:
    return product_p.bind(*leaves, request=request, tree=tree)


def _eager(*leaves: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*leaves, **params)


product_p.def_impl(_eager)
product_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(product_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(product_p, functools.partial(_lower, _platform), platform=_platform)
