"""16-bit rows times 8-bit or 4-bit weights, which are decoded in registers and never written out."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic.decode.decoders import DECODERS, Decoder
from pallas_gemm._backends.mosaic.decode.scales import as_float
from pallas_gemm._backends.mosaic.loaders.operands import RowLoader, WeightLoader, weights_behind
from pallas_gemm._backends.mosaic.ops import sync, tma, weight_scales, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.mainloops.base import CYCLE, Mainloop, Stage, Work
from pallas_gemm._backends.mosaic.sm90.mainloops.decoded_operands import SPAN, DecodedOperands, held_scales, scale_place
from pallas_gemm._backends.mosaic.types import Lowered
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.types import Scalar
from pallas_gemm._formats.codec import decode
from pallas_gemm._formats.qarray import QArray
from pallas_gemm.configs import HopperConfig

COSTS = {
    "decoding_cycles": 28.0,  # One instruction's weights take so many, on top of the instruction's own.
    "decoding_start": 400.0,  # Each stage takes so many more.
    "lone_consumer": 1.13,  # A consumer is slower with no second one to fill its waits.
}

_ACCUMULATORS = 128  # Of a thread's 232 registers.
_MOST_ROWS_BY_MMA = 16
_SHAPES = (
    HopperConfig(tile_m=128, tile_n=256, pingpong=False),
    HopperConfig(tile_m=224, tile_n=128, pingpong=False),
    HopperConfig(tile_m=192, tile_n=128, pingpong=False),
    HopperConfig(tile_m=128, tile_n=64),
)


class DecodingMainloop(Mainloop[list[Held]]):
    """A step hands on the coming step's scales, for each MMA tile."""

    @staticmethod
    def accepts(problem: Problem) -> bool:
        return problem.w_type in DECODERS

    @staticmethod
    def shapes(problem: Problem) -> tuple[HopperConfig, ...]:
        return _SHAPES

    @staticmethod
    def height_for_groups(mean_rows: int) -> int:
        return _MOST_ROWS_BY_MMA if mean_rows <= 8 else Mainloop.height_for_groups(mean_rows)

    @staticmethod
    def refined(config: HopperConfig) -> HopperConfig:
        if config.tile_m <= 16:  # What shared memory leaves is the L1 cache, which the scales pass through.
            return dataclasses.replace(config, row_step=8, stages=4 if config.tile_n == 256 else None)
        # Each height is a loop to compile, and these are long.
        return dataclasses.replace(config, row_step=16 if config.tile_m <= 64 else 32)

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

    @property
    def remainder(self) -> float:
        return self._decoder.remainder

    @property
    def w_row_bytes(self) -> int:
        """They are fewer where x would otherwise fill the stage, or where an MMA tile is 64 bytes wide."""
        is_short = not self.problem.transpose_rhs or (self.w_bits == 4 and self.config.tile_m > 64)
        return tma.ROW_BYTES // 2 if is_short else tma.ROW_BYTES

    @property
    def x_boxes(self) -> int:
        return self.depth * self.x_dtype.itemsize // tma.ROW_BYTES

    @property
    def loaders(self) -> tuple[WeightLoader, RowLoader]:
        w, x = super().loaders
        assert isinstance(w, WeightLoader) and isinstance(x, RowLoader)
        return dataclasses.replace(w, prefetches_scales=self.problem.w_format is not None), x

    @property
    def _decoder(self) -> Decoder:
        return DECODERS[self.problem.w_type]

    @property
    def _by_mma(self) -> bool:
        """Whether the weights go to m16n8k16. If some heights took wgmma too, ptxas would wait after each."""
        return self.problem.transpose_rhs and self.tallest <= _MOST_ROWS_BY_MMA

    def _load_scales(self, work: Work, step: Scalar) -> list[Held]:
        if (format := self.problem.w_format) is None:
            return [[] for _ in range(self.mma_tiles)]
        in_step = self.depth // format.block_k
        places = [functools.partial(scale_place, format, *each) for each in held_scales(format, self.depth)]

        def of_tile(tile: int) -> Held:
            w, column = weights_behind(self.problem, work.refs, work.tile, tile * COLUMNS)
            start = work.tile.expert, column, work.tile.step(step) * in_step
            return weight_scales.load(w, start, (COLUMNS, in_step), places)

        return [*map(of_tile, range(self.mma_tiles))]

    def start(self, work: Work) -> list[Held]:
        self.sums(work.twins).forget()
        if self._by_mma:
            self.sums(work.twins).zero()
        return self._load_scales(work, 0)

    def step(self, stage: Stage, carry: list[Held]) -> list[Held]:
        stage.wait()
        following = self._load_scales(stage.work, stage.step + 1)
        if not self._by_mma:
            self._add(stage, carry, self._decoder, DecodedOperands.by_wgmma, slice(None), stage.step)
            stage.release_previous()
            return following
        sync.sync_warpgroup()  # Unlike wgmma, nothing else keeps the warps in step.
        stage.release_previous()
        add = functools.partial(self._add_by_mma, stage, carry)
        if self._decoder.shortcut is None:
            add(self._decoder)
        else:
            limit, quicker = self._decoder.shortcut
            w = stage.work.refs.w[0]
            weight_scales.branch_on_limit(w, carry, limit, lambda: add(quicker), lambda: add(self._decoder))
        return following

    def _add_by_mma(self, stage: Stage, scales: list[Held], decoder: Decoder) -> None:
        def add_span(start: int) -> None:
            self._add(stage, scales, decoder, lambda operands, _: operands.by_mma(start), slice(start, start + SPAN), 1)

        for start in range(0, self.depth, SPAN):
            always_holds_some_k = (self.all_steps - 1) * self.depth + start < self.problem.k
            holds_some_k = always_holds_some_k or stage.work.tile.step(stage.step) < self.all_steps - 1
            pl.when(holds_some_k)(functools.partial(add_span, start))

    def _add(
        self,
        stage: Stage,
        scales: list[Held],
        decoder: Decoder,
        multiply: Callable[[DecodedOperands, Int], None],
        along_k: slice,
        accumulate: Scalar,
    ) -> None:
        format, weights, sums = self.problem.w_format, stage.work.refs.w, self.sums(stage.work.twins)
        w, x = self.w_of(stage), self.x_of(stage)

        def emit(_: Lowering, scale_bits: list[list[Lowered]], *places: Lowered) -> None:
            w, w_row, x, x_row, accumulate = map(Int.of, places)
            floats = [
                [as_float(weights[tile % len(weights)], Int.of(each)) for each in bits]
                for tile, bits in enumerate(scale_bits)
            ]
            multipliers = [
                dict(zip(held_scales(format, self.depth), map(decoder.multiplier, each), strict=True))
                for each in floats
            ]
            w, x = w + w_row * self.w_row_bytes, x + x_row * tma.ROW_BYTES
            multiply(DecodedOperands(self, sums, decoder, stage.rows, w, x, multipliers), accumulate)

        def decoded(tile: int) -> jax.Array:
            values = w.buffer[pl.ds(w.row + tile * COLUMNS, COLUMNS)]
            if format:
                lacking = 1 / decoder.remainder if format.has_global_scale else None
                return decode(QArray(values, scales[tile][0], format.by_row.name, lacking), self.x_dtype)
            return values if self.problem.transpose_rhs else values.T

        def factors() -> tuple[jax.Array, jax.Array]:
            rows = jnp.concatenate([self.x_of(stage, box).matrix(stage.rows) for box in range(self.x_boxes)], axis=1)
            return jnp.concatenate([*map(decoded, range(self.mma_tiles))])[:, along_k], rows[:, along_k]

        places = w.buffer, w.row, x.buffer, x.row, jnp.int32(accumulate)
        sums.add_product(lambda: native(emit, scales, *places), factors, accumulate)

    def finish(self, work: Work) -> None:
        if self._by_mma:
            sync.sync_warpgroup()
        else:
            wgmma.wait(pending=0)
