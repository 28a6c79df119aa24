"""Compiles one kernel for a GPU that is not there, and keeps its PTX and its launch."""

import functools
import os
import tempfile
from typing import NamedTuple
from unittest import mock

import jax
from jax.extend import backend
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from tests import absent_gpu
from tests.emulator import host


class Kernel(NamedTuple):
    ptx: str
    spec: host.LaunchSpec


def build(capability, function, arrays):
    """`function` is one kernel. Returns it, and the types of its results."""
    [device] = absent_gpu.devices(capability, 1)
    placed = jax.sharding.SingleDeviceSharding(device)
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placed) for array in arrays]
    with jax.default_device(device):
        lowered = jax.jit(function).lower(*shapes)
    out = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), lowered.out_info)
    return _compiled(capability, lowered.as_text()), out


@functools.cache
def _compiled(capability, module):
    if capability == 90:
        dump = _dump(capability, module)
    else:
        dump = absent_gpu.process_for(capability).submit(_dump, capability, module).result()
    ptx, host_code = dump.split("; ModuleID")
    return Kernel(ptx, host.launch_spec(host_code))


def _dump(capability, module):
    """Takes the dumps from standard output. To a folder Mosaic writes all its dumps, which triples the time."""
    [device] = absent_gpu.devices(capability, 1)
    with (
        tempfile.TemporaryFile("w+") as file,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_HOST_LLVM="1"),
    ):
        output = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            parsed, options = ir.Module.parse(module, mlir.make_ir_context()), backend.get_compile_options(1, 1)
            device.client.compile(parsed, xla_client.DeviceList((device,)), options)
        finally:
            os.dup2(output, 1)
            os.close(output)
        file.seek(0)
        return file.read()
