"""What the product and the weight gradient share."""

import dataclasses
from typing import Any, Self

import numpy as np

from pallas_gemm._primitives.operation import Operation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contraction(Operation):
    out_dtype: np.dtype
    precision: Any
    traced_groups: bool = False  # Concrete ones have been checked already.

    def uncut(self) -> Self:
        """XLA's loop over groups would gather its operands too, so the backend stays."""
        return self
