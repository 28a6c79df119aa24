"""The loader of blockwise FP8's scales, as they are stored, through a ring of their own.

It has a warp of its own too, because its many small copies would hold up the producer's.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.loaders.operands import weights_behind
from pallas_gemm._backends.mosaic.ops import fp8_scales, gather, sync, weight_scales, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.scratch import shared_memory
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._core import LANES, Arrays, Problem, Ref, Scalar, Tile, ceil_div, quotient, round_up

_MOST_MMA_TILES = 4
SHAPES = (8, 4), (8, 3), (8, 2), (4, 2), (1, 2)  # The best comes first: eight scales of a row are a sector of memory.


class ScaleBuffer(NamedTuple):
    lines: Ref
    ring: Ring


@dataclasses.dataclass(frozen=True)
class ScaleLoader:
    """A slot of its ring is a chunk of `chunk_steps` lines, and each tile starts a new one."""

    problem: Problem
    rows: int  # Those of x that have scales.
    columns: int  # Those of w that have scales.
    by_column: bool  # Whether each has its own, and not each MMA tile.
    steps: int
    chunk_steps: int
    slots: int

    @property
    def _shape(self) -> tuple[int, int]:
        return self.slots * self.chunk_steps, self.rows + self.columns * self.by_column + _MOST_MMA_TILES

    @property
    def bytes(self) -> int:
        return round_up(self._shape[0] * self._shape[1] * 4, 1024)

    @property
    def chunks(self) -> int:
        """A tile has so many."""
        return ceil_div(self.steps, self.chunk_steps)

    def scratch(self, readers: int, turns: int) -> ScaleBuffer:
        ring = Ring.scratch(self.slots, writes=1, readers=readers, turns=turns)
        return ScaleBuffer(shared_memory(self._shape, jnp.float32), ring)

    def load(self, refs: Arrays, tile: Tile, buffer: ScaleBuffer, earlier_tiles: Scalar, turn: Scalar) -> None:
        problem, (lines, ring), first = self.problem, buffer, earlier_tiles * self.chunks
        sources = [weights_behind(problem, refs, tile, offset) for offset in range(0, self.columns, COLUMNS)]
        last_step = max(ceil_div(problem.k, 128), 1) - 1
        share, held = gather.Share(self.rows, LANES // self.chunk_steps), None
        if self.rows and problem.source_rows is not None:
            held = share.hold(refs.rows, tile.row, tile.rows, problem.source_rows)

        def load_chunk(index: jax.Array, slot: jax.Array) -> jax.Array:
            ring.wait_until_empty(slot, first + index)
            line, step = slot * self.chunk_steps, tile.step(index * self.chunk_steps)
            chunk = fp8_scales.Chunk(lines, line, step, self.chunk_steps, last_step, self.rows)
            if held:
                chunk.gather_of_rows(refs.x.scales, share, held, tile.plane)
            elif self.rows:
                chunk.copy_of_rows(refs.x.scales, tile.batch * problem.m + tile.row, tile.rows, tile.plane)
            if sources:
                chunk.copy_of_weights(tile.expert, sources, COLUMNS if self.by_column else 1)
            sync.arrive_as_warp(ring.full, ring.full_index(slot, turn), after_copies=True)
            return ring.after(slot)

        for w, column in sources:
            if w.scales.dtype != jnp.float32:  # The warp waits for each of their loads.
                weight_scales.prefetch(w, tile.expert, column, COLUMNS)
        plain_loop(self.chunks, load_chunk, ring.slot(first))


@dataclasses.dataclass(frozen=True)
class ScaleReader:
    """One consumer's way through the lines of one tile."""

    loader: ScaleLoader
    buffer: ScaleBuffer
    earlier_tiles: Scalar
    turn: Scalar
    first_tile: Scalar  # The consumer's first MMA tile.
    mma_tiles: int

    def wait_for_first_line(self) -> jax.Array:
        slot = self.buffer.ring.slot(self.earlier_tiles * self.loader.chunks)
        self.buffer.ring.wait_until_full(slot, self.turn)
        return slot * self.loader.chunk_steps

    def wait_for_line_after(self, line: jax.Array, step: Scalar) -> jax.Array:
        """After the last step it does not wait."""
        loader, (lines, ring) = self.loader, self.buffer

        @pl.when(((step + 1) & (loader.chunk_steps - 1) == 0) & (step < loader.steps - 1))
        def _() -> None:
            slot = quotient(line, loader.chunk_steps)
            ring.release(slot)
            ring.wait_until_full(ring.after(slot), self.turn)

        return jnp.where(line == lines.shape[0] - 1, 0, line + 1)

    def read(self, line: jax.Array, rows: int, is_used: Scalar = True) -> fp8_scales.StepScales:
        loader = self.loader
        rows, tiles = min(rows, loader.rows), self.mma_tiles if loader.columns and not loader.by_column else 0
        return fp8_scales.read(self.buffer.lines, line, rows, self.first_tile + loader.rows, tiles, is_used)

    def of_columns(self, line: jax.Array) -> wgmma.ColumnScales:
        return wgmma.ColumnScales(self.buffer.lines, line, self.first_tile * COLUMNS + self.loader.rows)

    def release_last_line(self) -> None:
        ring, chunks = self.buffer.ring, self.loader.chunks
        ring.release(ring.slot(self.earlier_tiles * chunks + (chunks - 1)))
