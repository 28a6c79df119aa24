"""A thread's place, and what the threads of a warp do together."""

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic.ptx.values import Int, asm, integer_type
from pallas_gemm._backends.mosaic.types import Register


def thread_in_warpgroup() -> Int:
    """Read anew each time, or the compiler keeps all that follows from it in registers across the mainloop."""
    return Int(asm("mov.u32 $0, %tid.x;", returns=integer_type())) % 128


def steady_thread_in_warpgroup() -> Int:
    """For addresses inside a mainloop, which should be worked out once before it."""
    return thread_in_cta() % 128


def thread_in_cta() -> Int:
    return Int(utils.thread_idx())


def cluster_ctarank() -> Int:
    return Int(asm("mov.u32 $0, %cluster_ctarank;", returns=integer_type()))


def opaque_copy(value: Int) -> Int:
    return Int(asm("mov.u32 $0, $1;", value, returns=integer_type()))


def varying(value: Int) -> Int:
    """Hides that all lanes have this value. ptxas would wait for a load from it, to move that to a uniform register."""
    return value + lanemask_lt() // 2**31 * 4


def in_register(value: Int) -> Int:
    """An instruction takes one constant. Unless it is hidden, ptxas may move a second into a register before each."""
    return varying(value) if isinstance(value.value.owner, arith.ConstantOp) else value


def shfl(mode: str, value: Register, lane: Int | int) -> Register:
    clamp = 0 if mode == "up" else 31
    return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp}, -1;", value, Int.of(lane), returns=value.type)


def shfl_within(lanes: int, value: Int, place: Int | int) -> Int:
    """The value of one of the `lanes` neighbouring lanes that this one is among. A constant stays as it is."""
    if isinstance(value.value.owner, arith.ConstantOp):
        return value
    source, places = (place, []) if isinstance(place, int) else ("$2", [place])
    text = f"shfl.sync.idx.b32 $0, $1, {source}, {32 - lanes << 8 | 31}, -1;"
    return Int(asm(text, value, *places, returns=integer_type()))


def count_lanes(mask: Int) -> Int:
    return Int(asm("{ vote.sync.ballot.b32 $0, $1, -1; popc.b32 $0, $0; }", mask, returns=integer_type()))


def vote_ballot(mask: Int) -> Int:
    return Int(asm("vote.sync.ballot.b32 $0, $1, -1;", mask, returns=integer_type()))


def lanemask_lt() -> Int:
    return Int(asm("mov.u32 $0, %lanemask_lt;", returns=integer_type(), pure=True))


def popc(value: Int) -> Int:
    return Int(asm("popc.b32 $0, $1;", value, returns=integer_type(), pure=True))


def redux_add(value: Int) -> Int:
    return Int(asm("redux.sync.add.s32 $0, $1, -1;", value, returns=integer_type()))


def redux_max(value: Int) -> Int:
    return Int(asm("redux.sync.max.s32 $0, $1, -1;", value, returns=integer_type()))


def nanosleep(nanoseconds: int) -> None:
    asm(f"nanosleep.u32 {nanoseconds};")


def bar_sync() -> None:
    asm("bar.sync 0;")


def bar_warp_sync() -> None:
    asm("bar.warp.sync -1;")


def movmatrix(pair: Register) -> Register:
    """A warp's 8 by 8 matrix of 16-bit elements, of which each thread holds two neighbours."""
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pair, returns=integer_type())
