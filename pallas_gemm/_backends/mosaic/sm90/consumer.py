"""The consumers of the SM90 kernel: each multiplies its columns of a tile, and then finishes them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.epilogue import Reader, TileEpilogue
from pallas_gemm._backends.mosaic.loaders.fp8_scales import ScaleReader
from pallas_gemm._backends.mosaic.ops import staging, sync
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.split_k import SplitK
from pallas_gemm._backends.mosaic.sm90.cta import Cta, Progress
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Work
from pallas_gemm._backends.mosaic.types import Fragment
from pallas_gemm._core import Scalar, Tile


class _Counts(NamedTuple):
    products: Progress
    fills: jax.Array  # Tiles that only took `fill`.
    stored: jax.Array  # This consumer's fragments.
    loaded: jax.Array | None  # Both consumers' fragments of whole operands, if TMA loads those.


@dataclasses.dataclass(frozen=True)
class Consumer:
    cta: Cta
    index: jax.Array

    def run(self) -> None:
        loaded = jnp.int32(0) if self.cta.plan.whole_operands else None
        start, staged = _Counts(Progress.start(), jnp.int32(0), jnp.int32(0), loaded), self.cta.scratch.staged
        counts = self.cta.scheduler.for_each_product(self._take_product, start, as_warp=False, fill=self._take_fill)
        if staged is None:
            staging.drain()
        else:
            staged.drain(counts.products.tiles + counts.fills)

    def _take_product(self, tile: Tile, counts: _Counts) -> _Counts:
        finish, loaded = self.cta.epilogue(tile, self.index), counts.loaded
        if (whole := self.cta.plan.whole_operands) and loaded is not None:
            finish = dataclasses.replace(finish, loaded=functools.partial(self._read_whole_operands, loaded))
            loaded += whole.count(tile)
        stored = self._on_turn(counts.products.tiles, finish, functools.partial(self._compute, finish, counts))
        return _Counts(counts.products.after(tile), counts.fills, counts.stored + stored, loaded)

    def _read_whole_operands(self, first: jax.Array, strip: int, top: int) -> dict[int, Fragment]:
        cta, whole, buffers = self.cta, self.cta.plan.whole_operands, self.cta.scratch.whole_operands
        assert whole is not None and buffers is not None
        number = cta.first_column(self.index, cta.plan.strips) + (top // whole.rows * whole.across + strip)
        return whole.read(buffers, cta.plan.mainloop.layout(cta.refs), self.index, first + number)

    def _take_fill(self, tile: Tile, counts: _Counts) -> _Counts:
        finish = self.cta.epilogue(tile, self.index)
        stored = self._on_turn(counts.fills, finish, lambda: self._store(finish.write_fill, counts))
        return _Counts(counts.products, counts.fills + 1, counts.stored + stored, counts.loaded)

    def _on_turn(self, earlier: jax.Array, finish: TileEpilogue, action: Callable[[], None]) -> jax.Array:
        """Returns how many fragments this consumer has stored for the tile."""
        is_mine = self.cta.turn(earlier) == self.index if self.cta.plan.mainloop.config.pingpong else True
        pl.when(is_mine)(action)
        return jnp.where(is_mine, finish.fragment_count(), 0)

    def _compute(self, finish: TileEpilogue, counts: _Counts) -> None:
        plan, scratch = self.cta.plan, self.cta.scratch
        ahead = finish.load_ahead() if plan.mainloop.has_registers_for_biases else None
        plan.mainloop.run(self._work(finish.tile, counts.products))

        def write(read: Reader) -> None:
            self._store(
                functools.partial(finish.write, read, plan.mainloop.tallest, ahead or finish.load_ahead()), counts
            )

        sums = plan.mainloop.sums(scratch.twins)
        if plan.reduction and scratch.addends:
            split = SplitK(plan.reduction, scratch.addends, sums, self.index)
            split.exchange(then=lambda: write(split.read))
        else:
            write(sums.read)

    def _work(self, tile: Tile, progress: Progress) -> Work:
        cta, scratch, mma_tiles = self.cta, self.cta.scratch, self.cta.plan.mainloop.mma_tiles
        (w, x, *others), turn, scales = scratch.operands, cta.turn(progress.tiles), None
        if cta.plan.scale_loader and scratch.scales:
            first_tile = cta.first_column(self.index, mma_tiles)
            scales = ScaleReader(cta.plan.scale_loader, scratch.scales, progress.tiles, turn, first_tile, mma_tiles)
        first_w_row = cta.first_column(self.index, mma_tiles * COLUMNS)
        ring, position = scratch.stages, cta.position(progress)
        return Work(cta.refs, tile, w, x, first_w_row, ring, position, turn, scales, scratch.twins, others)

    def _store(self, write: Callable[[Scalar], None], counts: _Counts) -> None:
        """`write` takes the position of the tile's first fragment."""
        if (staged := self.cta.scratch.staged) is None:
            write(counts.stored)
            return
        staged.wait_until_empty(0, counts.products.tiles + counts.fills)
        write(0)
        sync.fence_proxy_async()
        plgpu.barrier_arrive(staged.full.at[0])
