"""What a Mosaic kernel needs of JAX's private modules to be traced and lowered. It uses none of the interpreter's.

Private names are looked up on import, which is how dispatch learns that one is gone.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.core import _memory_effect, _pdl_effect
from jax._src.pallas.mosaic_gpu.lowering import LoweringRuleContext, _ensure_fa, register_lowering_rule
from jax._src.state import ReadEffect, WriteEffect
from jax.experimental.mosaic import gpu as mgpu
from jax.extend import core
from jaxlib.mlir import ir

from pallas_gemm._compat import compile_time

compile_time.cache_ptxas_version()
_get_tma_desc = mgpu.LaunchContext._get_tma_desc

native_p = core.Primitive("pallas_gemm_native")
native_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Lowering:
    """What a native operation may ask of the kernel it is lowered into."""

    _context: LoweringRuleContext

    @property
    def warp_leader(self) -> Any:
        return self._context.module_ctx.single_warp_lane_predicate

    @property
    def warpgroup_leader(self) -> Any:
        return self._context.module_ctx.single_wg_lane_predicate

    def tensor_map(
        self, ref: ir.Value, box: tuple[int, ...], view: mgpu.MemRefTransform | None = None, swizzle: int | None = 128
    ) -> ir.Value:
        """Returns the TMA descriptor for boxes of a kernel argument."""
        compile_time.copy_descriptors_by_words(self._context.launch_ctx)
        return _get_tma_desc(self._context.launch_ctx, ref, (view,) if view else (), None, box, swizzle, None)


def native(emit: Callable[..., Any], *args: Any, results: Any = None, writes: Sequence[Any] = ()) -> Any:
    """Calls `emit(lowering, *args)` when the kernel is lowered, like `plgpu.inline_mgpu`.

    Unlike it, this also passes barriers. `args` and `results` are pytrees; refs arrive as memrefs, and
    values as fragmented arrays.
    """
    leaves, tree = jax.tree.flatten(args)
    shapes, result_tree = jax.tree.flatten(results)
    written = tuple(index for index, leaf in enumerate(leaves) if any(leaf is ref for ref in writes))
    outputs = native_p.bind(*leaves, emit=emit, tree=tree, shapes=tuple(shapes), written=written)
    return jax.tree.unflatten(result_tree, outputs)


def modelled(rule: Callable[..., None], *args: Any) -> None:
    """Has the interpreter call `rule(machine, *args)`. Refs arrive as handles for it, and scalars as ints."""
    native(rule, *args, writes=[leaf for leaf in jax.tree.leaves(args) if _is_ref(jax.typeof(leaf))])


def _is_ref(aval: jax.core.AbstractValue) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


@native_p.def_effectful_abstract_eval
def _native_abstract_eval(*avals: Any, emit: Any, tree: Any, shapes: Any, written: Any) -> Any:
    reads = [ReadEffect(index) for index, aval in enumerate(avals) if _is_ref(aval)]
    effects = {_memory_effect, *reads, *map(WriteEffect, written)}
    return [jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes], effects


@register_lowering_rule(native_p, mgpu.LoweringSemantics.Lane)
def _native_lowering(context: Any, *values: Any, emit: Any, tree: Any, shapes: Any, written: Any) -> Any:
    leaves = [
        value if _is_ref(aval) else _ensure_fa(value, aval.dtype)
        for value, aval in zip(values, context.avals_in, strict=True)
    ]
    outputs = emit(Lowering(context), *jax.tree.unflatten(tree, leaves))
    return jax.tree.leaves(outputs, is_leaf=lambda value: isinstance(value, mgpu.FragmentedArray))


def allow_early_launch() -> None:
    """Gives the kernel the launch attribute that `griddepcontrol_wait` gives it, without the wait."""
    _early_launch_p.bind()


_early_launch_p = core.Primitive("pallas_gemm_early_launch")
_early_launch_p.multiple_results = True
_early_launch_p.def_effectful_abstract_eval(lambda: ((), {_pdl_effect}))
register_lowering_rule(_early_launch_p, mgpu.LoweringSemantics.Lane)(lambda context: ())


def fragmented_array(registers: np.ndarray, layout: mgpu.TiledLayout, is_signed: bool | None) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)
