"""Compiles for a GPU that is not there, and reads the machine code.

Mosaic fixes its target at the first compilation, so any GPU but Hopper needs a process of its own.
"""

import atexit
import concurrent.futures
import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import jax.experimental.mosaic.gpu  # Sets CUDA_ROOT, which must outlast the patched environment below.
from jax.experimental import topologies
from jax.experimental.layout import Format

CAN_COMPILE = importlib.util.find_spec("jax_cuda13_plugin") is not None

_GPUS = {  # Name, multiprocessors, and a block's KiB of shared memory.
    80: ("NVIDIA A100", 108, 163),
    89: ("NVIDIA L40", 142, 99),
    90: ("NVIDIA H100", 132, 227),
    100: ("NVIDIA B200", 148, 227),
    103: ("NVIDIA B300", 148, 227),
    120: ("NVIDIA RTX PRO 6000", 188, 99),
}
_COMMON = {
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3_350_000_000_000,
}

# XLA's defaults, which conftest.py turns off to compile for the CPU sooner.
_OPTIMIZED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}

_dumps_by_kernels = {}  # jax 0.12 compiles a kernel once in a process, and dumps it only then.


@dataclasses.dataclass(frozen=True)
class Compiled:
    hlo: str
    temporary_bytes: int
    passes: str  # The MLIR after each pass.
    ptx: str
    sass: str
    report: str  # What ptxas said.

    @property
    def launches(self):
        """The entry computation's operations, without those that do no work."""
        operations = re.findall(r" = (?:\(.*?\)|\S+) ([a-z-]+)\(", self.hlo.split("\nENTRY")[1])
        return [
            name
            for name in operations
            if name not in ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
        ]

    @property
    def spilled_bytes(self):
        counts = re.findall(r"(\d+) bytes spill", self.report)
        assert counts, "ptxas gave no report"
        return sum(map(int, counts))


def devices(capability, count):
    name, cores, kibibytes = _GPUS[capability]
    features = "feature_extension: ACCELERATED_FEATURES" * (capability >= 110)  # Mosaic asks for it from SM110 on.
    version = f"{{ major: {capability // 10} minor: {capability % 10} {features} }}"
    fields = {"name": f'"{name}"', "cuda_compute_capability": version, "core_count": cores, **_COMMON}
    fields |= {"shared_memory_per_block_optin": kibibytes * 1024, "shared_memory_per_core": (kibibytes + 1) * 1024}
    info = " ".join(f"{field}: {value}" for field, value in fields.items())
    versions = "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 19 }"
    target = f'platform_name: "CUDA" device_description_str: "{name}" {versions} gpu_device_info {{ {info} }}'
    return topologies.get_topology_desc(platform="cuda", topology=f"1x1x{count}", target_config=target).devices


def compile_for(capability, function, *args, compiler_options=None):
    [device] = devices(capability, 1)
    placed = jax.sharding.SingleDeviceSharding(device)

    def on_device(array):
        layout = array.format.layout if isinstance(array, jax.Array) else None
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=Format(layout, placed))

    args = jax.tree.map(on_device, args)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
        jax.default_device(device),
    ):
        compiled = jax.jit(function, compiler_options=_OPTIMIZED | (compiler_options or {})).lower(*args).compile()

        def dumped(pattern):
            return "\n".join(path.read_text() for path in pathlib.Path(folder).glob(pattern))

        temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        hlo, dumps = compiled.as_text(), [*map(dumped, ("*passes.log", "*.ptx", "*.sass*", "*.ptxas"))]
        kernels = frozenset(re.findall(r'kernel_hash = "(.*?)", ', hlo))
        return Compiled(hlo, temporary_bytes, *_dumps_by_kernels.setdefault(kernels, dumps))


@functools.cache
def process_for(capability):
    """Submit to it all that compiles for this GPU."""
    process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    atexit.register(process.shutdown)
    return process


compile_for_h100 = functools.partial(compile_for, 90)
