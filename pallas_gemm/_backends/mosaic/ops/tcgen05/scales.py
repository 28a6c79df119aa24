"""Takes block scales from the strips that TMA loads to where the tensor core reads them (PTX 9.7.16.10.7).

A word is four scales of one line. An atom is a word for each of 128 lines, and in TMEM line `l` of it is in lane
`l % 32` and column `l // 32`, in every quarter of the lanes.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import tma
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.ops.tcgen05 import LANES, Slot, own_lanes, tensor_memory
from pallas_gemm._backends.mosaic.ptx import Int, tcgen05
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import Ref, Scalar, ceil_div
from pallas_gemm._formats import Format

STRIP_WORDS = LANES + 32  # A strip has words for 128 lines. It starts on a whole unit, and fills whole cache lines.
ATOM_BYTES = 4 * LANES
_ATOM_COLUMNS = 4
_WORD = np.dtype(np.int32)


class Strips(NamedTuple):
    """An operand's scales in a stage have a row for each strip and word. Each strip's first line has a `lead`."""

    slot: Slot
    leads: Sequence[Scalar]


class Atoms(NamedTuple):
    slot: Slot
    tmem: Ref


@dataclasses.dataclass(frozen=True)
class BlockScales:
    format: Format
    words: int  # A line has so many in a stage.
    a_strips: int
    n: int

    @property
    def is_narrow(self) -> bool:
        """An atom would then be mostly unused, so warps store the scales of B straight into TMEM."""
        return self.n < 64

    @property
    def b_strips(self) -> int:
        return ceil_div(self.n, LANES)

    def a_column(self, strip: int, word: int) -> int:
        return (strip * self.words + word) * _ATOM_COLUMNS

    def b_column[T: (int, Int)](self, word: int, slot: T) -> T | int:
        """Stored scales have columns for each slot. Copied ones need none, since copies and MMAs run in order."""
        atom = (slot * self.words + word) if self.is_narrow else word * self.b_strips
        return (atom + self.a_strips * self.words) * _ATOM_COLUMNS

    @property
    def atom_columns(self) -> list[int]:
        """Each of a slot's atoms in shared memory is copied to one of these."""
        words, strips = range(self.words), range(0 if self.is_narrow else self.b_strips)
        of_a = [self.a_column(strip, word) for strip in range(self.a_strips) for word in words]
        return of_a + [self.b_column(word, 0) + strip * _ATOM_COLUMNS for strip in strips for word in words]

    def tmem_columns(self, slots: int) -> int:
        return self.b_column(0, slots) if self.is_narrow else len(self.atom_columns) * _ATOM_COLUMNS

    def scratch(self, slots: int, cta_group: int) -> list[Ref]:
        """The twins use only the second buffer, in which they keep each slot's words line by line."""
        twin = tma.Rows(slots * (self.a_strips + self.b_strips) * LANES, self.words, _WORD)
        atoms = tma.Rows(len(self.atom_columns), LANES, _WORD)
        return [atoms.scratch(slots), tensor_memory(self.tmem_columns(slots), cta_group, twin)]

    def lay_out(self, a: Strips, b: Strips, target: Atoms) -> None:
        """One warpgroup turns a stage's strips into atoms."""
        if not interpreting():
            native(self._emit, a, b, target, writes=[target.slot.buffer, target.tmem])
            return
        lines = jnp.concatenate(
            [
                buffer[pl.ds((slot * len(leads) + strip) * self.words, self.words), pl.ds(lead, LANES)].T
                for (buffer, slot), leads in (a, b)
                for strip, lead in enumerate(leads)
            ]
        )
        target.tmem[pl.ds(target.slot.number * len(lines), len(lines))] = lines

    def _emit(self, _: Lowering, a: Strips, b: Strips, target: Atoms) -> None:
        thread, slot = ptx.steady_thread_in_warpgroup(), Int.of(target.slot.number)
        warp, lane = thread // 32, thread % 32
        atoms = Int.of(target.slot.buffer) + slot * (len(self.atom_columns) * ATOM_BYTES) + lane * 16

        def load(strips: Strips, row: Int | int, lead: Int, count: int) -> list[Int]:
            row = Int.of(strips.slot.number) * (len(strips.leads) * self.words) + row
            first = Int.of(strips.slot.buffer) + (row * STRIP_WORDS + lead + lane) * 4
            return [Int(ptx.ld_shared(first + column * 32 * 4, 32)) for column in range(count)]

        def make_atoms(strips: Strips, first_atom: int) -> None:
            rows, leads = len(strips.leads) * self.words, [*map(Int.of, strips.leads)]
            for turn in range(0, rows, 4):  # Each warp takes a whole atom.
                row = warp + turn
                lead = Int((row < self.words).choose(leads[0].value, leads[-1].value))
                with mgpu.when((row < rows).value):
                    atom = load(strips, row, lead, _ATOM_COLUMNS)
                    tcgen05.st_shared_v4(atoms + (row + first_atom) * ATOM_BYTES, atom)

        make_atoms(a, 0)
        if not self.is_narrow:
            make_atoms(b, self.a_strips * self.words)
            return
        for word in range(self.words):  # Two columns hold 64 lines, and each warp fills its own quarter of the lanes.
            words = load(b, word, Int.of(b.leads[0]), 2)
            tcgen05.st(own_lanes(target.tmem) + self.b_column(word, slot), words)
        tcgen05.wait_st()
