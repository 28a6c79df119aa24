"""The operands of a product under `recipe="fp8"`."""

from typing import Any

import jax

from pallas_gemm._core import Arrays
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.qarray import QArray
from pallas_gemm._primitives.operation import Contraction
from pallas_gemm._primitives.quantize import Plain, Quantize


def quantized_operands(product: Contraction, arrays: Arrays, transpose_rhs: bool) -> Arrays:
    """For one device's shards. The weights come back as `[..., N, K]`."""

    def quantized(array: jax.Array, format: str) -> QArray:
        operation = Quantize(device=product.device, backend=product.backend, format=FORMATS[format], rounding="exact")
        return QArray.tree_unflatten(format, [*operation.encode(Plain(array, None)), None])

    def weights(w: jax.Array) -> Any:
        # Square blocks survive a transpose, so the forward product and `dx` share one quantization.
        q = quantized(w, "fp8_128x128")
        return q if transpose_rhs else jax.tree.map(lambda leaf: leaf.mT, q)

    return arrays._replace(x=quantized(arrays.x, "fp8_1x128"), w=tuple(map(weights, arrays.w)))
