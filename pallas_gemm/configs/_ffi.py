import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class FfiConfig(Config):
    """The shape of the CUDA-core kernels, which docs/ffi.md describes. The CPU handler ignores it.

    Attributes:
      tile_m: Rows of the result, whichever groups they are in, for a block of the tile kernel or a warp of the other.
      tile_k: Elements of K that are held at once. Less than K rules out the strip kernel.
      warps: Warps in a block.
    """

    backend: ClassVar[str] = "ffi"

    tile_m: int = 64
    tile_k: int = 16
    warps: int = 4
