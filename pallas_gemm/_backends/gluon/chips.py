"""Everything that differs between chips: layouts, barriers, copies and the matrix instruction."""

import contextlib
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3, gfx1250
from triton.experimental.gluon.language.nvidia import ampere, hopper

from pallas_gemm._backends.gluon.limits import CHIPS


def sum_layout(arch: str, down: int, across: int) -> Any:
    """Lays out a block's sums over `down` by `across` warps."""
    if arch == "sm_90":
        return gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8])
    instruction = [16, 16, CHIPS[arch].instruction_k]
    if arch != "gfx1250":
        return gl.amd.AMDMFMALayout(3 if arch == "gfx942" else 4, instruction, True, [down, across])
    bases = [[0, 1 << bit] for bit in range(across.bit_length() - 1)]
    bases += [[1 << bit, 0] for bit in range(down.bit_length() - 1)]
    return gl.amd.AMDWMMALayout(3, True, bases, instr_shape=instruction)


def operand_layout(arch: str, index: int, sums: Any) -> Any:
    return gl.DotOperandLayout(index, sums, k_width=2 if arch == "sm_90" else 8)


class _NoPhase(contextlib.nullcontext):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def ping_pong_phase(arch: str) -> type:
    """Marks code that half of the warps run while the others run the other phase. Hopper runs them in step."""
    return _NoPhase if arch == "sm_90" else gl.amd.warp_pipeline_stage


@gluon.jit
def new_barriers(
    count: gl.constexpr, warps: gl.constexpr, for_copies: gl.constexpr, arch: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Barriers that `warps` warps complete, with `arrive_after_copies` if `for_copies` and otherwise with `arrive`."""
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for slot in gl.static_range(count):
        if arch == "sm_90":
            hopper.mbarrier.init(barriers.index(slot), 32 * warps if for_copies else 1)
        else:
            gfx1250.mbarrier.init(barriers.index(slot), 32 * warps)
    return barriers


@gluon.jit
def wait(barrier: gl.shared_memory_descriptor, parity: gl.tensor, arch: gl.constexpr) -> None:
    """Waits until the barrier's phase of this parity has ended. On a new barrier, phase 1 counts as ended."""
    if arch == "sm_90":
        hopper.mbarrier.wait(barrier, parity)
    else:
        gfx1250.mbarrier.wait(barrier, parity)


@gluon.jit
def arrive(barrier: gl.shared_memory_descriptor, arch: gl.constexpr) -> None:
    if arch == "sm_90":
        gl.barrier()  # One thread arrives for the whole role.
        hopper.mbarrier.arrive(barrier)
    else:
        gfx1250.mbarrier.arrive(barrier)


@gluon.jit
def start_copy(slot: gl.shared_memory_descriptor, pointers: gl.tensor, mask: gl.tensor, arch: gl.constexpr) -> None:
    """Zeros go where the mask is false."""
    if arch == "sm_90":
        ampere.async_copy.async_load(slot, pointers, mask)
    else:
        gfx1250.async_copy.global_to_shared(slot, pointers, mask, other=0.0)


@gluon.jit
def arrive_after_copies(barrier: gl.shared_memory_descriptor, arch: gl.constexpr) -> None:
    if arch == "sm_90":
        ampere.async_copy.mbarrier_arrive(barrier, increment_count=False)
    else:
        gfx1250.async_copy.mbarrier_arrive(barrier)


@gluon.jit
def multiply_add(a: gl.tensor, b: gl.tensor, sums: gl.tensor, arch: gl.constexpr) -> gl.tensor:
    if arch == "sm_90":
        sums = ampere.mma_v2(a, b, sums)
    elif arch == "gfx1250":
        sums = gfx1250.wmma(a, b, sums)
    else:
        sums = cdna3.mfma(a, b, sums)
    return sums
