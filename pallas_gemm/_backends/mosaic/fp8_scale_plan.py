"""The shape of the ring that carries blockwise FP8 scales to the consumers."""

import dataclasses

from pallas_gemm._schedule import ceil_div, round_up

CHUNK_STEPS = (8, 4, 2, 1)  # Eight scales of a row are one sector of memory.
_BLOCKS = 4  # Of 64 columns, in the widest tile.


@dataclasses.dataclass(frozen=True)
class ScaleRingPlan:
    """A line holds one step's scales: a word for each of `rows` rows of x, then one for each block of w.

    Lines are filled `chunk_steps` at a time, and each tile starts a new chunk.
    """

    rows: int
    steps: int  # Of a tile.
    stages: int
    chunk_steps: int

    @property
    def line_words(self) -> int:
        return self.rows + _BLOCKS

    @property
    def chunk_lines(self) -> int:
        return min(self.chunk_steps, self.steps)

    @property
    def chunks_in_a_tile(self) -> int:
        return ceil_div(self.steps, self.chunk_steps)

    @property
    def chunks(self) -> int:
        """The one being filled, and as many as the `stages` steps before it can touch. Those may be unread."""
        tiles, rest = divmod(self.stages, self.steps)
        last_chunk_steps = self.steps - (self.chunks_in_a_tile - 1) * self.chunk_steps
        for_the_rest = 1 + ceil_div(max(rest - last_chunk_steps, 0), self.chunk_steps) if rest else 0
        return 1 + tiles * self.chunks_in_a_tile + for_the_rest

    @property
    def lines(self) -> int:
        return self.chunks * self.chunk_lines

    @property
    def bytes(self) -> int:
        return round_up(self.lines * self.line_words * 4, 1024)
