"""Puts the emulator in the place of the interpreter, for the Blackwell kernels."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np

from pallas_gemm._backends.mosaic.sm100 import kernel
from pallas_gemm._core.device import Device
from tests import absent_gpu
from tests.emulator.launch import Launch, build


def _build(plan, arrays):
    device = Device("cuda", "sm_100", cores=2 * plan.cluster_size)  # Two clusters, so that each has several tiles.
    return build(functools.partial(kernel.run, plan, device=device), arrays)


def _run(compiled, arrays, out):
    return Launch(compiled).run(arrays, out)


def _emulate(plan, arrays, device):
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
    process, out = absent_gpu.process_for(100), plan.problem.out
    compiled = process.submit(_build, plan, shapes).result()

    def run(leaves):
        # A callback's thread flushes subnormals, which the decoders rely on.
        return process.submit(_run, compiled, [*map(np.asarray, leaves)], out).result()

    return jax.pure_callback(run, out, jax.tree.leaves(arrays))


@contextlib.contextmanager
def emulated():
    """Use it inside `simulate("sm_100")`."""
    jax.clear_caches()
    try:
        with mock.patch.object(kernel, "run", _emulate):
            yield
    finally:
        jax.clear_caches()
