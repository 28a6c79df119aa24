"""The operation that sums outer products over each expert's rows."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._compat.remat import Dot
from pallas_gemm._core import Groups, WeightGradient, grouping
from pallas_gemm._dispatch import gradient as gradient_dispatch
from pallas_gemm._primitives import array_types, expert_shards
from pallas_gemm._primitives.folding import Folding, groups_of_shard, leading_shape
from pallas_gemm._primitives.operation import Contraction, Launch, Launcher
from pallas_gemm._primitives.splits import EXPERT, Signature, Split


class Factors(NamedTuple):
    left: Any  # [*lead, m, p]
    right: Any  # [*lead, m, q], of the same dtype.
    groups: Groups | None  # None puts all rows in one group.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OuterSum(Contraction):
    """It returns `[*lead, experts, p, q]`, with size 1 on the leading axes that it sums too."""

    experts: int
    kept: tuple[bool, ...]  # For each leading axis, whether its entries have results of their own.
    unreduced: frozenset[str] = frozenset()  # The explicit axes on which the weights are tagged `reduced`.
    expert_axes: tuple[Any, ...] = ()  # The explicit axes along which the experts are sharded.

    @classmethod
    def of_weights(cls, w: Any, **settings: Any) -> Self:
        """The operation whose result is the cotangent of weights of the type `w`."""
        kept, unreduced = tuple(size != 1 for size in w.shape[:-3]), w.sharding.spec.unreduced
        expert_axes = tuple(jax.tree.leaves(array_types.spec_of(w)[-3]))
        return cls(**settings, experts=w.shape[-3], kept=kept, unreduced=unreduced, expert_axes=expert_axes)

    def batched(self) -> Self:
        return dataclasses.replace(self, kept=(True, *self.kept))

    def check(self, arrays: Factors) -> None:
        if arrays.groups is not None and self.traced_groups:
            grouping.check_traced(arrays.groups, arrays.left.shape[-2])

    def as_dot(self, arrays: Factors) -> Dot:
        return Dot.of(arrays.left, arrays.right, len(self.kept), (-2, -2), self.precision, self.out_dtype)

    def _lead(self, arrays: Factors) -> tuple[int, ...]:
        return leading_shape(arrays, len(self.kept))

    def out_shape(self, arrays: Factors) -> tuple[int, ...]:
        lead = (size if kept else 1 for size, kept in zip(self._lead(arrays), self.kept, strict=True))
        return (*lead, self.experts, arrays.left.shape[-1], arrays.right.shape[-1])

    def signature(self, arrays: Factors) -> Signature:
        left, right, groups = arrays
        lead = {f"lead{axis}": size for axis, size in enumerate(self._lead(arrays))}
        inputs = [
            (left.shape, (*lead, "m", "p")),
            (right.shape, (*lead, "m", "q")),
            *((leaf.shape, (*lead,)) for leaf in jax.tree.leaves(groups)),
        ]
        pieces = {**lead, EXPERT: self.experts, "m": left.shape[-2], "p": left.shape[-1], "q": right.shape[-1]}
        out = self.out_shape(arrays), self.out_dtype, (*lead, EXPERT, "p", "q")
        signature = Signature.of(inputs, [out], pieces, matrices=2)
        return dataclasses.replace(signature, unreduced=self.unreduced, expert_axes=self.expert_axes)

    def run_shard(self, arrays: Factors, split: Split, launch: Launcher) -> jax.Array:
        summed = ["m", *(f"lead{axis}" for axis, kept in enumerate(self.kept) if not kept)]
        if split.shared:
            arrays = expert_shards.with_rows_of_peers(arrays, split)
            self = dataclasses.replace(self, kept=(False, *self.kept))
        if "m" in split.axes and arrays.groups is not None:
            place = arrays.left.shape[-2], split.index("m"), split.shards("m")
            arrays = arrays._replace(groups=groups_of_shard(arrays.groups, len(self.kept), self.experts, *place))
        if EXPERT in split.axes and arrays.groups is not None:
            self = dataclasses.replace(self, experts=self.experts // split.shards(EXPERT))
            groups = expert_shards.own_groups(arrays.groups, len(self.kept), self.experts, split)
            arrays = arrays._replace(groups=groups)
        if all(name in split.shared for label in summed for name in split.axes.get(label, ())):
            result = self.run(arrays, launch)
        else:
            partial = dataclasses.replace(self, out_dtype=np.dtype(np.float32)).run(arrays, launch)
            result = split.total(partial, summed).astype(self.out_dtype)
        return result[0] if split.shared else result

    def problem(self, left: Any, right: Any, groups: Groups, experts: int, is_dense: bool) -> WeightGradient:
        return WeightGradient(
            m=left.shape[0],
            p=left.shape[1],
            q=right.shape[1],
            experts=experts,
            groups=grouping.group_count(groups),
            dtype=left.dtype,
            out_dtype=self.out_dtype,
            precision=self.precision,
            is_dense=is_dense,
            recipe=self.recipe,
        )

    def run(self, arrays: Factors, launch: Launcher) -> jax.Array:
        shape, m = self.out_shape(arrays), arrays.left.shape[-2]
        folding = Folding(self._lead(arrays), shape[:-3])
        if 0 in (*shape, *folding.lead, m):
            return jnp.zeros(shape, self.out_dtype)
        left, right, is_dense = folding.rows(arrays.left), folding.rows(arrays.right), arrays.groups is None
        if arrays.groups is None:
            groups = Groups(jnp.full(folding.own, folding.shared * m, jnp.int32), None, None, None)
        else:
            groups = folding.groups(arrays.groups, m, self.experts)
        problem = self.problem(left, right, groups, folding.own * self.experts, is_dense)
        if problem.groups == 0:
            return jnp.zeros(shape, self.out_dtype)
        choice, plan = gradient_dispatch.choose(problem, self.device, self.backend, self.gradient_config)
        return launch(Launch(plan.shown, choice), lambda: plan.run(left, right, groups)).reshape(shape)
