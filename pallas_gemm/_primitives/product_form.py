"""What a product is: its settings, its shapes, and the axes along which it may be cut."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_gemm._core import grouping
from pallas_gemm._core.problem import Arrays, OperandKind, Settings
from pallas_gemm._epilogue.program import IDENTITY
from pallas_gemm._formats import qarray
from pallas_gemm._formats.scale_words import SCALES_IN_A_WORD
from pallas_gemm._primitives import array_types
from pallas_gemm._primitives.contraction import Contraction
from pallas_gemm._primitives.folding import leading_shape
from pallas_gemm._primitives.operation import result_types
from pallas_gemm._primitives.splits import Labels, Signature, whole_blocks
from pallas_gemm.configs import Config


def leading_rank(arrays: Arrays) -> int:
    return arrays.x.ndim - 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProductForm(Contraction, Settings):
    """It takes `Arrays` with leading axes, and returns `[*lead, m, n]`. A dense product has one expert."""

    config: Config | None = None
    derived: bool = False  # Part of a derivative, where a backend that cannot run it gives way to another.
    traced: Any = None  # The epilogue with its custom derivatives, which `program` has lost.

    def for_running(self) -> Self:
        return dataclasses.replace(self, traced=None)

    def check(self, arrays: Arrays) -> None:
        if arrays.groups is not None and self.traced_groups:
            grouping.check_traced(arrays.groups, arrays.x.shape[-3])

    def columns(self, arrays: Any) -> int:
        """Counts the columns before gating."""
        return arrays.w[0].shape[-2 if self.transpose_rhs else -1] * len(arrays.w)

    def _matrix(self, arrays: Arrays) -> tuple[int, int]:
        return arrays.x.shape[-3], self.columns(arrays) // (2 if self.gating else 1)

    def _swapped[T](self, rows: T, columns: T) -> tuple[T, T]:
        return (columns, rows) if self.transpose_out else (rows, columns)

    def out_shape(self, arrays: Arrays) -> tuple[int, ...]:
        return (*leading_shape(arrays, leading_rank(arrays)), *self._swapped(*self._matrix(arrays)))

    def epilogue_type(self, arrays: Arrays) -> Any:
        """The type of the result before `transpose_out`."""
        leaves, tree = jax.tree.flatten(arrays)
        [out] = result_types(*map(jax.typeof, leaves), operation=self, tree=tree)
        shape, spec = ((*each[:-2], *self._swapped(*each[-2:])) for each in (out.shape, array_types.spec_of(out)))
        return array_types.array_type(shape, out.dtype, out.sharding.mesh, spec, array_types.varying_axes([out]))

    def signature(self, arrays: Arrays) -> Signature:
        lead = {f"lead{axis}": size for axis, size in enumerate(self.out_shape(arrays)[:-2])}
        (m, n), k = self._matrix(arrays), arrays.x.shape[-1]
        pieces = {**lead, "m": m, "n": 1 if self._has_halves(arrays.w) else n, "k": k}
        for format in filter(None, map(qarray.format_of, (arrays.x, arrays.w[0]))):
            pieces["k"] = math.gcd(pieces["k"], whole_blocks(k, format.k_unit))
        if w_format := qarray.format_of(arrays.w[0]):
            if any(map(qarray.prepared_scales, arrays.w)):
                pieces["k"] = math.gcd(pieces["k"], whole_blocks(k, SCALES_IN_A_WORD * w_format.k_unit))
            pieces["n"] = math.gcd(pieces["n"], whole_blocks(arrays.w[0].shape[-2], w_format.block_rows))

        def labelled(tree: Any, *own: str | None) -> list[tuple[Any, Labels]]:
            return [(leaf.shape, (*lead, *own)) for leaf in jax.tree.leaves(tree)]

        w_labels = ("n", "k") if self.transpose_rhs else ("k", "n")
        matrices = labelled(arrays.x, "m", None, "k") + labelled(arrays.w, None, *w_labels)
        sides = [
            *labelled(arrays.bias, None, None, None if self._has_halves(arrays.bias) else "n"),
            *labelled(arrays.operands, None, "m", "n"),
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

    def sums(self, arrays: Arrays, multiply: Callable[[Self, Arrays], jax.Array]) -> list[jax.Array]:
        """The float32 product with each `w`, with no bias or epilogue. Rows without an expert are 0."""
        width = self.columns(arrays) // len(arrays.w)
        fill = None if arrays.groups is None else zero_fill(leading_rank(arrays))
        plain = dataclasses.replace(self, gating=None, program=IDENTITY, operand_kinds=(), traced=None)
        parts = []
        for position, w in enumerate(arrays.w):
            splits = self._splits_of_part(position, width)
            part = dataclasses.replace(plain, out_dtype=np.dtype(np.float32), plane_splits=splits, transpose_out=False)
            parts.append(multiply(part, Arrays(arrays.x, (w,), (), (), arrays.groups, fill)))
        return parts

    def with_indices(self, arrays: Arrays, kind: OperandKind, first: Any) -> tuple[Self, Arrays]:
        """With an array in the place of `pg.ROW` or `pg.COLUMN`, for when a kernel's own count would be off."""
        if kind not in self.operand_kinds:
            return self, arrays
        counted = first + lax.expand_dims(indices(kind, *self._matrix(arrays)), range(leading_rank(arrays) + 1))
        pairs = zip(self.operand_kinds, arrays.operands, strict=True)
        kinds, operands = zip(*(("array", counted) if pair[0] == kind else pair for pair in pairs), strict=True)
        return dataclasses.replace(self, operand_kinds=kinds), arrays._replace(operands=operands)


def indices(kind: OperandKind, m: int, n: int) -> jax.Array:
    """What `pg.ROW` or `pg.COLUMN` stands for."""
    return jnp.arange(m, dtype=jnp.int32)[:, None] if kind == "row" else jnp.arange(n, dtype=jnp.int32)[None]


def zero_fill(rank: int) -> np.ndarray:
    return np.zeros((1,) * (rank + 3), np.float32)
