"""The schedule's integers with one value a lane.

On the device they are scalars that differ between the threads of a warp; in the interpreter, vectors of 32.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting, with_ints
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import LANES, Ref, Scalar
from pallas_gemm._core.schedule import Lanes


def _lane() -> Int:
    return ptx.thread_in_warpgroup() % LANES


def _on_lanes(compute: Callable[..., Int], *values: Scalar) -> jax.Array:
    return with_ints(lambda *values: compute(*values).as_scalar(), *values, results=INT)


def _scan(combine: Callable[[Int, Int], Int], values: Int) -> Int:
    for distance in (1, 2, 4, 8, 16):
        below = Int(ptx.shfl("up", values.value, distance))
        values = Int((_lane() >= distance).choose(combine(values, below).value, values.value))
    return values


class WarpLanes:
    width = LANES

    def index(self) -> jax.Array:
        return _on_lanes(_lane)

    def load(self, ref: Ref, indices: Scalar) -> jax.Array:
        def emit(_: Lowering, ref: MemRef, index: Lowered) -> Lowered:
            return Int(ptx.ld_global(ptx.global_address(ref, Int.of(index).widened()), 32)).as_scalar()

        return native(emit, ref, indices, results=INT)

    def prefetch(self, ref: Ref) -> None:
        """Fetches the first 32 cache lines at once, so that later loads do not miss one after another."""
        last = ref.size - 1

        def emit(_: Lowering, ref: MemRef) -> None:
            ptx.prefetch_l1(ptx.global_address(ref, (_lane() * LANES).at_most(last).widened()))

        native(emit, ref)

    def running_sum(self, values: jax.Array) -> jax.Array:
        return _on_lanes(lambda values: _scan(Int.__add__, values), values)

    def running_max(self, values: jax.Array) -> jax.Array:
        return _on_lanes(lambda values: _scan(Int.at_least, values), values)

    def maximum(self, values: jax.Array) -> jax.Array:
        return _on_lanes(ptx.redux_max, values)

    def previous(self, values: jax.Array, first: Scalar) -> jax.Array:
        shifted = _on_lanes(lambda values: Int(ptx.shfl("up", values.value, 1)), values)
        return jnp.where(self.index() == 0, first, shifted)

    def pick(self, values: jax.Array, lane: Scalar) -> jax.Array:
        return _on_lanes(lambda values, lane: Int(ptx.shfl("idx", values.value, lane)), values, lane)

    def count(self, mask: jax.Array) -> jax.Array:
        return _on_lanes(ptx.count_lanes, mask)


class VectorLanes:
    width = LANES

    def index(self) -> jax.Array:
        return lax.iota(jnp.int32, LANES)

    def load(self, ref: Ref, indices: Scalar) -> jax.Array:
        return ref[...].reshape(-1)[indices]

    def prefetch(self, ref: Ref) -> None:
        """There is no cache to warm."""

    def running_sum(self, values: jax.Array) -> jax.Array:
        return lax.cumsum(values)

    def running_max(self, values: jax.Array) -> jax.Array:
        return lax.cummax(values)

    def maximum(self, values: jax.Array) -> jax.Array:
        return values.max()

    def previous(self, values: jax.Array, first: Scalar) -> jax.Array:
        return jnp.concatenate([jnp.asarray(first)[None], values[:-1]])

    def pick(self, values: jax.Array, lane: Scalar) -> jax.Array:
        return values[lane]

    def count(self, mask: jax.Array) -> jax.Array:
        return mask.sum(dtype=jnp.int32)


def current_lanes() -> Lanes:
    return VectorLanes() if interpreting() else WarpLanes()
