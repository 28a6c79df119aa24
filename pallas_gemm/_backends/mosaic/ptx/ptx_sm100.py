"""The inline PTX that only SM100 has: tensor memory and its tensor core. Sections are those of the PTX manual."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from pallas_gemm._backends.mosaic.ptx import Int, asm, integer_type, mapa, vector

# Every lane runs the block, and `one` is true in the same lane each time. ptxas then keeps operands uniform.
_ELECT = "{ .reg .pred one; elect.sync _|one, -1;"
_SWIZZLES = {None: 0, 128: 2, 64: 4, 32: 6}


class Matrix(NamedTuple):
    """What a shared-memory descriptor says (9.7.16.4.1). Distances are in bytes."""

    base: Int
    offset: int
    swizzle: int | None
    between_groups: int  # From 8 rows to the next 8.
    between_boxes: int = 0  # From one swizzled box to the next, if K is not the minor axis.


class Product(NamedTuple):
    """One tcgen05.mma. An address in tensor memory is a base and a count of columns."""

    sums: Int
    left: Matrix | tuple[Int, int]
    right: Matrix
    descriptor: int  # Without the width.
    adds: bool  # Always, and not only if the caller says so.
    scales: Sequence[tuple[Int, int]] = ()


class _Block:
    """Statements that one lane of a warp runs."""

    def __init__(self) -> None:
        self.lines = [_ELECT, ".reg .b32 low, shape, at<3>; .reg .b64 a, b; .reg .pred add;"]
        self.inputs: list[Int] = []

    def name(self, value: Int) -> str:
        if not any(value is known for known in self.inputs):
            self.inputs.append(value)
        return f"${self.inputs.index(value)}"

    def describe(self, register: str, matrix: Matrix) -> str:
        low = matrix.offset // 16 + (matrix.between_boxes // 16 << 16)
        high = matrix.between_groups // 16 | 1 << 14 | _SWIZZLES[matrix.swizzle] << 29
        self.lines.append(f"bfe.u32 low, {self.name(matrix.base)}, 4, 14; add.u32 low, low, {low};")
        self.lines.append(f"mov.b64 {register}, {{low, {high}}};")
        return register

    def address(self, register: str, base: Int, columns: int) -> str:
        self.lines.append(f"add.u32 {register}, {self.name(base)}, {columns};")
        return f"[{register}]"

    def emit(self) -> None:
        asm("\n".join([*self.lines, "}"]), *self.inputs)


def multiply(products: Sequence[Product], kind: str, blocks: int, width: Int, accumulate: Int) -> None:
    block, width_field = _Block(), width * 2**14
    block.lines += ["tcgen05.fence::after_thread_sync;", f"setp.ne.u32 add, {block.name(accumulate)}, 0;"]
    for product in products:
        left = (
            block.describe("a", product.left)
            if isinstance(product.left, Matrix)
            else block.address("at0", *product.left)
        )
        scales = [block.address(f"at{index + 1}", *place) for index, place in enumerate(product.scales)]
        operands = [f"[{block.name(product.sums)}]", left, block.describe("b", product.right), "shape", *scales]
        block.lines.append(f"or.b32 shape, {block.name(width_field)}, {product.descriptor};")
        add = "1" if product.adds else "add"
        block.lines.append(f"@one tcgen05.mma.cta_group::{blocks}.kind::{kind} {', '.join(operands)}, {add};")
    block.emit()


def copy_scales(copies: Sequence[tuple[tuple[Int, int], Matrix]], blocks: int) -> None:
    """Each copy takes 32 rows of 16 bytes to four columns, in every quarter of the lanes."""
    block = _Block()
    for target, source in copies:
        operands = f"{block.address('at0', *target)}, {block.describe('a', source)}"
        block.lines.append(f"@one tcgen05.cp.cta_group::{blocks}.32x128b.warpx4 {operands};")
    block.emit()


def commit(barrier: Int, blocks: int, targets: Int | None) -> None:
    """Arrives when this warp's products and copies so far are done: here, or in the blocks of a mask."""
    name = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    if targets is None:
        asm(f"{_ELECT} @one {name}.b64 [$0]; }}", barrier)
    else:
        asm(f"{_ELECT} @one {name}.multicast::cluster.b64 [$0], $1; }}", barrier, targets)


def load_lanes(addresses: Sequence[Int], columns: int) -> list[ir.Value]:
    """16 lanes from each address, laid out as wgmma's sums. The wait is here, so that no use can pass it."""
    each, count = columns // 2, len(addresses) * columns // 2
    loads = [
        f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {vector(index * each, each)}, [${count + index}];"
        for index in range(len(addresses))
    ]
    text = "\n".join([*loads, "tcgen05.wait::ld.sync.aligned;"])
    return list(asm(text, *addresses, returns=[ir.F32Type.get()] * count))


def store_lanes(address: Int, words: Sequence[Int]) -> None:
    """Each thread stores consecutive columns of its own lane."""
    asm(f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32 [$0], {vector(1, len(words))};", address, *words)


def wait_for_stores() -> None:
    asm("tcgen05.wait::st.sync.aligned;")


def fence_before_arrival() -> None:
    asm("tcgen05.fence::before_thread_sync;")


def arrive_in_block(barrier: Int, rank: Int, when: Int) -> None:
    asm("mbarrier.arrive.release.cta.shared::cluster.b64 _, [$0];", mapa(barrier, rank), when=when)


def multiply_add_pair(
    left: Sequence[ir.Value], right: Sequence[ir.Value], addend: Sequence[ir.Value]
) -> list[ir.Value]:
    packs = "mov.b64 a, {$2, $3}; mov.b64 b, {$4, $5}; mov.b64 c, {$6, $7};"
    text = f"{{ .reg .b64 a, b, c; {packs} fma.rn.f32x2 c, a, b, c; mov.b64 {{$0, $1}}, c; }}"
    return list(asm(text, *left, *right, *addend, returns=[ir.F32Type.get()] * 2, pure=True))


def load_global_pair(address: Int) -> list[Int]:
    return [*map(Int, asm("ld.global.v2.b32 {$0, $1}, [$2];", address, returns=[integer_type()] * 2))]


def store_shared_words(address: Int, words: Sequence[Int]) -> None:
    asm(f"st.shared.v4.b32 [$0], {vector(1, 4)};", address, *words)
