"""Tells XLA's partitioner how to cut an operation along automatic mesh axes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import custom_partitioning as partitioning
from jax.sharding import AbstractMesh, AxisType

from pallas_gemm._compat import jax_tracing
from pallas_gemm._primitives.splits import Labels, Signature, choose_split

type Run = Callable[..., list[jax.Array]]


def partitioned(run: Run, run_shard: Run, signature: Signature, inputs: Sequence[Any]) -> Run:
    """`run(*arrays)`, which becomes `run_shard(split, *shards)` once the shardings are known."""

    def partition(_: Any, arrays: Sequence[Any], results: Sequence[Any]) -> Any:
        mesh, specs = _mesh_and_specs([*arrays, *results])
        split = choose_split(signature, mesh, specs[: len(arrays)], specs[len(arrays) :])
        shardings = [jax.NamedSharding(mesh, split.spec(labels)) for labels in (*signature.inputs, *signature.results)]

        def on_shards(*shards: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # The caller's mesh is not this one.
                return run_shard(split, *shards)

        return mesh, on_shards, shardings[len(arrays) :], tuple(shardings[: len(arrays)])

    function = partitioning.custom_partitioning(run)
    function.def_partition(partition, decode_shardings=False, sharding_rule=_rule(signature, inputs))
    return function


def _rule(signature: Signature, inputs: Sequence[Any]) -> partitioning.SdyShardingRule:
    """Says along which axes shardings propagate."""
    inner_sizes, whole_axes, uncut = {}, set(), []
    names = (f"other{index}" for index in itertools.count())

    def factor(size: int, label: str | None) -> Any:
        if label and size == signature.pieces[label]:
            whole_axes.add(label)
            return label
        uncut.append(name := next(names))
        if not label:
            return name
        inner_sizes.update({label: signature.pieces[label], name: size // signature.pieces[label]})
        return partitioning.CompoundFactor(label, name)

    def mapping(array: Any, labels: Labels) -> partitioning.ArrayMapping:
        return partitioning.ArrayMapping(*map(factor, array.shape, labels))

    mappings = tuple(map(mapping, inputs, signature.inputs)), tuple(map(mapping, signature.types, signature.results))
    sizes: dict[str, Any] = {name: size for name, size in inner_sizes.items() if name not in whole_axes}
    return partitioning.SdyShardingRule(*mappings, need_replication_factors=tuple(uncut), **sizes)


def _mesh_and_specs(arrays: Sequence[Any]) -> tuple[AbstractMesh, list[Any]]:
    """The partitioner names no mesh. But each mesh can be refined to one whose axes have prime sizes.

    An array that does not fit the best of those counts as replicated, and is moved.
    """
    described = []
    for sizes in _orders_of_primes(arrays[0].sharding.num_devices):
        names = tuple(f"pallas_gemm_{index}" for index in range(len(sizes)))
        mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))
        described.append((mesh, list(map(functools.partial(jax_tracing.spec_on, mesh), arrays))))
    mesh, specs = min(described, key=lambda each: sum(spec is None for spec in each[1]))
    return mesh, [() if spec is None else spec for spec in specs]


def _orders_of_primes(product: int) -> Iterator[tuple[int, ...]]:
    if product == 1:
        yield ()
    for factor in range(2, product + 1):
        if product % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _orders_of_primes(product // factor))
