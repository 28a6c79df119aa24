"""One frozen config for each backend. Passing one as `config=` also chooses its backend."""

from pallas_gemm.configs._base import Config
from pallas_gemm.configs._blackwell import BlackwellConfig
from pallas_gemm.configs._ffi import FfiConfig
from pallas_gemm.configs._gluon import GluonConfig
from pallas_gemm.configs._gradient import GradientConfig
from pallas_gemm.configs._hip import HipConfig
from pallas_gemm.configs._hopper import HopperConfig
from pallas_gemm.configs._skinny import SkinnyConfig
from pallas_gemm.configs._triton import TritonConfig
from pallas_gemm.configs._xla import XlaConfig

__all__ = [
    "BlackwellConfig",
    "Config",
    "FfiConfig",
    "GluonConfig",
    "GradientConfig",
    "HipConfig",
    "HopperConfig",
    "SkinnyConfig",
    "TritonConfig",
    "XlaConfig",
]
