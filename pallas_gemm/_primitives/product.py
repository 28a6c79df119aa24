"""Runs a product, or one device's shard of it, by turning it into the `Problem` that a backend takes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm import _dispatch
from pallas_gemm._core import grouping
from pallas_gemm._core.problem import Arrays, Problem, Settings, filled
from pallas_gemm._epilogue.program import IDENTITY
from pallas_gemm._formats import qarray
from pallas_gemm._primitives import unfused
from pallas_gemm._primitives.folding import Folding, groups_of_shard, leading_shape
from pallas_gemm._primitives.operation import Launch, Launcher
from pallas_gemm._primitives.product_form import ProductForm, leading_rank
from pallas_gemm._primitives.splits import Split


class Product(ProductForm):
    def _run_unfused(self, arrays: Arrays, launch: Launcher, reason: str, total: Callable[..., Any]) -> jax.Array:
        if self.gating or self.program != IDENTITY:
            self = dataclasses.replace(self, unfused=reason)
        sums = self.sums(arrays, lambda plain, part: total(plain.run(part, launch)))
        return unfused.finish(self, sums, arrays, self.program, self.epilogue_type(arrays))

    def run_shard(self, arrays: Arrays, split: Split, launch: Launcher) -> jax.Array:
        m, n = self._matrix(arrays)
        if "m" in split.axes:
            self, arrays = self.with_indices(arrays, "row", split.index("m") * m)
            if arrays.groups is not None:
                place = split.index("m"), split.shards("m")
                groups = groups_of_shard(arrays.groups, leading_rank(arrays), arrays.w[0].shape[-3], m, *place)
                arrays = arrays._replace(groups=groups)
        if "n" in split.axes:
            self, arrays = self.with_indices(arrays, "column", split.index("n") * n)
            if self._has_halves(arrays.bias):
                halves = unfused.gate_and_up(arrays.bias, "halves")
                bias = tuple(lax.dynamic_slice_in_dim(half, split.index("n") * n, n, -1) for half in halves)
                arrays = arrays._replace(bias=bias)

        def run(product: Product) -> jax.Array:
            if "k" not in split.axes:
                return product.run(arrays, launch)
            return product._run_unfused(arrays, launch, "K is sharded", lambda sums: split.total(sums, ["k"]))

        # Plane splits are static, so each shard of N that meets them differently has a branch.
        width = self.columns(arrays)
        of_shards = [self._splits_of_part(shard, width) for shard in range(split.shards("n"))]
        distinct = list(dict.fromkeys(of_shards))
        branches = [functools.partial(run, dataclasses.replace(self, plane_splits=each)) for each in distinct]
        if len(branches) == 1:
            return branches[0]()
        return lax.switch(jnp.array(list(map(distinct.index, of_shards)))[split.index("n")], branches)

    def run(self, arrays: Arrays, launch: Launcher) -> jax.Array:
        rank, shape = leading_rank(arrays), self.out_shape(arrays)
        folding = Folding(shape[:-2], leading_shape(arrays.w, rank))
        per_expert = self.operands_of_kind(arrays, "per_expert")
        if 0 in folding.lead:
            return jnp.zeros(shape, self.out_dtype)
        if leading_shape((arrays.x, arrays.w, arrays.groups), rank) != folding.lead:
            return self._run_unfused(arrays, launch, "one product serves a whole batch", lambda sums: sums)
        if any(map(folding.varies_with_shared_weights, (*arrays.bias, *per_expert))):
            return self._run_unfused(arrays, launch, "a batch shares its weights, but not its bias", lambda sums: sums)
        return _run_folded(self, arrays, folding, launch)


def _run_folded(product: Product, arrays: Arrays, folding: Folding, launch: Launcher) -> jax.Array:
    *_, rows, columns = product.out_shape(arrays)
    batch = _batch(product, arrays, folding)
    if product.transpose_out and batch != math.prod(folding.lead):  # The entries' rows would not be neighbours.
        upright = arrays._replace(fill=None if arrays.fill is None else arrays.fill.mT)
        return _run_folded(dataclasses.replace(product, transpose_out=False), upright, folding, launch).mT
    if batch != math.prod(folding.lead):
        product, arrays = product.with_indices(arrays, "row", 0)
    arrays = _folded(product, arrays, folding, batch)
    problem = _problem(product, arrays, batch)
    backend = product.backend
    if product.derived and backend and _dispatch.load_backend(backend).why_not(problem, product.device):
        backend = None
    choice = _dispatch.choose(problem, product.device, backend, product.config)

    def on_backend() -> jax.Array:
        if problem.out.size == 0:
            return jnp.zeros(problem.out.shape, problem.out_dtype)
        if problem.groups == 0 or problem.experts == 0:
            return filled(problem, arrays)
        return _dispatch.load_backend(choice.backend).run(problem, arrays, choice.config, product.device)

    return folding.unfolded(launch(Launch(problem, choice), on_backend), rows, columns)


def _batch(product: Product, arrays: Arrays, folding: Folding) -> int:
    """Entries that share weights become more rows, unless that takes a copy which a batch would not."""
    if arrays.groups is not None:
        return 1
    every_row = (*folding.lead, 1, arrays.x.shape[-3])
    operands = product.operands_of_kind(arrays, "array")
    is_free = all(operand.shape[:-1] == every_row or math.prod(operand.shape[:-1]) == 1 for operand in operands)
    if folding.own == 1 and (product.transpose_out or "row" in product.operand_kinds or not is_free):
        return folding.shared
    return folding.own


def _folded(product: Product, arrays: Arrays, folding: Folding, batch: int) -> Arrays:
    m, experts, entries = arrays.x.shape[-3], arrays.w[0].shape[-3], math.prod(folding.lead)

    def by_row(array: Any) -> jax.Array:
        *_, rows, columns = array.shape
        if not folding.varies(array) and (batch == entries or rows == 1):
            return array.reshape(1, rows, columns)
        if batch == entries:
            return folding.entries(array).reshape(batch, rows, columns)
        every_row = jnp.broadcast_to(folding.entries(array), (entries, 1, m, columns))
        return every_row.reshape(batch, entries // batch * m, columns)

    def by_expert(array: Any, broadcasts: bool = True) -> jax.Array:
        return folding.experts(array, experts, broadcasts)

    def weights(w: Any) -> Any:
        return qarray.map_leaves(w, lambda a: by_expert(a, False), lambda side, a: by_expert(a, not side.per_block))

    return Arrays(
        x=jax.tree.map(folding.rows, arrays.x),
        w=tuple(map(weights, arrays.w)),
        bias=tuple(map(by_expert, arrays.bias)),
        operands=tuple(
            jax.tree.map(by_expert if kind == "per_expert" else by_row, operand)
            for kind, operand in zip(product.operand_kinds, arrays.operands, strict=True)
        ),
        groups=None if arrays.groups is None else folding.groups(arrays.groups, m, experts),
        fill=jax.tree.map(by_row, arrays.fill),
    )


def _problem(product: Product, arrays: Arrays, batch: int) -> Problem:
    x, w = arrays.x, arrays.w[0]
    return Problem(
        batch=batch,
        m=len(x) // batch,
        n=product.columns(arrays),
        k=x.shape[-1],
        experts=len(w),
        groups=None if arrays.groups is None else grouping.group_count(arrays.groups),
        x_dtype=qarray.values_of(x).dtype,
        w_dtype=qarray.values_of(w).dtype,
        x_format=qarray.format_of(x),
        w_format=qarray.format_of(w),
        w_has_zeros=getattr(w, "zeros", None) is not None,
        has_bias=bool(arrays.bias),
        **{field.name: getattr(product, field.name) for field in dataclasses.fields(Settings)},
    )
