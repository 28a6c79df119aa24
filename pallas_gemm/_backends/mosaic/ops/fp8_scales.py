"""Copies the scales of blockwise FP8 into shared memory by cp.async, which takes any layout, and reads them there.

A line of the buffer holds one step's float32 scales: one for each row of x, then one for each MMA tile of w,
or for each of its columns.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.scales import as_float, first_element
from pallas_gemm._backends.mosaic.ops import gather, weight_scales, wgmma
from pallas_gemm._backends.mosaic.ops.launch import INT, interpreting, with_ints
from pallas_gemm._backends.mosaic.ops.wgmma import A_LINES
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered, MemRef
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._core import LANES, Ref, Scalar
from pallas_gemm._formats.qarray import QArray


class StepScales[T](NamedTuple):
    """What a thread holds for one step. A list is empty if its operand has no scales."""

    x: list[list[T]]  # For each 64 rows, those of the thread's two.
    w: list[T]  # For each MMA tile.


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The lines from `line` on, which one warp fills with the scales of `steps` steps from `step` on."""

    lines: Ref
    line: Scalar
    step: Scalar
    steps: int
    last_step: int  # Later steps multiply zeros, and must not take a scale from beyond K, which might be NaN.
    rows: int

    def _lane_place(self, lines: MemRef, line: Lowered, step: Lowered) -> tuple[Int, Int, Int]:
        """Neighbouring lanes take neighbouring steps. Gives a lane's row, its step, and its word in the buffer."""
        lane = ptx.thread_in_warpgroup() % LANES
        down, along = lane // self.steps, lane % self.steps
        own_step = (Int.of(step) + along).at_most(self.last_step)
        return down, own_step, Int.of(lines) + ((Int.of(line) + along) * self.lines.shape[1] + down) * 4

    def copy_of_rows(self, scales: Ref, first_row: Scalar, rows: Scalar, plane: Scalar) -> None:
        height, planes, count = scales.shape
        if interpreting():
            down = jnp.minimum(first_row + lax.iota(jnp.int32, self.rows), height - 1)
            along = jnp.minimum(self.step + lax.iota(jnp.int32, self.steps), self.last_step)
            self.lines[pl.ds(self.line, self.steps), : self.rows] = scales[...][down, plane, along[:, None]]
            return

        def emit(_: Lowering, place: tuple[MemRef, Lowered, Lowered], scales: MemRef, start: list[Lowered]) -> None:
            (first_row, rows, plane), (down, step, target) = map(Int.of, start), self._lane_place(*place)
            element = ((first_row + down).widened() * planes + plane.widened()) * count + step.widened()
            source = ptx.global_address(scales, element)
            for top in range(0, self.rows, LANES // self.steps):
                ptx.cp_async_4(target + 4 * top, source + 4 * top * planes * count, when=rows - down >= top + 1)

        native(emit, (self.lines, self.line, self.step), scales, [first_row, rows, plane], writes=[self.lines])

    def gather_of_rows(self, scales: Ref, share: gather.Share, held: gather.Held, plane: Scalar) -> None:
        """The warp has all of `share`, in whose runs a lane takes one step of one row."""
        _, planes, count = scales.shape
        if interpreting():
            along = jnp.minimum(self.step + lax.iota(jnp.int32, self.steps), self.last_step)
            self.lines[pl.ds(self.line, self.steps), : self.rows] = scales[...][held[0], plane, along[:, None]]
            return

        def emit(
            _: Lowering, place: tuple[MemRef, Lowered, Lowered], scales: MemRef, held: list[Lowered], plane: Lowered
        ) -> None:
            _down, step, target = self._lane_place(*place)
            source = ptx.global_address(scales, Int.of(plane).widened() * count + step.widened())
            for top, row, has_row in share.rows(held):
                ptx.cp_async_4(target + 4 * top, source + row.widened() * (4 * planes * count), when=has_row)

        native(emit, (self.lines, self.line, self.step), scales, held, plane, writes=[self.lines])

    def copy_of_weights(self, expert: Scalar, sources: Sequence[tuple[QArray, Scalar]], words: int) -> None:
        """`sources` has the operand and the column behind each MMA tile, which takes `words` words of a line."""
        if interpreting():
            shape = words, self.steps
            each = [weight_scales.interpret_gather(w, w.scales, (expert, at, self.step), shape) for w, at in sources]
            window = pl.ds(self.line, self.steps), pl.ds(self.rows, len(each) * words)
            self.lines[window] = jnp.concatenate(each).T.astype(jnp.float32)
            return

        def emit(
            _: Lowering, place: tuple[MemRef, Lowered, Lowered], expert: Lowered, starts: list[tuple[MemRef, Lowered]]
        ) -> None:
            down, step, target = self._lane_place(*place)
            is_wanted = down < 1 if words == 1 else None
            copies = itertools.product(range(len(sources)), range(0, words, LANES // self.steps))
            for batch in itertools.batched(copies, 8):  # cp.async takes whole words, so 16-bit scales need registers.
                loaded = []
                for tile, top in batch:
                    w, (ref, column) = sources[tile][0], starts[tile]
                    first = first_element(w, Int.of(expert), Int.of(column) + (down + top if words > 1 else 0))
                    source, word = (
                        ptx.global_address(ref, first + step.widened()),
                        target + 4 * (self.rows + tile * words + top),
                    )
                    if w.scales.dtype == jnp.float32:
                        ptx.cp_async_4(word, source, when=is_wanted)
                    else:
                        loaded.append((word, w, ptx.ld_global_unsigned(source, 16)))
                for word, w, bits in loaded:
                    ptx.st_shared(word, Int.bits_of(as_float(w, bits)).value, when=is_wanted)

        starts = [(w.scales, column) for w, column in sources]
        native(emit, (self.lines, self.line, self.step), expert, starts, writes=[self.lines])


def read(
    lines: Ref, line: Scalar, rows: int, first_tile: Scalar, tiles: int, is_used: Scalar = True
) -> StepScales[jax.Array]:
    """The scales of a line's first `rows` rows, and `tiles` more from word `first_tile`.

    Unless `is_used`, the line may be in the middle of being filled.
    """
    tops = range(0, rows, A_LINES)
    if interpreting():
        words = lax.cond(is_used, lambda: lines[line], lambda: jnp.full(lines.shape[1], jnp.nan))
        return StepScales(
            [[words[top : top + A_LINES]] for top in tops], [words[first_tile + at] for at in range(tiles)]
        )

    def emit(buffer: Int, line: Int, first_tile: Int) -> StepScales[Lowered]:
        start = buffer + line * (4 * lines.shape[1])
        of_x, of_w = start + wgmma.own_line() * 4, ptx.varying(start + first_tile * 4)

        def word(first: Int, index: int) -> Lowered:
            return Int(ptx.ld_shared(first + 4 * index, 32)).as_scalar()

        x = [[word(of_x, top + down) for down in (0, 8)] for top in tops]
        return StepScales(x, [word(of_w, at) for at in range(tiles)])

    results = StepScales([[INT, INT] for _ in tops], [INT] * tiles)
    return with_ints(emit, lines, line, first_tile, results=results)
