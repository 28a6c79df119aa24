"""Flax NNX layers on the package's products."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError("pallas_gemm.nn needs Flax: install pallas-gemm with its `flax` extra", name="flax")

from pallas_gemm.nn._linear import Linear
from pallas_gemm.nn._lora import MultiLoRA
from pallas_gemm.nn._moe import MoE
from pallas_gemm.nn._weights import Quantized

__all__ = ["Linear", "MoE", "MultiLoRA", "Quantized"]
