"""Finds each backend's fastest config for the gradient of one product's weights."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

import pallas_gemm as pg
from pallas_gemm._core import Device
from pallas_gemm._dispatch import gradient
from pallas_gemm.cli import _cases
from pallas_gemm.cli._cases import Case, Inputs
from pallas_gemm.cli._search import Search
from pallas_gemm.configs import Config


def _float32_answer(x: jax.Array, dy: jax.Array, sizes: jax.Array | None, recipe: str | None) -> jax.Array:
    """`[experts, K, N]`, one expert at a time. Zeros lengthen each to the longest, which spares compiling."""
    bounds = np.cumsum([0, *([len(x)] if sizes is None else sizes.tolist())])
    longest = np.diff(bounds).max()

    @jax.jit
    def of_expert(x: jax.Array, dy: jax.Array, start: int, end: int) -> jax.Array:
        rows = start + jnp.arange(longest)
        factors: list[Any] = [jnp.where(rows[None] < end, each.at[rows].get(mode="clip").T, 0) for each in (x, dy)]
        if recipe:
            factors = [pg.dequantize(pg.quantize(each, "fp8_1x128"), jnp.float32) for each in factors]
        left, right = (each.astype(jnp.float32) for each in factors)
        return jnp.matmul(left, right.T, precision="highest")

    return jnp.stack([of_expert(x, dy, *each) for each in itertools.pairwise(bounds)])


@dataclasses.dataclass
class GradientSearch(Search):
    """The cotangent takes the place of `w` among its inputs."""

    recipe: str | None = None

    @classmethod
    def for_layouts(cls, case: Case, layouts: Sequence[str], recipe: str | None, device: Device) -> list[Self]:
        x, dy = (_cases.normal(seed, (case.m, n), 1.0).astype(case.dtype) for seed, n in enumerate((case.k, case.n)))
        inputs = Inputs(x, dy, _cases.uneven_sizes(case), None)
        answer = _float32_answer(x, dy, inputs.sizes, recipe)
        return [cls(inputs, answer, layout == "NK", device, recipe=recipe) for layout in layouts]

    @functools.cached_property
    def problem(self) -> Any:
        return dataclasses.replace(super().problem, decoded_to=None)

    @property
    def untuned(self) -> Config:
        return gradient.BY_RULE

    @functools.cached_property
    def _by_backend(self) -> dict[str, Sequence[Config]]:
        return dict(gradient.candidate_configs(self.problem, self.device))

    @functools.cached_property
    def defaults(self) -> list[Config]:
        """The rules may take a way that no config names, so they are timed too."""
        return [self.untuned, *(configs[0] for configs in self._by_backend.values() if configs)]

    def _candidates(self, backend: str) -> Sequence[Config]:
        return self._by_backend.get(backend, [])

    def _product(self, config: Config | None) -> Callable[[Inputs], jax.Array]:
        def of_weights(inputs: Inputs) -> jax.Array:
            x, dy, sizes, _ = inputs
            matrix = (dy.shape[1], x.shape[1]) if self.transpose_rhs else (x.shape[1], dy.shape[1])
            options = {"transpose_rhs": self.transpose_rhs, "recipe": self.recipe, "config": config}
            w = jax.ShapeDtypeStruct(matrix if sizes is None else (len(sizes), *matrix), x.dtype)
            return jax.linear_transpose(lambda w: _cases.ours(inputs._replace(w=w), **options), w)(dy)[0]

        return of_weights

    def _error(self, result: jax.Array) -> float:
        """Each expert's matrix counts as a row, since its own rows may be a few elements that nearly cancel."""
        result, answer = (result.mT if self.transpose_rhs else result).reshape(len(self.answer), -1), self.answer
        ones = ~answer.any(axis=(1, 2))[:, None]  # They keep the error of an expert without rows from being 0 / 0.
        return _cases.error(result + ones, answer.reshape(result.shape) + ones)
