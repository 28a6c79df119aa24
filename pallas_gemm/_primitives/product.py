"""The primitive behind every product."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._core import grouping
from pallas_gemm._core.problem import Arrays, OperandKind
from pallas_gemm._epilogue import Gating
from pallas_gemm._epilogue.program import IDENTITY, Program
from pallas_gemm._formats import qarray
from pallas_gemm._formats.scale_words import SCALES_IN_A_WORD
from pallas_gemm._primitives import array_types, folded_product, unfused
from pallas_gemm._primitives.folding import Folding, groups_of_shard, leading_shape
from pallas_gemm._primitives.operation import Launcher, Operation, define
from pallas_gemm._primitives.splits import Labels, Signature, Split
from pallas_gemm.configs import Config

FLOAT32 = np.dtype(np.float32)


def leading_rank(arrays: Arrays) -> int:
    return arrays.x.ndim - 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product(Operation):
    """It takes `Arrays` with leading axes, and returns `[*lead, m, n]`. A dense product has one expert."""

    primitive = define("pallas_gemm_product")

    transpose_rhs: bool
    transpose_out: bool = False
    plane_splits: tuple[int, ...] = ()
    config: Config | None = None
    derived: bool = False  # Part of a derivative, where a backend that cannot run it gives way to another.
    gating: Gating | None = None
    program: Program = IDENTITY
    operand_kinds: tuple[OperandKind, ...] = ()
    unfused: str | None = None
    traced: Any = None  # The epilogue with its custom derivatives, which `program` has lost.

    def for_running(self) -> Self:
        return dataclasses.replace(self, traced=None)

    def check(self, arrays: Arrays) -> None:
        if arrays.groups is not None and self.traced_groups:
            grouping.check_traced(arrays.groups, arrays.x.shape[-3])

    def columns(self, arrays: Any) -> int:
        """Before gating."""
        return arrays.w[0].shape[-2 if self.transpose_rhs else -1] * len(arrays.w)

    def _matrix(self, arrays: Arrays) -> tuple[int, int]:
        return arrays.x.shape[-3], self.columns(arrays) // (2 if self.gating else 1)

    def _swapped[T](self, rows: T, columns: T) -> tuple[T, T]:
        return (columns, rows) if self.transpose_out else (rows, columns)

    def out_shape(self, arrays: Arrays) -> tuple[int, ...]:
        return (*leading_shape(arrays, leading_rank(arrays)), *self._swapped(*self._matrix(arrays)))

    def epilogue_type(self, arrays: Arrays) -> Any:
        """The type of the result before `transpose_out`."""
        out = self.out_type(arrays)
        shape, spec = ((*each[:-2], *self._swapped(*each[-2:])) for each in (out.shape, array_types.spec_of(out)))
        return array_types.array_type(shape, out.dtype, out.sharding.mesh, spec, array_types.varying_axes([out]))

    def signature(self, arrays: Arrays) -> Signature:
        lead = {f"lead{axis}": size for axis, size in enumerate(self.out_shape(arrays)[:-2])}
        (m, n), k = self._matrix(arrays), arrays.x.shape[-1]
        pieces = {**lead, "m": m, "n": 1 if self._has_halves(arrays.w) else n, "k": k}
        for format in filter(None, map(qarray.format_of, (arrays.x, arrays.w[0]))):
            pieces["k"] = math.gcd(pieces["k"], _whole_blocks(k, format.k_unit))
        if w_format := qarray.format_of(arrays.w[0]):
            if any(map(qarray.prepared_scales, arrays.w)):
                pieces["k"] = math.gcd(pieces["k"], _whole_blocks(k, SCALES_IN_A_WORD * w_format.k_unit))
            pieces["n"] = math.gcd(pieces["n"], _whole_blocks(arrays.w[0].shape[-2], w_format.block_rows))

        def labelled(tree: Any, *own: str | None) -> list[tuple[Any, Labels]]:
            return [(leaf.shape, (*lead, *own, *[None] * leaf.ndim)[: leaf.ndim]) for leaf in jax.tree.leaves(tree)]

        w_labels = ("n", "k") if self.transpose_rhs else ("k", "n")
        matrices = labelled(arrays.x, "m", None, "k") + labelled(arrays.w, None, *w_labels)
        sides = [
            *labelled(arrays.bias, None, None, None if self._has_halves(arrays.bias) else "n"),
            *labelled(arrays.operands, None, "m", "n"),
            *labelled(arrays.groups),
            *labelled(arrays.fill, None, *self._swapped("m", "n")),
        ]
        out = self.out_shape(arrays), (*lead, *self._swapped("m", "n"))
        return Signature.of(matrices + sides, out, pieces, len(matrices))

    def operands_of_kind(self, arrays: Arrays, kind: OperandKind) -> list[Any]:
        return [operand for operand, its in zip(arrays.operands, self.operand_kinds, strict=True) if its == kind]

    def _has_halves(self, parts: Sequence[Any]) -> bool:
        return self.gating == "halves" and len(parts) == 1

    def _splits_of_part(self, part: int, width: int) -> tuple[int, ...]:
        """The plane splits as one of several runs of `width` columns sees them."""
        return tuple(min(max(split - part * width, 0), width) for split in self.plane_splits)

    def sums(self, arrays: Arrays, multiply: Callable[["Product", Arrays], jax.Array]) -> list[jax.Array]:
        """The float32 product with each `w`, with no bias or epilogue. Rows without an expert are 0."""
        width = self.columns(arrays) // len(arrays.w)
        fill = None if arrays.groups is None else zero_fill(leading_rank(arrays))
        parts = []
        for position, w in enumerate(arrays.w):
            splits = self._splits_of_part(position, width)
            plain = dataclasses.replace(self.plain(), out_dtype=FLOAT32, plane_splits=splits, transpose_out=False)
            parts.append(multiply(plain, Arrays(arrays.x, (w,), (), (), arrays.groups, fill)))
        return parts

    def plain(self) -> "Product":
        return dataclasses.replace(self, gating=None, program=IDENTITY, operand_kinds=(), traced=None)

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

    def with_indices(self, arrays: Arrays, kind: OperandKind, first: Any) -> tuple[Self, Arrays]:
        """With an array in the place of `pg.ROW` or `pg.COLUMN`, for when a kernel's own count would be off."""
        if kind not in self.operand_kinds:
            return self, arrays
        indices = first + lax.expand_dims(unfused.indices(kind, *self._matrix(arrays)), range(leading_rank(arrays) + 1))
        pairs = zip(self.operand_kinds, arrays.operands, strict=True)
        kinds, operands = zip(*(("array", indices) if pair[0] == kind else pair for pair in pairs), strict=True)
        return dataclasses.replace(self, operand_kinds=kinds), arrays._replace(operands=operands)

    def run(self, arrays: Arrays, launch: Launcher) -> jax.Array:
        rank, shape = leading_rank(arrays), self.out_shape(arrays)
        folding = Folding.of(shape[:-2], leading_shape(arrays.w, rank))
        per_expert = self.operands_of_kind(arrays, "per_expert")
        if 0 in folding.lead:
            return jnp.zeros(shape, self.out_dtype)
        if leading_shape((arrays.x, arrays.w, arrays.groups), rank) != folding.lead:
            return self._run_unfused(arrays, launch, "one product serves a whole batch", lambda sums: sums)
        if any(map(folding.varies_with_shared_weights, (*arrays.bias, *per_expert))):
            return self._run_unfused(arrays, launch, "a batch shares its weights, but not its bias", lambda sums: sums)
        return folded_product.run(self, arrays, folding, launch)


def _whole_blocks(size: int, block: int) -> int:
    return 1 if size % block else size // block


def zero_fill(rank: int) -> np.ndarray:
    return np.zeros((1,) * (rank + 3), np.float32)
