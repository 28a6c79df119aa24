"""Carries blockwise FP8 scales from where they are stored to the consumers, through a ring in shared memory.

The producer copies a chunk by cp.async, which takes any layout. The ring has no barriers of its own: a chunk
lands with the stage of its first step, and is free again once the stages of all its steps are.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx, weight_scales
from pallas_gemm._backends.mosaic.fp8_scale_plan import ScaleRingPlan
from pallas_gemm._backends.mosaic.fragments import COLUMNS
from pallas_gemm._backends.mosaic.hopper_plan import LEFT_ROWS
from pallas_gemm._backends.mosaic.hopper_stages import Stages
from pallas_gemm._backends.mosaic.launch import INT, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.ring import wrap
from pallas_gemm._jax_private import native
from pallas_gemm._qarray import QArray
from pallas_gemm._schedule import LANES


class ScaleBits(NamedTuple):
    """One thread's scales for one step. A list is empty if its operand has none."""

    x: list[list[Any]]  # For each 64 rows, those of the thread's two.
    w: list[Any]  # For each of the consumer's blocks.


@dataclasses.dataclass(frozen=True)
class ScaleRing:
    stages: Stages

    @property
    def _shape(self) -> ScaleRingPlan:
        shape = self.stages.plan.scale_ring
        assert shape is not None
        return shape

    def line(self, step: Any) -> Any:
        """Of a step that starts a chunk."""
        shape = self._shape
        chunk = self.stages.number * shape.chunks_in_a_tile + lax.div(jnp.int32(step), shape.chunk_steps)
        return wrap(chunk, shape.chunks) * shape.chunk_lines

    def after(self, line: Any) -> Any:
        return jnp.where(line == self._shape.lines - 1, 0, line + 1)

    def starts_chunk(self, step: Any) -> Any:
        return step & (self._shape.chunk_steps - 1) == 0

    def copy(self, step: Any) -> None:
        """Starts the copies of the chunk that begins at `step`, from one warp."""
        stages, problem, line = self.stages, self.stages.plan.problem, self.line(step)
        ring, tile = stages.buffers.scales, stages.tile
        if interpreting():
            ring[pl.ds(line, self._shape.chunk_lines)] = self._interpret_chunk(step)
            return
        if problem.x_format:
            place = stages.first_row, tile.rows, tile.plane
            native(self._emit_rows, ring, line, step, stages.refs.x.scales, place, writes=[ring])
        for block in range(stages.plan.config.tile_n // COLUMNS if problem.w_format else 0):
            w, column = stages.weights(block * COLUMNS)
            emit = functools.partial(self._emit_block, w, block)
            native(emit, ring, line, step, w.scales, (tile.expert, column), writes=[ring])

    def land_with(self, barriers: Any, index: Any) -> None:
        """Keeps `barriers[index]` from completing before the copies. Call it before arriving there."""

        def emit(_: Any, barriers: Any, index: Any) -> None:
            ptx.hold_until_copies_land(Int.of(barriers[Int.of(index).value]))
            ptx.sync_warp()

        if not interpreting():
            native(emit, barriers, index, writes=[barriers])

    def _lane_place(self, ring: Any, line: Any, step: Any) -> tuple[Int, Int, Int]:
        """Neighbouring lanes take neighbouring steps. Gives a lane's row, its step, and its word in the ring."""
        shape, lane = self._shape, ptx.thread_in_warpgroup() % LANES
        down, along = lane // shape.chunk_steps, lane % shape.chunk_steps
        return down, Int.of(step) + along, Int.of(ring) + ((Int.of(line) + along) * shape.line_words + down) * 4

    def _emit_rows(self, _: Any, ring: Any, line: Any, step: Any, scales: Any, place: Any) -> None:
        shape, (_, planes, count) = self._shape, self.stages.refs.x.scales.shape
        (first_row, rows, plane), (down, own_step, target) = map(Int.of, place), self._lane_place(ring, line, step)
        element = ((first_row + down).widened() * planes + plane.widened()) * count + own_step.widened()
        source = ptx.global_address(scales, element)
        rows_left = Int((own_step < shape.steps).choose((rows - down).value, Int.of(0).value))
        for top in range(0, shape.rows, LANES // shape.chunk_steps):
            ptx.copy_word(target + 4 * top, source + 4 * top * planes * count, when=rows_left >= top + 1)

    def _emit_block(self, w: QArray, block: int, _: Any, ring: Any, line: Any, step: Any, ref: Any, place: Any) -> None:
        shape, (down, own_step, target) = self._shape, self._lane_place(ring, line, step)
        element = weight_scales.first_element(w, *map(Int.of, place)) + own_step.widened()
        size = None
        if w.scales.dtype.itemsize == 2:  # The word that holds it, but nothing after it: the array may end there.
            element, size = element & -2, (element.narrowed() & 1) * 2 + 2
        wanted = (down < 1) & (own_step < shape.steps)
        ptx.copy_word(target + 4 * (shape.rows + block), ptx.global_address(ref, element), wanted, size)

    def _interpret_chunk(self, step: Any) -> jax.Array:
        stages, shape = self.stages, self._shape
        chunk = jnp.ones((shape.chunk_lines, shape.line_words), jnp.float32)
        if stages.plan.problem.x_format:
            scales = stages.refs.x.scales[...]
            rows = jnp.minimum(stages.first_row + lax.iota(jnp.int32, shape.rows), len(scales) - 1)
            steps = jnp.minimum(step + lax.iota(jnp.int32, shape.chunk_lines), shape.steps - 1)
            chunk = chunk.at[:, : shape.rows].set(scales[rows, stages.tile.plane, steps[:, None]])
        for block in range(stages.plan.config.tile_n // COLUMNS if stages.plan.problem.w_format else 0):
            w, column = stages.weights(block * COLUMNS)
            [scales] = weight_scales.interpret_gather(w, (stages.tile.expert, column, step), (1, shape.chunk_lines))
            chunk = chunk.at[:, shape.rows + block].set(scales.astype(jnp.float32))
        return chunk

    def read(self, line: Any, step: Any, rows: int) -> ScaleBits:
        """For a consumer, once the stage of `step` is full."""
        stages, plan, shape = self.stages, self.stages.plan, self._shape
        tops = range(0, rows if plan.problem.x_format else 0, LEFT_ROWS)
        sources = [stages.weights(block * COLUMNS) for block in range(plan.blocks if plan.problem.w_format else 0)]

        def emit(_: Any, ring: Any, columns: Any, *scalars: Any) -> ScaleBits:
            (line, step, expert, first_w_row), thread = map(Int.of, scalars), ptx.steady_thread_in_warpgroup()
            start = Int.of(ring) + line * (4 * shape.line_words)
            own = start + (thread // 32 * 16 + thread % 32 // 4) * 4
            x = [[Int(ptx.load_shared(own + 4 * (top + down), 32)).as_scalar() for down in (0, 8)] for top in tops]
            w = []
            for block, ((source, _), column) in enumerate(zip(sources, columns, strict=True)):
                address, size = start + (first_w_row // COLUMNS + shape.rows + block) * 4, source.scales.dtype.itemsize
                if size == 2:
                    address += ((weight_scales.first_element(source, expert, Int.of(column)).narrowed() + step) & 1) * 2
                w.append(ptx.load_shared_unsigned(address, 8 * size).as_scalar())
            return ScaleBits(x, w)

        scalars = map(jnp.int32, (line, step, stages.tile.expert, stages.first_w_row))
        results = ScaleBits([[INT, INT] for _ in tops], [INT] * len(sources))
        return native(emit, stages.buffers.scales, [column for _, column in sources], *scalars, results=results)

    def interpret_read(self, line: Any, rows: int) -> jax.Array:
        """The twin of `read`: the scales of the consumer's sums, `[columns, rows]`."""
        stages, shape = self.stages, self._shape
        words = stages.buffers.scales[line]
        of_blocks = lax.dynamic_slice_in_dim(words, shape.rows + stages.first_w_row // COLUMNS, stages.plan.blocks)
        return jnp.repeat(of_blocks, COLUMNS)[:, None] * (words[:rows] if shape.rows else 1.0)
