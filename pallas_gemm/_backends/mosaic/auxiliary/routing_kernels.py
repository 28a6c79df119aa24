"""The two kernels that route tokens: a counting sort in one launch, and a copy that reads each token once.

They are all PTX, so they have no twins for the interpreter. Each returns None where XLA should do the work.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.auxiliary import launch_ptx
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register
from pallas_gemm._compat.mosaic_lowering import Lowering
from pallas_gemm._core import LANES, Device, ceil_div

_MOST_WARPGROUPS = 8
_MOST_LOADS = 8  # That a thread has in flight.
_MOST_READS = 2**17  # Ids that one multiprocessor goes through in about the time of XLA's radix sort.
_MOST_COPIES = 32  # They are unrolled.
_UNIT = 16  # Bytes that a thread moves.


def sort_slots(ids: jax.Array, *, experts: int, device: Device) -> list[jax.Array] | None:
    """CTA `e` finds the slots of expert `e`, and one more CTA those of no expert. So CTAs share nothing.

    Each warp reads a stretch of the ids twice: to count, and then to give rows to the slots that it finds.
    """
    slots = ids.size
    if slots * ceil_div(experts + 1, device.cores) > _MOST_READS:
        return None
    warpgroups = min(ceil_div(slots, 256), _MOST_WARPGROUPS)
    warps = 4 * warpgroups
    loads = min(ceil_div(slots, warps * LANES), _MOST_LOADS)
    turns = ceil_div(slots, warps * LANES * loads)

    def emit(
        _: Lowering,
        ids: MemRef,
        row_of_slot: MemRef,
        slot_of_row: MemRef,
        offsets: MemRef,
        tallies: MemRef,
        cta: Lowered,
    ) -> None:
        expert, thread = Int.of(cta), Int(mgpu.thread_idx())
        warp, lane = thread // LANES, thread % LANES

        def over_stretch(visit: Callable[..., Sequence[Int]], *state: Int) -> Sequence[Int]:
            """Calls `visit(slot, is_lower, is_mine, *state)` in the order of the slots, a warp's width at a time."""

            @mgpu.fori(Int.of(turns).value, [each.value for each in state])
            def loop(turn: Register, carried: Sequence[Register]) -> list[Register]:
                first, state = (warp * turns + Int(turn)) * (loads * LANES) + lane, [*map(Int, carried)]
                own = [first + step * LANES for step in range(loads)]
                loaded = [ptx.ld_global(_address(ids, slot.at_most(slots - 1)), 32) for slot in own]
                for slot, value in zip(own, loaded, strict=True):
                    # Read as unsigned, a negative id is too large as well.
                    key = _either(slot < slots, Int(arith.minui(value, Int.of(experts).value)), experts + 1)
                    is_mine = key.equals(expert)
                    state = [*visit(slot, key < expert, is_mine, *state)]
                return [each.value for each in state]

            return [*map(Int, loop.results)]

        def count(_: Int, is_lower: Int, is_mine: Int, lower: Int, mine: Int) -> list[Int]:
            return [lower + _either(is_lower, 1, 0), mine + _either(is_mine, 1, 0)]

        def place(slot: Int, _: Int, is_mine: Int, next_row: Int) -> list[Int]:
            found, has_expert = ptx.vote_ballot(is_mine), expert < experts
            row = next_row + ptx.popc(found & ptx.lanemask_lt())
            ptx.st_global(_address(row_of_slot, slot), _either(has_expert, row, slots).value, is_mine)
            ptx.st_global(_address(slot_of_row, row), _either(has_expert, slot, slots).value, is_mine)
            return [next_row + ptx.popc(found)]

        def of_warps_below(end: Int | int, kind: int) -> Int:
            tally = Int(ptx.ld_shared(Int.of(tallies) + (lane + kind * LANES) * 4, 32))
            return ptx.redux_add(_either(lane < end, tally, 0))

        for kind, tally in enumerate(over_stretch(count, Int.of(0), Int.of(0))):
            ptx.st_shared(Int.of(tallies) + (warp + kind * LANES) * 4, ptx.redux_add(tally).value, lane < 1)
        ptx.bar_sync()
        first_row = of_warps_below(warps, 0)
        ptx.st_global(_address(offsets, expert), first_row.value, thread < 1)
        over_stretch(place, first_row + of_warps_below(warp, 1))

    out = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (ids.shape, (slots,), (experts + 1,))]
    return launch_ptx(emit, "sort_slots", [ids], out, [shared_memory((2 * LANES,), jnp.int32)], experts + 1, warpgroups)


def copy_to_rows(tokens: jax.Array, row_of_slot: jax.Array, _: jax.Array, *, device: Device) -> list[jax.Array] | None:
    """A thread loads 16 bytes of a token, and stores them in each of its rows. Rows of no slot are not written."""
    (count, top_k), width, slots = row_of_slot.shape, tokens.shape[1], row_of_slot.size
    in_row, rest = divmod(width * tokens.dtype.itemsize, _UNIT)
    if rest or top_k > _MOST_COPIES or count * in_row >= 2**30:
        return None

    def emit(_: Lowering, tokens: MemRef, row_of_slot: MemRef, rows: MemRef, cta: Lowered) -> None:
        # Threads past the end repeat the work of the last one.
        unit = (Int.of(cta) * 128 + ptx.steady_thread_in_warpgroup()).at_most(count * in_row - 1)
        token, byte = unit // in_row, (unit % in_row).widened() * _UNIT
        words = ptx.ld_global_v4(ptx.global_address(tokens, token.widened() * width) + byte)
        places = [Int(ptx.ld_global(_address(row_of_slot, token * top_k + each), 32)) for each in range(top_k)]
        for row in places:
            ptx.st_global_v4(ptx.global_address(rows, row.widened() * width) + byte, words, row < slots)

    out = [jax.ShapeDtypeStruct((slots, width), tokens.dtype)]
    return launch_ptx(emit, "copy_to_rows", [tokens, row_of_slot], out, [], ceil_div(count * in_row, 128), 1)


def _address(ref: MemRef, element: Int) -> Int:
    return ptx.global_address(ref, element.widened())


def _either(condition: Int, if_true: Int | int, if_false: Int | int) -> Int:
    return Int(condition.choose(Int.of(if_true).value, Int.of(if_false).value))
