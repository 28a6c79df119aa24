"""What follows from a problem, a config and a device: types, sizes and limits."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends import refusal
from pallas_gemm._backends.operands import FP8_TERMS, fp8_meets_fp8
from pallas_gemm._backends.triton.chips import has_scaled_instructions, has_standard_fp8, most_blocks, uses_mma_sync
from pallas_gemm._backends.triton.compilers import uses_package, why_no_package
from pallas_gemm._core import Device, Problem, Schedule, WeightGradient, ceil_div
from pallas_gemm._core.checks import common_dtype
from pallas_gemm._formats import E4M3, E8M0, FNUZ, UINT8, ZEROS, Format
from pallas_gemm._formats.encodings import FP4, FP8, INT4, INT8
from pallas_gemm.configs import TritonConfig

SCALED_TERMS = 128
_MOST_SHARES_BYTES = 2**30
_SIZES = (16, 32, 64, 128, 256)
_ROWS_OF_A_WARP = 16
_MOST_STEP_SUMS = 64  # For each thread. They are held beside the totals.


def instruction_dtype(problem: Problem, device: Device) -> np.dtype:
    """The type in which both operands enter the matrix instruction."""
    if not fp8_meets_fp8(problem):
        return common_dtype(problem.x_dtype, problem.w_dtype)
    if problem.x_dtype == problem.w_dtype != FNUZ and has_standard_fp8(device):
        return problem.x_dtype
    is_e4m3 = {problem.x_dtype, problem.w_dtype} <= {E4M3, FNUZ}
    return FNUZ if is_e4m3 and device.arch == "gfx942" else np.dtype(jnp.float16)


def can_be_packed(format: Format | None, problem: Problem, device: Device) -> bool:
    """Whether an operand can be decoded in 16 bits, two values at a time."""
    dtype = instruction_dtype(problem, device)
    if format is not None and format.encoding == FP4:
        return device.platform == "cuda" and dtype == jnp.bfloat16
    is_words = format is not None and format.encoding in (INT4, INT8) and problem.k * format.bits % 32 == 0
    return is_words and dtype.itemsize == 2


def why_not_packed(problem: Problem, device: Device) -> str | None:
    if any(can_be_packed(format, problem, device) for format in (problem.x_format, problem.w_format)):
        return None
    return "it needs whole words of INT4 or INT8 in a 16-bit product, or on NVIDIA e2m1 in a bfloat16 product"


def why_not_block_scaled(problem: Problem, device: Device) -> str | None:
    x_is_mx, w_is_mx = (each is not None and each.scale_dtype == E8M0 for each in (problem.x_format, problem.w_format))
    if not (w_is_mx and (x_is_mx or problem.x_dtype == jnp.bfloat16)):
        return "w must be MXFP4 or MXFP8, and x one of those or bfloat16"
    if not (has_scaled_instructions(device) or device.arch == "sm_90"):
        return f"it needs gfx950, gfx1250, SM90 or SM120, and the device is {device.arch}"
    return why_no_package(device)


def shifts_columns(problem: Problem, width: int) -> bool:
    """Whether a strip of `width` columns may start off a multiple of that, and so lie across blocks of scales."""
    return bool(problem.plane_splits or (problem.gating == "halves" and problem.out_n % width))


def _sides(sizes: tuple[int, ...]) -> list[int]:
    """Of one band or two."""
    return sorted([*sizes, *map(sum, itertools.combinations(sizes, 2))])


def _bands(size: int, largest: int) -> list[range]:
    """Triton's tensors are powers of two, so any other side of a tile is cut into several, each with its own product.

    The largest comes last, because the tensor cores work on it while the warps ask for the next loads.
    """
    bands: list[range] = []
    while left := size - (start := sum(map(len, bands))):
        bands.append(range(start, start + 2 ** (min(left, largest).bit_length() - 1)))
    return sorted(bands, key=len)


class Split(NamedTuple):
    """The first `whole_tiles` tiles are not split. Each of the other `tiles` has `shares` blocks."""

    whole_tiles: int
    tiles: int
    steps: int
    steps_in_share: int

    @property
    def shares(self) -> int:
        return ceil_div(self.steps, self.steps_in_share)

    @property
    def blocks(self) -> int:
        return self.tiles * self.shares


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    config: TritonConfig
    device: Device

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return instruction_dtype(self.problem, self.device)

    @property
    def out_columns(self) -> int:
        """A tile has this many columns of the result."""
        return self.config.tile_n // (2 if self.problem.gating else 1)

    @property
    def bands_take_turns(self) -> bool:
        """Whether a step's FP8 sums would not fit the registers beside the totals. Then each band's are added first."""
        is_tall = self.config.tile_m > self._rows_in_a_turn
        return self.device.arch == "sm_90" and fp8_meets_fp8(self.problem) and is_tall

    @property
    def _rows_in_a_turn(self) -> int:
        warps = self.config.warps
        return max(_MOST_STEP_SUMS * warps * self.device.warp_threads // self.config.tile_n, _ROWS_OF_A_WARP * warps)

    @property
    def waits_in_each_step(self) -> bool:
        """If decoded weights stay in registers beside several bands' sums, ptxas has too few to let wgmma run on."""
        return self.device.arch == "sm_90" and self._decodes_w_in_registers and len(self.row_bands) > 1

    @property
    def row_bands(self) -> list[range]:
        return _bands(self.config.tile_m, self._rows_in_a_turn if self.bands_take_turns else _SIZES[-1])

    @property
    def column_bands(self) -> list[range]:
        return _bands(self.out_columns, _SIZES[-1])

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.k, self.config.tile_k)

    def ordered[T](self, of_x: T, of_w: T) -> tuple[T, T]:
        """The two as the left and the right side of the matrix instruction."""
        return (of_w, of_x) if self.config.swap_operands else (of_x, of_w)

    @property
    def tiles(self) -> int:
        return self.schedule(fills=True).most_tiles

    @property
    def split(self) -> Split | None:
        tiles = self.tiles % self.device.cores if self.config.split_last_wave else self.tiles
        if self.config.split_k == 1 or self.steps < 2 or not tiles:
            return None
        return Split(self.tiles - tiles, tiles, self.steps, ceil_div(self.steps, self.config.split_k))

    def schedule(self, fills: bool) -> Schedule:
        return Schedule(
            problem=self.problem,
            tile_m=self.config.tile_m,
            tile_n=self.out_columns,
            row_step=self.config.tile_m,
            column_alignment=16,
            panel_m=min(self.config.panel_m, -(-self.problem.m // self.config.tile_m)),
            fills=fills,
        )

    @property
    def multiplies_mx_as_stored(self) -> bool:
        return self.config.block_scaled and self.problem.x_format is not None and has_scaled_instructions(self.device)

    @property
    def widens_e2m1(self) -> bool:
        """On NVIDIA, Triton has a block-scaled instruction only for two operands of one width."""
        is_mixed = self.problem.x_format != self.problem.w_format
        return self.multiplies_mx_as_stored and is_mixed and self.device.platform == "cuda"

    @property
    def epilogue_bytes(self) -> int:
        """The shared memory through which a tile changes its layout. NVIDIA's passes in at least two parts."""
        problem = self.problem
        if problem.gating == "interleaved" or "array" in problem.operand_kinds:
            itemsize = 4
        elif problem.transpose_out or self.config.swap_operands:
            itemsize = 2 if problem.out_dtype.itemsize == 2 else 4
        else:
            return 0
        return self.config.tile_m * self.out_columns * itemsize // (2 if self.device.platform == "cuda" else 1)

    @property
    def _decodes_w_in_registers(self) -> bool:
        """Only e2m1 on the instruction's left side does so on every chip. A decoded `x` would take the room saved."""
        config, format = self.config, self.problem.w_format
        is_e2m1 = format is not None and format.encoding == FP4 and can_be_packed(format, self.problem, self.device)
        return is_e2m1 and self.problem.x_format is None and config.packed_decode and config.swap_operands

    @property
    def pipeline_bytes(self) -> int:
        """A bound on the mainloop's shared memory: its buffers, and one more for each operand that is converted."""
        problem, config = self.problem, self.config
        # Where loads are waited for before the products start, one stage is in registers.
        in_registers = self.device.arch in ("gfx90a", "gfx942") or uses_mma_sync(self.device)
        buffers, total = max(config.stages - in_registers, 1), 0
        # For mma.sync, the package's Triton passes `x`, and weights that are [K, N], through one more buffer.
        copies = uses_mma_sync(self.device) and uses_package(config)
        for is_w, rows, dtype, format, is_k_major in (
            (False, config.tile_m, problem.x_dtype, problem.x_format, True),
            (True, config.tile_n, problem.w_dtype, problem.w_format, problem.transpose_rhs),
        ):
            row_bytes = config.tile_k * dtype.itemsize
            if format is not None:
                blocks = config.tile_k // format.block_k if format.block_k else 0
                # The bound has room for a second float scale of FP8, and stored configs lie right at it.
                scale_bytes = 1 if format.encoding == FP8 else format.scale_dtypes[0].itemsize
                row_bytes = row_bytes // format.values_per_byte + max(blocks * scale_bytes, 4)
                row_bytes += max(blocks, 4) if ZEROS in format.sides else 0
            total += buffers * rows * row_bytes
            is_transposed = not is_k_major and self.dtype.itemsize != 2 and self.device.capability >= 90
            is_decoded = dtype.itemsize != self.dtype.itemsize or bool(format and not fp8_meets_fp8(problem))
            is_decoded &= not (is_w and self._decodes_w_in_registers)
            is_copied = copies and not (is_w and is_k_major)
            if (is_decoded or is_transposed or is_copied) and not self.multiplies_mx_as_stored:
                total += rows * config.tile_k * self.dtype.itemsize
            elif self.widens_e2m1 and dtype == UINT8:
                total += rows * config.tile_k
        if self.device.has_tensor_memory and problem.gating and uses_package(config):
            total += 2 * config.tile_m * config.tile_k * self.dtype.itemsize  # Gate and up each get a copy of `x`.
        return total + total // 16 if self.device.arch in ("gfx950", "gfx1250") else total  # They pad their rows.

    @property
    def can_pipeline(self) -> bool:
        """Triton gives tiles of one shape one layout, and gfx1250 then has no copy as wide as the wider type needs."""
        problem, config = self.problem, self.config
        has_one_shape = config.tile_m in (config.tile_n, self.out_columns) and problem.w_dtype != UINT8
        return not (
            self.device.arch == "gfx1250" and has_one_shape and problem.x_dtype.itemsize != problem.w_dtype.itemsize
        )

    def fault(self) -> str | None:
        problem, config, device = self.problem, self.config, self.device
        formats = [format for format in (problem.x_format, problem.w_format) if format is not None]
        narrowest_k = 32 if formats or 1 in (problem.x_dtype.itemsize, problem.w_dtype.itemsize) else 16
        allowed = {
            "tile_m": [8] * (config.swap_operands and device.platform == "cuda") + _sides(_SIZES),
            "tile_n": _sides(_SIZES[1:] if problem.gating else _SIZES),
            "tile_k": [k for k in _SIZES if k >= narrowest_k and (k <= FP8_TERMS or not fp8_meets_fp8(problem))],
            "warps": (1, 2, 4, 8, 16),
        }
        for field, values in allowed.items():
            if type(getattr(config, field)) is not int or getattr(config, field) not in values:
                return refusal(config, field, f"one of {', '.join(map(str, values))}")
        for field in ("stages", "panel_m", "split_k"):
            if type(getattr(config, field)) is not int or getattr(config, field) < 1:
                return refusal(config, field, "a positive integer")
        against = {
            "swap_operands": None,
            "split_last_wave": problem.groups is not None and "only the GPU knows how many tiles the groups make",
            "packed_decode": why_not_packed(problem, device),
            "block_scaled": why_not_block_scaled(problem, device),
            "triton_package": why_no_package(device),
        }
        for field, reason in against.items():
            if type(getattr(config, field)) is not bool:
                return refusal(config, field, "True or False")
            if getattr(config, field) and reason:
                return refusal(config, field, f"False, because {reason}")
        if self.multiplies_mx_as_stored and config.tile_k < SCALED_TERMS:
            return refusal(config, "tile_k", f"at least {SCALED_TERMS}, the terms of a block-scaled instruction")
        if self.split and 4 * self.split.blocks * config.tile_m * config.tile_n > _MOST_SHARES_BYTES:
            return refusal(config, "split_k", "less, because the sums of the shares would take more than 1 GiB")
        if device.arch == "gfx1250" and config.warps == 1 and uses_package(config):
            return refusal(config, "warps", "at least 2, because jaxlib launches 64 threads at a time")
        if config.tile_m * config.tile_n > 256 * config.warps * device.warp_threads:
            return refusal(config, "warps", "enough that a thread has at most 256 of a tile's sums")
        if config.stages > 1 and not self.can_pipeline:
            return refusal(config, "stages", f"1, because on {device.arch} Triton cannot pipeline these two tiles")
        depth = "stages" if config.stages > 2 else "tile_k"
        for field, need in ((depth, self.pipeline_bytes), ("tile_n", self.epilogue_bytes)):
            if need > device.shared_bytes:
                limit = f"{need} bytes of shared memory, and {device.arch} has {device.shared_bytes}"
                return refusal(config, field, f"less: the tiles need {limit}")
        if self.tiles > most_blocks(config.warps, device):
            return refusal(config, "tile_m", "larger tiles, because there are more than one launch can hold")
        return None


def gradient_fault(problem: WeightGradient, config: TritonConfig, device: Device) -> str | None:
    for field in ("swap_operands", "split_k", "split_last_wave"):
        if getattr(config, field) != (usual := getattr(TritonConfig(), field)):
            return refusal(config, field, f"{usual}, because a weight gradient has no such choice")
    for field in ("tile_m", "tile_n"):
        if getattr(config, field) not in _SIZES:
            return refusal(config, field, f"one of {', '.join(map(str, _SIZES))}")
    return Plan(dataclasses.replace(problem.as_product, precision=problem.precision), config, device).fault()
