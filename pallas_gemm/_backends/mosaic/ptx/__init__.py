"""All inline PTX, one function an instruction. Values are MLIR values; `Int` adds operators to them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

_EVICT_FIRST = 0x12F0000000000000  # What createpolicy gives for L2::evict_first on every access.


def constant(kind: ir.Type, value: float) -> ir.Value:
    return mgpu.c(value, kind)


def integer_type(bits: int = 32) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


@dataclasses.dataclass(frozen=True, eq=False)
class Int:
    """One thread's integer."""

    value: ir.Value

    @classmethod
    def of(cls, source: Any) -> "Int":
        """From a Python int, a kernel's scalar, or a shared-memory ref or barrier, which gives its address."""
        if isinstance(source, Int):
            return source
        if isinstance(source, int):
            return cls(constant(integer_type(), source))
        if isinstance(source, mgpu.FragmentedArray):
            return cls(source.registers.item())
        pointer = source.get_ptr() if isinstance(source, mgpu.BarrierRef) else utils.memref_ptr(source)
        return cls(llvm.ptrtoint(integer_type(), pointer))

    def _with(self, operation: Any, other: "Int | int") -> "Int":
        right = other.value if isinstance(other, Int) else constant(self.value.type, other)
        return Int(operation(self.value, right))

    def __add__(self, other: "Int | int") -> "Int":
        return self if isinstance(other, int) and other == 0 else self._with(arith.addi, other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self._with(arith.subi, other)

    def __mul__(self, other: "Int | int") -> "Int":
        return self._with(arith.muli, other)

    def __floordiv__(self, other: int) -> "Int":
        return self._with(arith.divui, other)

    def __mod__(self, other: int) -> "Int":
        return self._with(arith.remui, other)

    def __xor__(self, other: "Int | int") -> "Int":
        return self._with(arith.xori, other)

    def __and__(self, other: "Int | int") -> "Int":
        return self._with(arith.andi, other)

    def __or__(self, other: "Int | int") -> "Int":
        return self._with(arith.ori, other)

    def __lt__(self, other: "Int | int") -> "Int":
        return self._with(lambda a, b: arith.cmpi(arith.CmpIPredicate.slt, a, b), other)

    def __ge__(self, other: "Int | int") -> "Int":
        return self._with(lambda a, b: arith.cmpi(arith.CmpIPredicate.sge, a, b), other)

    def at_most(self, other: "Int | int") -> "Int":
        return self._with(arith.minsi, other)

    def at_least(self, other: "Int | int") -> "Int":
        return self._with(arith.maxsi, other)

    def widened(self) -> "Int":
        return Int(arith.extsi(integer_type(64), self.value))

    def narrowed(self) -> "Int":
        return Int(arith.trunci(integer_type(), self.value))

    @classmethod
    def bits_of(cls, value: ir.Value) -> "Int":
        return cls(arith.bitcast(integer_type(), value))

    def as_float(self) -> ir.Value:
        """The float32 with these bits."""
        return arith.bitcast(ir.F32Type.get(), self.value)

    def choose(self, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        return arith.select(self.value, if_true, if_false)

    def as_scalar(self) -> mgpu.FragmentedArray:
        return mgpu.FragmentedArray.splat(self.value, (), is_signed=True)


def asm(text: str, *args: Any, returns: Any = (), when: Any = None, pure: bool = False) -> Any:
    values = [arg.value if isinstance(arg, Int) else arg for arg in args]
    predicate: Any = when.value if isinstance(when, Int) else when
    return utils.inline_ptx(text, *values, result_types=returns, predicate=predicate, has_side_effects=not pure)


def vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def thread_in_warpgroup() -> Int:
    """Read anew each time, or the compiler keeps all that follows from it in registers across the mainloop."""
    return Int(asm("mov.u32 $0, %tid.x;", returns=integer_type())) % 128


def steady_thread_in_warpgroup() -> Int:
    """For addresses inside a mainloop, which should be worked out once before it."""
    return thread_in_block() % 128


def thread_in_block() -> Int:
    return Int(utils.thread_idx())


def rank_in_cluster() -> Int:
    return Int(asm("mov.u32 $0, %cluster_ctarank;", returns=integer_type()))


def opaque_copy(value: Int) -> Int:
    return Int(asm("mov.u32 $0, $1;", value, returns=integer_type()))


def varying(value: Int) -> Int:
    """Hides that all lanes have this value. ptxas would wait for a load from it, to move that to a uniform register."""
    return value + lower_lanes() // 2**31 * 4


def shuffle(mode: str, value: ir.Value, lane: Int | int) -> ir.Value:
    clamp = 0 if mode == "up" else 31
    return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp}, -1;", value, Int.of(lane), returns=value.type)


def from_quad(value: Int, place: int) -> Int:
    """The value of one of the four neighbouring lanes that this one is among."""
    return Int(asm(f"shfl.sync.idx.b32 $0, $1, {place}, {28 << 8 | 31}, -1;", value, returns=integer_type()))


def exceeds(value: ir.Value, limit: float) -> Int:
    return Int(arith.cmpf(arith.CmpFPredicate.OGT, value, constant(value.type, limit)))


def count_lanes(mask: Int) -> Int:
    return Int(asm("{ vote.sync.ballot.b32 $0, $1, -1; popc.b32 $0, $0; }", mask, returns=integer_type()))


def ballot(mask: Int) -> Int:
    return Int(asm("vote.sync.ballot.b32 $0, $1, -1;", mask, returns=integer_type()))


def lower_lanes() -> Int:
    return Int(asm("mov.u32 $0, %lanemask_lt;", returns=integer_type(), pure=True))


def count_bits(value: Int) -> Int:
    return Int(asm("popc.b32 $0, $1;", value, returns=integer_type(), pure=True))


def warp_sum(value: Int) -> Int:
    return Int(asm("redux.sync.add.s32 $0, $1, -1;", value, returns=integer_type()))


def warp_maximum(value: Int) -> Int:
    return Int(asm("redux.sync.max.s32 $0, $1, -1;", value, returns=integer_type()))


def sleep(nanoseconds: int) -> None:
    asm(f"nanosleep.u32 {nanoseconds};")


def sync_block() -> None:
    asm("bar.sync 0;")


def sync_warp() -> None:
    asm("bar.warp.sync -1;")


def global_address(ref: ir.Value, element: Int) -> Int:
    """`element` is 64 bits wide, since arrays may hold more than 2^32 elements."""
    base = Int(llvm.ptrtoint(integer_type(64), utils.memref_ptr(ref)))
    return base + element * utils.bytewidth(ir.MemRefType(ref.type).element_type)


def load_global(address: Int, bits: int) -> ir.Value:
    # Not ld.global.nc, which ptxas may move above the wait for the previous kernel.
    return asm(f"ld.global.b{bits} $0, [$1];", address, returns=integer_type(bits))


def load_global_unsigned(address: Int, bits: int) -> Int:
    return Int(asm(f"ld.global.u{bits} $0, [$1];", address, returns=integer_type()))


def load_global_words(address: Int, when: Int | None = None, once: bool = False) -> list[Int]:
    """Zeros unless `when`. What is read only `once` stays out of the L1 cache."""
    text, conditions = f"ld.global{'.L1::no_allocate' * once}.v4.b32 {vector(0, 4)}, [$4];", []
    if when is not None:
        text, conditions = "".join(f"mov.b32 ${index}, 0;" for index in range(4)) + f"@$5 {text}", [when]
    return [*map(Int, asm(text, address, *conditions, returns=[integer_type()] * 4))]


def store_global_words(address: Int, words: Sequence[Int], when: Int | None = None) -> None:
    asm(f"st.global.v4.b32 [$0], {vector(1, 4)};", address, *words, when=when)


def store_global(address: Int, value: ir.Value, when: Int) -> None:
    asm(f"st.global.b{utils.bitwidth(value.type)} [$0], $1;", address, value, when=when)


def prefetch_global(address: Int) -> None:
    asm("prefetch.global.L1 [$0];", address)


def prefetch_bytes(address: Int, count: Int, when: Int) -> None:
    """Into the L2 cache. Both are multiples of 16."""
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", address, count, when=when)


def copy_16_bytes(target: Int, source: Int, exists: Int | None, when: Int | None) -> None:
    """Starts a cp.async, which reads nothing and writes zeros where the source does not exist.

    It takes no cache policy, because ptxas 13.0 can turn that form into an illegal instruction.
    """
    size = [] if exists is None else [exists.choose(Int.of(16).value, Int.of(0).value)]
    asm(f"cp.async.cg.shared.global [$0], [$1], 16{', $2' * len(size)};", target, source, *size, when=when)


def copy_word(target: Int, source: Int, when: Int) -> None:
    asm("cp.async.ca.shared.global [$0], [$1], 4;", target, source, when=when)


def hold_until_copies_land(barrier: Int) -> None:
    """Unlike the next, it adds its own arrival to those that the barrier expects."""
    asm("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", barrier)


def arrive_when_copies_land(barrier: Int) -> None:
    asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)


def load_matrices(address: Int, transposed: bool) -> list[ir.Value]:
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {vector(0, 4)}, [$4];"
    return list(asm(text, address, returns=[integer_type()] * 4))


def load_shared_floats(address: Int) -> list[ir.Value]:
    return list(asm(f"ld.shared.v4.f32 {vector(0, 4)}, [$4];", address, returns=[ir.F32Type.get()] * 4))


def _floats(first: int, count: int) -> tuple[str, str]:
    """The type suffix and the operands of a store of one or four floats."""
    return (".f32", f"${first}") if count == 1 else (f".v{count}.f32", vector(first, count))


def store_shared_floats(address: Int, values: Sequence[ir.Value]) -> None:
    suffix, operands = _floats(1, len(values))
    asm(f"st.shared{suffix} [$0], {operands};", address, *values)


def in_block(address: Int, rank: Int) -> Int:
    """The same place in the shared memory of block `rank` of the cluster."""
    return Int(asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, returns=integer_type(), pure=True))


def send_floats(address: Int, values: Sequence[ir.Value], barrier: Int, rank: Int) -> None:
    """Stores into block `rank` of the cluster, and counts the bytes on that block's barrier."""
    address, barrier = in_block(address, rank), in_block(barrier, rank)
    suffix, operands = _floats(2, len(values))
    asm(
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{suffix} [$0], {operands}, [$1];",
        address,
        barrier,
        *values,
    )


def expect_bytes(barrier: Int, count: Int, when: Int) -> None:
    asm("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], $1;", barrier, count, when=when)


def add_floats(values: Sequence[ir.Value]) -> ir.Value:
    """As a balanced tree, which is shorter than a chain and as fixed in its order."""
    half = len(values) // 2
    return arith.addf(add_floats(values[:half]), add_floats(values[half:])) if half else values[0]


def load_shared(address: Int, bits: int) -> ir.Value:
    return asm(f"ld.shared.b{bits} $0, [$1];", address, returns=integer_type(bits))


def load_shared_unsigned(address: Int, bits: int) -> Int:
    return Int(asm(f"ld.shared.u{bits} $0, [$1];", address, returns=integer_type()))


def load_shared_words(address: Int) -> list[Int]:
    return [*map(Int, asm(f"ld.shared.v4.b32 {vector(0, 4)}, [$4];", address, returns=[integer_type()] * 4))]


def store_shared(address: Int, value: ir.Value, when: Any = None) -> None:
    asm(f"st.shared.b{utils.bitwidth(value.type)} [$0], $1;", address, value, when=when)


def store_matrices(address: Int, registers: Sequence[ir.Value], transposed: bool) -> None:
    count = len(registers)
    asm(
        f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 [$0], {vector(1, count)};",
        address,
        *registers,
    )


def join_words(low: ir.Value, high: ir.Value) -> ir.Value:
    return asm("mov.b64 $0, {$1, $2};", low, high, returns=integer_type(64), pure=True)


def transpose_matrix(pair: ir.Value) -> ir.Value:
    """A warp's 8 by 8 matrix of 16-bit elements, of which each thread holds two neighbours."""
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pair, returns=integer_type())


def pack_pair(kind: str, low: ir.Value, high: ir.Value) -> ir.Value:
    """Rounds two float32 into one register of `kind`, "bf16" or "f16"."""
    return asm(f"cvt.rn.{kind}x2.f32 $0, $1, $2;", high, low, returns=integer_type(), pure=True)


def byte_of(word: Int, index: Int) -> Int:
    return Int(asm("prmt.b32 $0, $1, 0, $2;", word, index + 0x4440, returns=integer_type(), pure=True))


def zip_halves(first: Int, second: Int) -> list[Int]:
    """Both low halves in one register, and both high halves in another."""
    texts = [f"prmt.b32 $0, $1, $2, {selector};" for selector in (0x5410, 0x7632)]
    return [Int(asm(text, first, second, returns=integer_type(), pure=True)) for text in texts]


def multiply_integers(value: Int, factor: int) -> Int:
    """Stays a product, which runs beside logic operations. LLVM would make it more of those."""
    return Int(asm(f"mul.lo.u32 $0, $1, {factor};", value, returns=integer_type(), pure=True))


def widen_float4_pair(bits: Int, shift: int, factors: Sequence[Int]) -> Int:
    """Two e2m1 values 16 bits apart, as bfloat16s 2^-126 times as large, and then times each pair of `factors`.

    It is one piece of text because a kernel has hundreds of them, and compile time follows the number of pieces.
    """
    # Two copies of each nibble: one puts the magnitude in place, and the other the sign.
    text = f"and.b32 $0, $1, {0x000F000F << shift}; mul.lo.u32 $0, $0, {0x1040 >> shift}; and.b32 $0, $0, 0x81C081C0;"
    text += "".join(f" mul.rn.bf16x2 $0, $0, ${2 + index};" for index in range(len(factors)))
    return Int(asm(text, bits, *factors, returns=integer_type(), pure=True))


def widen_float8_pair(encoding: str, bits: Int, high: bool = False) -> Int:
    """Two bytes, "e4m3" or "e5m2", as two float16."""
    text = f"{{ .reg .b16 half<2>; mov.b32 {{half0, half1}}, $1; cvt.rn.f16x2.{encoding}x2 $0, half{int(high)}; }}"
    return Int(asm(text, bits, returns=integer_type(), pure=True))


def widen_halves(bits: Int) -> list[ir.Value]:
    """Two float16, as float32."""
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return list(asm(text, bits, returns=[ir.F32Type.get()] * 2, pure=True))


def widen_bfloat16_pair(bits: Int) -> list[ir.Value]:
    return [(bits * 2**16).as_float(), (bits & 0xFFFF0000).as_float()]


def pack_e4m3(values: Sequence[ir.Value]) -> Int:
    """Rounds four float32 into one register. They saturate, and NaN stays NaN."""
    convert = "cvt.rn.satfinite.e4m3x2.f32"
    text = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    return Int(asm(text, *values, returns=integer_type(), pure=True))


def float_instruction(name: str, *values: ir.Value) -> ir.Value:
    operands = vector(0, len(values) + 1).strip("{}")
    return asm(f"{name}.f32 {operands};", *values, returns=values[0].type, pure=True)


def arrive(barrier: Int, count: int, when: Any) -> None:
    asm(f"mbarrier.arrive.release.cta.shared::cta.b64 _, [$0], {count};", barrier, when=when)


def arrive_expecting_bytes(barrier: Int, count: Int | int, when: Any) -> None:
    asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, Int.of(count), when=when)


def blocks_mask(first: Int, count: int, step: int = 1) -> Int:
    """Names blocks of the cluster, for a multicast."""
    pattern = constant(integer_type(), sum(1 << index * step for index in range(count)))
    return Int(arith.trunci(integer_type(16), arith.shli(pattern, first.value)))


def load_box(
    target: Int,
    tensor_map: ir.Value,
    start: Sequence[Int],
    barrier: Int,
    blocks: Int | None,
    when: Any,
    evict_first: bool,
) -> None:
    """Starts a TMA load into the blocks of a mask, or into this one."""
    name = f"cp.async.bulk.tensor.{len(start)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[$0], [$1, {vector(3, len(start))}], [$2]"
    args = [target, tensor_map, barrier, *reversed(start)]
    if blocks is not None:
        name, operands = f"{name}.multicast::cluster", f"{operands}, ${len(args)}"
        args.append(blocks)
    if evict_first:
        name, operands = f"{name}.L2::cache_hint", f"{operands}, ${len(args)}"
        args.append(constant(integer_type(64), _EVICT_FIRST))
    asm(f"{name} {operands};", *args, when=when)


def store_box(source: Int, tensor_map: ir.Value, start: Sequence[Int], when: Any) -> None:
    text = f"cp.async.bulk.tensor.{len(start)}d.global.shared::cta.bulk_group [$1, {vector(2, len(start))}], [$0]"
    asm(text + ";", source, tensor_map, *reversed(start), when=when)


def commit_stores() -> None:
    asm("cp.async.bulk.commit_group;")


def wait_until_stores_have_read(pending: int) -> None:
    asm(f"cp.async.bulk.wait_group.read {pending};")


def fence_shared_for_tma() -> None:
    asm("fence.proxy.async.shared::cta;")


def declare_accumulators(count: int) -> None:
    """Names `count` float registers for the rest of the kernel. Call it before the first branch."""
    asm(f".reg .f32 accumulator<{count}>;")


def zero_accumulators(numbers: range) -> None:
    asm("".join(f"mov.f32 accumulator{number}, 0f00000000;" for number in numbers))


def forget_accumulators(count: int) -> None:
    """It takes no instruction. ptxas compiles faster when it need not follow their values from tile to tile."""
    moves = "".join(f"mov.f32 accumulator{number}, unset{number};" for number in range(count))
    asm(f"{{ .reg .f32 unset<{count}>; {moves} }}")


def add_to_accumulator(number: int, value: ir.Value) -> None:
    asm(f"add.rn.f32 accumulator{number}, accumulator{number}, $0;", value)


def add_scaled_accumulators(totals: range, addends: range, scales: Sequence[ir.Value]) -> None:
    """The scales repeat."""
    lines = [
        f"fma.rn.f32 accumulator{total}, accumulator{addend}, ${index % len(scales)}, accumulator{total};"
        for index, (total, addend) in enumerate(zip(totals, addends, strict=True))
    ]
    asm("".join(lines), *scales)


def _accumulators(numbers: range) -> str:
    return "{" + ", ".join(f"accumulator{number}" for number in numbers) + "}"


def mma(numbers: range, kind: str, left: Sequence[ir.Value], right: Sequence[ir.Value]) -> None:
    sums = _accumulators(numbers)
    name = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    asm(f"{name} {sums}, {vector(0, 4)}, {vector(4, 2)}, {sums};", *left, *right)


def read_accumulators(numbers: range) -> list[ir.Value]:
    moves = "".join(f"mov.f32 ${index}, accumulator{number};" for index, number in enumerate(numbers))
    return list(asm(moves, returns=[ir.F32Type.get()] * len(numbers)))


def matrix_start(address: Int) -> Int:
    """A place in shared memory as wgmma names it: within the block, in units of 16 bytes."""
    return (address & 2**18 - 1) // 16


def wgmma_group(
    accumulators: Sequence[range],
    kinds: tuple[str, str],
    left: Int | Sequence[Sequence[Sequence[ir.Value]]],
    right: Int,
    accumulate: Int,
    left_is_k_major: bool = True,
    right_is_k_major: bool = True,
    slices: int = 4,
) -> None:
    """Starts products for each 64-row accumulator, in slices 32 bytes deep, and commits them as one group.

    `left` is the `matrix_start` of consecutive blocks of 64 rows by four slices, or registers by accumulator and
    slice. Both operands have the 128-byte swizzle. If `accumulate` is 0, the accumulators are overwritten.
    An operand that is not K-major lies in boxes of 64 by 64. From shared memory, only the last `slices` count.
    """
    inputs: list[Any] = [accumulate, right]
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
        for block, numbers in enumerate(accumulators):
            if isinstance(left, Int):
                offset = 512 * block + (2 if left_is_k_major else 128) * depth
                lines.append(f"add.u32 low, $2, {strides + offset}; mov.b64 a, {{low, {high}}};")
                source = "a"
            else:
                source = vector(len(inputs), 4)
                inputs += left[block][depth]
            adds = "add" if depth == depths[0] else 1
            lines.append(f"{name} {_accumulators(numbers)}, {source}, b, {adds}, 1, 1{transposes};")
    asm("\n".join([*lines, "wgmma.commit_group.sync.aligned; }"]), *inputs)


def wgmma_wait(pending: int) -> None:
    asm(f"wgmma.wait_group.sync.aligned {pending};")


def truncate_to_integer(value: ir.Value, signed: bool) -> ir.Value:
    """Saturates, and turns NaN into 0, as XLA does."""
    return asm(f"cvt.rzi.{'s' if signed else 'u'}32.f32 $0, $1;", value, returns=integer_type(), pure=True)
