"""The builds of the handler and of the kernels in ffi/hip. Bazel uses the same names and flags."""

import dataclasses
import functools
import pathlib
from typing import NamedTuple

from pallas_gemm._backends.native import compilers, store
from pallas_gemm._backends.native.compilers import Build
from pallas_gemm._core import Device
from pallas_gemm.configs import HipConfig

_KERNEL = "hip/kernel.cc"
# The kernel uses no header and no library, so any clang will do, with or without ROCm.
_CLANG_FLAGS = (
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-mcode-object-version=5", "-O3"),
    *("-nogpuinc", "-nogpulib", "-nostdlibinc", "-ffreestanding"),
)


class Variant(NamedTuple):
    """All that is compiled into a kernel."""

    dtype: str
    out_dtype: str
    transpose_rhs: bool
    config: HipConfig


def of_handler(platform: str) -> Build:
    return compilers.for_cpu(f"hip_{platform}.so", "hip/handler.cc", f"-DPG_{platform.upper()}")


def of_kernel(variant: Variant, device: Device) -> Build:
    macros = {"type": f"k{variant.dtype.title()}", "out_type": f"k{variant.out_dtype.title()}"}
    macros |= {"transpose_rhs": str(int(variant.transpose_rhs)), **dataclasses.asdict(variant.config)}
    defines = [f"-DPG_{name.upper()}={value}" for name, value in macros.items()]
    stem = "_".join(["hip", device.arch, *map(str, macros.values())])
    if device.simulated:
        return compilers.for_cpu(f"{stem}.so", _KERNEL, "-fno-strict-aliasing", f"-D__{device.arch}__", *defines)
    if device.platform == "cuda":
        flags = ("-std=c++17", "-x", "cu", "-cubin", f"-arch={device.arch}", *defines)
        return Build(f"{stem}.cubin", device.arch, (_KERNEL,), flags)
    flags = ("-std=c++17", *_CLANG_FLAGS, f"--offload-arch={device.arch}", *defines)
    return Build(f"{stem}.hsaco", device.arch, (_KERNEL,), flags)


def _read(path: pathlib.Path) -> bytes:
    image = store.unsealed(path.read_bytes())
    if not image.startswith(b"\x7fELF"):
        raise store.Unusable("its compiler wrote something that is no kernel")
    return image


@functools.cache
def image(build: Build) -> bytes | str:
    """The compiled kernel, or why there is none. A process tries once."""
    try:
        return store.obtain(build, _read)
    except store.Unusable as reason:
        return str(reason)
