"""The weight gradient: a batched product with an entry for each expert, whose K is that expert's rows."""

import dataclasses
import functools
from typing import Any

from pallas_gemm._backends.mosaic.loaders import Loader
from pallas_gemm._backends.mosaic.loaders.factors import FactorLoader
from pallas_gemm._backends.mosaic.ops.tcgen05 import Operand
from pallas_gemm._backends.mosaic.pipeline.k_ranges import ExpertRows
from pallas_gemm._backends.mosaic.sm100.mainloops.plain import PlainMainloop
from pallas_gemm._core import Arrays


class GradientMainloop(PlainMainloop):
    """The left factor stands for `x` and the right one for `w`, and the tensor core transposes both."""

    kernel_name = "pallas_gemm_blackwell_gradient"

    @functools.cached_property
    def x(self) -> Operand:
        return dataclasses.replace(super().x, k_major=False)

    def loaders(self) -> list[Loader[Any]]:
        loader = functools.partial(FactorLoader, dtype=self.x_dtype, is_paired=self.config.pair)
        return [loader("w", self.w.lines), loader("x", self.x.lines)]

    def k_ranges(self, refs: Arrays) -> ExpertRows:
        return ExpertRows(refs.groups)
