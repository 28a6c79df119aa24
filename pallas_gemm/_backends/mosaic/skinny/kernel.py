"""The kernel for few rows: each CTA streams its own strip of the weights once."""

from typing import Any

import jax

from pallas_gemm._backends.mosaic.epilogue import TileEpilogue, swapped_layout
from pallas_gemm._backends.mosaic.ops import accumulators, launch, split_k
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.ops.direct_store import DirectStore
from pallas_gemm._backends.mosaic.skinny.mainloops import mainloop_for
from pallas_gemm._backends.mosaic.skinny.mainloops.base import Work
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.types import Ref


def run(plan: Plan, arrays: Arrays, device: Device) -> list[jax.Array]:
    """`arrays` come from `operands.prepared`. It returns the problem's outputs."""
    problem, mainloop = plan.problem, mainloop_for(plan)
    threads = mainloop.threads(device)

    def body(refs: Arrays, outputs: list[Ref], scratch: tuple[Any, Ref]) -> None:
        sums, layout = mainloop.sums(scratch[1]), swapped_layout(problem, refs)
        accumulators.declare(sums.numbers.stop)
        tile, pairs = plan.own_tile(), zip(problem.outputs, outputs, strict=True)
        stores = [DirectStore(output, layout, out, split_k.ROWS, plan.out_width) for output, out in pairs]
        finish = TileEpilogue(problem, refs, stores, tile, plan.strips, mainloop.remainder(refs))
        mainloop.run(Work(refs, tile, sums, finish, DependentLaunch(plan.config.dependent_launch)), scratch[0])

    return launch.launch(
        body,
        arrays,
        out=[output.type for output in problem.outputs],
        scratch=lambda: (mainloop.scratch(), accumulators.scratch(threads, plan.mma_tiles, plan.tile_m)),
        clusters=plan.tiles,
        cluster_size=plan.config.split_k,
        threads=threads,
        name=mainloop.kernel_name,
        simulated=device.simulated,
    )
