"""The backends, and what dispatch asks of each."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from pallas_gemm._core import Arrays, Device, Groups, Problem, Slots, WeightGradient
from pallas_gemm._core.factor_blocks import Blocks
from pallas_gemm._core.row_splits import RowSplits
from pallas_gemm._formats.qarray import QArray


class UnsupportedError(ValueError):
    """The backend that was asked for cannot run this product on this device."""


class Backend(Protocol):
    """A backend's module. It has `build` only if it is compiled on first use, and may lack what follows that."""

    def why_not(self, problem: Problem, device: Device) -> str | None:
        """Why this backend cannot run the problem, or None if it can."""

    def why_slow(self, problem: Problem, device: Device) -> str | None:
        """Why a later backend should have a problem that this one can run, or None."""

    def default_config(self, problem: Problem, device: Device) -> Any: ...

    def candidate_configs(self, problem: Problem, device: Device) -> Sequence[Any]:
        """The configs worth timing, all valid for the problem."""

    def config_fault(self, problem: Problem, config: Any, device: Device) -> str | None:
        """Which field of the config cannot work, and its limit, or None if all can."""

    def run(self, problem: Problem, arrays: Arrays, config: Any, device: Device) -> jax.Array: ...

    def build(self, device: Device) -> str | None:
        """Makes the backend ready, or says why it cannot be."""

    def is_worth_tuning(self, problem: Problem, device: Device) -> bool:
        """Whether tuning should spend the time of a build on it."""

    def why_not_extended(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot gather these rows, write these results, or read these weights across their blocks."""

    def run_extended(self, problem: Problem, arrays: Arrays, config: Any, device: Device) -> list[Any]:
        """Returns `[batch, m, columns]` for each result, or for the only one. No size is 0."""

    def why_no_weight_gradient(self, problem: WeightGradient, device: Device) -> str | None: ...

    def gradient_configs(self, problem: WeightGradient, device: Device) -> Sequence[Any]:
        """Its default for the gradient of the weights, and then the other configs worth timing."""

    def gradient_fault(self, problem: WeightGradient, config: Any, device: Device) -> str | None: ...

    def quantized_factor(self, blocks: Blocks, factor: Any, device: Device) -> QArray:
        """`blocks.quantized(factor)`, for a backend that takes factors in FP8."""

    def total_of_parts(self, splits: RowSplits, parts: jax.Array, dtype: np.dtype, device: Device) -> jax.Array:
        """`splits.total(parts, dtype)`, for a backend that has a faster way."""

    def weight_gradient(
        self, problem: WeightGradient, left: Any, right: Any, groups: Groups, device: Device, config: Any = None
    ) -> jax.Array:
        """Runs its kernel for the gradient of the weights, with its default if `config` is None. No size is 0."""


class SlotsBackend(Protocol):
    """It runs the two products of an MoE block or of adapters, without sorting the tokens."""

    def why_sort(self, products: Sequence[Slots], device: Device) -> str | None:
        """Why it cannot run them, or why sorting is faster."""

    def default_config(self, slots: Slots, device: Device) -> Any: ...

    def run(
        self,
        products: Sequence[Slots],
        arrays: Sequence[Arrays],
        configs: Sequence[Any],
        ids: jax.Array,
        weights: jax.Array,
        device: Device,
    ) -> jax.Array: ...

    def why_not_low_rank(self, products: Sequence[Slots]) -> str | None:
        """What keeps two products with `[K, N]` weights from `run_low_rank`, if they need no sort."""

    def run_low_rank(self, products: Sequence[Slots], arrays: Sequence[Any], device: Device) -> jax.Array:
        """Adapters, from `x`, their two factors, the ids, a matrix of scales, and a base's result or None."""


def is_multiple(value: object, step: int, most: int) -> bool:
    return type(value) is int and 0 < value <= most and value % step == 0


def refusal(config: Any, field: str, expected: str) -> str:
    return f"config.{field}: got {getattr(config, field)!r}, expected {expected}"
