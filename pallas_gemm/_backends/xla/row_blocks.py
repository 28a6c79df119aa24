"""What the "xla" product and weight gradient share: how they call a dot, and groups cut into blocks of one height."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core import SKIPPED, Device

HEIGHTS = (8, 16, 32, 64, 128, 256, 512, 1024)
# It takes a block's expert, its first row, which of its rows it answers for, and the carry.
type Visit[C] = Callable[[jax.Array, jax.Array, jax.Array, C], C]


def height_for(m: int, groups: int) -> int:
    # Each block touches a whole expert, and each group wastes half a block: the mean group balances the two.
    return next((rows for rows in HEIGHTS if rows >= m / (groups or 1)), HEIGHTS[-1])


def dot(subscripts: str, left: jax.Array, right: jax.Array, precision: lax.PrecisionLike, device: Device) -> jax.Array:
    """An einsum of two operands of one type, with float32 sums."""
    # bfloat16 and float16 meet in float32, and must lose nothing there.
    precision = precision or (lax.Precision.HIGHEST if left.dtype == jnp.float32 else "default")
    if device.platform == "cpu" or device.simulated:
        # XLA folds neighbouring transposes into a bfloat16 dot, which a CPU then cannot run. Barriers do not stop it.
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def fold_blocks[C](visit: Visit[C], carry: C, spans: Sequence[jax.Array], m: int, height: int) -> C:
    """Visits each block of the spans that have an expert. `spans` holds their starts, their ends and their experts."""
    starts, ends, experts = spans
    counts = jnp.where(experts == SKIPPED, 0, -((starts - ends) // height))
    through = jnp.cumsum(counts, dtype=jnp.int32)

    def take_block(index: jax.Array, carry: C) -> C:
        span = jnp.searchsorted(through, index, side="right", method="compare_all")
        start = starts[span] + (index - through[span] + counts[span]) * height
        first_row = jnp.minimum(start, m - height)  # A block never passes the last row.
        rows = first_row + jnp.arange(height, dtype=jnp.int32)
        return visit(experts[span], first_row, (rows >= start) & (rows < ends[span]), carry)

    return lax.fori_loop(jnp.int32(0), through[-1], take_block, carry)
