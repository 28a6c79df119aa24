"""How a stage lies in shared and tensor memory, and which instructions multiply it.

The instruction's left operand has 128 lines in each block, one for each lane of tensor memory. Its right
operand has one line for each column, and a pair of blocks holds half of them each.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pallas_gemm._core.schedule import ceil_div
from pallas_gemm._formats import E8M0, Format
from pallas_gemm._formats.scale_words import SCALES_IN_A_WORD

LANES = 128
SLICE_BYTES = 32  # Of K, in one instruction.
ATOM_COLUMNS = 4  # An atom is one word for each of 128 lines. Line `l` is in lane `l % 32` and column `l // 32`.
_NARROWEST_COPY = 64  # Fewer lines than this would leave most of an atom unused.

# For each type: the instruction's kind, and the type's code in its descriptor (PTX 9.7.16.4.2).
_TYPES = {
    "float16": ("f16", 0),
    "bfloat16": ("f16", 1),
    "float32": ("tf32", 2),
    "float8_e4m3fn": ("f8f6f4", 0),
    "float8_e5m2": ("f8f6f4", 1),
}
_SCALED_KINDS = {
    "mxfp8": "mxf8f6f4.block_scale.scale_vec::1X",
    "mxfp4": "mxf4nvf4.block_scale.scale_vec::2X",
    "nvfp4": "mxf4nvf4.block_scale.scale_vec::4X",
}


@dataclasses.dataclass(frozen=True)
class Side:
    """One block's share of an operand in a slot: swizzled boxes, one after another along the minor axis."""

    lines: int
    depth: int  # Stored elements of K.
    dtype: np.dtype
    swizzle: int
    k_major: bool = True

    @property
    def row_elements(self) -> int:
        return self.swizzle // self.dtype.itemsize

    @property
    def box_rows(self) -> int:
        return self.lines if self.k_major else self.depth

    @property
    def bytes(self) -> int:
        return self.lines * self.depth * self.dtype.itemsize

    @property
    def rows(self) -> int:
        return self.bytes // self.swizzle

    def locate(self, line: Any, k: Any) -> tuple[Any, Any]:
        """An element's row in the slot, and its byte in that row before the swizzle."""
        major, minor = (line, k) if self.k_major else (k, line)
        return minor // self.row_elements * self.box_rows + major, minor % self.row_elements * self.dtype.itemsize

    def matrix(self, rows: Any) -> Any:
        """A slot's rows as `[lines, depth]`, for the interpreter, which has no swizzle."""
        matrix = rows.reshape(-1, self.box_rows, self.row_elements).transpose(1, 0, 2).reshape(self.box_rows, -1)
        return matrix if self.k_major else matrix.T


class Slice(NamedTuple):
    """One instruction of a stage."""

    block: int  # Of 128 left lines.
    piece: int  # Of the right lines.
    along_k: int


@dataclasses.dataclass(frozen=True)
class Products:
    """The instructions of one stage."""

    left: Side
    right: Side
    ctas: int  # Blocks that share an instruction.
    pieces: int = 1
    decodes: bool = False  # The left operand comes from tensor memory, in the type of the right one.
    scaled: Format | None = None

    @property
    def blocks(self) -> int:
        return self.left.lines // LANES

    @property
    def width(self) -> int:
        """The right lines of both blocks."""
        return self.right.lines * self.ctas

    @property
    def sum_columns(self) -> int:
        return self.blocks * self.width

    @property
    def slice_depth(self) -> int:
        """In stored elements of the right operand."""
        return SLICE_BYTES // self.right.dtype.itemsize

    def slices(self) -> Iterator[Slice]:
        ranges = range(self.right.depth // self.slice_depth), range(self.blocks), range(self.pieces)
        return (Slice(block, piece, index) for index, block, piece in itertools.product(*ranges))

    @property
    def kind(self) -> str:
        return _SCALED_KINDS[self.scaled.name] if self.scaled else _TYPES[self.right.dtype.name][0]

    def descriptor(self, index: int) -> int:
        """The instruction descriptor of a slice, without its width (PTX 9.7.16.4.2)."""
        lines = LANES * self.ctas
        if self.scaled:
            code, (_, byte) = int(self.scaled.encoding.name == "e2m1"), self.first_scale(index)
            is_e8m0 = self.scaled.scale_dtype == E8M0
            return byte << 4 | code << 7 | code << 10 | is_e8m0 << 23 | lines >> 7 << 27 | byte << 29
        left = self.right if self.decodes else self.left
        types = 1 << 4 | _TYPES[left.dtype.name][1] << 7 | _TYPES[self.right.dtype.name][1] << 10
        return types | (not left.k_major) << 15 | (not self.right.k_major) << 16 | lines >> 4 << 24

    @property
    def decoded_columns(self) -> int:
        """Of one block of left lines."""
        return self.right.depth * self.right.dtype.itemsize // 4 if self.decodes else 0

    @property
    def scales_in_slice(self) -> int:
        assert self.scaled is not None
        return SLICE_BYTES * self.scaled.values_per_byte // self.scaled.block_k

    @property
    def words(self) -> int:
        """Of scales, for one line."""
        return self.right.depth // SLICE_BYTES * self.scales_in_slice // SCALES_IN_A_WORD if self.scaled else 0

    def first_scale(self, index: int) -> tuple[int, int]:
        """A slice's word, and its byte in that word (PTX 9.7.16.10.7.2)."""
        return divmod(index * self.scales_in_slice, SCALES_IN_A_WORD)

    @property
    def is_narrow(self) -> bool:
        """Whether warps store the right operand's scales straight into tensor memory."""
        return self.width < _NARROWEST_COPY

    @property
    def right_strips(self) -> int:
        return ceil_div(self.width, LANES)

    def left_scale_column(self, block: int, word: int) -> int:
        return (block * self.words + word) * ATOM_COLUMNS

    def right_scale_column(self, word: int, slot: Any) -> Any:
        """Stored scales have columns for each slot. Copied ones need none: copies and products run in order."""
        atom = (slot * self.words + word) if self.is_narrow else word * self.right_strips
        return (atom + self.blocks * self.words) * ATOM_COLUMNS

    @property
    def atom_columns(self) -> list[int]:
        """Where each of a slot's atoms in shared memory is copied to."""
        words, strips = range(self.words), range(0 if self.is_narrow else self.right_strips)
        left = [self.left_scale_column(block, word) for block in range(self.blocks) for word in words]
        return left + [self.right_scale_column(word, 0) + strip * ATOM_COLUMNS for strip in strips for word in words]

    def fed_columns(self, slots: int) -> int:
        """The tensor memory for decoded weights or scales."""
        if self.scaled:
            return self.right_scale_column(0, slots) if self.is_narrow else len(self.atom_columns) * ATOM_COLUMNS
        return slots * self.blocks * self.decoded_columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rings:
    """The sizes of a kernel's rings, and who takes part in them."""

    stages: int
    accumulators: int
    fed: int = 0  # Slots of decoded weights or scales.
    finishers: int  # Warpgroups that read sums.
    feeders: int = 0  # Warpgroups that decode weights or lay out scales.
    promotes: bool = False  # Each stage has sums of its own, and finishers read its scales.
    ctas: int
    cluster_size: int
