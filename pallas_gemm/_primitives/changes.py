"""Derivatives by only those leaves of a pytree that change, so that no product is spent on zeros."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from pallas_gemm._formats.qarray import QArray

structure: Callable[[Any], Any] = jax.tree.structure  # The type checker cannot see into its result.


def is_change(tangent: Any) -> bool:
    """A `QArray` is a constant, whatever the tangents of its scales."""
    return not isinstance(tangent, ad.Zero | SymbolicZero | QArray | None) and tangent.dtype != jax.dtypes.float0


def with_leaves(tree: Any, leaves: Sequence[Any], replaced: dict[int, Any]) -> Any:
    return jax.tree.unflatten(tree, [replaced.get(index, leaf) for index, leaf in enumerate(leaves)])


def _of_changing(function: Callable[..., jax.Array], primals: Any, changes: Any) -> tuple[Any, Any, Any]:
    """The function of the leaves that change, their values, and their entries in `changes`, all by position."""
    leaves, tree = jax.tree.leaves(primals), structure(primals)
    changing = {index: each for index, each in enumerate(tree.flatten_up_to(changes)) if is_change(each)}
    return lambda some: function(*with_leaves(tree, leaves, some)), {at: leaves[at] for at in changing}, changing


def jvp_where(function: Callable[..., jax.Array], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array | None]:
    of_some, values, changes = _of_changing(function, primals, tangents)
    return jax.jvp(of_some, [values], [changes]) if changes else (function(*primals), None)


def vjp_where(function: Callable[..., jax.Array], primals: Any, wanted: Any, cotangent: jax.Array) -> tuple[Any, Any]:
    """The result and the cotangents, which are None wherever `wanted` is."""
    result, pull_back = jax.vjp(*_of_changing(function, primals, wanted)[:2])
    tree = structure(primals)
    return result, with_leaves(tree, [None] * tree.num_leaves, *pull_back(cotangent))
