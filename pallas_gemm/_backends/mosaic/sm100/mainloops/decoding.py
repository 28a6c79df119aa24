"""Any other weights, which two warpgroups decode into TMEM. Each takes half of a stage's K."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from pallas_gemm._backends.mosaic.decode.decoders import decoder_for
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, Operand, Slot, tensor_memory
from pallas_gemm._backends.mosaic.ops.tcgen05.decode import Decode
from pallas_gemm._backends.mosaic.ops.tcgen05.mma import Mma, Target
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.sm100.loaders import WeightLoader, row_loader
from pallas_gemm._backends.mosaic.sm100.mainloops.base import TMEM_COLUMNS, Mainloop, Transform, Work
from pallas_gemm._backends.mosaic.sm100.pipeline import Slots
from pallas_gemm._core import Arrays, Problem, Ref, Scalar, round_up
from pallas_gemm._core.checks import common_dtype
from pallas_gemm.configs import BlackwellConfig

_WARPGROUPS = 2
_WEIGHTS_IN_A_CYCLE = 48


class DecodingMainloop(Mainloop):
    description = "decoded weights"
    needs_swap = True
    epilogue_warpgroups = 1
    depths_to_try = None, 128, 64
    _decode: ClassVar[type[Decode]] = Decode

    @staticmethod
    def accepts(problem: Problem) -> bool:
        return True

    @property
    def x_dtype(self) -> np.dtype:
        return common_dtype(self.problem.x_dtype, self.problem.w_dtype)

    @property
    def x_bits(self) -> int:
        return 8 * self.x_dtype.itemsize

    def remainder(self, refs: Arrays) -> float:
        return decoder_for(refs.w[0], self.x_dtype).remainder if self.problem.w_format else 1.0

    @property
    def depth_step(self) -> int:
        """Each warpgroup stores 16 columns of 32 bits at a time."""
        return _WARPGROUPS * 16 * 32 // self.x_bits

    def legal_configs(self) -> Iterator[BlackwellConfig]:
        """With A in TMEM, CUTLASS allows a pair only widths that are multiples of 32."""
        config, step = self.config, 16 * self.cta_group
        mma_n, pieces = (None, 1) if self.mma_n % step else (config.mma_n, self.pieces)
        tile_m = round_up(config.tile_m, step)
        row_step = min(round_up(config.row_step, step * pieces), tile_m)
        yield (taller := dataclasses.replace(config, tile_m=tile_m, mma_n=mma_n, row_step=row_step))
        yield (refitted := dataclasses.replace(taller, stages=None, accumulator_stages=None))
        yield dataclasses.replace(refitted, tile_m=tile_m - step)

    def loaders(self) -> list[Loader[Any]]:
        return [WeightLoader(self, self.w, prefetches_scales=self.problem.transpose_rhs), row_loader(self, self.x)]

    @property
    def _decoded(self) -> Operand:
        """TMEM has no swizzle, so one box is as wide as the stage."""
        return Operand(self.mma_tiles * LANES, self.depth, self.x_dtype, self.depth * self.x_dtype.itemsize)

    @property
    def transform(self) -> Transform:
        """Its ring takes what two accumulators leave."""
        columns = self.mma_tiles * self.depth * self.x_bits // 32
        room = TMEM_COLUMNS - (self.config.accumulator_stages or 2) * self.accumulator_columns
        slots = min(max(room // columns, 2), 4)
        return Transform(_WARPGROUPS, slots, 0, slots * columns)

    def transform_scratch(self) -> list[Ref]:
        twin = tma.Rows(self.transform.slots * self._decoded.lines, self.depth, self.x_dtype)
        return [tensor_memory(self.transform.tmem_columns, self.cta_group, twin)]

    def stage_cycles(self, width: int) -> float:
        return max(super().stage_cycles(width), self._decoded.lines * self.depth / _WEIGHTS_IN_A_CYCLE)

    def transform_tile(self, work: Work, warpgroup: Scalar, position: jax.Array) -> jax.Array:
        runs, half = list(self.weight_runs(work.refs, work.tile)), self.depth // _WARPGROUPS
        decode = self._decode(self.w, self._decoded, half, warpgroup * half)

        def load_scales(step: Scalar) -> list[Held[jax.Array]]:
            return [decode.load_scales(w, work.tile.expert, line, step) for w, line in runs]

        def write(step: Scalar, slots: Slots, scales: list[Held[jax.Array]]) -> list[Held[jax.Array]]:
            following = load_scales(step + 1)
            source, target = Slot(work.stages[0], slots.stage), Slot(work.transformed[0], slots.transformed)
            decode.store([w for w, _ in runs], scales, source, target)
            return following

        return work.pipeline.transform(position, self.steps, write, load_scales(0))

    def step(self, work: Work, slots: Slots, target: Target) -> None:
        mma = Mma(self._decoded, self.x, self.cta_group, self.pieces, a_in_tmem=True)
        mma.issue(target, Slot(work.transformed[0], slots.transformed), Slot(work.stages[1], slots.stage))
