"""How an operation may be cut across devices, and how it is cut for given shardings."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh

type Labels = tuple[str | None, ...]  # One for each axis of an array. None marks an axis that is never cut.


@dataclasses.dataclass(frozen=True)
class Signature:
    """Like the subscripts of an einsum: axes with one label are cut alike, and a label that `out` lacks is summed."""

    inputs: list[Labels]
    out: Labels
    pieces: dict[str, int]  # A label's shards must each hold the same number of these.
    matrices: int  # The first so many inputs are the ones that cost most to move.

    @classmethod
    def of(
        cls, inputs: Sequence[tuple[Any, Labels]], out: tuple[Any, Labels], pieces: dict[str, int], matrices: int
    ) -> "Signature":
        """From pairs of a shape and its labels. It drops the labels of axes that broadcast or cannot be cut."""

        def kept(shape: Any, labels: Labels) -> Labels:
            axes = zip(shape, labels, strict=True)
            return tuple(label if label and size > 1 and pieces[label] > 1 else None for size, label in axes)

        return cls([kept(*each) for each in inputs], kept(*out), pieces, matrices)


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that each label is cut along."""

    mesh: AbstractMesh
    axes: dict[str, tuple[Any, ...]]

    def spec(self, labels: Labels) -> jax.P:
        return jax.P(*(self.axes.get(label or "") for label in labels))

    def shards(self, label: str | None) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes.get(label or "", ()))

    def index(self, label: str) -> Any:
        """Which shard this device has."""
        return lax.axis_index(self.axes[label]) if label in self.axes else 0

    def total(self, partial: jax.Array, labels: Sequence[str]) -> jax.Array:
        """Adds up the shards of `labels`."""
        names = tuple(name for label in labels for name in self.axes.get(label, ()))
        return lax.psum(partial, names) if names else partial


def choose_split(signature: Signature, mesh: AbstractMesh, specs: Sequence[Any], out_spec: Any = ()) -> Split:
    """Leaves the matrices where they are as far as that can be done.

    Where two labels want one mesh axis, the result's own comes first, and a summed one last. So weights that are
    sharded along K on the axis of the rows are gathered, as fully sharded data parallelism means them to be.
    """

    def wishes(all_labels: Sequence[Labels], all_specs: Sequence[Any]) -> list[tuple[str, tuple[Any, ...]]]:
        return [
            (label, names if isinstance(names, tuple) else (names,))
            for labels, spec in zip(all_labels, all_specs, strict=True)
            for label, names in zip(labels, spec, strict=False)
            if label and names
        ]

    count, of_out = signature.matrices, wishes([signature.out], [out_spec])
    of_matrices = wishes(signature.inputs[:count], specs[:count])
    of_matrices.sort(key=lambda wish: (wish not in of_out, wish[0] not in signature.out))
    axes: dict[str, tuple[Any, ...]] = {}
    for label, names in (*of_matrices, *wishes(signature.inputs[count:], specs[count:]), *of_out):
        names = tuple(name for name in names if not any(name in taken for taken in axes.values()))
        while signature.pieces[label] % math.prod(mesh.shape[name] for name in names):
            names = names[:-1]
        if names and label not in axes:
            axes[label] = names
    return Split(mesh, axes)
