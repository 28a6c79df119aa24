"""What a producer warp does with its loaders. If any of them gathers, spare warps join in, and the first runs TMA."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.gathered import Gatherer, Warp
from pallas_gemm._backends.mosaic.ops import sync, tma
from pallas_gemm._backends.mosaic.pipeline.ring import FencedRing, Ring
from pallas_gemm._core import Arrays, Ref, Scalar, Tile

_HELPER_WARPS = 4


def gathers(loaders: Sequence[Loader[Any]]) -> bool:
    return any(isinstance(loader, Gatherer) for loader in loaders)


def warps(loaders: Sequence[Loader[Any]], other_helpers: int) -> list[Warp]:
    total = _HELPER_WARPS - other_helpers if gathers(loaders) else 1
    return [Warp(number, total) for number in range(total)]


def arrivals(loaders: Sequence[Loader[Any]], warps: int) -> int:
    """Those that fill a stage."""
    return sync.arrivals_of(sum(loader.copies for loader in loaders)) + (warps if gathers(loaders) else 0)


def ring_kind(loaders: Sequence[Loader[Any]]) -> type[Ring]:
    return FencedRing if gathers(loaders) else Ring


@dataclasses.dataclass(frozen=True)
class Producer:
    loaders: Sequence[Loader[Any]]
    buffers: Sequence[Ref]
    ring: Ring
    refs: Arrays
    warp: Warp

    def start(self, tile: Tile) -> list[Any]:
        """Returns what `load` needs for each of the tile's stages."""
        for loader in self.loaders if self.warp.number == 0 else ():
            loader.start(self.refs, tile)
        return [each.hold(self.refs, tile, self.warp) if isinstance(each, Gatherer) else None for each in self.loaders]

    def load(self, tile: Tile, step: Any, slot: Scalar, full_index: Scalar, held: list[Any]) -> None:
        """Starts to fill an empty slot."""
        pairs = list(zip(self.loaders, self.buffers, strict=True))
        if self.warp.number == 0:
            boxes = [box for loader, buffer in pairs for box in loader.boxes(self.refs, tile, step, buffer, slot)]
            tma.load(boxes, self.ring.full, full_index)
        for (loader, buffer), its in zip(pairs, held, strict=True):
            if isinstance(loader, Gatherer):
                loader.gather(self.refs, tile, step, buffer, slot, self.warp, its)
        if gathers(self.loaders):
            sync.arrive_as_warp(self.ring.full, full_index, after_copies=True)
