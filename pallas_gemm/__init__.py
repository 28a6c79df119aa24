"""Grouped, skinny and block-scaled GEMM kernels for JAX, written in Pallas."""

from pallas_gemm import configs, testing
from pallas_gemm._checkpoint import load_weight
from pallas_gemm._dispatch import UnsupportedError
from pallas_gemm._epilogue import COLUMN, ROW, Epilogue, per_expert, swiglu
from pallas_gemm._explain import explain
from pallas_gemm._groups import Groups
from pallas_gemm._moe import moe
from pallas_gemm._ops import grouped_matmul, matmul
from pallas_gemm._qarray import QArray
from pallas_gemm._quantize import dequantize, prepare, quantize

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
    "load_weight",
    "matmul",
    "moe",
    "per_expert",
    "prepare",
    "quantize",
    "swiglu",
    "testing",
]
