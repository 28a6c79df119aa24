"""The kernel for few rows: each CTA streams its own strip of the weights once."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_gemm._backends.mosaic.epilogue import TileEpilogue, swapped_layout
from pallas_gemm._backends.mosaic.epilogue.stores import Store
from pallas_gemm._backends.mosaic.ops import accumulators, launch, split_k
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.ops.direct_store import DirectStore
from pallas_gemm._backends.mosaic.skinny.mainloops import mainloop_for
from pallas_gemm._backends.mosaic.skinny.mainloops.base import Mainloop, Work
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._core import Arrays, Device, Ref, Scalar, Tile


class CtaScratch(NamedTuple):
    of_mainloop: Any
    twin: Ref


@dataclasses.dataclass(frozen=True)
class Cta:
    """What a CTA does with a tile, wherever the tile comes from and its result goes."""

    mainloop: Mainloop
    device: Device

    @property
    def plan(self) -> Plan:
        return self.mainloop.plan

    @property
    def threads(self) -> int:
        return self.mainloop.threads(self.device)

    def scratch(self) -> CtaScratch:
        twin = accumulators.scratch(self.threads, self.plan.mma_tiles, self.plan.tile_m)
        return CtaScratch(self.mainloop.scratch(), twin)

    def declare(self, scratch: CtaScratch) -> None:
        """Call it before the kernel's first branch."""
        accumulators.declare(self.mainloop.registers(scratch.twin))

    def multiply(
        self,
        refs: Arrays,
        tile: Tile,
        stores: Sequence[Store],
        overlap: DependentLaunch,
        scratch: CtaScratch,
        x_batch: Scalar,
    ) -> None:
        plan, mainloop = self.plan, self.mainloop
        finish = TileEpilogue(plan.problem, refs, stores, tile, plan.strips, mainloop.remainder(refs))
        work = Work(refs, tile._replace(batch=x_batch), mainloop.sums(scratch.twin), finish, overlap)
        mainloop.run(work, scratch.of_mainloop)


def run(plan: Plan, arrays: Arrays, device: Device) -> list[jax.Array]:
    """`arrays` come from `operands.prepared`. It returns the problem's outputs."""
    problem, cta = plan.problem, Cta(mainloop_for(plan), device)

    def body(refs: Arrays, outputs: list[Ref], scratch: CtaScratch) -> None:
        cta.declare(scratch)
        tile, layout, pairs = plan.own_tile(), swapped_layout(problem, refs), zip(problem.outputs, outputs, strict=True)
        stores = [DirectStore(output, layout, out, split_k.ROWS, plan.out_width) for output, out in pairs]
        cta.multiply(refs, tile, stores, DependentLaunch(plan.config.dependent_launch), scratch, tile.batch)

    return launch.launch(
        body,
        arrays,
        out=[output.type for output in problem.outputs],
        scratch=cta.scratch,
        clusters=plan.tiles,
        cluster_size=plan.config.split_k,
        threads=cta.threads,
        name=cta.mainloop.kernel_name,
        simulated=device.simulated,
    )
