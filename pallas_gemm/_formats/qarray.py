"""The pytree of a quantized array, and its checks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._formats import FORMATS, Format, Side, format_named

_LEAVES = ("values", "scales", "global_scale", "zeros")
_LARGEST_ZERO = 16  # GPTQ stores 4 bits of a zero point minus one.
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_PLACEMENTS = (jax.sharding.PartitionSpec, jax.sharding.Sharding)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["stored", "words"], meta_fields=["k"])
@dataclasses.dataclass(frozen=True)
class PreparedScales:
    """Stands in a pytree where the scales do, so that their partition spec fits both of its leaves."""

    stored: Any
    words: Any  # See `scale_words`.
    k: int  # When the words were made.


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class QArray:
    """A quantized array `[..., R, K]`, held as checkpoints store it. Blocks run along K.

    `format` is "fp8_1x128", "fp8_128x128", "fp8_1xK", "mxfp8", "mxfp4", "nvfp4", "int8_1x128", "int8_1xK",
    "int4_1x32", "int4_1x64", "int4_1x128" or "int4_1xK". Scales multiply, and so does the `global_scale` that
    "nvfp4" needs. INT4 codes first lose their block's entry of `zeros`, or 8 if that is None. With partition specs
    or shardings for leaves, a `QArray` says how to shard another.
    """

    values: Any
    scales: Any
    format: str
    global_scale: Any = None
    zeros: Any = None

    def __post_init__(self) -> None:
        format_named("format", self.format)
        if self.zeros is None:  # Given a None in their place, Orbax would drop stored zeros in silence.
            del self.__dict__["zeros"]
        leaves = [leaf for field in _LEAVES if (leaf := getattr(self, field)) is not None]
        if leaves and all(isinstance(leaf, _PLACEMENTS) for leaf in leaves):
            return
        for field in ("scales", "global_scale"):
            object.__setattr__(self, field, _as_jax_keeps_it(getattr(self, field)))
        check("", self)
        _check_zero_points(self.zeros)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], str]:
        return [(jax.tree_util.GetAttrKey(field), leaf) for field, leaf in _children(self).items()], self.format

    def tree_flatten(self) -> tuple[tuple[Any, ...], str]:
        others = (self.__dict__[field] for field in _LEAVES[3:] if field in self.__dict__)
        return (self.values, prepared_scales(self) or self.scales, self.global_scale, *others), self.format

    @classmethod
    def tree_unflatten(cls, format: str, leaves: Any) -> Self:
        # Transformations rebuild pytrees around leaves of every kind, so nothing is checked. Missing ones are None.
        q = object.__new__(cls)
        q.__dict__.update(zip(_LEAVES, leaves, strict=False), format=format)
        if isinstance(q.scales, PreparedScales):
            q.__dict__.update(_prepared=q.scales, scales=q.scales.stored)
        return q

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, which counts 4-bit values one by one."""
        return FORMATS[self.format].logical_shape(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.values.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["QArray"]:
        if self.ndim == 2:
            raise TypeError(f"a QArray of shape {self.shape} has no leading axis to iterate over; see pg.dequantize")
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "QArray":
        """Indexes the axes before `[R, K]`. An index out of range raises, or gives NaN if it is traced."""
        leading = self.shape[:-2]
        index = _leading_index(index, self.shape)
        traced = any(map(_is_tracer, index))

        def take(side: Side, leaf: Any) -> Any:
            if not side.per_block:
                if leaf.ndim <= 2:
                    return leaf
                leaf = jnp.broadcast_to(leaf, leading + leaf.shape[-2:])
            if not traced:
                return leaf[index]
            # A byte of all ones is NaN in both one-byte types of scale, which prepared words hold too.
            nan = jnp.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else ~leaf.dtype.type(0)
            return jnp.asarray(leaf).at[index].get(mode="fill", fill_value=nan)

        return map_leaves(self, lambda values: (jnp.asarray(values) if traced else values)[index], take)


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _as_jax_keeps_it(scale: Any) -> Any:
    if isinstance(scale, np.generic):
        scale = np.asarray(scale)
    elif isinstance(scale, int | float):
        scale = np.asarray(scale, np.float32)
    return scale.astype(np.float32) if isinstance(scale, np.ndarray) and scale.dtype == np.float64 else scale


def _leading_index(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    items = index if isinstance(index, tuple) else (index,)
    items = tuple(np.asarray(item) if isinstance(item, list | range) else item for item in items)
    axis = 0
    for item in items:
        if item is None:
            continue
        is_mask = isinstance(item, bool) or getattr(item, "dtype", None) == np.bool
        axis += np.ndim(item) if is_mask else 1
        if item is Ellipsis or axis > len(shape) - 2:
            raise IndexError(f"index: got {index!r}, expected one of the axes before the last two of shape {shape}")
        if not is_mask and isinstance(item, int | np.integer | np.ndarray | jax.Array) and not _is_tracer(item):
            size, item = shape[axis - 1], np.asarray(item)
            if np.any((item < -size) | (item >= size)):  # JAX would clamp it, and give another expert.
                raise IndexError(f"index: got {item}, expected {-size} to {size - 1} on axis {axis - 1} of {shape}")
    return items


def values_of(operand: Any) -> Any:
    """The stored values of a `QArray`, or a plain array itself."""
    return operand.values if isinstance(operand, QArray) else operand


def format_of(operand: Any) -> Format | None:
    return FORMATS[operand.format] if isinstance(operand, QArray) else None


def prepared_scales(operand: Any) -> PreparedScales | None:
    return getattr(operand, "_prepared", None)


def _children(q: QArray) -> dict[str, Any]:
    return dict(zip(_LEAVES, q.tree_flatten()[0], strict=False))


def with_leaves(q: QArray, **leaves: Any) -> QArray:
    """Unchecked, for layouts that only a kernel sees."""
    return QArray.tree_unflatten(q.format, (_children(q) | leaves).values())


def map_leaves(q: Any, of_values: Callable[[Any], Any], of_side: Callable[[Side, Any], Any]) -> Any:
    """A plain array counts as values. Prepared words go the way of their scales."""
    if not isinstance(q, QArray):
        return of_values(q)
    leaves, sides = _children(q), FORMATS[q.format].sides
    mapped = {s.name: jax.tree.map(functools.partial(of_side, s), leaves[s.name]) for s in sides if s.name in leaves}
    return with_leaves(q, values=of_values(q.values), **mapped)


def by_row(q: QArray, place: Callable[[Callable[[Any], Any], Any], Any]) -> QArray:
    """Gives every side array a row for each row of values. `place(repeat, leaf)` calls `repeat(leaf)`."""
    format = FORMATS[q.format]

    def repeat(side: Side, leaf: Any) -> Any:
        if not side.per_block:
            return place(lambda leaf: jnp.broadcast_to(leaf, (*q.shape[:-1], 1)), leaf)
        if format.block_rows == 1:
            return leaf
        return place(lambda leaf: jnp.repeat(leaf, format.block_rows, axis=-2)[..., : q.shape[-2], :], leaf)

    q = map_leaves(with_leaves(q, scales=q.scales), lambda values: values, repeat)
    return QArray.tree_unflatten(format.by_row.name, q.tree_flatten()[0])


def check(name: str, q: QArray) -> None:
    """Raises unless `q` is a `QArray` whose leaves are arrays that fit its format and each other."""
    if not isinstance(q, QArray):
        raise TypeError(f"{name}: got {type(q).__name__}, expected a QArray")
    format, prefix = FORMATS[q.format], name and f"{name}."
    _require_dtype(f"{prefix}values", q.values, (format.values_dtype,), format)
    if q.ndim < 2:
        raise ValueError(f"{prefix}values: got shape {q.values.shape}, expected at least two axes, [..., R, K]")
    check_whole_blocks(f"{prefix}values", q.shape, format)
    for field in _LEAVES[1:]:
        check_side(field, getattr(q, field), q.shape, format, prefix)


def check_whole_blocks(name: str, shape: tuple[int, ...], format: Format) -> None:
    if not format.partial_blocks and shape[-1] % format.k_unit:
        raise ValueError(f"{name}: got K = {shape[-1]}, expected a multiple of {format.k_unit} for {format.name!r}")


def check_side(field: str, leaf: Any, shape: tuple[int, ...], format: Format, prefix: str = "") -> None:
    name, side = prefix + field, next((side for side in format.sides if side.name == field), None)
    if leaf is None and (side is None or side.optional):
        return
    if side is None:
        raise ValueError(f"{name}: got a value, expected None, as {format.name!r} has no {field.replace('_', ' ')}")
    _require_dtype(name, leaf, side.dtypes, format)
    if not side.per_block:
        require_broadcast(name, leaf.shape, (*shape[:-1], 1))
    elif leaf.shape != format.scales_shape(shape):
        raise ValueError(
            f"{name}: got shape {leaf.shape}, expected {format.scales_shape(shape)}, one for each"
            f" {format.block_rows} x {format.block_k or 'K'} block of {format.name!r} with shape {shape}"
        )


def require_broadcast(name: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    fits = all(size in (1, full) for size, full in zip(shape[::-1], target[::-1], strict=False))
    if len(shape) > len(target) or not fits:
        raise ValueError(f"{name}: got shape {shape}, expected one that broadcasts to {target}")


def _check_zero_points(zeros: Any) -> None:
    """Catches signed zero points that were cast. It reads the array, so only the constructor calls it."""
    if isinstance(zeros, np.ndarray | jax.Array) and not _is_tracer(zeros) and zeros.size:
        with jax.ensure_compile_time_eval():
            if (largest := jax.device_get(zeros.max())) > _LARGEST_ZERO:
                raise ValueError(
                    f"zeros: got {largest}, expected 0 to {_LARGEST_ZERO}: unsigned like the codes, and one to a byte"
                )


def _require_dtype(name: str, leaf: Any, allowed: tuple[np.dtype, ...], format: Format) -> None:
    if isinstance(leaf, _ARRAYS) and leaf.dtype in allowed:
        return
    got = f"dtype {leaf.dtype}" if isinstance(leaf, _ARRAYS) else "None" if leaf is None else type(leaf).__name__
    raise TypeError(f"{name}: got {got}, expected an array of {' or '.join(map(str, allowed))} for {format.name!r}")
