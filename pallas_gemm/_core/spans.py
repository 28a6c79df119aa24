"""Turns groups into spans, which are runs of rows that share an expert. The Mosaic and Triton kernels both use it."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core.grouping import SKIPPED, Groups, resolve, size_cap
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.types import Ref, Scalar

type Edge = tuple[Scalar, Scalar]  # What the spans so far end with: the sum of the groups' sizes, and a row.


class Window(Protocol):
    """Integers with one value for each of `width` spans, which a kernel looks at together."""

    @property
    def width(self) -> int: ...
    def index(self) -> jax.Array: ...
    def load(self, ref: Ref, indices: jax.Array) -> jax.Array: ...
    def running_sum(self, values: jax.Array) -> jax.Array: ...
    def running_max(self, values: jax.Array) -> jax.Array: ...
    def pick(self, values: jax.Array, lane: Scalar) -> jax.Array: ...
    def previous(self, values: jax.Array, first: Scalar) -> jax.Array:
        """Moves the values up one place, after `first`. They never fall, and none is below `first`."""


def in_window(
    problem: Problem, groups: Groups, lanes: Window, number: Scalar, edge: Edge, fills: bool
) -> tuple[jax.Array, jax.Array, jax.Array, Edge]:
    """Returns the first rows, the counts of rows and the experts of a window of spans, and the edge after it.

    Span 0 lies before the groups, span g + 1 is group g, and the last is the rest. A span without an expert has rows
    only if the kernel `fills` them. This is `grouping.resolve` inside a kernel, so `groups` holds refs.
    """
    count, m, last = problem.groups, problem.m, lanes.width - 1
    assert count is not None
    total, start = edge
    group = number * lanes.width + lanes.index() - 1
    is_group = (group >= 0) & (group < count)
    entry = jnp.minimum(jnp.maximum(group, 0), count - 1)
    if groups.offsets is None:
        sizes = jnp.minimum(lanes.load(groups.sizes, entry), size_cap(m))
        ends = total + lanes.running_sum(jnp.where(is_group, sizes, 0))
        total = lanes.pick(ends, last)
    else:
        ends = lanes.load(groups.offsets, jnp.minimum(group + 1, count))
    ends = jnp.where(group >= count, m, jnp.minimum(jnp.maximum(lanes.running_max(ends), start), m))
    starts = lanes.previous(ends, start)
    experts = group if groups.expert_ids is None else lanes.load(groups.expert_ids, entry)
    live = is_group & (experts >= 0) & (experts < problem.experts)
    if groups.num_active is not None:
        live &= group < lanes.load(groups.num_active, entry * 0)
    rows = ends - starts if fills else jnp.where(live, ends - starts, 0)
    return starts, rows, jnp.where(live, experts, SKIPPED), (total, lanes.pick(ends, last))


class ByExpert(NamedTuple):
    """The spans in the order of their experts, as tables that XLA makes before a gradient's kernel starts."""

    ends: jax.Array
    rows: jax.Array
    bounds: jax.Array | None  # Expert `e` has the spans from `bounds[e]` to `bounds[e + 1]`, or without them span `e`.


def by_expert(groups: Groups, m: int, experts: int) -> ByExpert:
    offsets, ids = resolve(groups, m, experts)
    ends, rows = offsets[1:], jnp.where(ids == SKIPPED, 0, jnp.diff(offsets))
    if groups.expert_ids is None:
        ends, rows = (jnp.pad(each[:experts], (0, max(experts - len(each), 0))) for each in (ends, rows))
        return ByExpert(jnp.where(rows > 0, ends, 0), rows, None)  # XLA would fuse a bare slice with the kernel's call.
    ids, ends, rows = lax.sort((jnp.where(rows > 0, ids, experts), ends, rows), is_stable=True)
    bounds = jnp.searchsorted(ids, jnp.arange(experts + 1, dtype=jnp.int32), method="scan_unrolled")
    return ByExpert(ends, rows, bounds.astype(jnp.int32))


def interval_of(positions: jax.Array, ends: jax.Array) -> jax.Array:
    """Which of the intervals with these rising ends holds each position. The last also takes what lies past it."""
    return jnp.searchsorted(ends[:-1], positions, side="right", method="scan_unrolled").astype(jnp.int32)
