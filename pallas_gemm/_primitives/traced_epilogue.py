"""An epilogue as it was traced. Unlike its `Program`, it keeps `stop_gradient` and custom derivatives."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from pallas_gemm._compat.jax_tracing import separate_consts
from pallas_gemm._primitives import array_types


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TracedEpilogue:
    closed: Any  # A jaxpr of the scalars that the function closes over, then of its own arguments.
    scalars: int

    @classmethod
    def of(cls, traced: Any) -> "TracedEpilogue":
        # The scalars may be tracers, which must reach the primitive as operands, not inside a parameter.
        return cls(separate_consts(traced)[0], len(traced.consts))

    def __call__(self, scalars: Sequence[jax.Array], *values: jax.Array) -> jax.Array:
        """The values have the traced shape, after any leading axes that `vmap` has added since."""
        types, first = self.closed.in_avals, jax.typeof(values[0])
        added = first.ndim - types[-1].ndim

        def as_traced(value: jax.Array, aval: Any) -> jax.Array:
            shape = (*first.shape[:added], *aval.shape)
            spec = (*array_types.spec_of(first)[:added], *array_types.spec_of(aval))
            like = array_types.array_type(shape, aval.dtype, first.sharding.mesh, spec, aval.manual_axis_type.varying)
            return array_types.spread(value, like)

        def function(*args: jax.Array) -> jax.Array:
            [result] = core.jaxpr_as_fun(self.closed)(*args)
            return array_types.spread(result, jax.typeof(args[-1]))

        for _ in range(added):
            function = jax.vmap(function)
        scalars = [scalar.reshape(scalar.shape[:added]) for scalar in scalars]
        return function(*map(as_traced, (*scalars, *values), types))
