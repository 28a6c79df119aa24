"""The ways from a finished fragment to an output.

A store touches only its tile's own rows and columns, since other CTAs write those around them.
"""

import dataclasses
from typing import Protocol

from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.direct_store import Window
from pallas_gemm._backends.mosaic.ops.staging import Staging
from pallas_gemm._backends.mosaic.pipeline.ring import wrap
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._core import Output, Scalar


class Store(Protocol):
    @property
    def output(self) -> Output: ...

    @property
    def layout(self) -> fragments.Layout: ...

    @property
    def rows(self) -> int:
        """The most rows that a fragment may have."""

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        """Stores the `position`-th fragment of this warpgroup."""


@dataclasses.dataclass(frozen=True)
class StagedStore(Staging):
    """It takes its buffers in turn."""

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        """With several buffers one barrier serves twice: after it, this one is filled, and the next is free."""
        count = self.buffers.shape[1]
        slot = wrap(position, count)
        if count == 1:
            self.wait_for_buffers(pending=0)
        self.stage(fragment, slot)
        self.publish()
        self.wait_for_buffers(pending=max(count - 2, 0))
        self.send(window, slot)


@dataclasses.dataclass(frozen=True)
class PacedStore(Staging):
    """It has a buffer for each fragment of a tile, which `write` only fills. Another warp sends them."""

    is_sent_by_a_warp = True

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        self.stage(fragment, position)
