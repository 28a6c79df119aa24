"""Carries blockwise FP8 scales from where they are stored to the consumers, through a ring in shared memory.

A warp copies them by cp.async, which takes any layout, so they need no launch to prepare them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode import weight_scales
from pallas_gemm._backends.mosaic.ops import wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting, plain_loop
from pallas_gemm._backends.mosaic.pipeline.ring import arrive_as_warp
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.fp8_scale_plan import ScaleRingPlan
from pallas_gemm._backends.mosaic.sm90.plan import LEFT_ROWS
from pallas_gemm._backends.mosaic.sm90.stages import ScaleSlots, Stages
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.schedule import LANES, quotient
from pallas_gemm._formats.qarray import QArray


class ScaleBits(NamedTuple):
    """One thread's float32 scales for one step. A list is empty if its operand has none."""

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

    @property
    def _slots(self) -> ScaleSlots:
        slots = self.stages.buffers.scales
        assert slots is not None
        return slots

    @property
    def _first_chunk(self) -> Any:
        return self.stages.number * self._shape.chunks_in_a_tile

    @property
    def _lane(self) -> Any:
        return self.stages.plan.lane(self.stages.number)

    def fill(self) -> None:
        """Copies all the tile's chunks, from one warp."""
        ring, size, first = self._slots.ring, self._shape.chunk_steps, self._first_chunk

        def chunk(index: Any, slot: Any) -> Any:
            ring.wait_until_empty(slot, first + index)
            self._copy(slot * size, self.stages.along_k(index * size))
            arrive_as_warp(ring.full, ring.full_index(slot, self._lane), after_copies=True)
            return ring.after(slot)

        for w, column in self._weights():
            if w.scales.dtype != jnp.float32:  # The warp waits for each of their loads.
                weight_scales.prefetch(w, self.stages.tile.expert, column, COLUMNS)
        plain_loop(self._shape.chunks_in_a_tile, chunk, ring.slot(first))

    def first_line(self) -> Any:
        """For a consumer. Returns when it is full."""
        ring = self._slots.ring
        slot = ring.slot(self._first_chunk)
        ring.wait_until_full(slot, self._lane)
        return slot * self._shape.chunk_steps

    def next_line(self, line: Any, step: Any) -> Any:
        """For a consumer that has read `line`. Returns when the next is full, unless `step` is the last."""
        shape, ring = self._shape, self._slots.ring

        @pl.when(((step + 1) & (shape.chunk_steps - 1) == 0) & (step < shape.steps - 1))
        def _() -> None:
            slot = quotient(line, shape.chunk_steps)
            ring.release(slot)
            ring.wait_until_full(ring.after(slot), self._lane)

        return jnp.where(line == shape.lines - 1, 0, line + 1)

    def release_last(self) -> None:
        ring = self._slots.ring
        ring.release(ring.slot(self._first_chunk + (self._shape.chunks_in_a_tile - 1)))

    def _copy(self, line: Any, step: Any) -> None:
        stages, problem, ring, tile = self.stages, self.stages.plan.problem, self._slots.lines, self.stages.tile
        if interpreting():
            ring[pl.ds(line, self._shape.chunk_steps)] = self._interpret_chunk(step)
            return
        if problem.x_format:
            place = stages.first_row, tile.rows, tile.plane
            native(self._emit_rows, ring, line, step, stages.refs.x.scales, place, writes=[ring])
        if problem.w_format:
            weights, columns = zip(*self._weights(), strict=True)
            emit, scales = functools.partial(self._emit_blocks, weights), [w.scales for w in weights]
            native(emit, ring, line, step, scales, tile.expert, columns, writes=[ring])

    def _weights(self) -> list[tuple[QArray, Any]]:
        """The operand and the column behind each of the tile's blocks."""
        width = self.stages.plan.config.tile_n if self.stages.plan.problem.w_format else 0
        return [self.stages.weights(offset) for offset in range(0, width, COLUMNS)]

    def _within_k(self, step: Int) -> Int:
        """Steps past the end of K multiply zeros, and must not take a scale from beyond it, which might be NaN."""
        return step.at_most(self.stages.plan.all_steps - 1)

    def _lane_place(self, ring: Any, line: Any, step: Any) -> tuple[Int, Int, Int]:
        """Neighbouring lanes take neighbouring steps. Gives a lane's row, its step, and its word in the ring."""
        shape, lane = self._shape, ptx.thread_in_warpgroup() % LANES
        down, along = lane // shape.chunk_steps, lane % shape.chunk_steps
        return (
            down,
            self._within_k(Int.of(step) + along),
            Int.of(ring) + ((Int.of(line) + along) * shape.line_words + down) * 4,
        )

    def _emit_rows(self, _: Any, ring: Any, line: Any, step: Any, scales: Any, place: Any) -> None:
        shape, (_, planes, count) = self._shape, self.stages.refs.x.scales.shape
        (first_row, rows, plane), (down, own_step, target) = map(Int.of, place), self._lane_place(ring, line, step)
        element = ((first_row + down).widened() * planes + plane.widened()) * count + own_step.widened()
        source = ptx.global_address(scales, element)
        for top in range(0, shape.rows, LANES // shape.chunk_steps):
            ptx.cp_async_4(target + 4 * top, source + 4 * top * planes * count, when=rows - down >= top + 1)

    def _emit_blocks(self, weights: Sequence[QArray], _: Any, ring: Any, line: Any, step: Any, *sources: Any) -> None:
        """cp.async takes whole words, so 16-bit scales pass through registers, and arrive as float32."""
        (refs, expert, columns), (down, own_step, target) = sources, self._lane_place(ring, line, step)
        loaded = []
        for block, (w, ref, column) in enumerate(zip(weights, refs, columns, strict=True)):
            first = weight_scales.first_element(w, Int.of(expert), Int.of(column))
            source, word = ptx.global_address(ref, first + own_step.widened()), target + 4 * (self._shape.rows + block)
            if w.scales.dtype == jnp.float32:
                ptx.cp_async_4(word, source, when=down < 1)
            else:
                loaded.append((word, w, ptx.ld_global_unsigned(source, 16)))
        for word, w, bits in loaded:
            ptx.st_shared(word, Int.bits_of(weight_scales.as_float(w, bits)).value, when=down < 1)

    def _interpret_chunk(self, step: Any) -> jax.Array:
        stages, shape = self.stages, self._shape
        chunk = jnp.ones((shape.chunk_steps, shape.line_words), jnp.float32)
        if stages.plan.problem.x_format:
            scales = stages.refs.x.scales[...]
            rows = jnp.minimum(stages.first_row + lax.iota(jnp.int32, shape.rows), len(scales) - 1)
            steps = jnp.minimum(step + lax.iota(jnp.int32, shape.chunk_steps), stages.plan.all_steps - 1)
            chunk = chunk.at[:, : shape.rows].set(scales[rows, stages.tile.plane, steps[:, None]])
        for block, (w, column) in enumerate(self._weights()):
            [scales] = weight_scales.interpret_gather(w, (stages.tile.expert, column, step), (1, shape.chunk_steps))
            chunk = chunk.at[:, shape.rows + block].set(scales.astype(jnp.float32))
        return chunk

    def read(self, line: Any, rows: int) -> ScaleBits:
        """A consumer's scales, from a line that is full."""
        plan, shape = self.stages.plan, self._shape
        tops = range(0, rows if plan.problem.x_format else 0, LEFT_ROWS)
        blocks = range(plan.blocks if plan.problem.w_format else 0)

        def emit(_: Any, ring: Any, line: Any, first_w_row: Any) -> ScaleBits:
            start = Int.of(ring) + Int.of(line) * (4 * shape.line_words)
            of_x = start + wgmma.own_line() * 4
            of_w = ptx.varying(start + (Int.of(first_w_row) // COLUMNS + shape.rows) * 4)

            def word(first: Int, index: int) -> Any:
                return Int(ptx.ld_shared(first + 4 * index, 32)).as_scalar()

            return ScaleBits(
                [[word(of_x, top + down) for down in (0, 8)] for top in tops], [word(of_w, at) for at in blocks]
            )

        results = ScaleBits([[INT, INT] for _ in tops], [INT for _ in blocks])
        return native(emit, self._slots.lines, line, jnp.int32(self.stages.first_w_row), results=results)

    def interpret_read(self, line: Any, rows: int) -> jax.Array:
        """The twin of `read`: the scales of the consumer's sums, `[columns, rows]`."""
        stages, shape = self.stages, self._shape
        words = self._slots.lines[line]
        of_blocks = lax.dynamic_slice_in_dim(words, shape.rows + stages.first_w_row // COLUMNS, stages.plan.blocks)
        return jnp.repeat(of_blocks, COLUMNS)[:, None] * (words[:rows] if shape.rows else 1.0)
