"""All inline PTX. A function that wraps one instruction has its mnemonic for a name, so the manual can be searched."""

# ruff: noqa: F403
from pallas_gemm._backends.mosaic.ptx.arithmetic import *
from pallas_gemm._backends.mosaic.ptx.memory import *
from pallas_gemm._backends.mosaic.ptx.tensor_core import *
from pallas_gemm._backends.mosaic.ptx.values import *
from pallas_gemm._backends.mosaic.ptx.warp import *
