"""The product as an operation: its shapes, how it is cut across devices, and how it becomes a backend's `Problem`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm import _dispatch
from pallas_gemm._compat.remat import Dot
from pallas_gemm._core import Arrays, Problem, grouping
from pallas_gemm._core.problem import OperandKind, Settings, filled, indices
from pallas_gemm._epilogue.program import IDENTITY
from pallas_gemm._formats import qarray
from pallas_gemm._formats.scale_words import SCALES_IN_A_WORD
from pallas_gemm._primitives import across_blocks, array_types, expert_shards, recipe, unfused
from pallas_gemm._primitives.folding import Folding, groups_of_shard, leading_shape
from pallas_gemm._primitives.operation import Contraction, Launch, Launcher, result_types
from pallas_gemm._primitives.splits import EXPERT, Labels, Signature, Split, whole_blocks
from pallas_gemm.configs import Config


def zero_fill(rank: int) -> np.ndarray:
    return np.zeros((1,) * (rank + 3), np.float32)


def leading_rank(arrays: Arrays) -> int:
    return arrays.x.ndim - 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Contraction, Settings):
    """It takes `Arrays` with leading axes, and returns `[*lead, m, n]`. A dense product has one expert."""

    config: Config | None = None
    derived: bool = False  # Part of a derivative, where a backend that cannot run it gives way to another.
    traced: Any = None  # The epilogue with its custom derivatives, which `program` has lost.

    def for_running(self) -> Self:
        return dataclasses.replace(self, traced=None)

    def check(self, arrays: Arrays) -> None:
        if arrays.groups is not None and self.traced_groups:
            grouping.check_traced(arrays.groups, arrays.x.shape[-3])

    def backend_for(self, problem: Problem) -> str | None:
        gives_way = self.derived and self.backend and _dispatch.load_backend(self.backend).why_not(problem, self.device)
        return None if gives_way else self.backend

    def as_dot(self, arrays: Arrays) -> Dot:
        x, w = map(qarray.values_of, (arrays.x, arrays.w[0]))
        return Dot.of(
            x, w, leading_rank(arrays), (-1, -1 if self.transpose_rhs else -2), self.precision, self.out_dtype
        )

    def columns(self, arrays: Any) -> int:
        """Counts the columns before gating."""
        return arrays.w[0].shape[-2 if self.transpose_rhs else -1] * len(arrays.w)

    def _matrix(self, arrays: Arrays) -> tuple[int, int]:
        return arrays.x.shape[-3], self.columns(arrays) // (2 if self.gating else 1)

    def _swapped[T](self, rows: T, columns: T) -> tuple[T, T]:
        return (columns, rows) if self.transpose_out else (rows, columns)

    def out_shape(self, arrays: Arrays) -> tuple[int, ...]:
        return (*leading_shape(arrays, leading_rank(arrays)), *self._swapped(*self._matrix(arrays)))

    def result_type(self, arrays: Arrays) -> Any:
        leaves, tree = jax.tree.flatten(arrays)
        return result_types(*map(jax.typeof, leaves), operation=self, tree=tree)[0]

    def epilogue_type(self, arrays: Arrays) -> Any:
        """The type of the result before `transpose_out`."""
        out = self.result_type(arrays)
        shape, spec = ((*each[:-2], *self._swapped(*each[-2:])) for each in (out.shape, array_types.spec_of(out)))
        return array_types.array_type(shape, out.dtype, out.sharding.mesh, spec, array_types.varying_axes([out]))

    def signature(self, arrays: Arrays) -> Signature:
        lead = {f"lead{axis}": size for axis, size in enumerate(self.out_shape(arrays)[:-2])}
        (m, n), k = self._matrix(arrays), arrays.x.shape[-1]
        pieces = {**lead, EXPERT: arrays.w[0].shape[-3], "m": m, "n": 1 if self._has_halves(arrays.w) else n, "k": k}
        w_labels = ("n", "k") if self.transpose_rhs else ("k", "n")
        if x_format := qarray.format_of(arrays.x):
            pieces["k"] = math.gcd(pieces["k"], whole_blocks(k, x_format.k_unit))
        if w_format := qarray.format_of(arrays.w[0]):
            unit = w_format.k_unit * (SCALES_IN_A_WORD if any(map(qarray.prepared_scales, arrays.w)) else 1)
            for label, size, block in zip(w_labels, arrays.w[0].shape[-2:], (w_format.block_rows, unit), strict=True):
                pieces[label] = math.gcd(pieces[label], whole_blocks(size, block))

        def labelled(tree: Any, *own: str | None) -> list[tuple[Any, Labels]]:
            return [(leaf.shape, (*lead, *own)) for leaf in jax.tree.leaves(tree)]

        matrices = labelled(arrays.x, "m", None, "k") + labelled(arrays.w, EXPERT, *w_labels)
        sides = [
            *labelled(arrays.bias, EXPERT, None, None if self._has_halves(arrays.bias) else "n"),
            *labelled(arrays.operands, EXPERT, "m", "n"),
            *labelled(arrays.groups),
            *labelled(arrays.fill, None, *self._swapped("m", "n")),
        ]
        out = self.out_shape(arrays), self.out_dtype, (*lead, *self._swapped("m", "n"))
        return Signature.of(matrices + sides, [out], pieces, len(matrices))

    def operands_of_kind(self, arrays: Arrays, kind: OperandKind) -> list[Any]:
        return [operand for operand, its in zip(arrays.operands, self.operand_kinds, strict=True) if its == kind]

    def _has_halves(self, parts: Sequence[Any]) -> bool:
        return self.gating == "halves" and len(parts) == 1

    def _splits_of_part(self, part: int, width: int) -> tuple[int, ...]:
        """The plane splits as one of several runs of `width` columns sees them."""
        return tuple(min(max(split - part * width, 0), width) for split in self.plane_splits)

    def parts(self, arrays: Arrays, dtype: np.dtype) -> list[tuple[Self, Arrays]]:
        """The product with each `w`, with no bias or epilogue. Rows without an expert are 0."""
        width = self.columns(arrays) // len(arrays.w)
        fill = None if arrays.groups is None else zero_fill(leading_rank(arrays))
        plain = dataclasses.replace(self, gating=None, program=IDENTITY, operand_kinds=(), traced=None)
        parts = []
        for position, w in enumerate(arrays.w):
            splits = self._splits_of_part(position, width)
            part = dataclasses.replace(plain, out_dtype=dtype, plane_splits=splits, transpose_out=False)
            parts.append((part, Arrays(arrays.x, (w,), (), (), arrays.groups, fill)))
        return parts

    def sums(self, arrays: Arrays, multiply: Callable[[Self, Arrays], jax.Array]) -> list[jax.Array]:
        return [multiply(*part) for part in self.parts(arrays, np.dtype(np.float32))]

    def with_indices(self, arrays: Arrays, kind: OperandKind, first: Any) -> tuple[Self, Arrays]:
        """Puts an array in the place of `pg.ROW` or `pg.COLUMN`, for when a kernel's own count would be off."""
        if kind not in self.operand_kinds:
            return self, arrays
        counted = first + lax.expand_dims(indices(kind, *self._matrix(arrays)), range(leading_rank(arrays) + 1))
        pairs = zip(self.operand_kinds, arrays.operands, strict=True)
        kinds, operands = zip(*(("array", counted) if pair[0] == kind else pair for pair in pairs), strict=True)
        return dataclasses.replace(self, operand_kinds=kinds), arrays._replace(operands=operands)

    def _run_unfused(self, arrays: Arrays, launch: Launcher, reason: str, total: Callable[..., Any]) -> jax.Array:
        if self.gating or self.program != IDENTITY:
            self = dataclasses.replace(self, unfused=reason)
        sums = self.sums(arrays, lambda plain, part: total(plain.run(part, launch)))
        return unfused.finish(self, sums, arrays, self.program, self.epilogue_type(arrays))

    def run_shard(self, arrays: Arrays, split: Split, launch: Launcher) -> jax.Array:
        """Cuts the rows and the experts, and leaves the rest to `_run_columns`."""
        if split.shared:
            arrays = expert_shards.with_rows_of_peers(arrays, split)
        rank, m, own = leading_rank(arrays), self._matrix(arrays)[0], arrays.w[0].shape[-3]
        if "m" in split.axes:
            shard = split.index("m")
            self, arrays = self.with_indices(arrays, "row", jnp.expand_dims(shard, range(shard.ndim, rank + 3)) * m)
            if arrays.groups is not None:
                groups = groups_of_shard(arrays.groups, rank, own * split.shards(EXPERT), m, shard, split.shards("m"))
                arrays = arrays._replace(groups=groups)
        if EXPERT not in split.axes:
            return self._run_columns(arrays, split, launch)
        owned = expert_shards.own_rows(arrays.groups, rank, m, own, split)
        arrays = arrays._replace(groups=expert_shards.own_groups(arrays.groups, rank, own, split))
        result = self._run_columns(arrays, split, launch)
        return expert_shards.from_owners(result, owned.mT if self.transpose_out else owned, split)

    def _run_columns(self, arrays: Arrays, split: Split, launch: Launcher) -> jax.Array:
        n = self._matrix(arrays)[1]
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

    def folding(self, arrays: Arrays) -> Folding:
        return Folding(self.out_shape(arrays)[:-2], leading_shape(arrays.w, leading_rank(arrays)))

    def why_unfused(self, arrays: Arrays) -> str | None:
        """Why these leading axes keep the bias and the epilogue out of the kernel."""
        folding = self.folding(arrays)
        if leading_shape((arrays.x, arrays.w, arrays.groups), leading_rank(arrays)) != folding.lead:
            return "one product serves a whole batch"
        if any(map(folding.varies_with_shared_weights, (*arrays.bias, *self.operands_of_kind(arrays, "per_expert")))):
            return "a batch shares its weights, but not its bias"
        return None

    def run(self, arrays: Arrays, launch: Launcher) -> jax.Array:
        if 0 in (folding := self.folding(arrays)).lead:
            return jnp.zeros(self.out_shape(arrays), self.out_dtype)
        if reason := self.why_unfused(arrays):
            return self._run_unfused(arrays, launch, reason, lambda sums: sums)
        return _run_folded(self, arrays, folding, launch)


def _run_folded(product: Product, arrays: Arrays, folding: Folding, launch: Launcher) -> jax.Array:
    *_, rows, columns = product.out_shape(arrays)
    batch = _batch(product, arrays, folding)
    if product.transpose_out and batch != math.prod(folding.lead):  # The entries' rows would not be neighbours.
        upright = arrays._replace(fill=None if arrays.fill is None else arrays.fill.mT)
        return _run_folded(dataclasses.replace(product, transpose_out=False), upright, folding, launch).mT
    problem, arrays = for_backends(product, arrays, folding)
    plain, is_empty = across_blocks.without(problem), 0 in (problem.out.size, problem.groups, problem.experts)
    backend = product.backend_for(plain)
    if plain is not problem and problem.k and not is_empty:
        return folding.unfolded(across_blocks.multiply(problem, arrays, product.device, backend, launch), rows, columns)
    choice = _dispatch.choose(plain, product.device, backend, product.config)

    def on_backend() -> jax.Array:
        if is_empty or plain is not problem:
            return filled(problem, arrays)
        return _dispatch.load_backend(choice.backend).run(problem, arrays, choice.config, product.device)

    return folding.unfolded(launch(Launch(plain, choice), on_backend), rows, columns)


def for_backends(product: Product, arrays: Arrays, folding: Folding) -> tuple[Problem, Arrays]:
    batch = _batch(product, arrays, folding)
    if product.recipe:
        arrays = recipe.quantized_operands(product, arrays, product.transpose_rhs)
        product = dataclasses.replace(product, transpose_rhs=True, precision=None)
    if batch != math.prod(folding.lead):
        product, arrays = product.with_indices(arrays, "row", 0)
    arrays = _folded(product, arrays, folding, batch)
    return _problem(product, arrays, batch), arrays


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
