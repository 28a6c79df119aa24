"""Two patches to Mosaic that only save compile time. Each does nothing unless it finds JAX as it expects."""

import functools
import sys

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm


def _find(owner: object, *names: str) -> object:
    return functools.reduce(lambda found, name: getattr(found, name, None), names, owner)


def cache_ptxas_version() -> None:
    """Mosaic runs ptxas to ask its version for every conversion of a bool, which adds half a second to a kernel."""
    extension = _find(sys.modules.get("jax.experimental.mosaic.gpu.fragmented_array"), "mgpu_lib", "_mosaic_gpu_ext")
    if callable(ask := _find(extension, "_get_ptxas_isa_version")):
        vars(extension)["_get_ptxas_isa_version"] = functools.cache(ask)


def copy_descriptors_by_words(launch_context: object) -> None:
    """Mosaic's host code holds them as an array of bytes, each of which LLVM then optimizes as a value of its own."""
    callbacks = _find(launch_context, "scratch", "host_init")
    if isinstance(callbacks, list) and not callbacks:
        callbacks.append(_retype_as_words)


def _retype_as_words(*args: object) -> None:
    match args:
        case [ir.Value(owner=llvm.AllocaOp() as allocation) as buffer]:
            array, users = allocation.elem_type.value, [use.owner for use in buffer.uses]
        case _:
            return
    is_bytes = isinstance(array, llvm.ArrayType) and array.element_type == ir.IntegerType.get_signless(8)
    if is_bytes and array.num_elements % 8 == 0 and [user.name for user in users] == ["llvm.load"]:
        words = llvm.ArrayType.get(ir.IntegerType.get_signless(64), array.num_elements // 8)
        allocation.elem_type = ir.TypeAttr.get(words)
        users[0].result.set_type(words)
