"""Checks a Hopper config, and resolves it once into all that the kernel is built from."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

from pallas_gemm._backends import is_multiple, refusal
from pallas_gemm._backends.mosaic.epilogue.outputs import Outputs, staged
from pallas_gemm._backends.mosaic.epilogue.whole_operands import WholeOperands
from pallas_gemm._backends.mosaic.loaders import producer
from pallas_gemm._backends.mosaic.loaders.fp8_scales import ScaleLoader
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.split_k import Reduction
from pallas_gemm._backends.mosaic.pipeline.scheduler import cluster_count
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CONSUMERS, Mainloop
from pallas_gemm._backends.operands import QUANTIZED_RESULT, stores_by_tma
from pallas_gemm._core import Arrays, Device, Schedule, ceil_div

_SHARED_BYTES = 227 * 1024
_BOOKKEEPING_BYTES = 2 * 1024  # They hold the queue of tiles, and the barriers.
_STORE_BYTES = 4096  # One buffer on the way to the result has so many.
_MOST_STAGES = 16  # The full barriers of two turns must fit one of Mosaic's arrays.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    mainloop: Mainloop
    schedule: Schedule
    clusters: int
    cluster_size: int
    queues_tiles: bool  # A single wave of dense tiles starts sooner without the scheduler warp.
    stages: int
    scale_loader: ScaleLoader | None
    reduction: Reduction | None  # It is there if K is split.
    strips: int  # A consumer has so many strips of 64 columns of the result.
    store_rows: int
    store_buffers: int
    paces_stores: bool
    whole_operands: WholeOperands | None

    @property
    def outputs(self) -> Outputs:
        return _outputs(self.mainloop, self.store_rows)

    @classmethod
    def of(cls, mainloop: Mainloop, device: Device, arrays: Arrays | None = None) -> Self:
        """For a config in which `fault` finds none. Without `arrays`, it knows of no `fill` and no operand."""
        fills = arrays is not None and arrays.fill is not None
        problem, config, memory = mainloop.problem, mainloop.config, _SharedMemory(mainloop)
        schedule, size = dataclasses.replace(mainloop.schedule, fills=fills), cluster_size(mainloop)
        clusters = schedule.most_tiles if config.split_k > 1 else cluster_count(schedule, size, device)
        # A ring of many short tiles only delays the first of them.
        stages = config.stages or min(memory.most_stages(mainloop.scale_loaders[:1]), max(2 * mainloop.steps, 4))
        if whole := arrays and _whole_operands(mainloop, arrays, memory.store_rows(room=0)):
            stages, whole = whole.fitted(stages, config.stages is None, memory.spare_beside)
        room = memory.room_beside(stages) - (whole.bytes if whole else 0)
        scale_loader = next((each for each in mainloop.scale_loaders if each.bytes <= room - memory.for_stores), None)
        store_rows = whole.rows if whole else memory.store_rows(room)
        strips = mainloop.mma_tiles // (2 if problem.gating else 1)
        buffers = min((room - (scale_loader.bytes if scale_loader else 0)) // memory.buffer_bytes(store_rows), 8)
        # Consumers that take turns spread their stores by themselves. Gathers and whole operands need the warp.
        can_pace = not config.pingpong and buffers >= ceil_div(mainloop.tallest, store_rows) * strips
        can_pace &= all(stores_by_tma(each, COLUMNS) and not each.is_transposed for each in problem.outputs)
        can_pace &= not (problem.results or whole or producer.gathers(mainloop.loaders))
        return cls(
            mainloop=mainloop,
            schedule=schedule,
            clusters=clusters,
            cluster_size=size,
            queues_tiles=problem.groups is not None or schedule.most_tiles > clusters,
            stages=stages,
            scale_loader=scale_loader,
            reduction=reduction(mainloop),
            strips=strips,
            store_rows=store_rows,
            store_buffers=buffers,
            paces_stores=can_pace and schedule.most_tiles > 2 * clusters,
            whole_operands=whole,
        )


def _outputs(mainloop: Mainloop, rows: int) -> Outputs:
    return Outputs(mainloop.problem, CONSUMERS, rows, COLUMNS, mainloop.swap_ab)


def _whole_operands(mainloop: Mainloop, arrays: Arrays, rows: int) -> WholeOperands | None:
    problem, config = mainloop.problem, mainloop.config
    if config.split_k > 1:
        return None
    return WholeOperands.of(problem, arrays, rows, COLUMNS, mainloop.schedule.tile_n // COLUMNS)


def cluster_size(mainloop: Mainloop) -> int:
    return mainloop.config.cluster_m * mainloop.config.cluster_n * mainloop.config.split_k


def reduction(mainloop: Mainloop) -> Reduction | None:
    """A cluster that splits K has one tile, which its first CTA finishes."""
    if mainloop.config.split_k == 1:
        return None
    return Reduction(
        ctas=mainloop.config.split_k,
        rows=mainloop.tallest,
        columns=mainloop.mma_tiles * COLUMNS,
        warpgroups=mainloop.readers,
        strips=mainloop.mma_tiles,
        keeps_all=True,
    )


@dataclasses.dataclass(frozen=True)
class _SharedMemory:
    mainloop: Mainloop

    def room_beside(self, stages: int) -> int:
        split, by_row = reduction(self.mainloop), _outputs(self.mainloop, self.fewest_store_rows).reduction_bytes
        return _SHARED_BYTES - _BOOKKEEPING_BYTES - stages * self._stage_bytes - (split.bytes if split else 0) - by_row

    @property
    def _stage_bytes(self) -> int:
        return sum(loader.stage.bytes for loader in self.mainloop.loaders)

    def buffer_bytes(self, rows: int) -> int:
        """They are for one buffer of each consumer and output."""
        return CONSUMERS * rows * COLUMNS * sum(each.dtype.itemsize for each in staged(self.mainloop.problem))

    @property
    def fewest_store_rows(self) -> int:
        if self.mainloop.has_whole_fragments:
            return self.mainloop.row_multiple
        stored = (each for each in self.mainloop.problem.outputs if not each.is_summed)
        return _STORE_BYTES // (COLUMNS * max(each.dtype.itemsize for each in stored))

    @property
    def for_stores(self) -> int:
        """The fewest bytes that they need."""
        buffers = 3 if self.mainloop.problem.results else 2  # Several results take turns at them.
        return self.buffer_bytes(self.fewest_store_rows) * (1 if self.mainloop.has_whole_fragments else buffers)

    def spare_beside(self, stages: int) -> int:
        """What is left once stores and scales have the least that serves them well."""
        return self.room_beside(stages) - self.for_stores - sum(each.bytes for each in self.mainloop.scale_loaders[2:3])

    def most_stages(self, scale_loaders: Sequence[ScaleLoader]) -> int:
        room = self.room_beside(0) - self.for_stores - sum(each.bytes for each in scale_loaders)
        return min(room // self._stage_bytes, _MOST_STAGES)

    def store_rows(self, room: int) -> int:
        """An epilogue that is not hidden takes fewer and larger steps, where there is room."""
        config, rows = self.mainloop.config, self.fewest_store_rows
        if self.mainloop.has_whole_fragments:
            return rows
        if any(each.is_transposed for each in self.mainloop.problem.outputs):  # Only whole fragments can go by TMA.
            return max(math.gcd(rows, config.row_step, config.tile_m), 16)
        has_room = not (config.pingpong or self.mainloop.problem.results) and room >= 2 * self.buffer_bytes(2 * rows)
        return min(2 * rows if has_room else rows, config.tile_m)


def fault(mainloop: Mainloop) -> str | None:
    """The first field of its config that cannot work, with its limit."""
    problem, config, refuse = mainloop.problem, mainloop.config, functools.partial(refusal, mainloop.config)
    for field in ("pingpong", "sort_groups"):
        if type(getattr(config, field)) is not bool:
            return refuse(field, "True or False")
    for field in ("cluster_m", "cluster_n"):
        if not is_multiple(getattr(config, field), 1, 2):
            return refuse(field, "1 or 2")
    if config.cluster_m * config.cluster_n > 2:
        return refuse("cluster_n", "1 when cluster_m is 2, since at most 2 blocks share operands")
    if not is_multiple(config.split_k, 1, 8):
        return refuse("split_k", "1 to 8, the blocks that a cluster can have")
    if config.split_k > 1 and (cluster_size(mainloop) > config.split_k or problem.groups is not None):
        return refuse("split_k", "1 for groups, and when cluster_m or cluster_n is 2")
    if not is_multiple(config.panel_m, 1, 2**15):
        return refuse("panel_m", "a positive integer up to 32768")
    for field, step in (("tile_m", 16), ("row_step", 8 * config.cluster_n)):
        if not is_multiple(getattr(config, field), step, 256):
            return refuse(field, f"a multiple of {step}, up to 256")
    step = COLUMNS * mainloop.readers * (2 if problem.gating else 1)
    if not is_multiple(config.tile_n, step, 256):
        gated = "a gated" if problem.gating else "an ungated"
        return refuse("tile_n", f"a multiple of {step}, up to 256, for {gated} product with pingpong={config.pingpong}")
    if any(result.format for result in problem.results):
        block = QUANTIZED_RESULT.k_unit * (2 if problem.gating else 1)
        if config.pingpong or config.tile_n != block:
            return refuse(
                "tile_n", f"{block} and pingpong=False, for the consumers to share a quantized result's block"
            )
    if config.tile_m % mainloop.row_multiple:
        return refuse("tile_m", f"a multiple of {mainloop.row_multiple}, for these types of operands")
    if mainloop.tallest_possible < 16:
        return refuse("tile_n", "less, or pingpong=False, for accumulators to fit the registers")
    if config.tile_m > mainloop.tallest_possible:
        limit = f"at most {mainloop.tallest_possible} with this tile_n and pingpong"
        return refuse("tile_m", f"{limit}, for accumulators to fit the registers")
    most = _SharedMemory(mainloop).most_stages(mainloop.scale_loaders[-1:])
    if most < 2:
        return refuse("split_k" if config.split_k > 1 else "tile_m", "less, for two stages to fit shared memory")
    if config.stages is not None and not (is_multiple(config.stages, 1, most) and config.stages > 1):
        return refuse("stages", f"None, or 2 to {most}, the most that shared memory holds of this tile")
    return None
