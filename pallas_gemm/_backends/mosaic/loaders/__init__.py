"""A loader brings one operand into the stages of a ring."""

from typing import Protocol

from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._core import Arrays, Ref, Scalar, Tile


class Loader[K](Protocol):
    """One that the producer warp runs. `K` is what the tile's K range calls a step."""

    @property
    def stage(self) -> tma.Rows:
        """Its shared memory in one stage."""

    @property
    def copies(self) -> int:
        """Those in one stage, each of which arrives at the full barrier."""

    def start(self, refs: Arrays, tile: Tile) -> None:
        """The producer calls it before a tile's first stage."""

    def boxes(self, refs: Arrays, tile: Tile, step: K, buffer: Ref, slot: Scalar) -> list[tma.Box]: ...
