"""The quantized formats, each described once."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np

type Rounding = Literal["exact", "up", "floor"]

E4M3 = np.dtype(jnp.float8_e4m3fn)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
UINT8 = np.dtype(np.uint8)
FLOAT_SCALES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


@dataclasses.dataclass(frozen=True)
class Format:
    """An element is `value * scale of its block`, times a global scale if there is one."""

    name: str
    bits: int  # 8 is e4m3fn. 4 is e2m1, two to a byte with the even k in the low nibble.
    block_rows: int
    block_k: int
    scale_dtype: np.dtype | None  # None stands for any of `FLOAT_SCALES`.
    default_rounding: Rounding
    has_global_scale: bool = False
    partial_blocks: bool = False  # Whether K may end inside a block.

    @property
    def values_dtype(self) -> np.dtype:
        """As stored."""
        return E4M3 if self.bits == 8 else UINT8

    @property
    def values_per_byte(self) -> int:
        return 8 // self.bits

    @property
    def largest_value(self) -> float:
        return 448.0 if self.bits == 8 else 6.0

    @property
    def largest_exponent(self) -> int:
        return math.floor(math.log2(self.largest_value))

    @property
    def scale_dtypes(self) -> tuple[np.dtype, ...]:
        """Every type that scales may come in."""
        return FLOAT_SCALES if self.scale_dtype is None else (self.scale_dtype, UINT8)

    @property
    def by_row(self) -> "Format":
        """The format of the same values with scales of its own for each row."""
        return self if self.block_rows == 1 else FORMATS["fp8_1x128"]

    def logical_shape(self, values_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*values_shape[:-1], values_shape[-1] * self.values_per_byte)

    def values_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // self.values_per_byte)

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *leading, rows, k = shape
        return (*leading, -(-rows // self.block_rows), -(-k // self.block_k))


FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format("fp8_1x128", 8, 1, 128, None, "exact", partial_blocks=True),
        Format("fp8_128x128", 8, 128, 128, None, "exact", partial_blocks=True),
        Format("mxfp8", 8, 1, 32, E8M0, "up"),
        Format("mxfp4", 4, 1, 32, E8M0, "up"),
        Format("nvfp4", 4, 1, 16, E4M3, "exact", has_global_scale=True),
    )
}


def format_named(argument: str, name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{argument}: got {name!r}, expected one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]
