"""What the "xla" product and weight gradient share: how they call a dot, and groups cut into blocks of one height."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import SKIPPED

HEIGHTS = (8, 16, 32, 64, 128, 256, 512, 1024)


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


@dataclasses.dataclass(frozen=True)
class Blocks:
    starts: jax.Array
    ends: jax.Array
    experts: jax.Array
    counts: jax.Array
    counts_through: jax.Array
    m: int
    height: int

    @classmethod
    def of(cls, starts: jax.Array, ends: jax.Array, experts: jax.Array, m: int, height: int) -> "Blocks":
        counts = jnp.where(experts == SKIPPED, 0, -((starts - ends) // height))
        return cls(starts, ends, experts, counts, jnp.cumsum(counts, dtype=jnp.int32), m, height)

    @property
    def count(self) -> jax.Array:
        return self.counts_through[-1]

    def block(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Its expert, its first row, and which of its rows it answers for. A block never passes the last row."""
        group = jnp.searchsorted(self.counts_through, index, side="right", method="compare_all")
        start = self.starts[group] + (index - self.counts_through[group] + self.counts[group]) * self.height
        first_row = jnp.minimum(start, self.m - self.height)
        rows = first_row + jnp.arange(self.height, dtype=jnp.int32)
        return self.experts[group], first_row, (rows >= start) & (rows < self.ends[group])
