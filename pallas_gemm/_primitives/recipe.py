"""The operands of a product under `recipe="fp8"`."""

import jax

from pallas_gemm._core import Arrays
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.qarray import QArray
from pallas_gemm._primitives.operation import Contraction
from pallas_gemm._primitives.quantize import Plain, Quantize


def quantized_operands(product: Contraction, arrays: Arrays, transpose_rhs: bool) -> Arrays:
    """For one device's shards. The weights come back as `[..., N, K]`."""

    def quantized(array: jax.Array, format: str, transposed: bool) -> QArray:
        operation = Quantize(device=product.device, backend=product.backend, format=FORMATS[format], rounding="exact")
        leaves = operation.encode_transposed(array) if transposed else operation.encode(Plain(array, None))
        return QArray.tree_unflatten(format, [*leaves, None])

    # Square blocks survive a transpose, so the forward product and `dx` meet the same numbers.
    weights = tuple(quantized(w, "fp8_128x128", transposed=not transpose_rhs) for w in arrays.w)
    return arrays._replace(x=quantized(arrays.x, "fp8_1x128", transposed=False), w=weights)
