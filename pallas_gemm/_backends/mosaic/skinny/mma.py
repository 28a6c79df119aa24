"""The skinny kernel's products, by m16n8k16, with the warps of a warpgroup along N and K."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import cp_async
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.skinny.plan import SLICE, Plan
from pallas_gemm._compat.mosaic_lowering import native


@dataclasses.dataclass(frozen=True)
class Accumulators:
    """A block's sums for its share of K.

    On the device they are named PTX registers, and the `state` that the methods pass on is empty. In the
    interpreter it is `[tile_n, tile_m]`.
    """

    plan: Plan

    @property
    def column_blocks(self) -> int:
        """Of one warp."""
        return self.plan.config.tile_n // self.plan.mma_columns // self.plan.warps_n

    @property
    def row_blocks(self) -> int:
        return self.plan.tile_m // self.plan.mma_rows

    @property
    def _copies(self) -> int:
        """A small tile's products go to several accumulators in turn, or each would wait for the last."""
        return max(4 // (self.column_blocks * self.row_blocks), 1)

    def _registers(self, copy: int, column_block: int, row_block: int) -> range:
        first = ((copy * self.column_blocks + column_block) * self.row_blocks + row_block) * 4
        return range(first, first + 4)

    @property
    def count(self) -> int:
        return self._copies * self.column_blocks * self.row_blocks * 4

    def zeroed(self) -> Any:
        if interpreting():
            return jnp.zeros((self.plan.config.tile_n, self.plan.tile_m), jnp.float32)
        return native(lambda _: ptx.zero_accumulators(range(self.count)))

    def warp_place(self) -> tuple[Int, Int]:
        """This warp's first column of the tile, and its place along K."""
        warp = ptx.steady_thread_in_warpgroup() // 32
        return warp % self.plan.warps_n * (self.plan.config.tile_n // self.plan.warps_n), warp // self.plan.warps_n

    def sums(self, column_block: int, row_block: int) -> list[Any]:
        """One instruction's four registers, while lowering."""
        copies = [ptx.read_accumulators(self._registers(copy, column_block, row_block)) for copy in range(self._copies)]
        return [ptx.add_floats(values) for values in zip(*copies, strict=True)]

    def multiply(self, state: Any, w: Any, x: Any, slot: Any) -> Any:
        """Adds the product of one stage, which `cp_async.load` filled."""
        plan = self.plan
        if not interpreting():
            return native(lambda _, *args: self._emit_stage(*map(Int.of, args)), w, x, slot)
        parts = [w[slot * plan.parts + part] for part in range(plan.parts)]
        weights = jnp.concatenate([part if plan.problem.transpose_rhs else part.T for part in parts])
        rows = jnp.pad(x[slot], ((0, plan.tile_m - plan.x_rows), (0, 0)), constant_values=jnp.nan)
        plgpu.commit_smem()  # The twin of cp.async is a TMA copy, which needs this fence after these reads.
        return state + jnp.dot(weights.astype(jnp.float32), rows.astype(jnp.float32).T, precision=lax.Precision.HIGHEST)

    def _emit_stage(self, w: Int, x: Int, slot: Int) -> None:
        plan, tile_k = self.plan, self.plan.config.tile_k
        w, x = w + slot * (plan.config.tile_n * tile_k * 2), x + slot * (plan.x_rows * tile_k * 2)
        lane = ptx.steady_thread_in_warpgroup() % 32
        first_column, k_place = self.warp_place()
        kind = ptx.type_name(plan.problem.w_dtype)

        def load_x(first: Int, unit: Int) -> list[Any]:
            row = (first + lane % 8).at_most(plan.x_rows - 1)
            return ptx.ldmatrix(x + cp_async.unit_offset(row, unit, tile_k // 8), transposed=False)

        def load_w(first: Int, unit: Int) -> list[Any]:
            part, column = w + first // plan.part_width * (plan.part_width * tile_k * 2), first % plan.part_width
            if plan.problem.transpose_rhs:
                return ptx.ldmatrix(part + cp_async.unit_offset(column + lane % 8, unit, tile_k // 8), False)
            return ptx.ldmatrix(
                part + cp_async.unit_offset(unit * 8 + lane % 8, column // 8, plan.part_width // 8), True
            )

        def both_halves(load: Any, first: Int, unit: Int, size: int) -> list[list[Any]]:
            """The registers of one block of 8 or 16, for each half of a slice. Lanes name rows of 4 matrices."""
            if size == 8:
                registers = load(first, unit + lane // 8)
                return [registers[:2], registers[2:]]
            return [load(first + lane // 8 % 2 * 8, unit + lane // 16 + 2 * half) for half in (0, 1)]

        for turn in range(tile_k // SLICE // plan.warps_k):
            unit = (k_place + turn * plan.warps_k) * (SLICE // 8)
            xs = [both_halves(load_x, Int.of(i * plan.mma_rows), unit, plan.mma_rows) for i in range(self.row_blocks)]
            for j in range(self.column_blocks):
                ws = both_halves(load_w, first_column + j * plan.mma_columns, unit, plan.mma_columns)
                for half in (0, 1):
                    for i in range(self.row_blocks):
                        left, right = (ws[half], xs[i][half]) if plan.config.swap else (xs[i][half], ws[half])
                        ptx.mma_sync(self._registers((2 * turn + half) % self._copies, j, i), kind, left, right)
