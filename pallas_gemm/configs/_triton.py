import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonConfig(Config):
    """The shape of the Triton kernel. Tile sizes are powers of two from 16 to 256, or for the two sides a sum of two.

    Attributes:
      tile_m: Rows of `x` in a tile. On NVIDIA, with `swap_operands`, it may also be 8.
      tile_n: Columns of `w` in a tile, gate and up together.
      tile_k: Terms in one step of the mainloop, and at most 128 if FP8 meets FP8.
      warps: Warps in a block: 1, 2, 4, 8 or 16. AMD's CDNA has 64 threads in each.
      stages: The depth of the mainloop's pipeline of loads.
      panel_m: Tiles are visited in panels this many tiles tall, so that operands stay in the L2 cache.
      swap_operands: Puts the weights on the left of the matrix instruction, where Hopper takes them from registers.
      split_k: Up to this many blocks share a tile's steps, and a second launch adds their sums in a fixed order.
      split_last_wave: Splits only the tiles that are left over when each multiprocessor has had equally many.
      packed_decode: Decodes INT4 and INT8, and on NVIDIA MXFP4 and NVFP4, in 16 bits, two at a time.
      block_scaled: Leaves the scales of MXFP4 and MXFP8 to the GPU's own instructions. It needs the Triton package.
      triton_package: Compiles with the Triton package even on a jax that has Pallas's Triton lowering.
    """

    backend: ClassVar[str] = "triton"

    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 32
    warps: int = 4
    stages: int = 2
    panel_m: int = 8
    swap_operands: bool = False
    split_k: int = 1
    split_last_wave: bool = False
    packed_decode: bool = False
    block_scaled: bool = False
    triton_package: bool = False
