"""The mixture-of-experts block."""

from pallas_gemm._moe.block import moe

__all__ = ["moe"]
