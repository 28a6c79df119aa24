"""Runs a weight gradient on a backend's kernel, with the steps around it that all backends share."""

import dataclasses
from typing import Any

import jax

from pallas_gemm._backends import Backend
from pallas_gemm._core import Arrays, Device, Groups, Problem, WeightGradient, factor_blocks
from pallas_gemm._core.row_splits import RowSplits
from pallas_gemm.configs import Config


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: WeightGradient
    seen: WeightGradient  # What a recipe has made of it for this backend.
    splits: int
    backend: Backend
    config: Config | None  # None stands for the backend's default.
    device: Device

    @property
    def shown(self) -> WeightGradient:
        is_decoded = self.problem.recipe is not None and self.seen.format is None
        return dataclasses.replace(self.problem, decoded_to=self.seen.dtype if is_decoded else None)

    def fault(self) -> str | None:
        split = self.seen.split(self.splits)
        if reason := self.backend.why_no_weight_gradient(split, self.device):
            return f"config.splits: got {self.splits}, expected fewer, since {reason}"
        return None if self.config is None else self.backend.gradient_fault(split, self.config, self.device)

    def run(self, left: Any, right: Any, groups: Groups) -> jax.Array:
        if self.problem.recipe is None:
            return self._sums(left, right, groups)
        blocks = factor_blocks.Blocks.of(self.problem, groups)
        if self.seen.format is not None:
            left, right = (self.backend.quantized_factor(blocks, each, self.device) for each in (left, right))
            return self._sums(left, right, blocks.groups)
        (left, left_units), (right, right_units) = (blocks.rounded(each, self.seen.dtype) for each in (left, right))
        sums = self._sums(left, right, blocks.groups)
        return factor_blocks.rescaled(sums, left_units, right_units).astype(self.problem.out_dtype)

    def _sums(self, left: Any, right: Any, groups: Groups) -> jax.Array:
        splits = RowSplits.of(self.seen, groups, self.splits) if self.splits > 1 else None
        inputs = self.seen.split(self.splits), left, right, splits.groups if splits else groups, self.device
        sums = self.backend.weight_gradient(*inputs, self.config)
        if splits is None:
            return sums
        if hasattr(self.backend, "total_of_parts"):
            return self.backend.total_of_parts(splits, sums, self.seen.out_dtype, self.device)
        return splits.total(sums, self.seen.out_dtype)


@dataclasses.dataclass(frozen=True)
class DenseFp8Plan:
    """Without groups the quantized factors are the operands of an ordinary product, which every FP8 kernel takes."""

    shown: WeightGradient
    product: Problem
    backend: Backend
    config: Config
    device: Device

    def run(self, left: jax.Array, right: jax.Array, groups: Groups) -> jax.Array:
        product = self.product
        x, w = (factor_blocks.encode(each.reshape(product.batch, product.k, -1).mT) for each in (left, right))
        x = jax.tree.map(lambda leaf: leaf.reshape(product.batch * product.m, 1, -1), x)
        return self.backend.run(product, Arrays(x, (w,), (), (), None, None), self.config, self.device)
