"""What the SM90 kernel asks of a mainloop, which is all that differs between types of operands."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax

from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._backends.mosaic.sm90.stages import Stages


class Step(NamedTuple):
    index: Any  # Along K.
    slot: Any  # It is full.
    rows: int  # The tile's height.
    release_previous: Callable[[], None]  # To be called once, when no warp or product reads the previous slot.
    wait_for_next: Callable[[], None]  # To be called once, after that, by a mainloop that `waits_ahead`.


class Mainloop(Protocol):
    """One consumer's products for one tile.

    On the device the accumulators are named PTX registers: as values carried through every height's loop,
    they would take LLVM seconds to compile. So only in the interpreter does `state` hold the sums.
    """

    waits_ahead: ClassVar[bool]  # For each next slot itself. The first is then full before `start`.

    def __init__(self, stages: Stages) -> None: ...

    @staticmethod
    def registers(plan: Plan) -> int:
        """How many accumulators to declare."""

    def start(self) -> Any:
        """The first state."""

    def multiply(self, state: Any, step: Step) -> Any:
        """Adds one stage. Its last products may still be running."""

    def finish(self) -> None:
        """Returns when no warp or product reads the last slot."""

    def reader(self, state: Any) -> Callable[[int, int, int], jax.Array]:
        """After `finish`, gives the fragment of sums for (block, top, rows)."""
