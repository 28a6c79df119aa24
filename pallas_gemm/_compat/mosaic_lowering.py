"""Every use of JAX's private modules, so that a new JAX release is checked against one file."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import state
from jax._src.lib import xla_client
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import lowering
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu.fragmented_array import mgpu_lib
from jax.extend import core
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_gemm._compat import interpreter

# Mosaic runs ptxas to ask its version for every conversion of a bool, which adds half a second to a kernel.
if (_extension := getattr(mgpu_lib, "_mosaic_gpu_ext", None)) and hasattr(_extension, "_get_ptxas_isa_version"):
    _extension._get_ptxas_isa_version = functools.cache(_extension._get_ptxas_isa_version)

_native_p = core.Primitive("pallas_gemm_native")
_native_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Lowering:
    """What a native operation may ask of the kernel it is lowered into."""

    _context: Any

    @property
    def warp_leader(self) -> Any:
        return self._context.module_ctx.single_warp_lane_predicate

    @property
    def warpgroup_leader(self) -> Any:
        return self._context.module_ctx.single_wg_lane_predicate

    def tensor_map(
        self, ref: Any, box: tuple[int, ...], view: mgpu.MemRefTransform | None = None, swizzle: int | None = 128
    ) -> Any:
        """The TMA descriptor for boxes of a kernel argument."""
        launch = self._context.launch_ctx
        if not launch.scratch.host_init:
            launch.scratch.host_init.append(_copy_descriptors_by_words)
        return launch._get_tma_desc(ref, (view,) if view else (), None, box, swizzle, None)


def _copy_descriptors_by_words(buffer: Any) -> None:
    """Mosaic's host code holds them as an array of bytes, each of which LLVM then optimizes as a value of its own."""
    allocation, size = buffer.owner, llvm.ArrayType(buffer.owner.elem_type.value).num_elements
    words = llvm.ArrayType.get(ir.IntegerType.get_signless(64), size // 8)
    [load] = (use.owner for use in buffer.uses)
    allocation.elem_type = ir.TypeAttr.get(words)
    load.result.set_type(words)


def native(emit: Callable[..., Any], *args: Any, results: Any = (), writes: Sequence[Any] = ()) -> Any:
    """Calls `emit(lowering, *args)` when the kernel is lowered, like `plgpu.inline_mgpu`.

    Unlike it, this also passes barriers. `args` and `results` are pytrees; refs arrive as memrefs, and
    values as fragmented arrays.
    """
    leaves, tree = jax.tree.flatten(args)
    shapes, result_tree = jax.tree.flatten(results)
    written = tuple(index for index, leaf in enumerate(leaves) if any(leaf is ref for ref in writes))
    outputs = _native_p.bind(*leaves, emit=emit, tree=tree, shapes=tuple(shapes), written=written)
    return jax.tree.unflatten(result_tree, outputs)


@_native_p.def_effectful_abstract_eval
def _native_abstract_eval(*avals: Any, emit: Any, tree: Any, shapes: Any, written: Any) -> Any:
    reads = [state.ReadEffect(index) for index, aval in enumerate(avals) if isinstance(aval, state.AbstractRef)]
    effects = {gpu_core._memory_effect, *reads, *map(state.WriteEffect, written)}
    return [jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes], effects


@lowering.register_lowering_rule(_native_p, mgpu.LoweringSemantics.Lane)
def _native_lowering(context: Any, *values: Any, emit: Any, tree: Any, shapes: Any, written: Any) -> Any:
    leaves = [
        value if isinstance(aval, state.AbstractRef) else lowering._ensure_fa(value, aval.dtype)
        for value, aval in zip(values, context.avals_in, strict=True)
    ]
    outputs = emit(Lowering(context), *jax.tree.unflatten(tree, leaves))
    return jax.tree.leaves(outputs, is_leaf=lambda value: isinstance(value, mgpu.FragmentedArray))


def allow_early_launch() -> None:
    """Gives the kernel the launch attribute that `griddepcontrol_wait` gives it, without the wait."""
    _early_launch_p.bind()


_early_launch_p = core.Primitive("pallas_gemm_early_launch")
_early_launch_p.multiple_results = True
_early_launch_p.def_effectful_abstract_eval(lambda: ((), {gpu_core._pdl_effect}))
lowering.register_lowering_rule(_early_launch_p, mgpu.LoweringSemantics.Lane)(lambda context: ())


def fragmented_array(registers: Any, layout: Any, is_signed: bool | None) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def interpreter_params() -> Any:
    # Copies that share a modelled TMA thread are ordered, which would hide races between them.
    return InterpretGPUParams(detect_races=True, num_tma_threads_per_device=1024)


@functools.cache
def _interpreter_device() -> Any:
    """A CPU device of our own, with a host thread for each thread of a cluster to block in.

    The default one has a thread for each core, and on a small machine the interpreter deadlocks there.
    """
    with mock.patch.dict(os.environ, PJRT_NPROC="32"):
        client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.local_devices()[0]


class Interpreter:
    """Runs one function that holds an interpreted kernel, and raises if the kernel has a race."""

    _lock = threading.Lock()  # The interpreter's memory is global.

    def __init__(self, function: Callable[..., jax.Array]) -> None:
        self._function = jax.jit(function)
        self._threads: dict[Any, Any] = {}
        self._compiling = threading.Lock()

    def __call__(self, *arrays: Any) -> np.ndarray:
        own_threads = mock.patch.object(thread_map, "_run_jaxpr", self._run_thread)
        with self._lock, jax.enable_x64(False), own_threads, interpreter.installed():
            try:
                result = np.asarray(self._function(*self._moved(arrays)))
                if gpu_callbacks.get_races().races_found:  # jax 0.11 only prints a race.
                    raise RuntimeError("the interpreter found a race in the kernel")
            finally:
                gpu_callbacks.reset_gpu_interpret_mode_state()
        return result

    def _moved(self, arrays: Any) -> Any:
        return jax.device_put(jax.tree.map(np.asarray, arrays), _interpreter_device())

    def _run_thread(self, jaxpr: Any, consts: Any, *args: Any) -> None:
        consts, args = self._moved((consts, args))
        with self._compiling, jax.enable_x64(False):  # Or each thread would compile the same program.
            if jaxpr not in self._threads:
                self._threads[jaxpr] = jax.jit(functools.partial(thread_map._run, jaxpr)).lower(consts, *args).compile()
        jax.block_until_ready(self._threads[jaxpr](consts, *args))
