import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlackwellConfig(Config):
    """The shape of the SM100 kernel. A field that is None is derived from the others and the chip's memories.

    The instruction has a fixed side of 128 lines for each block, and a flexible side of up to 256. A pair that
    decodes its weights needs a multiple of 32 there, so `tile_m`, `mma_n` and `row_step` are then rounded up to one.

    Attributes:
      tile_m: The most rows of `x` in a tile.
      tile_n: Columns of `w` in a tile, gate and up together.
      tile_k: Elements of K in a stage.
      pair: Two blocks work on each tile with one instruction, and each loads half of both operands.
      swap: `w` takes the fixed side and `x` the flexible one, so that a short group runs a narrow instruction.
      mma_n: The width of one instruction. It divides the tile's flexible side, and defaults to all of it.
      row_step: With `swap`, a tile's height is cut to its rows, rounded up to a multiple of this.
      cluster_m: 2 joins blocks or pairs along M; each tile of `w` is multicast to both.
      cluster_n: 2 joins them along N; each tile of `x` is multicast to both.
      panel_m: Tiles are visited in panels this many clusters tall, so that operands stay in the L2 cache.
      sort_groups: Visit groups from the tallest tiles to the shortest, which evens out the blocks' work.
      stages: Slots in the ring of operand tiles in shared memory.
      accumulator_stages: Slots in the ring of sums in tensor memory.
      out_stages: Slots in each epilogue warpgroup's ring of output tiles.
      out_width: An output tile is 128 lines of the fixed side by this many of the flexible side.
      x_swizzle: Bytes in a swizzled row of `x` in shared memory: 32, 64 or 128.
      w_swizzle: The same for `w`.
      out_swizzle: The same for an output tile.
    """

    backend: ClassVar[str] = "blackwell"

    tile_m: int = 128
    tile_n: int = 256
    tile_k: int | None = None
    pair: bool = True
    swap: bool = True
    mma_n: int | None = None
    row_step: int = 32
    cluster_m: int = 1
    cluster_n: int = 1
    panel_m: int = 8
    sort_groups: bool = False
    stages: int | None = None
    accumulator_stages: int | None = None
    out_stages: int = 2
    out_width: int = 32
    x_swizzle: int | None = None
    w_swizzle: int | None = None
    out_swizzle: int | None = None
