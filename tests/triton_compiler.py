"""Compiles Triton kernels for GPUs that are not there, and reads the machine code.

The Triton package needs no device. After Pallas's lowering, XLA compiles for NVIDIA as it would on the device. Its ROCm
plugin needs one, so for AMD the module that Pallas emits goes to the package's compiler.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import itertools
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import warnings
import zlib
from unittest import mock

import jax

from pallas_gemm._backends.triton import compilers, launch, package
from pallas_gemm._compat import triton_launcher
from pallas_gemm._core import device
from pallas_gemm._core.device import Device
from pallas_gemm._dispatch import jax_changes
from tests import absent_gpu, triton_interpreter

HAS_PACKAGE = triton_launcher.why_not_installed() is None
CAN_COMPILE = absent_gpu.CAN_COMPILE and HAS_PACKAGE
_CORES = {"gfx90a": 110, "gfx942": 304, "gfx950": 256, "gfx1250": 256, "sm_80": 108, "sm_100": 148}
_lowerings = itertools.count()


@dataclasses.dataclass(frozen=True)
class Build:
    assembly: str
    registers: int
    spills: int
    shared_bytes: int
    launches: tuple[str, ...] = ()  # Of XLA's program, on NVIDIA.
    ir: str = ""  # Triton's, with layouts. Only the package shows it.


def device_named(arch, simulated=False, name=""):
    return Device("rocm" if arch.startswith("gfx") else "cuda", arch, _CORES.get(arch, 132), simulated, name)


@contextlib.contextmanager
def chosen_for(arch, simulated=False, name=""):
    """Like `simulate`, for any architecture. Unless `simulated`, kernels are traced for the real device.

    JAX keeps traces, so whoever patches the tracing gives the device a `name`.
    """
    key, chosen = f"{arch} {simulated} {name}", device_named(arch, simulated, name)
    with mock.patch.dict(device.SIMULATED_DEVICES, {key: chosen}), device.simulated_arch(key):
        yield


def without_pallas_lowering():
    return mock.patch.object(compilers, "has_pallas_lowering", lambda: False)


@contextlib.contextmanager
def printed_for(arch):
    """Like `simulate`, but the source that the Triton package would get runs in that package's interpreter."""

    def interpreted(kernel, inputs, out, blocks):
        printed = package.printed("kernel", functools.partial(kernel, package), [*inputs, out])
        return jax.pure_callback(
            functools.partial(triton_interpreter.run, "kernel", *printed, out, blocks), out, *inputs
        )

    with chosen_for(arch, simulated=True, name="printed"), mock.patch.object(launch, "_interpreted", interpreted):
        yield


def compile_for(arch, function, *args):
    """Through Pallas's lowering, as where the Triton package is absent."""
    absent = mock.patch.object(triton_launcher, "why_not_installed", return_value="it is absent")
    with chosen_for(arch, name="pallas"), absent, warnings.catch_warnings():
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


def lower_with_package(arch, function, *args):
    """The program, and the binaries that it launches."""
    with (
        _empty_cache(),
        chosen_for(arch, name=f"package {next(_lowerings)}"),
        without_pallas_lowering(),
        mock.patch.object(jax_changes, "NEWEST_CHECKED", jax.__version_info__),  # Or a trial would be launched too.
        mock.patch.object(triton_launcher, "launch", wraps=triton_launcher.launch) as launched,
    ):
        program = jax.jit(function).trace(*args).lower(lowering_platforms=(device_named(arch).platform,))
    return program.as_text(), [call.args[0] for call in launched.call_args_list]


def build_of(binary):
    """For NVIDIA, the ptxas that JAX would use assembles it."""
    reader, language = (_read_ptx, "ptx") if "ptx" in binary.asm else (_read_amd, "amdgcn")
    return dataclasses.replace(reader(binary.asm[language], binary.metadata.shared), ir=binary.asm["ttgir"])


def compile_with_package(arch, function, *args):
    """Returns a build for each launch."""
    return list(map(build_of, lower_with_package(arch, function, *args)[1]))


def kernel_call(program):
    """The protocol buffer in which a program with one launch describes it to jaxlib."""
    [text] = re.findall(rb'opaque = "(.*?)"', program.encode())
    return zlib.decompress(
        re.sub(rb"\\(\w\w|.)", lambda code: bytes.fromhex(code[1].decode().replace("\\", "5C")), text)
    )


def field(message, *numbers):
    """The field of a protocol buffer that has each of these numbers in turn."""
    stream = io.BytesIO(message)

    def varint():
        [byte] = stream.read(1)
        return byte if byte < 128 else byte - 128 + (varint() << 7)

    while True:
        number, is_bytes = divmod(varint(), 8)
        value = stream.read(varint()) if is_bytes else varint()
        if number == numbers[0]:
            return field(value, *numbers[1:]) if numbers[1:] else value


def _for_amd(arch, function, args):
    import triton
    from jax._src.pallas.triton import lowering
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
