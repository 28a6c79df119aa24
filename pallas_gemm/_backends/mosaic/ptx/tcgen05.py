"""The inline PTX that only SM100 has. Numbers are sections of the PTX manual."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from pallas_gemm._backends.mosaic.ptx import Int, asm, integer_type, mapa, vector
from pallas_gemm._backends.mosaic.types import Register

# Every lane runs the text, and `one` is true in the same lane each time. ptxas then keeps operands uniform.
_ELECT = "{ .reg .pred one; elect.sync _|one, -1;"
_SWIZZLES = {None: 0, 128: 2, 64: 4, 32: 6}


class Matrix(NamedTuple):
    """It is what a shared-memory descriptor says (9.7.16.4.1). Distances are in bytes."""

    base: Int
    offset: int
    swizzle: int | None
    between_groups: int  # It leads from 8 rows to the next 8.
    between_boxes: int = 0  # It leads from one swizzled box to the next, if K is not the minor axis.


class Tmem(NamedTuple):
    base: Int
    columns: int = 0


class Elected:
    """It collects instructions that one lane of a warp runs, until they are emitted together."""

    def __init__(self, cta_group: int) -> None:
        self._lines = [_ELECT, ".reg .b32 low, shape, at<4>; .reg .b64 matrix<2>; .reg .pred add;"]
        self._inputs: list[Int] = []
        self._group = f"cta_group::{cta_group}"

    def _name(self, value: Int) -> str:
        if value not in self._inputs:
            self._inputs.append(value)
        return f"${self._inputs.index(value)}"

    def _operand(self, number: int, place: Matrix | Tmem) -> str:
        if isinstance(place, Tmem):
            self._lines.append(f"add.u32 at{number}, {self._name(place.base)}, {place.columns};")
            return f"[at{number}]"
        low = place.offset // 16 + (place.between_boxes // 16 << 16)
        high = place.between_groups // 16 | 1 << 14 | _SWIZZLES[place.swizzle] << 29
        self._lines.append(f"bfe.u32 low, {self._name(place.base)}, 4, 14; add.u32 low, low, {low};")
        self._lines.append(f"mov.b64 matrix{number}, {{low, {high}}};")
        return f"matrix{number}"

    def fence_after_thread_sync(self) -> None:
        self._lines.append("tcgen05.fence::after_thread_sync;")

    def cp(self, target: Tmem, source: Matrix) -> None:
        """Copies 32 rows of 16 bytes to four columns, in every quarter of the lanes."""
        operands = f"{self._operand(0, target)}, {self._operand(1, source)}"
        self._lines.append(f"@one tcgen05.cp.{self._group}.32x128b.warpx4 {operands};")

    def mma(self, kind: str, d: Int, inputs: Sequence[Matrix | Tmem], shape: tuple[Int, int], adds: Int | None) -> None:
        """The inputs are A, B and any scales. The parts of `shape` make the descriptor. None for `adds` is true."""
        a, b, *scales = (self._operand(number, place) for number, place in enumerate(inputs))
        self._lines.append(f"or.b32 shape, {self._name(shape[0])}, {shape[1]};")
        if adds:
            self._lines.append(f"setp.ne.u32 add, {self._name(adds)}, 0;")
        operands = ", ".join([f"[{self._name(d)}]", a, b, "shape", *scales, "add" if adds else "1"])
        self._lines.append(f"@one tcgen05.mma.{self._group}.kind::{kind} {operands};")

    def emit(self) -> None:
        asm("\n".join([*self._lines, "}"]), *self._inputs)


def commit(barrier: Int, cta_group: int, ctas: Int | None) -> None:
    """Arrives when this warp's MMAs and copies so far are done: here, or in the CTAs of a mask."""
    name = f"tcgen05.commit.cta_group::{cta_group}.mbarrier::arrive::one.shared::cluster"
    if ctas is None:
        asm(f"{_ELECT} @one {name}.b64 [$0]; }}", barrier)
    else:
        asm(f"{_ELECT} @one {name}.multicast::cluster.b64 [$0], $1; }}", barrier, ctas)


def ld(addresses: Sequence[Int], columns: int) -> list[Register]:
    """Loads 16 lanes from each address, in wgmma's layout. The wait is here, so that no use can pass it."""
    each, count = columns // 2, len(addresses) * columns // 2
    loads = [
        f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {vector(index * each, each)}, [${count + index}];"
        for index in range(len(addresses))
    ]
    text = "\n".join([*loads, "tcgen05.wait::ld.sync.aligned;"])
    return list(asm(text, *addresses, returns=[ir.F32Type.get()] * count))


def st(address: Int, words: Sequence[Int]) -> None:
    """Each thread stores consecutive columns of its own lane."""
    asm(f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32 [$0], {vector(1, len(words))};", address, *words)


def wait_st() -> None:
    asm("tcgen05.wait::st.sync.aligned;")


def fence_before_thread_sync() -> None:
    asm("tcgen05.fence::before_thread_sync;")


def mbarrier_arrive_cluster(barrier: Int, rank: Int, when: Int) -> None:
    asm("mbarrier.arrive.release.cta.shared::cluster.b64 _, [$0];", mapa(barrier, rank), when=when)


def fma_f32x2(a: Sequence[Register], b: Sequence[Register], c: Sequence[Register]) -> list[Register]:
    packs = "mov.b64 a, {$2, $3}; mov.b64 b, {$4, $5}; mov.b64 c, {$6, $7};"
    text = f"{{ .reg .b64 a, b, c; {packs} fma.rn.f32x2 c, a, b, c; mov.b64 {{$0, $1}}, c; }}"
    return list(asm(text, *a, *b, *c, returns=[ir.F32Type.get()] * 2, pure=True))


def ld_global_v2(address: Int) -> list[Int]:
    return [*map(Int, asm("ld.global.v2.b32 {$0, $1}, [$2];", address, returns=[integer_type()] * 2))]


def st_shared_v4(address: Int, words: Sequence[Int]) -> None:
    asm(f"st.shared.v4.b32 [$0], {vector(1, 4)};", address, *words)
