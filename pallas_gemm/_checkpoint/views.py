"""Arrays that are yet to be read. Each reads a part of itself from just the matching part of its sources."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pallas_gemm._formats import UINT8

type Box = tuple[range, ...]  # A part of an array, as one range of indices for each axis.
type Advance = Callable[[int], object]  # Told how many bytes are done.

_TILE_BYTES = 2**15, 2**20  # The least and the most that is re-laid at a time.
_TILES = 16  # Re-laying a tile takes a few times its size, which must stay small beside the whole.


class View(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        """Fills `out`, whose last axis is contiguous."""


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def fetch(view: View, box: Box | None = None) -> np.ndarray:
    """Reads all at once, so it is only for what is small."""
    box = whole(view.shape) if box is None else box
    if isinstance(view, Relaid):
        return view.tile(box)
    out = np.empty(tuple(map(len, box)), view.dtype)
    view.read(box, out, lambda count: None)
    return out


def _changed[T](items: tuple[T, ...], axis: int, item: T) -> tuple[T, ...]:
    return (*items[:axis], item, *items[axis:][1:])


def _slices(box: Box, origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(box, origin, strict=True))


@dataclasses.dataclass
class Held:
    array: np.ndarray

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.array.shape, self.array.dtype

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        out[...] = self.array[_slices(box, [0] * len(box))]
        advance(out.nbytes)


@dataclasses.dataclass
class Stacked:
    parts: Sequence[View]

    def __post_init__(self) -> None:
        self.shape, self.dtype = (len(self.parts), *self.parts[0].shape), self.parts[0].dtype

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        for position, index in enumerate(box[0]):
            self.parts[index].read(box[1:], out[position, ...], advance)


@dataclasses.dataclass
class Joined:
    parts: Sequence[View]
    axis: int

    def __post_init__(self) -> None:
        self.shape = _changed(self.parts[0].shape, self.axis, sum(part.shape[self.axis] for part in self.parts))
        self.dtype = self.parts[0].dtype

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        span = box[self.axis]
        starts = itertools.accumulate((part.shape[self.axis] for part in self.parts), initial=0)
        for part, start in zip(self.parts, starts, strict=False):
            low, high = max(span.start, start), min(span.stop, start + part.shape[self.axis])
            if low < high:
                rows = _changed((slice(None),) * len(box), self.axis, slice(low - span.start, high - span.start))
                part.read(_changed(box, self.axis, range(low - start, high - start)), out[rows], advance)


@dataclasses.dataclass
class Sliced:
    source: View
    axis: int
    span: range

    def __post_init__(self) -> None:
        self.shape, self.dtype = _changed(self.source.shape, self.axis, len(self.span)), self.source.dtype

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        span = self.span[box[self.axis].start : box[self.axis].stop]
        self.source.read(_changed(box, self.axis, span), out, advance)


@dataclasses.dataclass
class Repeated:
    """Each entry `counts[axis]` times along each axis, as far as `shape` goes."""

    source: View
    counts: tuple[int, ...]
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        self.dtype = self.source.dtype

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        if out.size:
            indices = [np.arange(span.start, span.stop) // count for span, count in zip(box, self.counts, strict=True)]
            part = fetch(self.source, tuple(range(index[0], index[-1] + 1) for index in indices))
            out[...] = part[np.ix_(*(index - index[0] for index in indices))]
        advance(out.nbytes)


class Step(NamedTuple):
    """Along an axis, so many entries of a view come from so many of its source."""

    ours: int
    theirs: int


_SAME = Step(1, 1)


@dataclasses.dataclass
class Relaid:
    """`convert` of a source's matrices, a tile at a time."""

    source: View
    dtype: np.dtype
    convert: Callable[[np.ndarray], np.ndarray]
    rows: Step = _SAME
    columns: Step = _SAME
    transposes: bool = False

    def __post_init__(self) -> None:
        self._steps = (*[_SAME] * (len(self.source.shape) - 2), self.rows, self.columns)
        sizes = self._in_order_of_source(self.source.shape)
        self.shape = tuple(size // step.theirs * step.ours for size, step in zip(sizes, self._steps, strict=True))
        self._crosses_file: bool = self.transposes != (isinstance(self.source, Relaid) and self.source._crosses_file)

    def _in_order_of_source[T](self, axes: tuple[T, ...]) -> tuple[T, ...]:
        return (*axes[:-2], axes[-1], axes[-2]) if self.transposes else axes

    def tile(self, box: Box) -> np.ndarray:
        spans = list(zip(box, self._steps, strict=True))
        steps = [(span.start // step.ours, -(-span.stop // step.ours), step) for span, step in spans]
        cover = tuple(range(first * step.theirs, last * step.theirs) for first, last, step in steps)
        converted = self.convert(fetch(self.source, self._in_order_of_source(cover)))
        return converted[_slices(box, [first * step.ours for first, _, step in steps])]

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        # A tile is made of the file's rows, so that it takes few reads, and of whole words of 8 fields.
        cut, other = (-1, -2) if self._crosses_file else (-2, -1)
        tile_bytes = int(np.clip(out.nbytes // _TILES, *_TILE_BYTES))
        length = 8 * max(tile_bytes // max(8 * out.shape[other] * out.itemsize, 1), 1)
        for index in itertools.product(*box[:-2]):
            matrix = (*(range(each, each + 1) for each in index), *box[-2:])
            for start in range(0, out.shape[cut], length):
                part = _changed(matrix, cut, box[cut][start : start + length])
                out[_slices(part, [span.start for span in box])] = tile = self.tile(part)
                advance(tile.nbytes)


def picked(view: View, indices: Sequence[int]) -> View:
    """Returns some entries of the first axis."""
    return Joined([Sliced(view, 0, range(index, index + 1)) for index in indices], 0)


def transposed(view: View) -> View:
    return Relaid(view, view.dtype, lambda tile: np.ascontiguousarray(tile.mT), transposes=True)


def as_bytes(view: View) -> View:
    """Safetensors are little-endian, so the low fields of a word come first."""
    return Relaid(view, UINT8, lambda tile: tile.view(UINT8), columns=Step(view.dtype.itemsize, 1))


def unpacked_rows(words: View, order: Sequence[int] = range(8)) -> View:
    """The 4-bit field i of the words in row j goes to row `8 j + order[i]`."""

    def unpack(tile: np.ndarray) -> np.ndarray:
        codes = np.empty((*tile.shape[:-2], 8 * tile.shape[-2], tile.shape[-1]), UINT8)
        for field, row in enumerate(order):
            codes[..., row::8, :] = (tile >> 4 * field).astype(UINT8) & 15
        return codes

    return Relaid(words, UINT8, unpack, rows=Step(8, 1))


def packed_columns(codes: View) -> View:
    """Two 4-bit codes to a byte, with the even column in the low nibble."""

    def pack(tile: np.ndarray) -> np.ndarray:
        pairs = tile.view(np.uint16)
        return (pairs | pairs >> 4).astype(UINT8)

    return Relaid(codes, UINT8, pack, columns=Step(1, 2))
