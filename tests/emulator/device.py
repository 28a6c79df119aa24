"""Lets the CPU stand in for a small GPU: the package traces as it does for real, and its kernels are emulated."""

import concurrent.futures
import contextlib
import functools
from unittest import mock

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_gemm as pg
from pallas_gemm._core.device import SIMULATED_DEVICES, Device
from tests.emulator import compiler
from tests.emulator.launch import Launch

# The largest cluster of a persistent kernel fits, and a block gets several tiles even in a small test.
_CORES = 4

_active = []


class EmulatedGpu:
    def __init__(self, lenient):
        self.launched = []  # The kernel of each launch, as it was compiled.
        self.edit = str  # Changes a kernel's PTX before it runs.
        self._lenient = lenient
        # XLA's threads flush subnormals, which the decoders rely on. A thread takes that mode from its creator.
        self.thread = concurrent.futures.ThreadPoolExecutor(1)
        self.thread.submit(int).result()

    def run(self, kernel, out_types, arrays):
        self.launched.append(kernel)
        launch = Launch(kernel._replace(ptx=self.edit(kernel.ptx)), self._lenient)
        return self.thread.submit(launch.run, [*map(np.asarray, arrays)], out_types).result()


def _kernel(capability, define, *args, **options):
    """Takes the place of `plgpu.kernel`."""
    if options.get("interpret"):
        return define(*args, **options)
    # jax 0.12 compiles a kernel once in a process, and the tests of machine code need that one time.
    function = define(*args, **options | {"kernel_name": f"{options.get('kernel_name')}_emulated"})

    def call(*arrays):
        kernel, out = compiler.build(capability, function, arrays)
        out_types, tree = jax.tree.flatten(out)
        results = jax.pure_callback(lambda *arrays: _active[-1].run(kernel, out_types, arrays), out_types, *arrays)
        return jax.tree.unflatten(tree, results)

    return call


@contextlib.contextmanager
def emulated(arch, lenient=False):
    """`lenient` allows what JAX does against the manual: no fixed bit in descriptors, and no lanes in addresses."""
    device, name, gpu = Device("cuda", arch, _CORES), f"emulated {arch}", EmulatedGpu(lenient)
    rules = mlir._platform_specific_lowerings
    for_cuda = {primitive: rule for primitive, rule in rules["cuda"].items() if "pallas_gemm" in primitive.name}
    with (
        gpu.thread,
        mock.patch.dict(SIMULATED_DEVICES, {name: device}),
        pg.testing.simulate(name),
        mock.patch.dict(rules["cpu"], for_cuda),
        mock.patch.object(plgpu, "kernel", functools.partial(_kernel, device.capability, plgpu.kernel)),
    ):
        _active.append(gpu)
        try:
            yield gpu
        finally:
            _active.pop()
