"""What the SM100 kernel asks of a mainloop."""

import abc
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.epilogue.outputs import Outputs, staged
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.launch import plain_loop
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, SLICE_BYTES, Operand
from pallas_gemm._backends.mosaic.ops.tcgen05.mma import Target
from pallas_gemm._backends.mosaic.pipeline.k_ranges import EqualSteps, KRanges
from pallas_gemm._backends.mosaic.sm100.epilogue import Epilogue
from pallas_gemm._backends.mosaic.sm100.loaders import WeightLoader, row_loader
from pallas_gemm._backends.mosaic.sm100.pipeline import Pipeline, Slots
from pallas_gemm._backends.mosaic.sm100.tiling import Tiling
from pallas_gemm._core import Arrays, Problem, Ref, Scalar, Tile, ceil_div
from pallas_gemm.configs import BlackwellConfig

TMEM_COLUMNS = 512
_MMA_BITS = 2**16  # A multiprocessor does 4096 products of 16 bits in a cycle, and more of narrower types.

type Rule = tuple[str, bool, str]  # It is a field of the config, whether that is right, and what is expected of it.


class Work(NamedTuple):
    """Every role gets this for a tile."""

    refs: Arrays
    tile: Tile
    pipeline: Pipeline
    stages: list[Ref]  # There is a buffer for each loader.
    transformed: list[Ref]  # They come from `Mainloop.transform_scratch`.


class Transform(NamedTuple):
    """Warpgroups between TMA and the tensor core fill a ring of `slots`, which takes so much of both memories."""

    warpgroups: int = 0
    slots: int = 0
    shared_bytes: int = 0
    tmem_columns: int = 0


class Mainloop(Tiling, abc.ABC):
    """The defaults suit MMAs that read both operands as TMA leaves them, and sum a whole tile in TMEM."""

    description: ClassVar[str]  # It names the operands in a message.
    kernel_name: ClassVar[str] = "pallas_gemm_blackwell"
    needs_swap: ClassVar[bool] = False
    widest_fragment: ClassVar[int] = 32
    epilogue_warpgroups: ClassVar[int] = 2
    stage_readers: ClassVar[int] = 0  # So many of them release each stage too.
    helper_registers: ClassVar[int] = 56
    useful_accumulators: ClassVar[int] = 2
    mma_tiles_to_try: ClassVar[tuple[int, ...]] = (1,)
    depths_to_try: ClassVar[tuple[int | None, ...]] = (None,)

    @staticmethod
    @abc.abstractmethod
    def accepts(problem: Problem) -> bool: ...

    @property
    def x_dtype(self) -> np.dtype:
        """The kernel takes `x` in this type."""
        return self.problem.x_dtype if self.problem.w_dtype.itemsize == 1 else self.problem.w_dtype

    @property
    def x_bits(self) -> int:
        return self.problem.w_bits

    def remainder(self, refs: Arrays) -> float:
        """The sums lack this factor, which the epilogue makes up."""
        return 1.0

    @property
    def depth_step(self) -> int:
        """A stage's elements of K are a multiple of this."""
        step = 8 * SLICE_BYTES // self.problem.w_bits
        return step if self.problem.transpose_rhs else math.lcm(step, 8 * self.config.cluster_m)

    @property
    def depth(self) -> int:
        """By default a row of weights is 128 bytes, or 64 where `x` would otherwise fill the stage."""
        is_short = self.problem.w_bits < self.x_bits and self.config.tile_m > 64
        return self.config.tile_k or 8 * tma.ROW_BYTES // self.problem.w_bits // (2 if is_short else 1)

    @property
    def steps(self) -> int:
        return max(ceil_div(self.problem.k, self.depth), 1)

    def rules(self) -> Iterator[Rule]:
        """These come on top of those in `plan`."""
        return iter(())

    def legal_configs(self) -> Iterator[BlackwellConfig]:
        """The first of these that fits takes the place of a config that has passed its checks."""
        yield self.config

    def minor_bytes(self, field: str) -> int:
        """Returns the bytes that a swizzle must divide."""
        if field == "out_swizzle":
            rows, columns = self.fragment_rows, self.layout.columns
            return min((rows if each.is_transposed else columns) * each.dtype.itemsize for each in staged(self.problem))
        if field == "w_swizzle" and not self.problem.transpose_rhs:
            return self.w_run * self.problem.w_bits // 8
        return self.depth * (self.x_bits if field == "x_swizzle" else self.problem.w_bits) // 8

    def swizzle(self, field: str) -> int:
        return getattr(self.config, field) or math.gcd(self.minor_bytes(field), tma.ROW_BYTES)

    @functools.cached_property
    def x(self) -> Operand:
        depth = self.depth * self.x_bits // 8 // self.x_dtype.itemsize
        return Operand(self.config.tile_m // self.cta_group, depth, self.x_dtype, self.swizzle("x_swizzle"))

    @functools.cached_property
    def w(self) -> Operand:
        dtype, lines = self.problem.w_dtype, self.config.tile_n // self.cta_group
        if not self.problem.transpose_rhs:
            lines = operands.stored_column(self.problem, lines)
            return Operand(lines, self.depth, dtype, self.swizzle("w_swizzle"), k_major=False)
        return Operand(lines, self.depth * self.problem.w_bits // 8 // dtype.itemsize, dtype, self.swizzle("w_swizzle"))

    @property
    def outputs(self) -> Outputs:
        shape = self.fragment_rows, self.layout.columns
        return Outputs(self.problem, self.epilogue_warpgroups, *shape, self.config.swap)

    def loaders(self) -> list[Loader[Any]]:
        """Those of `w` and of `x` come first."""
        return [WeightLoader(self, self.w), row_loader(self, self.x)]

    def k_ranges(self, refs: Arrays) -> KRanges:
        return EqualSteps(self.steps)

    def prepared(self, arrays: Arrays) -> Arrays:
        """Returns the operands in the form that the loaders take."""
        return operands.prepared(self.problem, arrays, self.x_dtype)

    @property
    def transform(self) -> Transform:
        return Transform()

    def transform_scratch(self) -> list[Ref]:
        return []

    def stage_cycles(self, width: int) -> float:
        """Estimates the work of one stage, with B cut to `width` lines."""
        return self.mma_tiles * LANES * width * self.depth * self.x_bits / _MMA_BITS

    def tile_cycles(self, of_stages: float, of_epilogue: float, accumulators: int) -> float:
        """With two accumulators, an epilogue hides behind the next tile's MMAs."""
        return max(of_stages, of_epilogue) if accumulators > 1 else of_stages + of_epilogue

    def transform_tile(self, work: Work, warpgroup: Scalar, position: jax.Array) -> jax.Array:
        """The transform warps, if there are any, take a tile's stages and return the position after them."""
        raise NotImplementedError

    def place_in_accumulator(self, step: jax.Array, steps: Scalar) -> tuple[Scalar, Scalar]:
        """Returns how many earlier steps share this one's accumulator, and whether it is the last that does."""
        return step, step == steps - 1

    @abc.abstractmethod
    def step(self, work: Work, slots: Slots, target: Target) -> None:
        """The MMA warp starts the MMAs of one stage."""

    def finish(self, work: Work, epilogue: Epilogue, position: jax.Array) -> jax.Array:
        """The epilogue warps write a tile, and return their next position in the ring of accumulators."""

        def write_all(slot: jax.Array) -> None:
            def write(turn: jax.Array, _: None) -> None:
                epilogue.write(turn, functools.partial(epilogue.read, slot, turn))

            plain_loop(epilogue.turns, write, None)

        work.pipeline.with_accumulator(position, write_all)
        return position + 1
