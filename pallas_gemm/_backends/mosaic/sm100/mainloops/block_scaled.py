"""MXFP8, MXFP4 or NVFP4 by the same format. The tensor core applies the scales, which one warpgroup lays out."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.ops.tcgen05 import Slot
from pallas_gemm._backends.mosaic.ops.tcgen05.mma import Mma, Target
from pallas_gemm._backends.mosaic.ops.tcgen05.scales import ATOM_BYTES, Atoms, BlockScales, Strips
from pallas_gemm._backends.mosaic.sm100.loaders import ScaleLoader
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Mainloop, Rule, Transform, Work
from pallas_gemm._backends.mosaic.sm100.pipeline import Slots
from pallas_gemm._core import Arrays, Problem, Ref, Scalar
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.qarray import QArray, values_of, with_leaves
from pallas_gemm._formats.scale_words import SCALES_IN_A_WORD, scale_words

_SLOTS = 3  # They let the transform warps work a whole stage ahead.


class BlockScaledMainloop(Mainloop):
    description = "block-scaled operands"
    needs_swap = True
    mma_tiles_to_try = 1, 2  # FP4 MMAs are so quick that only a wider tile's loads keep up with them.

    @staticmethod
    def accepts(problem: Problem) -> bool:
        format = problem.w_format
        return format is not None and format == problem.x_format and format.scale_dtype is not None

    @property
    def depth_step(self) -> int:
        return SCALES_IN_A_WORD * FORMATS[self.problem.w_type].k_unit

    def rules(self) -> Iterator[Rule]:
        yield "mma_n", self.pieces == 1, "None or tile_m, since scales are laid out for one instruction"

    @functools.cached_property
    def _scales(self) -> BlockScales:
        return BlockScales(FORMATS[self.problem.w_type], self.depth // self.depth_step, self.mma_tiles, self.width)

    @property
    def _scale_loaders(self) -> list[ScaleLoader]:
        loader = functools.partial(ScaleLoader, self, words=self._scales.words, dtype=np.dtype(np.int32))
        return [loader("w", self._scales.a_strips), loader("x", self._scales.b_strips)]

    def loaders(self) -> list[Loader[Any]]:
        return [*super().loaders(), *self._scale_loaders]

    def prepared(self, arrays: Arrays) -> Arrays:
        x = operands.with_gathered_scales(arrays.x, arrays.rows)
        plain = super().prepared(arrays._replace(x=arrays.x.values))
        x = with_leaves(x, scales=x.scales.swapaxes(0, 1))
        if x.global_scale is not None and x.global_scale.size:
            x = with_leaves(x, global_scale=x.global_scale.swapaxes(0, 1))
        return plain._replace(x=_with_words(x, plain.x), w=tuple(map(_with_words, arrays.w, map(values_of, plain.w))))

    @property
    def transform(self) -> Transform:
        shared_bytes = _SLOTS * len(self._scales.atom_columns) * ATOM_BYTES
        return Transform(1, _SLOTS, shared_bytes, self._scales.tmem_columns(_SLOTS))

    def transform_scratch(self) -> list[Ref]:
        return self._scales.scratch(_SLOTS, self.cta_group)

    def transform_tile(self, work: Work, warpgroup: Scalar, position: jax.Array) -> jax.Array:
        def lay_out(_: Scalar, slots: Slots, carry: None) -> None:
            w, x = (
                Strips(Slot(buffer, slots.stage), loader.leads(work.refs, work.tile))
                for loader, buffer in zip(self._scale_loaders, work.stages[2:], strict=True)
            )
            self._scales.lay_out(w, x, _atoms(work, slots))

        return work.pipeline.transform(position, self.steps, lay_out, None)

    def step(self, work: Work, slots: Slots, target: Target) -> None:
        w, x, *_ = (Slot(buffer, slots.stage) for buffer in work.stages)
        Mma(self.w, self.x, self.cta_group, self.pieces, scales=self._scales).issue(target, w, x, _atoms(work, slots))


def _atoms(work: Work, slots: Slots) -> Atoms:
    return Atoms(Slot(work.transformed[0], slots.transformed), work.transformed[1])


def _with_words(q: QArray, values: jax.Array) -> QArray:
    words = scale_words(q) if q.scales.size else jnp.zeros((1, 1, 1), jnp.int32)
    return with_leaves(q, values=values, scales=operands.aligned(words.mT))
