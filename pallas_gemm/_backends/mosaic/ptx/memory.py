"""Loads, stores, asynchronous copies and the mbarriers that count them."""

from collections.abc import Sequence

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_gemm._backends.mosaic.ptx.values import Int, Predicate, asm, constant, integer_type, vector
from pallas_gemm._backends.mosaic.types import MemRef, Register

_EVICT_FIRST = 0x12F0000000000000  # What createpolicy gives for L2::evict_first on every access.


def global_address(ref: MemRef, element: Int) -> Int:
    """`element` is 64 bits wide, since arrays may hold more than 2^32 elements."""
    base = Int(llvm.ptrtoint(integer_type(64), utils.memref_ptr(ref)))
    return base + element * utils.bytewidth(ir.MemRefType(ref.type).element_type)


def ld_global(address: Int, bits: int) -> Register:
    # Not ld.global.nc, which ptxas may move above the wait for the previous kernel.
    return asm(f"ld.global.b{bits} $0, [$1];", address, returns=integer_type(bits))


def ld_global_unsigned(address: Int, bits: int, when: Predicate = None) -> Int:
    """Zero unless `when`."""
    if when is not None:
        return Int(asm(f"mov.b32 $0, 0; @$2 ld.global.u{bits} $0, [$1];", address, when, returns=integer_type()))
    return Int(asm(f"ld.global.u{bits} $0, [$1];", address, returns=integer_type()))


def ld_global_v4(address: Int, when: Predicate = None, once: bool = False) -> list[Int]:
    """Zeros unless `when`. What is read only `once` stays out of the L1 cache."""
    text, conditions = f"ld.global{'.L1::no_allocate' * once}.v4.b32 {vector(0, 4)}, [$4];", []
    if when is not None:
        text, conditions = "".join(f"mov.b32 ${index}, 0;" for index in range(4)) + f"@$5 {text}", [when]
    return [*map(Int, asm(text, address, *conditions, returns=[integer_type()] * 4))]


def st_global_v4(address: Int, words: Sequence[Int], when: Predicate = None) -> None:
    asm(f"st.global.v4.b32 [$0], {vector(1, 4)};", address, *words, when=when)


def st_global(address: Int, value: Register, when: Int) -> None:
    asm(f"st.global.b{utils.bitwidth(value.type)} [$0], $1;", address, value, when=when)


def prefetch_l1(address: Int) -> None:
    asm("prefetch.global.L1 [$0];", address)


def cp_async_bulk_prefetch(address: Int, count: Int, when: Int) -> None:
    """Into the L2 cache. Both are multiples of 16."""
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", address, count, when=when)


def cp_async_16(target: Int, source: Int, exists: Int | None, when: Predicate) -> None:
    """Starts a cp.async, which reads nothing and writes zeros where the source does not exist.

    It takes no cache policy, because ptxas 13.0 can turn that form into an illegal instruction.
    """
    size = [] if exists is None else [exists.choose(Int.of(16).value, Int.of(0).value)]
    asm(f"cp.async.cg.shared.global [$0], [$1], 16{', $2' * len(size)};", target, source, *size, when=when)


def cp_async_4(target: Int, source: Int, when: Predicate) -> None:
    asm("cp.async.ca.shared.global [$0], [$1], 4;", target, source, when=when)


def cp_async_mbarrier_arrive(barrier: Int) -> None:
    """Unlike the next, it adds its own arrival to those that the barrier expects."""
    asm("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", barrier)


def cp_async_mbarrier_arrive_noinc(barrier: Int) -> None:
    asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)


def ldmatrix(address: Int, transposed: bool) -> list[Register]:
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {vector(0, 4)}, [$4];"
    return list(asm(text, address, returns=[integer_type()] * 4))


def ld_shared_floats(address: Int, count: int = 4) -> list[Register]:
    text = f"ld.shared.v{count}.f32 {vector(0, count)}, [${count}];"
    return list(asm(text, address, returns=[ir.F32Type.get()] * count))


def _floats(first: int, count: int) -> tuple[str, str]:
    """The type suffix and the operands of a store of one or four floats."""
    return (".f32", f"${first}") if count == 1 else (f".v{count}.f32", vector(first, count))


def st_shared_floats(address: Int, values: Sequence[Register]) -> None:
    suffix, operands = _floats(1, len(values))
    asm(f"st.shared{suffix} [$0], {operands};", address, *values)


def mapa(address: Int, rank: Int) -> Int:
    """The same place in the shared memory of CTA `rank` of the cluster."""
    return Int(asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, returns=integer_type(), pure=True))


def st_async(address: Int, values: Sequence[Register], barrier: Int, rank: Int, when: Predicate = None) -> None:
    """Stores into CTA `rank` of the cluster, and counts the bytes on that CTA's barrier."""
    address, barrier = mapa(address, rank), mapa(barrier, rank)
    suffix, operands = _floats(2, len(values))
    asm(
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{suffix} [$0], {operands}, [$1];",
        address,
        barrier,
        *values,
        when=when,
    )


def mbarrier_expect_tx(barrier: Int, count: Int, when: Int) -> None:
    asm("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], $1;", barrier, count, when=when)


def ld_shared(address: Int, bits: int) -> Register:
    return asm(f"ld.shared.b{bits} $0, [$1];", address, returns=integer_type(bits))


def ld_shared_unsigned(address: Int, bits: int) -> Int:
    return Int(asm(f"ld.shared.u{bits} $0, [$1];", address, returns=integer_type()))


def ld_shared_v4(address: Int) -> list[Int]:
    return [*map(Int, asm(f"ld.shared.v4.b32 {vector(0, 4)}, [$4];", address, returns=[integer_type()] * 4))]


def st_shared(address: Int, value: Register, when: Predicate = None) -> None:
    asm(f"st.shared.b{utils.bitwidth(value.type)} [$0], $1;", address, value, when=when)


def st_shared_bytes(addresses: Sequence[Int], pair: Register) -> None:
    """Stores the low and the high byte of 16 bits apart."""
    text = "{ .reg .b16 high; shr.u16 high, $2, 8; st.shared.u8 [$0], $2; st.shared.u8 [$1], high; }"
    asm(text, *addresses, pair)


def st_shared_v4(address: Int, words: Sequence[Int], when: Predicate) -> None:
    asm(f"st.shared.v4.b32 [$0], {vector(1, 4)};", address, *words, when=when)


def stmatrix(address: Int, registers: Sequence[Register], transposed: bool) -> None:
    count = len(registers)
    asm(
        f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 [$0], {vector(1, count)};",
        address,
        *registers,
    )


def mbarrier_arrive(barrier: Int, count: int, when: Predicate) -> None:
    asm(f"mbarrier.arrive.release.cta.shared::cta.b64 _, [$0], {count};", barrier, when=when)


def mbarrier_arrive_expect_tx(barrier: Int, count: Int | int, when: Predicate) -> None:
    asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, Int.of(count), when=when)


def cta_mask(first: Int, count: int, step: int = 1) -> Int:
    """Names CTAs of the cluster, for a multicast."""
    pattern = constant(integer_type(), sum(1 << index * step for index in range(count)))
    return Int(arith.trunci(integer_type(16), arith.shli(pattern, first.value)))


def cp_async_bulk_tensor_load(
    target: Int,
    tensor_map: Register,
    start: Sequence[Int],
    barrier: Int,
    ctas: Int | None,
    when: Predicate,
    evict_first: bool,
) -> None:
    """Starts a TMA load into the CTAs of a mask, or into this one."""
    name = f"cp.async.bulk.tensor.{len(start)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[$0], [$1, {vector(3, len(start))}], [$2]"
    args: list[Int | Register] = [target, tensor_map, barrier, *reversed(start)]
    if ctas is not None:
        name, operands = f"{name}.multicast::cluster", f"{operands}, ${len(args)}"
        args.append(ctas)
    if evict_first:
        name, operands = f"{name}.L2::cache_hint", f"{operands}, ${len(args)}"
        args.append(constant(integer_type(64), _EVICT_FIRST))
    asm(f"{name} {operands};", *args, when=when)


def cp_async_bulk_tensor_store(source: Int, tensor_map: Register, start: Sequence[Int], when: Predicate) -> None:
    text = f"cp.async.bulk.tensor.{len(start)}d.global.shared::cta.bulk_group [$1, {vector(2, len(start))}], [$0]"
    asm(text + ";", source, tensor_map, *reversed(start), when=when)


def cp_async_bulk_commit_group() -> None:
    asm("cp.async.bulk.commit_group;")


def cp_async_bulk_wait_group_read(pending: int) -> None:
    asm(f"cp.async.bulk.wait_group.read {pending};")


def fence_proxy_async() -> None:
    asm("fence.proxy.async.shared::cta;")
