"""The tcgen05.mma instructions of one stage. Numbers are sections of the PTX manual."""

import dataclasses
import itertools
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, SLICE_BYTES, Operand, Slot, tmem_address
from pallas_gemm._backends.mosaic.ops.tcgen05.scales import ATOM_BYTES, Atoms, BlockScales
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.ptx.tcgen05 import Elected, Matrix, Tmem
from pallas_gemm._compat.mosaic_lowering import Lowering, modelled, native
from pallas_gemm._core import Ref, Scalar
from pallas_gemm._formats import E8M0

if TYPE_CHECKING:
    from pallas_gemm._compat.interpreter import Machine

# Each type has the instruction's kind, and a code in its descriptor (9.7.16.4.2).
_TYPES = {
    "float16": ("f16", 0),
    "bfloat16": ("f16", 1),
    "float32": ("tf32", 2),
    "float8_e4m3fn": ("f8f6f4", 0),
    "float8_e5m2": ("f8f6f4", 1),
}
_SCALED_FORMATS = {"mxfp8": ("mxf8f6f4", 0), "mxfp4": ("mxf4nvf4", 1), "nvfp4": ("mxf4nvf4", 1)}


class Target(NamedTuple):
    """The MMAs go to `accumulators` from `column` on, and each is `n` wide. They add to it unless `adds` is 0."""

    accumulators: Ref
    column: Scalar
    n: Scalar
    adds: Scalar


@dataclasses.dataclass(frozen=True)
class Mma:
    """A stage has an instruction for each slice of K, tile of 128 lines of A, and piece of B."""

    a: Operand
    b: Operand
    cta_group: int
    pieces: int
    a_in_tmem: bool = False
    scales: BlockScales | None = None

    def issue(self, target: Target, a: Slot, b: Slot, atoms: Atoms | None = None) -> None:
        if interpreting():
            modelled(self._interpret, target, a, b, atoms)
        else:
            native(self._emit, target, a, b, atoms, writes=[target.accumulators, atoms and atoms.tmem])

    def _kind_and_descriptor(self, first_scale: int) -> tuple[str, int]:
        """The descriptor lacks the instruction's width. A slice's scales start at a byte of their word."""
        m, byte = LANES * self.cta_group, first_scale % 4
        if self.scales:
            format = self.scales.format
            (kind, code), is_e8m0 = _SCALED_FORMATS[format.name], format.scale_dtype == E8M0
            bits = byte << 4 | code << 7 | code << 10 | is_e8m0 << 23 | m >> 7 << 27 | byte << 29
            return f"{kind}.block_scale.scale_vec::{self._scales_in_a_slice}X", bits
        (_, a_code), (kind, b_code) = _TYPES[self.a.dtype.name], _TYPES[self.b.dtype.name]
        majors = (not self.a.k_major) << 15 | (not self.b.k_major) << 16
        return kind, 1 << 4 | a_code << 7 | b_code << 10 | majors | m >> 4 << 24

    @property
    def _scales_in_a_slice(self) -> int:
        return 4 * self.scales.words * SLICE_BYTES // self.b.depth if self.scales else 0

    def _emit(self, _: Lowering, target: Target, a: Slot, b: Slot, atoms: Atoms | None) -> None:
        (column, n, adds), depth = map(Int.of, target[1:]), SLICE_BYTES // self.b.dtype.itemsize
        tiles, tile_columns = self.a.lines // LANES, self.a.depth * self.a.dtype.itemsize // 4
        if self.a_in_tmem:
            a_base = tmem_address(a.buffer) + Int.of(a.number) * (tiles * tile_columns)
        else:
            a_base = _address(self.a, a)
        b_base = _address(self.b, b)
        if self.scales and atoms:
            _copy_atoms(self.scales, atoms, self.cta_group)
        sums = {
            (tile, piece): tmem_address(target.accumulators) + column + n * piece + tile * self.b.lines * self.cta_group
            for tile, piece in itertools.product(range(tiles), range(self.pieces))
        }
        lane, width_field = Elected(self.cta_group), n * 2**14
        lane.fence_after_thread_sync()
        for index, (tile, piece) in itertools.product(range(self.b.depth // depth), sums):
            inputs: list[Matrix | Tmem] = [
                Tmem(a_base, tile * tile_columns + index * SLICE_BYTES // 4)
                if self.a_in_tmem
                else _matrix(self.a, a_base, tile * LANES, index * depth),
                _matrix(self.b, b_base, piece * self.b.lines // self.pieces, index * depth),
            ]
            first_scale = index * self._scales_in_a_slice
            if self.scales and atoms:
                word, tmem = first_scale // 4, tmem_address(atoms.tmem)
                inputs.append(Tmem(tmem, self.scales.a_column(tile, word)))
                inputs.append(Tmem(tmem + self.scales.b_column(word, Int.of(atoms.slot.number))))
            kind, descriptor = self._kind_and_descriptor(first_scale)
            lane.mma(kind, sums[tile, piece], inputs, (width_field, descriptor), None if index else adds)
        lane.emit()

    @np.errstate(all="ignore")
    def _interpret(self, machine: "Machine", target: Target, a: Slot, b: Slot, atoms: Atoms | None) -> None:
        """In a pair, each CTA has its own lines of A and its own accumulator, and half of B (9.7.16.10)."""
        ranks, n = range(machine.rank, machine.rank + self.cta_group), int(target.n)

        def read(buffer: Ref, slot: Scalar, rank: int, rows: int) -> np.ndarray:
            return machine.read(buffer, rank, slice(slot * rows, (slot + 1) * rows), slice(None), needs_fence=True)

        def lines(operand: Operand, slot: Slot, rank: int) -> np.ndarray:
            return _numbers(operand.matrix(read(slot.buffer, slot.number, rank, operand.stage.height)))

        halves = [np.split(lines(self.b, b, rank), self.pieces) for rank in ranks]
        of_b = np.concatenate([half[piece][: n // len(ranks)] for piece in range(self.pieces) for half in halves])
        for rank in ranks:
            both = np.concatenate([lines(self.a, a, rank), of_b])
            if self.scales and atoms:
                words = read(atoms.tmem, atoms.slot.number, rank, self.a.lines + self.scales.b_strips * LANES)
                scales = np.ascontiguousarray(words[: len(both)]).view(np.dtype(self.scales.format.scale_dtype))
                both *= scales.astype(np.float64).repeat(self.scales.format.k_unit, axis=1)
            for tile, of_a in enumerate(np.split(both[: self.a.lines], self.a.lines // LANES)):
                first = target.column + tile * self.b.lines * len(ranks)
                place = target.accumulators, rank, slice(None), slice(first, first + len(of_b))
                sums = of_a @ both[self.a.lines :].T + (machine.read(*place) if target.adds else 0)
                machine.write(*place, sums.astype(np.float32))


def _address(operand: Operand, slot: Slot) -> Int:
    return Int.of(slot.buffer) + Int.of(slot.number) * operand.stage.bytes


def _matrix(operand: Operand, base: Int, line: int, k: int) -> Matrix:
    (row, byte), swizzle = operand.locate(line, k), operand.swizzle
    return Matrix(base, row * swizzle + byte, swizzle, 8 * swizzle, 0 if operand.k_major else operand.depth * swizzle)


def _copy_atoms(scales: BlockScales, atoms: Atoms, cta_group: int) -> None:
    """Each CTA of a pair copies from its own shared memory (9.7.16.9)."""
    lane, columns, tmem = Elected(cta_group), scales.atom_columns, tmem_address(atoms.tmem)
    first = Int.of(atoms.slot.buffer) + Int.of(atoms.slot.number) * (len(columns) * ATOM_BYTES)
    for index, column in enumerate(columns):
        lane.cp(Tmem(tmem, column), Matrix(first, index * ATOM_BYTES, None, 8 * 16))
    lane.emit()


def _numbers(stored: np.ndarray) -> np.ndarray:
    """Two e2m1 share a byte (9.7.16.10.4.6), and TensorFloat-32 ignores the last 13 bits."""
    if stored.dtype == np.uint8:
        stored = np.stack([stored & 15, stored >> 4], axis=-1).reshape(len(stored), -1).view(jnp.float4_e2m1fn)
    elif stored.dtype == np.float32:
        stored = (np.ascontiguousarray(stored).view(np.uint32) & 0xFFFFE000).view(np.float32)
    return stored.astype(np.float64)
