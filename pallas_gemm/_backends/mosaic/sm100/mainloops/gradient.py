"""The weight gradient: a batched product with an entry for each expert, whose K is that expert's rows."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from pallas_gemm._backends import is_multiple
from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.factors import BOX_COLUMNS, FactorLoader, Side
from pallas_gemm._backends.mosaic.ops.tcgen05 import Operand
from pallas_gemm._backends.mosaic.ops.tma import ROW_BYTES
from pallas_gemm._backends.mosaic.pipeline.k_ranges import DEPTH, ExpertRows
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Rule
from pallas_gemm._backends.mosaic.sm100.mainloops.plain import PlainMainloop
from pallas_gemm._core import Arrays


@dataclasses.dataclass(frozen=True)
class GradientMainloop(PlainMainloop):
    """The left factor stands for `x` and the right one for `w`, and the tensor core transposes both."""

    gathered: Side | None = None

    kernel_name = "pallas_gemm_blackwell_gradient"

    @functools.cached_property
    def x(self) -> Operand:
        return dataclasses.replace(super().x, k_major=False)

    def rules(self) -> Iterator[Rule]:
        config, reason, step = self.config, "for the gradient of the weights", BOX_COLUMNS * self.cta_group
        yield "swap", not config.swap, f"False {reason}"
        yield "tile_k", self.depth == DEPTH, f"None or {DEPTH} {reason}"
        yield "tile_n", is_multiple(config.tile_n, step, 256), f"a multiple of {step}, up to 256, {reason}"
        yield "mma_n", self.pieces == 1, f"None {reason}"
        for field in ("cluster_m", "cluster_n"):
            yield field, getattr(config, field) == 1, f"1 {reason}"
        for field in ("x_swizzle", "w_swizzle"):
            yield field, self.swizzle(field) == ROW_BYTES, f"None or {ROW_BYTES} {reason}"

    def loaders(self) -> list[Loader[Any]]:
        loader = functools.partial(FactorLoader, dtype=self.x_dtype, is_paired=self.config.pair)
        return [each.gathering(self.gathered) for each in (loader("w", self.w.lines), loader("x", self.x.lines))]

    def k_ranges(self, refs: Arrays) -> ExpertRows:
        return ExpertRows(refs.groups)
