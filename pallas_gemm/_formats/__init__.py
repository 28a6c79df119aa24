"""The quantized formats, each described once."""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_gemm._formats.encodings import FP4, FP8, INT4, INT8, Encoding

type Rounding = Literal["exact", "up", "floor"]

E4M3 = np.dtype(jnp.float8_e4m3fn)
FNUZ = np.dtype(jnp.float8_e4m3fnuz)  # The FP8 of gfx942. Only plain operands have it.
E8M0 = np.dtype(jnp.float8_e8m0fnu)
UINT8 = np.dtype(np.uint8)
FLOAT_SCALES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


class Side(NamedTuple):
    """An array beside the values: one entry for each block, or else one that broadcasts to `[..., R, 1]`."""

    name: str  # Of the field in `QArray`.
    dtypes: tuple[np.dtype, ...]
    per_block: bool = True
    optional: bool = False


GLOBAL_SCALE = Side("global_scale", FLOAT_SCALES[:1], per_block=False)
ZEROS = Side("zeros", (UINT8,), optional=True)


@dataclasses.dataclass(frozen=True)
class Format:
    """An element is `(value - zero point) * scale` with those of its block, times a global scale if there is one."""

    name: str
    encoding: Encoding
    block_rows: int
    block_k: int | None  # None stands for all of K.
    scale_dtype: np.dtype | None = None  # None stands for any of `FLOAT_SCALES`.
    default_rounding: Rounding = "exact"
    other_sides: tuple[Side, ...] = ()
    partial_blocks: bool = False  # Whether K may end inside a block.

    @property
    def bits(self) -> int:
        return self.encoding.bits

    @property
    def values_dtype(self) -> np.dtype:
        return self.encoding.dtype

    @property
    def values_per_byte(self) -> int:
        return 8 // self.bits

    @property
    def k_unit(self) -> int:
        """K is made of runs of this length, and may be cut only between them."""
        return self.block_k or self.values_per_byte

    @property
    def has_global_scale(self) -> bool:
        return GLOBAL_SCALE in self.other_sides

    @property
    def scale_dtypes(self) -> tuple[np.dtype, ...]:
        return FLOAT_SCALES if self.scale_dtype is None else (self.scale_dtype, UINT8)

    @property
    def sides(self) -> tuple[Side, ...]:
        return Side("scales", self.scale_dtypes), *self.other_sides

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
        return (*leading, -(-rows // self.block_rows), -(-k // self.block_k) if self.block_k else 1)


FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format("fp8_1x128", FP8, 1, 128, partial_blocks=True),
        Format("fp8_128x128", FP8, 128, 128, partial_blocks=True),
        Format("fp8_1xK", FP8, 1, None),
        Format("mxfp8", FP8, 1, 32, E8M0, "up"),
        Format("mxfp4", FP4, 1, 32, E8M0, "up"),
        Format("nvfp4", FP4, 1, 16, E4M3, other_sides=(GLOBAL_SCALE,)),
        *(Format(f"int8_1x{k or 'K'}", INT8, 1, k) for k in (128, None)),
        *(Format(f"int4_1x{k or 'K'}", INT4, 1, k, other_sides=(ZEROS,)) for k in (32, 64, 128, None)),
    )
}


def format_named(argument: str, name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{argument}: got {name!r}, expected one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]
