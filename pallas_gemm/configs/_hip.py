import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class HipConfig(Config):
    """The shape of the HIP kernel, which is compiled for each config. docs/hip.md has the limits.

    Attributes:
      block_m, block_n: Rows and columns of the result in a block's tile.
      block_k: Terms in a slot of the rings.
      warp_m, warp_n: A consumer warp's share of the rows and columns. Multiples of 16 that divide the block's.
      warp_k: Terms that a consumer takes into registers at once. A multiple of 32 that divides `block_k`.
      a_warps, b_warps: The producers of `x` and of `w`.
      consumer_warps: One for each warp tile in the block's tile.
      stages: Slots in each ring.
    """

    backend: ClassVar[str] = "hip"

    block_m: int = 128
    block_n: int = 128
    block_k: int = 32
    warp_m: int = 64
    warp_n: int = 64
    warp_k: int = 32
    a_warps: int = 2
    b_warps: int = 2
    consumer_warps: int = 4
    stages: int = 3
