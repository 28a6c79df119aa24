"""What both chips' kernels do with the factors: walk an expert's rows a stage at a time, and load them."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.gradient.plans import BOX_COLUMNS
from pallas_gemm._backends.mosaic.gradient.spans import DEPTH, SLICES, Spans
from pallas_gemm._backends.mosaic.ops import launch, tma
from pallas_gemm._backends.mosaic.ops.lanes import current_lanes
from pallas_gemm._backends.mosaic.pipeline.ring import Ring
from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import Groups
from pallas_gemm._core.problem import Arrays
from pallas_gemm._core.schedule import Tile, ceil_div

# On Blackwell a tensor map that overlaps itself can fault if its array is smaller (NVIDIA's notes on driver 595.71.05).
_SMALLEST_OVERLAPPED_BYTES = 128 * 1024


class Share(NamedTuple):
    """The columns of a factor that a block needs for a tile, and where its slots lie, one after another."""

    source: Any
    column: Any
    columns: int
    target: Any
    multicast: int = 1


class _Cursor(NamedTuple):
    span: Any
    end: Any
    remaining: Any  # Rows before the span's end.


class Factors(NamedTuple):
    """The kernel's inputs: arrays outside it, and refs inside."""

    left: Any
    right: Any
    spans: Spans

    @classmethod
    def of(cls, left: jax.Array, right: jax.Array, groups: Groups, experts: int, device: Device) -> Self:
        spans, factors = Spans.of(groups, len(left), experts), map(operands.aligned, (left, right))
        if device.has_tensor_memory:
            factors = map(_large_enough_to_overlap, factors)
        left, right = (_with_last_stages(each, spans) if device.simulated else each for each in factors)
        return cls(left, right, spans)

    @property
    def as_product(self) -> Arrays:
        """For the parts that are shared with a product."""
        return Arrays(self.left, (self.right,), (), (), None, None)

    def slices(self, tile: Tile) -> Any:
        return current_lanes().load(self.spans.slices, tile.expert)

    def steps(self, tile: Tile) -> Any:
        return ceil_div(self.slices(tile), SLICES)

    def _cursor(self, span: Any) -> _Cursor:
        span, load = jnp.minimum(span, len(self.spans.rows) - 1), current_lanes().load
        return _Cursor(span, load(self.spans.ends, span), load(self.spans.rows, span))

    def load(self, tile: Tile, shares: list[Share], ring: Ring, position: Any, lane: Any = 0) -> Any:
        """For the load warp: fills a tile's stages from `position` on, and returns the position after them."""

        def step(_: Any, state: tuple[Any, _Cursor]) -> tuple[Any, _Cursor]:
            position, cursor = state
            slot = ring.slot(position)
            boxes = [box for share in shares for box in self._boxes(share, cursor, slot)]
            ring.wait_until_empty(slot, position)
            tma.load(boxes, ring.full, ring.full_index(slot, lane))
            onward = cursor._replace(remaining=cursor.remaining - DEPTH)
            return position + 1, lax.cond(onward.remaining > 0, lambda: onward, lambda: self._cursor(cursor.span + 1))

        first = tile.expert if self.spans.first is None else current_lanes().load(self.spans.first, tile.expert)
        return launch.plain_loop(self.steps(tile), step, (position, self._cursor(first)))[0]

    def _boxes(self, share: Share, cursor: _Cursor, slot: Any) -> list[tma.Box]:
        """A short stage is zeros, and then its rows. TMA reads no others, so no NaN in them can reach a sum."""
        height, width = share.source.shape
        row, count = cursor.end - cursor.remaining, jnp.minimum(cursor.remaining, DEPTH)
        start: tuple[Any, ...] = row, count - DEPTH
        if launch.interpreting():
            start = (jnp.where(count == DEPTH, row, height - (len(self.spans.rows) - cursor.span) * DEPTH),)
        return [
            tma.Box(
                share.source,
                (*start, share.column + column),
                len(start) - 1,
                DEPTH,
                share.target,
                slot * share.columns + column,
                share.multicast,
                view=tma.SlidingRows(height, DEPTH, width, onward=True),
            )
            for column in range(0, share.columns, BOX_COLUMNS)
        ]


def _large_enough_to_overlap(factor: jax.Array) -> jax.Array:
    missing = ceil_div(_SMALLEST_OVERLAPPED_BYTES, factor.shape[1] * factor.dtype.itemsize) - len(factor)
    return jnp.pad(factor, ((0, missing), (0, 0))) if missing > 0 else factor


def _with_last_stages(factor: jax.Array, spans: Spans) -> jax.Array:
    """The interpreter has no views. In their place, each span's last stage follows the rows, with its zeros."""
    back = jnp.arange(DEPTH, 0, -1, dtype=jnp.int32)[None]
    is_own = back <= spans.rows[:, None] % DEPTH
    stages = jnp.where(is_own[..., None], factor[spans.ends[:, None] - back], jnp.zeros((), factor.dtype))
    return jnp.concatenate([factor, stages.reshape(-1, factor.shape[1])])
