"""How an operation may be cut across devices, and how it is cut for given shardings."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

type Shape = tuple[int, ...]
type Labels = tuple[str | None, ...]  # One for each axis of an array. None marks an axis that is never cut.


def whole_blocks(size: int, block: int) -> int:
    """The pieces of an axis whose blocks must not be cut."""
    return 1 if size % block else size // block


@dataclasses.dataclass(frozen=True)
class Signature:
    """Like the subscripts of an einsum: axes with one label are cut alike, and a label that no result has is summed."""

    inputs: list[Labels]
    results: list[Labels]
    types: list[jax.ShapeDtypeStruct]  # Of the results.
    pieces: dict[str, int]  # A label's shards must each hold the same number of these.
    matrices: int  # The first so many inputs are the ones that cost most to move.
    unreduced: frozenset[str] = frozenset()  # Explicit mesh axes along which shards of a sum stay apart.

    @classmethod
    def of(
        cls,
        inputs: Sequence[tuple[Shape, Labels]],
        results: Sequence[tuple[Shape, np.dtype, Labels]],
        pieces: dict[str, int],
        matrices: int,
    ) -> "Signature":
        """Labels may stop short. It drops those of axes that broadcast or cannot be cut."""

        def kept(shape: Shape, labels: Labels) -> Labels:
            axes = zip(shape, (*labels, *[None] * len(shape)), strict=False)
            return tuple(label if label and size > 1 and pieces[label] > 1 else None for size, label in axes)

        types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in results]
        return cls([kept(*a) for a in inputs], [kept(a[0], a[2]) for a in results], types, pieces, matrices)

    def sums(self, label: str) -> bool:
        return not any(label in labels for labels in self.results)


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that each label is cut along."""

    mesh: AbstractMesh
    axes: dict[str, tuple[Any, ...]]
    unreduced: frozenset[str]

    def spec(self, labels: Labels) -> jax.P:
        return jax.P(*(self.axes.get(label or "") for label in labels))

    def result_specs(self, signature: Signature) -> list[jax.P]:
        return [self.spec(labels).update(unreduced=self.unreduced) for labels in signature.results]

    def shards(self, label: str | None) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes.get(label or "", ()))

    def index(self, label: str) -> Any:
        """Which shard this device has."""
        return lax.axis_index(self.axes[label]) if label in self.axes else 0

    def total(self, partial: jax.Array, labels: Sequence[str]) -> jax.Array:
        """Adds up the shards of `labels`."""
        names = tuple(name for label in labels for name in self.axes.get(label, ()) if name not in self.unreduced)
        return lax.psum(partial, names) if names else partial


def choose_split(
    signature: Signature, mesh: AbstractMesh, specs: Sequence[Any], out_specs: Sequence[Any] = ()
) -> Split:
    """Leaves the matrices where they are as far as that can be done.

    Where two labels want one mesh axis, the result's own comes first, and a summed one last. So weights that are
    sharded along K on the axis of the rows are gathered, as fully sharded data parallelism means them to be.
    """

    def wishes(all_labels: Sequence[Labels], all_specs: Sequence[Any]) -> list[tuple[str, tuple[Any, ...]]]:
        return [
            (label, names if isinstance(names, tuple) else (names,))
            for labels, spec in zip(all_labels, all_specs, strict=False)
            for label, names in zip(labels, spec, strict=False)
            if label and names
        ]

    count, of_out = signature.matrices, wishes(signature.results, out_specs)
    of_matrices = wishes(signature.inputs[:count], specs[:count])
    of_matrices.sort(key=lambda wish: (wish not in of_out, signature.sums(wish[0])))
    axes: dict[str, tuple[Any, ...]] = {}
    for label, names in (*of_matrices, *wishes(signature.inputs[count:], specs[count:]), *of_out):
        names = tuple(name for name in names if not any(name in taken for taken in axes.values()))
        while signature.pieces[label] % math.prod(mesh.shape[name] for name in names):
            names = names[:-1]
        if names and label not in axes:
            axes[label] = names
    summed = {name for label, names in axes.items() if signature.sums(label) for name in names}
    return Split(mesh, axes, signature.unreduced & summed)
