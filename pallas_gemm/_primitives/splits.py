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

EXPERT = "expert"  # The label of an axis that stays where it is, whatever else must move.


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
    expert_axes: tuple[Any, ...] = ()  # Explicit mesh axes along which a result's experts are wanted.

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

    def meet(self, first: str, second: str) -> bool:
        """Whether some array has both labels."""
        return any(first in labels and second in labels for labels in (*self.inputs, *self.results))


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that each label is cut along."""

    mesh: AbstractMesh
    axes: dict[str, tuple[Any, ...]]
    unreduced: frozenset[str]
    inputs: list[Labels]

    @property
    def shared(self) -> tuple[Any, ...]:
        """The mesh axes that cut both the experts and another label. Along these the rows travel to the experts."""
        others = {name for label, names in self.axes.items() if label != EXPERT for name in names}
        return tuple(name for name in self.axes.get(EXPERT, ()) if name in others)

    def travels(self, labels: Labels) -> bool:
        return EXPERT not in labels and any(name in self.shared for name in jax.tree.leaves(tuple(self.spec(labels))))

    def spec(self, labels: Labels) -> jax.P:
        return jax.P(*(self.axes.get(label or "") for label in labels))

    def result_specs(self, signature: Signature) -> list[jax.P]:
        return [self.spec(labels).update(unreduced=self.unreduced) for labels in signature.results]

    def shards(self, label: str | None) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes.get(label or "", ()))

    def index(self, label: str) -> Any:
        """Which shard this device has. If the shards of `label` travel, a vector with an entry for each that came."""
        index: Any = lax.axis_index(self.axes[label]) if label in self.axes else 0
        if not self.travels((label,)):
            return index
        peers = np.indices([self.mesh.shape[name] for name in self.shared], np.int32).reshape(len(self.shared), -1)
        stride = 1
        for name in reversed(self.axes[label]):
            if name in self.shared:
                index += (peers[self.shared.index(name)] - lax.axis_index(name)) * stride
            stride *= self.mesh.shape[name]
        return index

    def total(self, partial: jax.Array, labels: Sequence[str]) -> jax.Array:
        """Adds up the shards of `labels`, but for those that have travelled."""
        apart = {*self.unreduced, *self.shared}
        names = tuple(name for label in labels for name in self.axes.get(label, ()) if name not in apart)
        return lax.psum(partial, names) if names else partial


def choose_split(
    signature: Signature, mesh: AbstractMesh, specs: Sequence[Any], out_specs: Sequence[Any] = ()
) -> Split:
    """Leaves the matrices where they are as far as that can be done.

    Where two labels want one mesh axis, the result's own comes first, and a summed one last. So weights that are
    sharded along K on the axis of the rows are gathered, as fully sharded data parallelism means them to be.
    Experts come before all of these. Rows may stay on the experts' mesh axes, since no array has both.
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
    given = EXPERT, tuple(name for name in signature.expert_axes if name in mesh.axis_names)
    of_experts = [wish for wish in (*of_matrices, *of_out, given) if wish[0] == EXPERT and wish[1]]
    of_inputs = [wish for wish in (*of_matrices, *wishes(signature.inputs[count:], specs[count:])) if wish[0] != EXPERT]
    axes: dict[str, tuple[Any, ...]] = {}
    for label, names in (*of_experts, *of_inputs, *of_out):
        may_share = (label, names) in of_inputs and not signature.meet(label, EXPERT)
        taken = {name for other, its in axes.items() if not (may_share and other == EXPERT) for name in its}
        names = tuple(name for name in names if name not in taken)
        while signature.pieces[label] % math.prod(mesh.shape[name] for name in names):
            names = names[:-1]
        if names and label not in axes:
            axes[label] = names
    summed = {name for label, names in axes.items() if signature.sums(label) for name in names}
    return Split(mesh, axes, signature.unreduced & summed, signature.inputs)
