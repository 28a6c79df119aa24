"""Loads and stores of masked tiles, at any offset in arrays of any size."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_gemm._backends.triton.launch import audit, native
from pallas_gemm._core import Ref, Scalar, quotient


class Run(NamedTuple):
    """`size` positions along an axis from `start`. Only those from `first` to `end` are touched; None is no limit."""

    start: Scalar
    size: int
    end: Scalar | None = None
    first: Scalar | None = None
    sharing: int = 1  # This many neighbouring positions share one element of the array.

    def shifted(self, distance: Scalar) -> "Run":
        start = self.start + distance
        end, first = (None if each is None else each + distance for each in (self.end, self.first))
        return self._replace(start=start, end=end, first=first)


class _Window(NamedTuple):
    corner: list[jax.Array]
    offsets: list[jax.Array | None]
    mask: jax.Array | None
    shape: tuple[int, ...]


def _window(index: tuple[Scalar | Run, ...]) -> _Window:
    shape = tuple(item.size for item in index if isinstance(item, Run))
    corner, offsets, masks = [], [], []
    axes = iter(range(len(shape)))
    for item in index:
        start, offset = item, None
        if isinstance(item, Run):
            axis = next(axes)
            start = item.start
            offset = lax.broadcasted_iota(jnp.int32, [item.size if i == axis else 1 for i in range(len(shape))], axis)
            if item.end is not None:
                masks.append(offset < item.end - start)
            if item.first is not None:
                masks.append(offset >= item.first - start)
            if item.sharing > 1:
                first = quotient(start, item.sharing)
                start, offset = first, quotient(lax.rem(start, item.sharing) + offset, item.sharing)
        corner.append(jnp.int32(start))
        offsets.append(offset)
    mask = jnp.broadcast_to(functools.reduce(operator.and_, masks), shape) if masks else None
    return _Window(corner, offsets, mask, shape)


def _audited_positions(array: jax.Array | Ref, window: _Window, strays: Ref) -> jax.Array:
    """Returns positions in the flattened array, past its end where nothing is touched."""
    flat, inside = jnp.zeros(window.shape, jnp.int32), jnp.ones(window.shape, bool)
    for start, offset, size in zip(window.corner, window.offsets, array.shape, strict=True):
        position = start if offset is None else start + offset
        flat, inside = flat * size + position, inside & (position >= 0) & (position < size)
    touched = True if window.mask is None else window.mask
    strays[...] |= jnp.any(touched & ~inside)
    return jnp.where(touched & inside, flat, array.size)


def load(ref: Ref, *index: Scalar | Run, view: DTypeLike | None = None) -> jax.Array:
    """Loads from `ref.view(view)`. The result has an axis for each `Run`, and zeros where that touches nothing."""
    return _load(ref, _window(index), ref.dtype if view is None else view)


def gather(ref: Ref, indices: jax.Array) -> jax.Array:
    return _load(ref, _Window([jnp.int32(0)], [indices], None, indices.shape), ref.dtype)


def _load(ref: Ref, window: _Window, dtype: DTypeLike) -> jax.Array:
    if (records := audit()) is None:
        result = jax.ShapeDtypeStruct(window.shape, dtype)
        return native().load(ref, window.corner, window.offsets, window.mask, result)
    array = ref[...].view(dtype)
    positions = _audited_positions(array, window, records.strays)
    return array.ravel().at[positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def store(ref: Ref, values: jax.Array, *index: Scalar | Run) -> None:
    window = _window(index)
    values = jnp.broadcast_to(values, window.shape).astype(ref.dtype)
    if (records := audit()) is None:
        native().store(ref, window.corner, window.offsets, window.mask, values)
        return
    positions = _audited_positions(ref, window, records.strays)
    ref[...] = ref[...].ravel().at[positions].set(values, mode="drop").reshape(ref.shape)
    records.stores[...] = records.stores[...].ravel().at[positions].add(1, mode="drop").reshape(ref.shape)


def load_side(ref: Ref, lead: Scalar, rows: Run, columns: Run) -> jax.Array:
    """Loads from a side array, whose axes of size 1 broadcast. The result broadcasts to the tile."""
    index = [0 if size == 1 else item for size, item in zip(ref.shape, (lead, rows, columns), strict=True)]
    values = load(ref, *index)
    if values.ndim == 1:
        return values[:, None] if ref.shape[2] == 1 else values[None, :]
    return values
