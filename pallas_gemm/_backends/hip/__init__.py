"""The "hip" backend, as dispatch sees it. Nothing is built until a product is about to be given to it."""

import hashlib
import sys

import jax
import jax.numpy as jnp

from pallas_gemm._backends import UnsupportedError
from pallas_gemm._backends.hip import builds, limits
from pallas_gemm._backends.hip.limits import CHIPS, candidate_configs, config_fault, default_config
from pallas_gemm._backends.native import call, library
from pallas_gemm._backends.operands import why_not as why_no_kernel
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm._epilogue.program import IDENTITY
from pallas_gemm.configs import HipConfig

__all__ = [
    "build",
    "candidate_configs",
    "config_fault",
    "default_config",
    "is_worth_tuning",
    "run",
    "why_not",
    "why_slow",
]


def why_not(problem: Problem, device: Device) -> str | None:
    if device.arch not in CHIPS:
        return f"it needs one of {', '.join(CHIPS)}, and the device is {device.arch}"
    if sys.platform != "linux":
        return "it can be built only on Linux"
    if problem.groups is not None or problem.plane_splits:
        return "it takes no groups and no planes"
    if problem.x_dtype != problem.w_dtype or problem.x_dtype not in (jnp.bfloat16, jnp.float16):
        return "it takes two bfloat16 or two float16 operands"
    if problem.program != IDENTITY or problem.gating:
        return "it adds a bias, but holds no epilogue"
    if device.simulated and library.host_of(device).platform != "cpu":
        return 'it is simulated only on the CPU, as under `jax.default_device("cpu")`'
    return why_no_kernel(problem)


def why_slow(problem: Problem, device: Device) -> str:
    return "it has not been timed on any GPU, so it runs only when it is named or tuned"


def is_worth_tuning(problem: Problem, device: Device) -> bool:
    """Its Hopper form is there to check the roles and rings, and does not use wgmma."""
    return device.platform == "rocm"


def _handler(device: Device) -> library.Library | str:
    platform = library.host_of(device).platform
    return library.load(builds.of_handler(platform), platform)


def build(device: Device) -> str | None:
    """One kernel shows that the compiler knows the chip. The others are built when they are first used."""
    usual = builds.of_kernel(builds.Variant("bfloat16", "bfloat16", False, limits.SMALL), device)
    if isinstance(image := builds.image(usual), str):
        return image
    return handler if isinstance(handler := _handler(device), str) else None


def run(problem: Problem, arrays: Arrays, config: HipConfig, device: Device) -> jax.Array:
    variant = builds.Variant(problem.x_dtype.name, problem.out_dtype.name, problem.transpose_rhs, config)
    handler, image = _handler(device), builds.image(builds.of_kernel(variant, device))
    assert isinstance(handler, library.Library)
    if isinstance(image, str):
        raise UnsupportedError(f"backend 'hip' cannot run {problem} with {config}: {image}")
    return call.product(
        handler,
        problem,
        arrays,
        epilogue=(),
        image=image,
        digest=hashlib.sha256(image).hexdigest().encode(),
        block_m=config.block_m,
        block_n=config.block_n,
        threads=limits.warps(config) * device.warp_threads,
        shared_bytes=limits.shared_bytes(config),
        cores=device.cores,
    )
