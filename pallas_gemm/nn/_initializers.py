"""Applies an initializer of one matrix, which may be partitioned, to a stack of them and to what goes with it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx import VariableMetadata
from jax.nn.initializers import Initializer

type _Names = tuple[Any, Any, Any]  # Of the mesh axes that shard a stack, its inputs and its outputs.


def stacked(init: Initializer, key: jax.Array, shape: tuple[int, int, int], dtype: Any) -> Any:
    """Draws each matrix by itself, so that their number does not count towards the fan-in."""
    keys = jax.random.split(key, shape[0])
    values = jax.vmap(lambda key: _bare(init(key, shape[1:], dtype)))(keys)
    return _annotated(values, init, shape[1:], lambda names: names)


def single(init: Initializer, key: jax.Array, shape: tuple[int, int], dtype: Any) -> Any:
    """A matrix that is partitioned like each one of a stack."""
    return _annotated(_bare(init(key, shape, dtype)), init, shape, lambda names: names[1:])


def stacked_zeros(init: Initializer, shape: tuple[int, int, int], dtype: Any) -> Any:
    """The biases of a stack of that shape."""
    return _annotated(jnp.zeros(shape[::2], dtype), init, shape[1:], lambda names: names[::2])


def unpartitioned(init: Initializer) -> Callable[..., jax.Array]:
    return lambda *args: _bare(init(*args))


def _bare(drawn: Any) -> jax.Array:
    return drawn.raw_value if isinstance(drawn, VariableMetadata) else drawn


def _annotated(value: jax.Array, init: Initializer, shape: tuple[int, ...], pick: Callable[[_Names], Any]) -> Any:
    drawn: list[Any] = []
    jax.eval_shape(lambda: drawn.append(init(jax.random.key(0), shape, value.dtype)))
    if not isinstance(drawn[0], VariableMetadata):
        return value
    metadata = dict(drawn[0].metadata)
    if names := metadata.get("out_sharding"):
        if isinstance(names, jax.NamedSharding):
            metadata["mesh"], names = names.mesh, names.spec
        metadata["out_sharding"] = pick(_of_three_axes(tuple(names)))
    return dataclasses.replace(drawn[0], raw_value=value, metadata=metadata)


def _of_three_axes(names: tuple[Any, ...]) -> _Names:
    match names:
        case (stack,):
            return stack, None, None
        case (inputs, outputs):
            return None, inputs, outputs
        case (stack, inputs, outputs):
            return stack, inputs, outputs
    raise ValueError(f"initializer: got the partitioning {names}, expected (stack,), (in, out) or (stack, in, out)")
