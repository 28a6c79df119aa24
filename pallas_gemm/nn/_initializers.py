"""Applies an initializer of one matrix, which may be partitioned, to a stack of them and to what goes with it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx import VariableMetadata
from jax.nn.initializers import Initializer

type Drawn = jax.Array | VariableMetadata[Any]
type _Names = tuple[Any, Any, Any]  # Of the mesh axes that shard a stack, its inputs and its outputs.


def stacked(init: Initializer, key: jax.Array, shape: tuple[int, int, int], dtype: Any) -> Drawn:
    """Draws each matrix by itself, so that their number does not count towards the fan-in."""
    annotations = []

    def draw(key: jax.Array) -> jax.Array:
        drawn = init(key, shape[1:], dtype)
        annotations.append(_annotated(None, drawn, slice(None)))
        return _bare(drawn)

    return _annotated(jax.vmap(draw)(jax.random.split(key, shape[0])), annotations[0], slice(None))


def single(init: Initializer, key: jax.Array, shape: tuple[int, int], dtype: Any) -> Drawn:
    """A matrix that is partitioned like each one of a stack."""
    drawn = init(key, shape, dtype)
    return _annotated(_bare(drawn), drawn, slice(1, None))


def biases_of(stack: Drawn, dtype: Any) -> Drawn:
    return _annotated(jnp.zeros(_bare(stack).shape[::2], dtype), stack, slice(None, None, 2))


def unpartitioned(init: Initializer) -> Callable[..., jax.Array]:
    return lambda *args: _bare(init(*args))


def _bare(drawn: Drawn) -> jax.Array:
    return drawn.raw_value if isinstance(drawn, VariableMetadata) else drawn


def _annotated(value: Any, like: Drawn | None, axes: slice) -> Any:
    """`value` with any metadata of `like`. It has these of the three axes of a stack."""
    if not isinstance(like, VariableMetadata):
        return value
    metadata = dict(like.metadata)
    if names := metadata.get("out_sharding"):
        if isinstance(names, jax.NamedSharding):
            metadata["mesh"], names = names.mesh, names.spec
        metadata["out_sharding"] = _of_three_axes(tuple(names))[axes]
    return dataclasses.replace(like, raw_value=value, metadata=metadata)


def _of_three_axes(names: tuple[Any, ...]) -> _Names:
    match names:
        case (stack,):
            return stack, None, None
        case (inputs, outputs):
            return None, inputs, outputs
        case (stack, inputs, outputs):
            return stack, inputs, outputs
    raise ValueError(f"initializer: got the partitioning {names}, expected (stack,), (in, out) or (stack, in, out)")
