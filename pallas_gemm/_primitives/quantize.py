"""Quantizing as a primitive, so that lowering can choose a kernel, a loop or jax.numpy for each device's shard."""

import dataclasses
import importlib
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._dispatch import jax_changes
from pallas_gemm._formats import FLOAT_SCALES, Format, Rounding, codec
from pallas_gemm._formats.strips import encode_in_strips
from pallas_gemm._primitives.folding import leading_shape
from pallas_gemm._primitives.operation import Launcher, Operation, define
from pallas_gemm._primitives.splits import Signature, Split, whole_blocks

# They are imported on demand, because importing Pallas is slow.
_KERNELS = {"fp8_1x128": "quantize_kernel", "fp8_128x128": "square_kernel"}


class Plain(NamedTuple):
    array: Any  # [*lead, r, k]
    global_scale: jax.Array | None  # It broadcasts to [*lead, r, 1].


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantize(Operation):
    """It returns the leaves of a `QArray`."""

    format: Format
    rounding: Rounding
    k_axes: tuple[str, ...] = ()  # The mesh axes along which K has been cut.

    def signature(self, arrays: Plain) -> Signature:
        format, (*_, r, k) = self.format, arrays.array.shape
        shape = (*leading_shape(arrays, arrays.array.ndim - 2), r, k)
        pieces = {f"lead{axis}": size for axis, size in enumerate(shape[:-2])}
        pieces |= {"r": whole_blocks(r, format.block_rows), "k": whole_blocks(k, format.k_unit)}
        results = [(format.values_shape(shape), format.values_dtype)]
        results += [(format.scales_shape(shape), format.scale_dtypes[0])]
        results += [((*shape[:-1], 1), np.dtype(np.float32))] * format.has_global_scale
        inputs = [(leaf.shape, (*pieces,)) for leaf in jax.tree.leaves(arrays)]
        return Signature.of(inputs, [(*each, (*pieces,)) for each in results], pieces, matrices=1)

    def run_shard(self, arrays: Plain, split: Split, launch: Launcher) -> list[jax.Array]:
        return dataclasses.replace(self, k_axes=split.axes.get("k", ())).run(arrays, launch)

    def run(self, arrays: Plain, launch: Launcher) -> list[jax.Array]:
        return self.encode(arrays)

    def encode(self, arrays: Plain) -> list[jax.Array]:
        array = jnp.broadcast_to(arrays.array, leading_shape(arrays, arrays.array.ndim))
        if (kernel := self._kernel(array)) and kernel.takes(array):
            return kernel.run(array)
        encode = encode_in_strips if self._platform == "cpu" else codec.encode
        return jax.tree.leaves(encode(array, arrays.global_scale, self.format, self.rounding, self.k_axes))

    def encode_transposed(self, array: jax.Array) -> list[jax.Array]:
        """The leaves of `array.mT`, for a format whose blocks are square, and so survive a transpose."""
        if (kernel := self._kernel(array)) and kernel.takes(array, transposed=True):
            return kernel.run(array, transposed=True)
        return [leaf.mT for leaf in self.encode(Plain(array, None))]

    @property
    def _platform(self) -> str | None:
        return None if self.backend == "xla" or self.device.simulated else self.device.arch

    def _kernel(self, array: jax.Array) -> ModuleType | None:
        name = _KERNELS.get(self.format.name)
        if name is None or (self._platform, self.rounding) != ("sm_90", "exact") or array.dtype not in FLOAT_SCALES:
            return None
        if jax_changes.why_set_aside("skinny", self.device):
            return None
        return importlib.import_module(f"pallas_gemm._backends.mosaic.auxiliary.{name}")


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "pg.quantize cannot be differentiated, because it rounds. Apply jax.lax.stop_gradient to its arguments."
    )


quantized_leaves = define("pallas_gemm_quantize", jvp=_refuse_derivative)
