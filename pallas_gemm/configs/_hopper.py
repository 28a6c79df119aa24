import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperConfig(Config):
    """The shape of the SM90 kernel.

    Attributes:
      tile_m: The most rows of `x` in a tile: a multiple of 16, or of 64 if FP8 meets FP8.
      tile_n: Columns of `w` in a tile, gate and up together.
      row_step: A tile's height is cut to its rows, rounded up to a multiple of this, or of twice this if it is
        far below `tile_m`.
      stages: Slots in the ring of operand tiles. None takes as many as fit and help.
      pingpong: The two consumers take turns at whole tiles, so that one's epilogue hides behind the
        other's products. Otherwise each takes half the columns of every tile, which allows larger tiles.
      cluster_m: 2 pairs blocks along M; they share each tile of `w`.
      cluster_n: 2 pairs blocks along N; they share each tile of `x`.
      panel_m: Tiles are visited in panels this many clusters tall, so that operands stay in the L2 cache.
      sort_groups: Visit groups from the tallest tiles to the shortest, which evens out the blocks' work.
      swap: `w` takes wgmma's side of 64 lines, and `x` the flexible one. With False they change places, and so
        do the limits of `tile_m` and `tile_n`; that is for dense, ungated products with plain `[N, K]` weights.
      split_k: Blocks that share a tile's K, for a product without groups whose tiles are too few for the GPU.
        They form a cluster, and add their sums in a fixed order.
    """

    backend: ClassVar[str] = "hopper"

    tile_m: int = 128
    tile_n: int = 128
    row_step: int = 16
    stages: int | None = None
    pingpong: bool = True
    cluster_m: int = 1
    cluster_n: int = 1
    panel_m: int = 8
    sort_groups: bool = False
    swap: bool = True
    split_k: int = 1
