import dataclasses
from typing import ClassVar, Literal

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class SkinnyConfig(Config):
    """The shape of the kernel for few rows.

    Attributes:
      tile_n: Columns of `w` that a block takes, gate and up together.
      tile_k: Elements of K in a stage.
      stages: Slots in the ring of operand tiles.
      swap: Weights take the 16-row side of the m16n8k16 instruction, so that 1 to 8 rows waste little.
      split_k: Blocks that share a tile's K. They form a cluster, and add their sums in a fixed order.
      dependent_launch: When the next kernel may start. "release_at_end_without_waiting" also lets this one
        run beside the previous kernel, which is unsafe unless the two share no memory that either writes.
      method: "ring" passes operands through shared memory. The others load `[N, K]` weights into registers,
        `stages` steps of `tile_k` at a time. "dot" is for up to 4 rows: a block of `tile_k / 8` threads takes
        up to 8 columns. "short" is for a short K: a block takes 64 or 128 columns, and all of K.
    """

    backend: ClassVar[str] = "skinny"

    tile_n: int = 64
    tile_k: int = 128
    stages: int = 4
    swap: bool = True
    split_k: int = 1
    dependent_launch: Literal["off", "release_at_end", "release_at_start", "release_at_end_without_waiting"] = (
        "release_at_start"
    )
    method: Literal["ring", "dot", "short"] = "ring"
