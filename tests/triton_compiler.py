"""Compiles Triton kernels for GPUs that are not there, and reads the machine code.

XLA compiles for NVIDIA, as it would on the device. Its ROCm plugin needs a device, so for AMD the module that Pallas
emits goes to the compiler in the `triton` package.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import warnings
from unittest import mock

import jax
from jax._src.pallas.triton import lowering

from pallas_gemm._backends import gluon
from pallas_gemm._core import device
from pallas_gemm._core.device import Device
from tests import absent_gpu

CAN_COMPILE = absent_gpu.CAN_COMPILE and gluon.why_not_installed() is None
_CORES = {"gfx90a": 110, "gfx942": 304, "gfx950": 256, "gfx1250": 256, "sm_80": 108, "sm_100": 148}


@dataclasses.dataclass(frozen=True)
class Build:
    assembly: str
    registers: int
    spills: int
    shared_bytes: int
    launches: tuple[str, ...] = ()  # Of XLA's program, on NVIDIA.


def device_named(arch, simulated=False):
    return Device("rocm" if arch.startswith("gfx") else "cuda", arch, _CORES.get(arch, 132), simulated)


@contextlib.contextmanager
def chosen_for(arch, simulated=False):
    """Like `simulate`, for any architecture. Unless `simulated`, kernels are traced for the real device."""
    key = f"{arch} {simulated}"
    with mock.patch.dict(device.SIMULATED_DEVICES, {key: device_named(arch, simulated)}), device.simulated_arch(key):
        yield


def compile_for(arch, function, *args):
    with chosen_for(arch), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Triton backend")
        return (_for_amd if arch.startswith("gfx") else _for_nvidia)(arch, function, args)


def _count(pattern, text):
    counts = re.findall(pattern, text)
    assert counts, f"the compiler did not report {pattern}"
    return sum(map(int, counts))


def _read_amd(assembly, shared_bytes):
    spills = _count(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", assembly)
    return Build(assembly, _count(r"\.vgpr_count: +(\d+)", assembly), spills, shared_bytes)


@contextlib.contextmanager
def _empty_cache():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder, TRITON_DEFAULT_FP_FUSION="1"),
    ):
        yield folder


def compile_gluon_for(arch, function, *args):
    """The build, Triton's IR, and the threads in a block as jaxlib's launcher will count them."""
    from jax_triton.triton_lib import triton_kernel_call_lib as launcher

    from pallas_gemm._backends.gluon import launch

    platform = device_named(arch).platform
    with (
        _empty_cache(),
        chosen_for(arch),
        mock.patch.object(launch, "_Handover", wraps=launch._Handover) as handover,
        mock.patch.object(launcher, "TritonKernel", wraps=launcher.TritonKernel) as launched,
        mock.patch.object(launcher, "get_arch_details", return_value=arch),
    ):
        jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
    [kernel], (_, warps, _, shared_bytes, *_) = handover.call_args.args, launched.call_args.args
    if platform == "cuda":
        return _read_ptx(kernel.asm["ptx"], shared_bytes), kernel.asm["ttgir"], 32 * warps
    return _read_amd(kernel.asm["amdgcn"], shared_bytes), kernel.asm["ttgir"], 64 * warps


def _for_amd(arch, function, args):
    import triton
    from triton.backends.compiler import GPUTarget

    modules, lower = [], lowering.lower_jaxpr_to_triton_module

    def keep_module(*args, **kwargs):
        result = lower(*args, **kwargs)
        modules.append(result.module.operation.get_asm())
        return result

    absent = jax.sharding.AbstractDevice(device_kind=arch, num_cores=None, platform="rocm")
    with (
        mock.patch.object(lowering, "lower_jaxpr_to_triton_module", keep_module),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=absent)),
    ):
        program = jax.jit(function).trace(*args).lower(lowering_platforms=("rocm",)).as_text()
    [module] = modules
    options = {name: _count(rf"{name} = (\d+)", program) for name in ("num_warps", "num_stages")}
    with _empty_cache() as folder:
        path = pathlib.Path(folder, "kernel.ttir")
        path.write_text(module)
        kernel = triton.compile(str(path), GPUTarget("hip", arch, device_named(arch).warp_threads), options)
        return _read_amd(kernel.asm["amdgcn"], kernel.metadata.shared)


def _cuda_root():
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    return next(ptxas.parents[1] for root in roots for ptxas in pathlib.Path(root).glob("*/bin/ptxas"))


def _nvidia_tool(name, *args):
    done = subprocess.run([_cuda_root() / "bin" / name, *args], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@functools.cache
def _recording_toolkit():
    """A CUDA folder whose ptxas keeps its input, because XLA dumps no PTX for a Triton kernel."""
    folder = tempfile.TemporaryDirectory()
    root = pathlib.Path(folder.name)
    (root / "nvvm").symlink_to(_cuda_root() / "nvvm")
    (root / "bin").mkdir()
    (root / "bin/nvlink").symlink_to(_cuda_root() / "bin/nvlink")
    keep = f'grep -qs "entry pallas_gemm" -- "$1" && cp "$1" "{root}/kernel.ptx"'
    (root / "bin/ptxas").write_text(f'#!/bin/sh\n{keep}\nexec "{_cuda_root()}/bin/ptxas" "$@"\n')
    (root / "bin/ptxas").chmod(0o755)
    return folder


def _read_ptx(ptx, shared_bytes, launches=()):
    with tempfile.TemporaryDirectory() as folder:
        source, binary = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = _nvidia_tool("ptxas", "-v", "-arch", re.search(r"\.target (\w+)", ptx)[1], source, "-o", binary)
        registers, spills = _count(r"Used (\d+) registers", report), _count(r"(\d+) bytes spill", report)
        return Build(report + _nvidia_tool("nvdisasm", binary), registers, spills, shared_bytes, launches)


def _for_nvidia(arch, function, args):
    toolkit = _recording_toolkit().name
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_gpu_cuda_data_dir": toolkit}
        compiled = absent_gpu.compile_for(device_named(arch).capability, function, *args, compiler_options=options)
        [thunks] = pathlib.Path(folder).glob("*thunk_sequence.txt")
        shared_bytes = _count(r"pallas_gemm.* (?:shared_memory: |shmem_bytes=)(\d+)", thunks.read_text())
        ptx = pathlib.Path(shutil.move(f"{toolkit}/kernel.ptx", folder)).read_text()
    return _read_ptx(ptx, shared_bytes, tuple(compiled.launches))
