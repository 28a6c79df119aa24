"""Compiles a kernel with the Triton package, and launches it through jaxlib. Triton is imported only to compile.

jaxlib's launcher is described by a protocol buffer, `jaxlib/gpu/triton.proto`. Its Python classes cannot set the field
that holds machine code. On ROCm they name a file instead, which the launcher deletes, so that no such program could be
cached or exported. The message is therefore written here.
"""

import functools
import hashlib
import importlib.metadata
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from pallas_gemm._core import Device

TARGET = "triton_kernel_call_ffi"
_ROCM_WARP_THREADS = 64  # The launcher counts a block's threads in these, whatever the chip has.
_OLDEST = "3.9"  # As in the extras. PyTorch often brings an older Triton.
_ALIGNMENT_BYTES = 16


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


@functools.cache
def why_not_installed(extra: str = "triton") -> str | None:
    try:
        found = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if _release(found) < _release(_OLDEST):
        return f"it needs the extra pallas-gemm[{extra}], for triton {_OLDEST} or later (found {found})"
    return None


def _ptx_version(capability: int) -> int:
    """The oldest that has the GPU's instructions, because JAX's ptxas assembles it and may be older than Triton's."""
    return 84 if capability <= 90 else {100: 87, 120: 87, 103: 88, 121: 88}.get(capability, 90)


def build(
    source: type, kernel: Any, pointees: Sequence[str], constants: Mapping[str, Any], device: Device, **options: int
) -> Any:
    """`source` is the `ASTSource` of the kernel's language. The kernel takes pointers first, and then `constants`."""
    import triton
    from triton.backends.compiler import GPUTarget

    types = [*(f"*{pointee}" for pointee in pointees), *["constexpr"] * len(constants)]
    hints = {(index,): [["tt.divisibility", _ALIGNMENT_BYTES]] for index in range(len(pointees))}
    options |= {"enable_fp_fusion": False}
    if device.platform == "cuda":
        target = GPUTarget("cuda", device.capability, device.warp_threads)
        options |= {"ptx_version": _ptx_version(device.capability), "enable_reflect_ftz": False}
    else:
        target = GPUTarget("hip", device.arch, device.warp_threads)
    signature = dict(zip(kernel.arg_names, types, strict=True))
    binary = triton.compile(source(kernel, signature, constants, hints), target, options)
    if (need := binary.metadata.shared) > device.shared_bytes:
        # This is how XLA's own Triton fails, and `tune` then passes over the config.
        limit = f"{need} bytes of shared memory, and {device.arch} has {device.shared_bytes}"
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: with this config, the kernel needs {limit}")
    return binary


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(fields: Mapping[int, int | bytes]) -> bytes:
    """Encodes fields by their numbers."""
    return b"".join(
        _varint(8 * number) + _varint(value)
        if isinstance(value, int)
        else _varint(8 * number + 2) + _varint(len(value)) + value
        for number, value in fields.items()
    )


def _kernel_message(binary: Any) -> bytes:
    about = binary.metadata
    name, threads = about.name.encode(), about.num_warps * about.target.warp_size
    # The fields are: 1 name, 2 warps, 3 shared bytes, 4 PTX, 6 compute capability, 10 CTAs in a cluster, 11 image.
    if about.target.backend == "cuda":
        ptx = binary.asm["ptx"].encode()
        return _message({1: name, 2: about.num_warps, 3: about.shared, 4: ptx, 6: about.target.arch, 10: 1})
    code = binary.asm["hsaco"]
    digest = hashlib.sha256(code).hexdigest().encode()  # The launcher keeps loaded images by name and PTX.
    image = _message({1: code, 2: name, 3: about.shared})
    return _message({1: name, 2: threads // _ROCM_WARP_THREADS, 3: about.shared, 4: digest, 10: 1, 11: image})


def launch(binary: Any, name: str, inputs: Sequence[jax.Array], out: jax.ShapeDtypeStruct, blocks: int) -> jax.Array:
    """Runs what `build` returned, whose pointers are to the inputs and then to the result."""
    pointer = _message({5: _message({1: _message({2: _ALIGNMENT_BYTES})})})
    call = _message({1: _kernel_message(binary), 2: blocks, 3: 1, 4: 1}) + pointer * (len(inputs) + 1)
    result = jax.ffi.ffi_call(TARGET, out)(*inputs, opaque=zlib.compress(_message({1: call, 4: name.encode()})))
    return lax.optimization_barrier(result)  # As for Mosaic: XLA must not update a slice of it in place.
