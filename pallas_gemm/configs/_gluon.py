import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class GluonConfig(Config):
    """The shape of the Gluon kernel. Tile sizes and warp counts are powers of two.

    Attributes:
      block_m, block_n: Rows and columns of the result in a block's tile.
      block_k: Terms in a slot of the rings.
      warp_m, warp_n: A consumer warp's share of the rows and columns. They divide the block's.
      warp_k: Terms that a consumer takes into registers at once. It divides `block_k`.
      a_warps, b_warps: The producers of `x` and of `w`. With 0 of both, the consumers load for themselves
        in a ping-pong schedule, which is all that gfx942 and gfx950 allow.
      consumer_warps: One for each warp tile in the block's tile.
      stages: Slots in each ring.
    """

    backend: ClassVar[str] = "gluon"

    block_m: int = 128
    block_n: int = 128
    block_k: int = 64
    warp_m: int = 64
    warp_n: int = 64
    warp_k: int = 32
    a_warps: int = 2
    b_warps: int = 2
    consumer_warps: int = 4
    stages: int = 3
