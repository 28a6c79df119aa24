"""Grouped, skinny and block-scaled GEMM kernels for JAX, written in Pallas."""

from pallas_gemm import configs, lax, testing
from pallas_gemm._api.explain import explain
from pallas_gemm._api.products import grouped_matmul, matmul
from pallas_gemm._api.quantize import dequantize, prepare, quantize
from pallas_gemm._checkpoint import load_weight
from pallas_gemm._core.grouping import Groups
from pallas_gemm._dispatch import UnsupportedError
from pallas_gemm._epilogue import COLUMN, ROW, Epilogue, per_expert, swiglu
from pallas_gemm._formats.qarray import QArray
from pallas_gemm._moe import moe

__all__ = [
    "COLUMN",
    "ROW",
    "Epilogue",
    "Groups",
    "QArray",
    "UnsupportedError",
    "configs",
    "dequantize",
    "explain",
    "grouped_matmul",
    "lax",
    "load_weight",
    "matmul",
    "moe",
    "per_expert",
    "prepare",
    "quantize",
    "swiglu",
    "testing",
]
