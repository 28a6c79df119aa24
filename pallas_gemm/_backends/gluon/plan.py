"""The constants of one compiled kernel. All are fields, because Triton keys its cache of kernels by their text."""

import dataclasses
from typing import Any

from triton.experimental.gluon import language as gl

from pallas_gemm._backends.gluon import chips
from pallas_gemm._core import Device, Problem, ceil_div, round_up
from pallas_gemm.configs import GluonConfig

_UNIT = 8  # Elements in the 16 bytes that a thread copies at once.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operand:
    """A stack of matrices as stored, and how its tiles move."""

    rows: int
    columns: int  # Whole units.
    stack_stride: int
    tile_rows: int
    tile_columns: int
    k_is_last: bool
    warps: int  # That copy it.
    copy_layout: Any
    shared_layout: Any
    fragment_layout: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    arch: str
    warp_threads: int
    config: GluonConfig
    m: int
    n: int
    steps: int
    transpose_out: bool
    bias_stride: int | None  # From one batch entry's to the next; None without a bias.
    a: Operand
    b: Operand
    sum_layout: Any
    phase: type


def make_plan(problem: Problem, config: GluonConfig, device: Device, biases: int) -> Plan:
    k, lanes = max(problem.k, 1), device.warp_threads
    sum_layout = chips.sum_layout(device.arch, config.block_m // config.warp_m, config.block_n // config.warp_n)

    def operand(index: int, count: int, length: int, tile: int, k_is_last: bool, warps: int) -> Operand:
        rows, columns = (length, k) if k_is_last else (k, length)
        tile_rows, tile_columns = (tile, config.block_k) if k_is_last else (config.block_k, tile)
        columns, warps = round_up(columns, _UNIT), warps or config.consumer_warps
        across = min(tile_columns // _UNIT, lanes)
        rotation = min(across, 8)  # Eight rows' units then lie in different banks.
        return Operand(
            rows=rows,
            columns=columns,
            stack_stride=rows * columns * (count > 1),
            tile_rows=tile_rows,
            tile_columns=tile_columns,
            k_is_last=k_is_last,
            warps=warps,
            copy_layout=gl.BlockedLayout([1, _UNIT], [lanes // across, across], [warps, 1], [1, 0]),
            shared_layout=gl.SwizzledSharedLayout(_UNIT, 8 // rotation, rotation, [1, 0]),
            fragment_layout=chips.operand_layout(device.arch, index, sum_layout),
        )

    return Plan(
        arch=device.arch,
        warp_threads=lanes,
        config=config,
        m=problem.m,
        n=problem.n,
        steps=ceil_div(k, config.block_k),
        transpose_out=problem.transpose_out,
        bias_stride=problem.n * (biases > 1) if biases else None,
        a=operand(0, problem.batch, problem.m, config.block_m, True, config.a_warps),
        b=operand(1, problem.experts, problem.n, config.block_n, problem.transpose_rhs, config.b_warps),
        sum_layout=sum_layout,
        phase=chips.ping_pong_phase(device.arch),
    )
