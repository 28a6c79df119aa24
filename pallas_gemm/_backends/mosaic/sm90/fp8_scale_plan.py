"""The shape of the ring that carries blockwise FP8 scales to the consumers."""

from typing import NamedTuple

from pallas_gemm._core.schedule import ceil_div, round_up

_BLOCKS = 4  # Of 64 columns, in the widest tile.


class ScaleRingPlan(NamedTuple):
    """A line holds one step's scales: a word for each of `rows` rows of x, then one for each block of w.

    A slot is a chunk of `chunk_steps` lines, and each tile starts a new one.
    """

    rows: int
    steps: int  # Of a tile.
    chunk_steps: int
    chunks: int

    @classmethod
    def choices(cls, rows: int, steps: int) -> list["ScaleRingPlan"]:
        """From the best to the smallest. Eight scales of a row are one sector of memory."""
        return [cls(rows, steps, *shape) for shape in ((8, 4), (8, 3), (8, 2), (4, 2), (1, 2))]

    @property
    def line_words(self) -> int:
        return self.rows + _BLOCKS

    @property
    def chunks_in_a_tile(self) -> int:
        return ceil_div(self.steps, self.chunk_steps)

    @property
    def lines(self) -> int:
        return self.chunks * self.chunk_steps

    @property
    def bytes(self) -> int:
        return round_up(self.lines * self.line_words * 4, 1024)
