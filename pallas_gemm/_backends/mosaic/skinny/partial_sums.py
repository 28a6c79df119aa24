"""Adds up what the warps of a block, and the blocks of a cluster, have summed over their shares of K.

Each fragment of the tile is finished by one block. Every warp writes its part into a place of its own in
that block's shared memory, and the block adds the places in a fixed order, so the bits repeat.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import CLUSTER_AXIS, RANK_AXIS, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.skinny.mma import Accumulators
from pallas_gemm._backends.mosaic.skinny.plan import QUAD_BYTES, Plan
from pallas_gemm._compat.mosaic_lowering import native

ROWS = 8  # Of a fragment.


class Scratch(NamedTuple):
    places: Any
    landed: Any


def scratch(plan: Plan) -> Scratch:
    if interpreting():
        return Scratch(None, plgpu.ClusterBarrier(collective_axes=(RANK_AXIS,)))
    return Scratch(plgpu.SMEM((plan.partial_sum_bytes // 4,), jnp.float32), plgpu.Barrier())


def stand_in(plan: Plan) -> jax.ShapeDtypeStruct:
    """The interpreter's blocks cannot reach one another's shared memory, so they use global memory."""
    return jax.ShapeDtypeStruct((plan.tiles, plan.config.split_k, plan.config.tile_n, plan.tile_m), jnp.float32)


@dataclasses.dataclass(frozen=True)
class PartialSums:
    plan: Plan
    scratch: Scratch
    stand_in: Any

    def is_mine(self, fragment: int) -> Any:
        split = self.plan.config.split_k
        return split == 1 or lax.axis_index(RANK_AXIS) == fragment % split

    def exchange(self, accumulators: Accumulators, state: Any) -> None:
        """Returns when all parts of this block's fragments are here."""
        places, landed = self.scratch
        if interpreting():
            self.stand_in[lax.axis_index(CLUSTER_AXIS), lax.axis_index(RANK_AXIS)] = state
            plgpu.barrier_arrive(landed)
        else:
            native(
                lambda _, *refs: self._send(accumulators, *map(Int.of, refs)), places, landed, writes=[places, landed]
            )
        plgpu.barrier_wait(landed)

    def _quad(self, fragment: Int, addend: Int | int, block: Int | int, quad: Int) -> Int:
        """The offset of a warp's registers, in the block that owns the fragment."""
        plan = self.plan
        place = fragment // plan.config.split_k * plan.addends + addend
        return ((place * plan.gate_parts + block) * plan.quads + quad) * QUAD_BYTES

    def _send(self, accumulators: Accumulators, places: Int, landed: Int) -> None:
        plan, split = self.plan, self.plan.config.split_k
        thread = ptx.steady_thread_in_warpgroup()
        lane, rank = thread % 32, ptx.cluster_ctarank() if split > 1 else Int.of(0)
        first_column, k_place = accumulators.warp_place()
        addend = rank * plan.warps_k + k_place
        span = COLUMNS * (2 if plan.interleaved else 1)

        def put(column: Int, row_group: int, offset: Int, values: list[Any]) -> None:
            part, column = column // plan.part_width, column % plan.part_width
            fragment = column // span + row_group * plan.strips
            address = places + self._quad(fragment, addend, part + column % span // COLUMNS, column % COLUMNS // 16)
            if split == 1:
                ptx.st_shared_floats(address + offset, values)
            else:
                ptx.st_async(address + offset, values, landed, rank=fragment % split)

        for j, i in itertools.product(range(accumulators.column_blocks), range(accumulators.row_blocks)):
            values, column = accumulators.sums(j, i), first_column + j * plan.mma_columns
            if plan.config.swap:  # The instruction's layout is then a fragment's.
                put(column, i, lane * 16, values)
                continue
            for index, value in enumerate(values):
                across, down = column % plan.part_width % 16 + lane % 4 * 2 + index % 2, lane // 4
                register = across // 8 * 2 + down % 2
                put(column, 2 * i + index // 2, (across % 8 * 4 + down // 2) * 16 + register * 4, [value])
        if split > 1:
            owned = (Int.of(plan.fragments + split - 1) - rank) // split
            each = plan.addends * plan.config.tile_n // plan.strips * ROWS * 4
            ptx.mbarrier_expect_tx(landed, owned * each, when=thread < 1)
        ptx.mbarrier_arrive(landed, 1, when=None)

    def read(self, block: int, top: int, rows: int) -> jax.Array:
        """One of this block's fragments. Columns that the tile lacks hold rubbish."""
        plan = self.plan
        strip, within = divmod(block, plan.gate_parts)
        if interpreting():
            total = self.stand_in[lax.axis_index(CLUSTER_AXIS)][..., top : top + rows].sum(axis=0)
            first = block * COLUMNS if plan.interleaved else within * plan.part_width + strip * COLUMNS
            return jnp.pad(total, ((0, 2 * COLUMNS), (0, 0)), constant_values=jnp.nan)[first : first + COLUMNS]

        def emit(_: Any, places: Any) -> mgpu.FragmentedArray:
            thread, fragment = ptx.steady_thread_in_warpgroup(), Int.of(top // ROWS * plan.strips + strip)
            own, quad = Int.of(places) + thread % 32 * 16, (thread // 32).at_most(plan.quads - 1)
            addends = [
                ptx.ld_shared_floats(own + self._quad(fragment, addend, within, quad)) for addend in range(plan.addends)
            ]
            return fragments.from_registers([ptx.add_floats(values) for values in zip(*addends, strict=True)])

        return native(emit, self.scratch.places, results=fragments.shape_of(rows))
