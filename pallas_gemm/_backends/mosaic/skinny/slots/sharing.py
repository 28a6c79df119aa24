"""Lets slots that have the same expert share a CTA, so that its weights are read and decoded once."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxlib.mlir.dialects import llvm

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.direct_store import Window, store_element
from pallas_gemm._backends.mosaic.ops.launch import INT
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Fragment, Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import LANES, Output, Ref, Scalar


def team_of(ids: Ref, slot: Scalar, size: int) -> tuple[jax.Array, list[jax.Array]]:
    """An expert's slots form teams in their order, and the first of each does the work.

    It returns the expert of `slot`, or -1 if another slot leads its team, and the team's other slots, or -1 for none.
    """
    count = ids.size

    def emit(_: Lowering, ids: MemRef, slot: Lowered) -> tuple[Lowered, list[Lowered]]:
        def load(at: Int) -> Int:
            return Int(ptx.ld_global(ptx.global_address(ids, at.at_most(count - 1).widened()), 32))

        def only(condition: Int, value: Int) -> Int:
            return Int(condition.choose(value.value, Int.of(-1).value))

        own, slots = Int.of(slot), [ptx.thread_in_cta() % LANES + first for first in range(0, count, LANES)]
        expert, *others = map(load, (own, *slots))
        earlier, later, ranks = Int.of(0), Int.of(0), []
        for at, other in zip(slots, others, strict=True):
            matches = other.equals(expert) & (at < count)
            earlier += ptx.count_lanes(matches & (at < own))
            found = ptx.vote_ballot(is_later := matches & (own < at))
            ranks.append(only(is_later, later + ptx.popc(found & ptx.lanemask_lt())))
            later += ptx.popc(found)

        def member(rank: int) -> Int:
            candidates = (only(each.equals(rank), at) for at, each in zip(slots, ranks, strict=True))
            return ptx.redux_max(functools.reduce(Int.at_least, candidates))

        return only(earlier % size < 1, expert).as_scalar(), [member(rank).as_scalar() for rank in range(size - 1)]

    return native(emit, ids, slot, results=(INT, [INT] * (size - 1)))


@dataclasses.dataclass(frozen=True)
class TeamStore:
    """Each row of a fragment goes to its own slot's row of the result."""

    output: Output
    layout: fragments.Layout
    out: Ref
    rows: int
    slots: Sequence[Scalar]

    def write(self, fragment: Fragment, window: Window, position: Scalar) -> None:
        def emit(_: Lowering, fragment: Lowered, out: MemRef, window: Window, slots: list[Lowered]) -> None:
            window, (column, row) = Window(*map(Int.of, window)), self.layout.origin()
            for value, (across, down) in zip(fragments.registers(fragment), self.layout.places(self.rows), strict=True):
                slot = Int.of(-1)
                for index, each in enumerate(slots):
                    slot = Int((row + down).equals(index).choose(Int.of(each).value, slot.value))
                own = window._replace(batch=slot, rows=slot + 1)  # It has no row if the slot is -1.
                store_element(
                    self.output, out, own, Int.of(0), column + across, llvm.bitcast(ptx.integer_type(16), value)
                )

        place = Window(*map(jnp.int32, window)), list(self.slots)
        native(emit, fragment.astype(self.output.dtype), self.out, *place, writes=[self.out])
