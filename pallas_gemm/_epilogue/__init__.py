"""The public ways to describe an epilogue."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

type Gating = Literal["halves", "interleaved"]


@jax.tree_util.register_static
class Index(enum.Enum):
    """An operand that stands for each element's position in the result."""

    ROW = "row"
    COLUMN = "column"

    def __repr__(self) -> str:
        return f"pg.{self.name}"


ROW = Index.ROW
COLUMN = Index.COLUMN


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PerExpert:
    array: Any


def per_expert(array: Any) -> PerExpert:
    """An epilogue operand of which each row gets `array[expert]`: shaped `[E]`, `[E, 1]` or `[E, N]`."""
    return PerExpert(array)


@jax.tree_util.register_pytree_node_class
class Epilogue:
    """Applies `fn(acc, *operands)` to each element, or `fn(gate, up, *operands)` if gated.

    An operand is an array that broadcasts against the result, `per_expert(array)`, `ROW` or `COLUMN`.
    The gate is the first half of the columns (`"halves"`) or the even ones (`"interleaved"`).
    """

    def __init__(self, fn: Callable[..., Any], *operands: Any, gated: Gating | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"epilogue: got fn of type {type(fn).__name__}, expected a function")
        if gated not in (None, "halves", "interleaved"):
            raise ValueError(f"gated: got {gated!r}, expected None, 'halves' or 'interleaved'")
        self.fn = fn
        self.operands = operands
        self.gated = gated

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.operands, (self.fn, self.gated)

    @classmethod
    def tree_unflatten(cls, static: Any, operands: Any) -> "Epilogue":
        return cls(static[0], *operands, gated=static[1])


@dataclasses.dataclass(frozen=True)
class Swiglu:
    alpha: float
    limit: float | None
    up_shift: float

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        if isinstance(self.up_shift, jax.Array) or self.up_shift:
            up = up + self.up_shift
        return gate * jax.nn.sigmoid(self.alpha * gate) * up


def swiglu(
    layout: Gating = "halves", alpha: float = 1.0, limit: float | None = None, up_shift: float = 0.0
) -> Epilogue:
    """The gated epilogue `g * sigmoid(alpha * g) * (u + up_shift)`.

    A `limit` caps `g` from above and `u` on both sides.
    """
    if layout not in ("halves", "interleaved"):
        raise ValueError(f"layout: got {layout!r}, expected 'halves' or 'interleaved'")
    return Epilogue(Swiglu(_unwrapped(alpha), _unwrapped(limit), _unwrapped(up_shift)), gated=layout)


def _unwrapped(number: Any) -> Any:
    """JAX would wrap an integer that int32 cannot hold."""
    return float(number) if isinstance(number, int | np.integer) else number
