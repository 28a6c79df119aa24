"""The loaders that gather rows by cp.async, where the others ask TMA for boxes."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pallas_gemm._backends.mosaic.ops import gather, tma
from pallas_gemm._core import Arrays, Ref, Scalar, Tile
from pallas_gemm._formats.qarray import values_of


class Warp(NamedTuple):
    """One of the `total` warps that share a stage's copies."""

    number: int = 0
    total: int = 1


class Gatherer[K](abc.ABC):
    """A `Loader` without boxes. Each of the producer's warps calls its two methods."""

    @property
    def copies(self) -> int:
        return 0

    def start(self, refs: Arrays, tile: Tile) -> None:  # noqa: B027
        """`hold` takes its place."""

    def boxes(self, refs: Arrays, tile: Tile, step: K, buffer: Ref, slot: Scalar) -> list[tma.Box]:
        return []

    @abc.abstractmethod
    def hold(self, refs: Arrays, tile: Tile, warp: Warp) -> Any:
        """Loads what all of a tile's steps need."""

    @abc.abstractmethod
    def gather(self, refs: Arrays, tile: Tile, step: K, buffer: Ref, slot: Scalar, warp: Warp, held: Any) -> None:
        """Starts the warp's copies for one stage."""


@dataclasses.dataclass(frozen=True)
class GatheredRows(Gatherer[Scalar]):
    """The rows of `x` that `Arrays.rows` names. A stage has boxes of `lines` rows along K, each in equal pieces."""

    stage: tma.Rows
    lines: int
    pieces: Callable[[Tile], Sequence[tuple[Scalar, Scalar]]]  # Each has a first row, and a count of rows.

    def _share(self, pieces: int, warp: Warp) -> gather.Share:
        return gather.Share(self.lines // pieces, gather.lines_at_once(self.stage), *warp, lasts=True)

    def hold(self, refs: Arrays, tile: Tile, warp: Warp) -> list[gather.Held]:
        pieces, source_rows = self.pieces(tile), len(values_of(refs.x))
        return [self._share(len(pieces), warp).hold(refs.rows, *piece, source_rows) for piece in pieces]

    def gather(
        self, refs: Arrays, tile: Tile, step: Scalar, buffer: Ref, slot: Scalar, warp: Warp, held: list[gather.Held]
    ) -> None:
        share, count = self._share(len(held), warp), self.stage.height // self.lines
        for piece, (its, (_, rows)) in enumerate(zip(held, self.pieces(tile), strict=True)):
            top = slot * self.stage.height + piece * share.lines
            boxes = gather.Boxes(step * count * self.stage.elements, top, count, self.lines)
            gather.copy(values_of(refs.x), tile.plane, share, its, buffer, boxes, end=rows)
