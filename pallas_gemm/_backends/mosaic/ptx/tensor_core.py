"""mma.sync and wgmma, on accumulators that are named PTX registers.

As values carried through the mainloop of every tile height, they would take LLVM seconds to compile.
"""

from collections.abc import Sequence

from jaxlib.mlir import ir

from pallas_gemm._backends.mosaic.ptx.values import Int, asm, vector
from pallas_gemm._backends.mosaic.types import Register


def declare_accumulators(count: int) -> None:
    """Names `count` float registers for the rest of the kernel. Call it before the first branch."""
    asm(f".reg .f32 accumulator<{count}>;")


def zero_accumulators(numbers: range) -> None:
    asm("".join(f"mov.f32 accumulator{number}, 0f00000000;" for number in numbers))


def forget_accumulators(numbers: range) -> None:
    """It takes no instruction. ptxas compiles faster when it need not follow their values from tile to tile."""
    moves = "".join(f"mov.f32 accumulator{number}, unset{number};" for number in numbers)
    asm(f"{{ .reg .f32 unset<{numbers.stop}>; {moves} }}")


def add_to_accumulator(number: int, value: Register) -> None:
    asm(f"add.rn.f32 accumulator{number}, accumulator{number}, $0;", value)


def add_scaled_accumulators(totals: range, addends: range, scales: Sequence[Register]) -> None:
    """The scales repeat."""
    lines = [
        f"fma.rn.f32 accumulator{total}, accumulator{addend}, ${index % len(scales)}, accumulator{total};"
        for index, (total, addend) in enumerate(zip(totals, addends, strict=True))
    ]
    asm("".join(lines), *scales)


def _accumulators(numbers: range) -> str:
    return "{" + ", ".join(f"accumulator{number}" for number in numbers) + "}"


def mma_sync(numbers: range, kind: str, left: Sequence[Register], right: Sequence[Register]) -> None:
    sums = _accumulators(numbers)
    name = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    asm(f"{name} {sums}, {vector(0, 4)}, {vector(4, 2)}, {sums};", *left, *right)


def read_accumulators(numbers: range) -> list[Register]:
    moves = "".join(f"mov.f32 ${index}, accumulator{number};" for index, number in enumerate(numbers))
    return list(asm(moves, returns=[ir.F32Type.get()] * len(numbers)))


def matrix_start(address: Int) -> Int:
    """A place in shared memory as wgmma names it: within the CTA, in units of 16 bytes."""
    return (address & 2**18 - 1) // 16


def wgmma_mma_async(
    accumulators: Sequence[range],
    kinds: tuple[str, str],
    left: Int | Sequence[Sequence[Sequence[Register]]],
    right: Int,
    accumulate: Int,
    left_is_k_major: bool = True,
    right_is_k_major: bool = True,
    slices: int = 4,
) -> None:
    """Starts products for each 64-row accumulator, in slices 32 bytes deep, and commits them as one group.

    `left` is the `matrix_start` of consecutive MMA tiles of 64 rows by four slices, or registers by accumulator and
    slice. Both operands have the 128-byte swizzle. If `accumulate` is 0, the accumulators are overwritten.
    An operand that is not K-major lies in boxes of 64 by 64. From shared memory, only the last `slices` count.
    """
    inputs: list[Int | Register] = [accumulate, right]
    lines = ["{ .reg .b32 low; .reg .b64 a, b; .reg .pred add;", "setp.ne.u32 add, $0, 0;"]
    # A descriptor holds an address in units of 16 bytes, 1024 bytes between groups of 8 rows, and the swizzle.
    strides, high = 64 << 16, 64 | 1 << 30
    right_strides, right_step = (strides, 2) if right_is_k_major else (512 << 16, 128)
    if isinstance(left, Int):
        inputs.append(left)
    lines.append("wgmma.fence.sync.aligned;")
    slice_k = {"tf32": 8, "bf16": 16, "f16": 16, "e4m3": 32, "e5m2": 32}[kinds[0]]
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * len(accumulators[0])}k{slice_k}.f32.{'.'.join(kinds)}"
    majors = [left_is_k_major] * isinstance(left, Int) + [right_is_k_major]
    transposes = "".join(f", {int(not is_k_major)}" for is_k_major in majors) if slice_k == 16 else ""
    depths = range(4 - slices, 4) if isinstance(left, Int) else range(len(left[0]))
    for depth in depths:
        lines.append(f"add.u32 low, $1, {right_strides + right_step * depth}; mov.b64 b, {{low, {high}}};")
        for mma_tile, numbers in enumerate(accumulators):
            if isinstance(left, Int):
                offset = 512 * mma_tile + (2 if left_is_k_major else 128) * depth
                lines.append(f"add.u32 low, $2, {strides + offset}; mov.b64 a, {{low, {high}}};")
                source = "a"
            else:
                source = vector(len(inputs), 4)
                inputs += left[mma_tile][depth]
            adds = "add" if depth == depths[0] else 1
            lines.append(f"{name} {_accumulators(numbers)}, {source}, b, {adds}, 1, 1{transposes};")
    asm("\n".join([*lines, "wgmma.commit_group.sync.aligned; }"]), *inputs)


def wgmma_wait_group(pending: int) -> None:
    asm(f"wgmma.wait_group.sync.aligned {pending};")
