"""The SM100 kernel: persistent, with roles that meet only through rings.

A scheduler warp deals tiles. A load warp streams each tile's stages by TMA. An MMA warp multiplies them into TMEM,
and epilogue warps drain one accumulator while the next fills. Some mainloops have transform warps before the MMAs.
The fourth helper warp loads an epilogue's whole operands, or else helps to gather rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._backends.mosaic.epilogue.outputs import Buffers
from pallas_gemm._backends.mosaic.epilogue.stores import StagedStore
from pallas_gemm._backends.mosaic.epilogue.whole_operands import OperandBuffers, WholeOperands
from pallas_gemm._backends.mosaic.loaders import producer
from pallas_gemm._backends.mosaic.loaders.gathered import Warp
from pallas_gemm._backends.mosaic.ops import launch, staging, tma
from pallas_gemm._backends.mosaic.ops.fragments import Layout
from pallas_gemm._backends.mosaic.ops.scratch import mbarriers
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, tensor_memory
from pallas_gemm._backends.mosaic.ops.tcgen05.barriers import Cluster, meet, meeting_place, ordered_barriers
from pallas_gemm._backends.mosaic.ops.tcgen05.mma import Target
from pallas_gemm._backends.mosaic.pipeline.ring import Ring, wrap
from pallas_gemm._backends.mosaic.pipeline.scheduler import Scheduler, TileQueue, cluster_count
from pallas_gemm._backends.mosaic.sm100.epilogue import Epilogue
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Mainloop, Work
from pallas_gemm._backends.mosaic.sm100.pipeline import Pipeline, Position
from pallas_gemm._backends.mosaic.sm100.plan import Plan
from pallas_gemm._backends.mosaic.types import Barriers, Fragment
from pallas_gemm._backends.operands import gate_and_up_are_interleaved
from pallas_gemm._core import Arrays, Device, Output, Ref, Scalar, Tile, quotient

_DEINTERLEAVED = Layout(16, 64, tiles=(0, 8), columns=LANES)

# An epilogue warpgroup has passed so many accumulators and fragments, and the CTA so many fragments of whole operands.
type _Counts = tuple[jax.Array, jax.Array, jax.Array]


class _Scratch(NamedTuple):
    stages: list[Ref]
    accumulators: Ref
    transformed: list[Ref]
    outputs: list[Buffers]
    pipeline: Pipeline
    meeting: Barriers | None
    tiles: TileQueue
    whole_operands: OperandBuffers | None


def run(plan: Plan, arrays: Arrays, device: Device) -> list[Any]:
    """`arrays` come from `Mainloop.prepared`. It returns the problem's outputs."""
    plan = plan.for_arrays(arrays)
    mainloop, warpgroups = plan.mainloop, plan.mainloop.epilogue_warpgroups + plan.mainloop.transform.warpgroups
    schedule = dataclasses.replace(mainloop.schedule, fills=arrays.fill is not None)
    clusters = cluster_count(schedule, mainloop.cluster_size, device)
    others = [_Cta.multiply, _Cta.deal, *([_Cta.load_whole_operands] if plan.whole_operands else [])]
    producers = [functools.partial(_Cta.load, warp=warp) for warp in producer.warps(mainloop.loaders(), len(others))]
    helpers: list[Callable[[_Cta], None]] = [*producers, *others]

    def body(refs: Arrays, outputs: list[Any], scratch: _Scratch) -> None:
        scheduler = Scheduler(schedule, clusters, scratch.tiles, mainloop.k_ranges(refs))
        cta = _Cta(mainloop, plan.whole_operands, refs, outputs, scratch, scheduler)
        meet(scratch.meeting)
        roles = [functools.partial(helper, cta) for helper in helpers]
        launch.run_roles(cta.run_warpgroup, warpgroups, roles, mainloop.helper_registers)
        if mainloop.config.pair:
            meet(scratch.meeting)

    written = launch.launch(
        body,
        arrays,
        out=mainloop.outputs.types,
        scratch=functools.partial(_scratch, plan, warpgroups + len(helpers), len(producers)),
        clusters=clusters,
        cluster_size=mainloop.cluster_size,
        threads=warpgroups + (len(helpers) if device.simulated else 1),
        name=mainloop.kernel_name,
        simulated=device.simulated,
    )
    return mainloop.outputs.finished(written)


def _scratch(plan: Plan, roles: int, producers: int) -> _Scratch:
    mainloop, columns = plan.mainloop, plan.accumulators * plan.mainloop.accumulator_columns
    return _Scratch(
        stages=[loader.stage.scratch(plan.stages) for loader in mainloop.loaders()],
        accumulators=tensor_memory(columns, mainloop.cta_group, tma.Rows(LANES, columns, np.dtype(np.float32))),
        transformed=mainloop.transform_scratch(),
        outputs=mainloop.outputs.scratch(mainloop.config.out_stages),
        pipeline=_pipeline(plan, producers),
        meeting=meeting_place(roles),
        tiles=TileQueue.scratch(readers=roles - 1),
        whole_operands=plan.whole_operands.scratch(mainloop.epilogue_warpgroups) if plan.whole_operands else None,
    )


def _pipeline(plan: Plan, producers: int) -> Pipeline:
    mainloop, ctas, size = plan.mainloop, plan.mainloop.cta_group, plan.mainloop.cluster_size
    warpgroups, slots, *_ = mainloop.transform
    return Pipeline(
        Cluster(size, ctas),
        stages=producer.ring_kind(mainloop.loaders())(
            mbarriers(plan.stages, producer.arrivals(mainloop.loaders(), producers)),
            ordered_barriers(plan.stages, singles=size // ctas, warpgroups=mainloop.stage_readers * size),
        ),
        accumulators=Ring(
            ordered_barriers(plan.accumulators, singles=1),
            ordered_barriers(plan.accumulators, warpgroups=mainloop.epilogue_warpgroups * ctas),
        ),
        transformed=Ring(ordered_barriers(slots, warpgroups=warpgroups * ctas), ordered_barriers(slots, singles=1))
        if slots
        else None,
        peer_full=ordered_barriers(plan.stages, singles=1) if ctas > 1 and not slots else None,
    )


@dataclasses.dataclass(frozen=True)
class _Cta:
    mainloop: Mainloop
    whole_operands: WholeOperands | None
    refs: Arrays
    outputs: list[Any]
    scratch: _Scratch
    scheduler: Scheduler

    def _work(self, tile: Tile) -> Work:
        return Work(self.refs, tile, self.scratch.pipeline, self.scratch.stages, self.scratch.transformed)

    def deal(self) -> None:
        """Both CTAs of a pair work out the same tiles."""
        self.scheduler.deal(quotient(launch.cta_rank(), self.mainloop.cta_group), self.refs.groups)

    def load(self, warp: Warp) -> None:
        ring = self.scratch.pipeline.stages
        loads = producer.Producer(self.mainloop.loaders(), self.scratch.stages, ring, self.refs, warp)

        def load_tile(tile: Tile, position: jax.Array) -> jax.Array:
            def load_stage(_: jax.Array, step: Any, position: jax.Array) -> jax.Array:
                slot = ring.slot(position)
                ring.wait_until_empty(slot, position)
                loads.load(tile, step, slot, slot, held)
                return position + 1

            held = loads.start(tile)
            return self.scheduler.k_ranges.walk(tile, load_stage, position)

        ring.drain(self.scheduler.for_each_product(load_tile, jnp.int32(0), as_warp=True))

    def load_whole_operands(self) -> None:
        whole, buffers, mainloop = self.whole_operands, self.scratch.whole_operands, self.mainloop
        assert whole is not None and buffers is not None

        def load_tile(tile: Tile, position: jax.Array) -> jax.Array:
            reader = functools.partial(wrap, size=mainloop.epilogue_warpgroups)
            return whole.load(self.refs, buffers, mainloop.own(tile), position, reader)

        buffers.ring.drain(self.scheduler.for_each_product(load_tile, jnp.int32(0), as_warp=True))

    def multiply(self) -> None:
        if self.mainloop.config.pair:
            lax.cond(self.mainloop.place_in_pair() == 0, self._lead, self._follow)
        else:
            self._lead()

    def _lead(self) -> None:
        mainloop, pipeline = self.mainloop, self.scratch.pipeline

        def multiply_tile(tile: Tile, position: Position) -> Position:
            n = mainloop.mma_n_of(tile)

            def step(index: jax.Array, position: Position) -> Position:
                earlier, is_last = mainloop.place_in_accumulator(index, tile.steps)
                slots = pipeline.acquire(position, is_first=earlier == 0)
                column = slots.accumulator * mainloop.accumulator_columns
                mainloop.step(self._work(tile), slots, Target(self.scratch.accumulators, column, n, earlier))
                return pipeline.commit(position, slots, is_last)

            return launch.plain_loop(tile.steps, step, position)

        end = self.scheduler.for_each_product(multiply_tile, Position(jnp.int32(0), jnp.int32(0)), as_warp=True)
        pipeline.accumulators.drain(end.accumulator)

    def _follow(self) -> None:
        relay = self.scratch.pipeline.relay
        self.scheduler.for_each_product(lambda tile, at: relay(at, tile.steps), jnp.int32(0), as_warp=True)

    def run_warpgroup(self, index: jax.Array) -> None:
        count, ring = self.mainloop.epilogue_warpgroups, self.scratch.pipeline.transformed
        if ring:
            lax.cond(index < count, lambda: self._finish(index), lambda: self._transform(ring, index - count))
        else:
            self._finish(index)

    def _transform(self, ring: Ring, index: jax.Array) -> None:
        def transform_tile(tile: Tile, position: jax.Array) -> jax.Array:
            return self.mainloop.transform_tile(self._work(tile), index, position)

        ring.drain(self.scheduler.for_each_product(transform_tile, jnp.int32(0), as_warp=False))

    def _finish(self, index: jax.Array) -> None:
        mainloop, problem, sums = self.mainloop, self.mainloop.problem, self.scratch.accumulators
        warpgroups, remainder = mainloop.epilogue_warpgroups, mainloop.remainder(self.refs)
        is_traded = mainloop.config.swap and gate_and_up_are_interleaved(problem, self.refs.w)
        layout, swizzle = _DEINTERLEAVED if is_traded else mainloop.layout, mainloop.swizzle("out_swizzle")

        def staged(output: Output, out: Ref, slots: Ref) -> StagedStore:
            return StagedStore(output, layout, out, slots, index, swizzle, slides=False)

        stores = mainloop.outputs.stores(self.outputs, self.scratch.outputs, layout, index, staged)
        whole, buffers = self.whole_operands, self.scratch.whole_operands

        def finish_tile(tile: Tile, counts: _Counts, has_expert: bool = True) -> _Counts:
            (position, stored, loaded), own = counts, mainloop.own(tile)

            def read(number: Scalar, first: Scalar = loaded) -> dict[int, Fragment]:
                return whole.read(buffers, layout, index, first + number) if whole and buffers else {}

            epilogue = Epilogue(mainloop, self.refs, own, sums, stores, index, stored, warpgroups, remainder, read)
            if has_expert:
                position = mainloop.finish(self._work(tile), epilogue, position)
                loaded += whole.count(own) if whole else 0
            else:
                epilogue.write_fill()
            return position, stored + epilogue.turns, loaded

        fill, zero = functools.partial(finish_tile, has_expert=False), jnp.int32(0)
        self.scheduler.for_each_product(finish_tile, (zero, zero, zero), as_warp=False, fill=fill)
        staging.drain()
