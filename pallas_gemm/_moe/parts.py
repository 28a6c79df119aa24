"""Routes each device's tokens by themselves, because one sort of them all would bring them together."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pallas_gemm._primitives import array_types


def map_over_parts(block: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls `block` on matrices with a row for each token. The first array says how the tokens are sharded."""
    aval = jax.typeof(arrays[0])
    lead, spec, mesh = aval.shape[:-1], array_types.spec_of(aval)[:-1], array_types.mesh_of(map(jax.typeof, arrays))
    counts = _part_counts(lead, spec, mesh)

    def reshaped(array: jax.Array, shape: Any, lead_spec: Any) -> jax.Array:
        full_spec = (*lead_spec, array_types.spec_of(jax.typeof(array))[-1])
        sharding = jax.NamedSharding(mesh, jax.P(*full_spec)) if any(full_spec) else None
        return lax.reshape(array, (*shape, array.shape[-1]), out_sharding=sharding)

    def of_part(*parts: jax.Array) -> jax.Array:
        shape = parts[0].shape[:-1]
        result = block(*(part.reshape(math.prod(shape), part.shape[-1]) for part in parts))
        return reshaped(result, shape, [None] * len(shape))

    cut_shape: list[int] = []
    cut_spec: list[Any] = []
    mapped = of_part
    for size, count, names in zip(lead, counts, spec, strict=True):
        cut_shape += [count, size // count] if count > 1 else [size]
        cut_spec += [names, None] if count > 1 else [None]
    for axis in reversed([axis for axis, count in enumerate(counts) if count > 1]):
        mapped = jax.vmap(mapped, axis, axis)
    alike = (array_types.resharded(array, mesh, (*spec, None)) for array in arrays)
    return reshaped(mapped(*(reshaped(array, cut_shape, cut_spec) for array in alike)), lead, spec)


def gathered_for[T](x: jax.Array, experts: T) -> T:
    """Gathers each expert's arrays along the explicit axes of the tokens, as fully sharded data parallelism means to.

    A derivative is traced for one part, whose types would otherwise give those axes to the columns too.
    """
    of_tokens = set(jax.tree.leaves(array_types.spec_of(jax.typeof(x))[:-1]))

    def gathered(array: Any) -> Any:
        aval = jax.typeof(array)
        own = array_types.spec_of(aval)
        if of_tokens.isdisjoint(jax.tree.leaves(own[1:])):
            return array
        kept = (tuple(name for name in jax.tree.leaves(names) if name not in of_tokens) or None for names in own[1:])
        return array_types.resharded(array, aval.sharding.mesh, (own[0], *kept))

    return jax.tree.map(gathered, experts)


def _part_counts(lead: tuple[int, ...], spec: tuple[Any, ...], mesh: Any) -> list[int]:
    """Along each axis. What automatic mesh axes shard is not yet known, so they all count as sharding tokens."""
    counts, undecided = [], math.prod(mesh.shape[name] for name in mesh.auto_axes)
    for size, names in zip(lead, spec, strict=True):
        shards = math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
        more = math.gcd(size // shards, undecided)
        counts.append(shards * more)
        undecided //= more
    return counts
