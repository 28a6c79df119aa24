"""16-bit rows times 8-bit or 4-bit weights, which are decoded in registers and never written out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Factors, decoder_for
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.operands import WeightLoader, weights_behind
from pallas_gemm._backends.mosaic.ops import sync, tma, weight_scales, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CYCLE, Mainloop, Stage, Work
from pallas_gemm._backends.mosaic.sm90.mainloops.decoded_operands import SPAN, DecodedOperands, held_scales, own_scales
from pallas_gemm._backends.mosaic.types import Lowered
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Arrays, Problem, Scalar, round_up
from pallas_gemm.configs import HopperConfig

COSTS = {
    "decoding_cycles": 56.0,  # One instruction's weights take so many, on top of the instruction's own.
    "decoding_start": 400.0,  # Each stage takes so many more.
    "lone_consumer": 1.13,  # A consumer is slower with no second one to fill its waits.
}

_ACCUMULATORS = 128  # Of a thread's 232 registers.
_MOST_ROWS_BY_MMA = 16
_DEEPEST_ROWS = 224  # With more, three stages of 128 elements of K would leave no room for the stores.
_SHALLOW = 64
_SHAPES = (
    HopperConfig(tile_m=128, tile_n=256, pingpong=False),
    HopperConfig(tile_m=224, tile_n=128, pingpong=False),
    HopperConfig(tile_m=192, tile_n=128, pingpong=False),
    HopperConfig(tile_m=128, tile_n=64),
)

_TALLEST_SHAPES = (
    HopperConfig(tile_m=256, tile_n=128, pingpong=False, cluster_n=2),
    HopperConfig(tile_m=224, tile_n=128, pingpong=False, cluster_n=2),
    HopperConfig(tile_m=256, tile_n=128, pingpong=False),
)

type _Scales = list[Held[jax.Array]]


class DecodingMainloop(Mainloop[_Scales]):
    """A step hands on the coming step's scales, for each MMA tile."""

    fewest_rows_to_sort: ClassVar[int] = 32  # Decoding and multiplying take the time from here on.
    _operands: ClassVar[type[DecodedOperands]] = DecodedOperands

    @staticmethod
    def accepts(problem: Problem) -> bool:
        return problem.w_dtype.itemsize == 1

    @staticmethod
    def shapes(problem: Problem) -> tuple[HopperConfig, ...]:
        return _SHAPES if problem.groups is not None else _SHAPES + _TALLEST_SHAPES

    @staticmethod
    def height_for_groups(mean_rows: int) -> int:
        return _MOST_ROWS_BY_MMA if mean_rows <= 8 else max(round_up(3 * mean_rows, 16), 64)

    @staticmethod
    def refined(config: HopperConfig) -> HopperConfig:
        if config.tile_m <= 16:  # What shared memory leaves is the L1 cache, which the scales pass through.
            return dataclasses.replace(config, row_step=8, stages=4 if config.tile_n == 256 else None)
        # Each height is a loop to compile, and these are long.
        return dataclasses.replace(config, row_step=16 if config.tile_m <= 96 else 32)

    def stage_nanoseconds(self, rows: int) -> float:
        instructions = self.config.tile_n / 64 * self.x_boxes * wgmma.SLICES
        cycles = instructions * (COSTS["decoding_cycles"] + (rows / 4 if self._by_mma else max(rows / 2, 24)))
        return (cycles + COSTS["decoding_start"]) * CYCLE * (COSTS["lone_consumer"] if self.config.pingpong else 1)

    @property
    def tallest_possible(self) -> int:
        return 2 * _ACCUMULATORS // self.mma_tiles if self.mma_tiles <= 2 else 0

    @property
    def has_registers_for_biases(self) -> bool:
        return self.mma_tiles * self.tallest // 2 < _ACCUMULATORS

    def remainder(self, refs: Arrays) -> float:
        return self._decoder(refs.w[0]).remainder

    def _decoder(self, w: Any) -> Decoder:
        return decoder_for(w, self.x_dtype, any_order=self._by_mma)

    def _factors(self, w: Any, decoder: Decoder, held: Held[Lowered]) -> dict[tuple[int, int], Factors]:
        return {place: weight_scales.factors(w, decoder, held, at) for at, place in enumerate(held_scales(self))}

    def _decoded(self, w: Any, values: jax.Array, held: Held[jax.Array]) -> jax.Array:
        """For the twin: an MMA tile's `[columns, k]`, from its part of a stage."""
        values = values if self.problem.transpose_rhs else values.T
        return weight_scales.decoded(w, values, held, self.x_dtype, any_order=self._by_mma)

    @property
    def w_row_bytes(self) -> int:
        """They are fewer where x would otherwise fill the stage, or where an MMA tile is 64 bytes wide."""
        if self.config.tile_m > _DEEPEST_ROWS:
            return _SHALLOW * self.problem.w_bits // 8
        is_short = not self.problem.transpose_rhs or (self.problem.w_bits == 4 and self.config.tile_m > 64)
        return tma.ROW_BYTES // (2 if is_short else 1)

    @property
    def x_boxes(self) -> int:
        return self.depth * self.x_dtype.itemsize // tma.ROW_BYTES

    @property
    def loaders(self) -> tuple[Loader[Any], ...]:
        w, x = super().loaders
        assert isinstance(w, WeightLoader)
        return dataclasses.replace(w, prefetches_scales=not self.problem.sums_across_blocks), x

    @property
    def _by_mma(self) -> bool:
        """Whether the weights go to m16n8k16. If some heights took wgmma too, ptxas would wait after each."""
        return self.problem.transpose_rhs and self.tallest <= _MOST_ROWS_BY_MMA

    def _load_scales(self, work: Work, step: Scalar) -> _Scales:
        is_inside = (
            not self.problem.plane_splits and self.problem.out_n % (self.schedule.tile_n * self.config.cluster_n) == 0
        )

        def of_tile(tile: int) -> Held[jax.Array]:
            w, column = weights_behind(self.problem, work.refs, work.tile, tile * COLUMNS)
            start = work.tile.expert, column, work.tile.step(step) * self.depth
            return weight_scales.load(w, start, (COLUMNS, self.depth), own_scales, held_scales(self), is_inside)

        return [*map(of_tile, range(self.mma_tiles))]

    def start(self, work: Work) -> _Scales:
        self.sums(work.twins).forget()
        if self._by_mma:
            self.sums(work.twins).zero()
        return self._load_scales(work, 0)

    def step(self, stage: Stage, carry: _Scales) -> _Scales:
        stage.wait()
        w, following = stage.work.refs.w[0], self._load_scales(stage.work, stage.step + 1)
        if not self._by_mma:
            self._add(stage, carry, self._decoder(w), DecodedOperands.by_wgmma, slice(None), stage.step)
            stage.release_previous()
            return following
        self._meet()
        stage.release_previous()
        weight_scales.with_quickest_decoder(w, self.x_dtype, carry, functools.partial(self._add_by_mma, stage, carry))
        return following

    @property
    def releases_by_thread(self) -> bool:
        return self.config.cluster_m == self.config.cluster_n == 1

    def _meet(self) -> None:
        """Before one thread releases a stage for all. Unlike wgmma, m16n8k16 does not keep the warps in step."""
        if not self.releases_by_thread:
            sync.sync_warpgroup()

    def _add_by_mma(self, stage: Stage, scales: _Scales, decoder: Decoder) -> None:
        def add_span(start: int) -> None:
            self._add(stage, scales, decoder, lambda operands, _: operands.by_mma(start), slice(start, start + SPAN), 1)

        for start in range(0, self.depth, SPAN):
            always_holds_some_k = (self.all_steps - 1) * self.depth + start < self.problem.k
            holds_some_k = always_holds_some_k or stage.work.tile.step(stage.step) < self.all_steps - 1
            pl.when(holds_some_k)(functools.partial(add_span, start))

    def _add(
        self,
        stage: Stage,
        scales: _Scales,
        decoder: Decoder,
        multiply: Callable[[DecodedOperands, Int], None],
        along_k: slice,
        accumulate: Scalar,
    ) -> None:
        weights, sums = stage.work.refs.w, self.sums(stage.work.twins)
        w, x = self.w_of(stage), self.x_of(stage)

        def emit(_: Lowering, held: list[Held[Lowered]], *places: Lowered) -> None:
            w, w_row, x, x_row, accumulate = map(Int.of, places)
            factors = [self._factors(weights[tile % len(weights)], decoder, each) for tile, each in enumerate(held)]
            w, x = w + w_row * self.w_row_bytes, x + x_row * tma.ROW_BYTES
            multiply(self._operands(self, sums, decoder, stage.rows, w, x, factors), accumulate)

        def decoded(tile: int) -> jax.Array:
            return self._decoded(weights[0], w.buffer[pl.ds(w.row + tile * COLUMNS, COLUMNS)], scales[tile])

        def factors() -> tuple[jax.Array, jax.Array]:
            rows = jnp.concatenate([self.x_of(stage, box).matrix(stage.rows) for box in range(self.x_boxes)], axis=1)
            return jnp.concatenate([*map(decoded, range(self.mma_tiles))])[:, along_k], rows[:, along_k]

        places = w.buffer, w.row, x.buffer, x.row, jnp.int32(accumulate)
        sums.add_product(lambda: native(emit, scales, *places), factors, accumulate)

    def finish(self, work: Work) -> None:
        if self._by_mma:
            self._meet()
        else:
            wgmma.wait(pending=0)
