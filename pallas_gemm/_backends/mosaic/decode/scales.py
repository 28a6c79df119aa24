"""Where a weight's scale lies, and what its bits mean."""

from collections.abc import Callable

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Register
from pallas_gemm._backends.operands import LARGEST_AXIS
from pallas_gemm._formats import FORMATS, Format
from pallas_gemm._formats.qarray import QArray


def block_length(format: Format | None) -> int:
    """So many elements of K are decoded alike."""
    return (format and format.block_k) or LARGEST_AXIS


def first_element(w: QArray, expert: Int, column: Int) -> Int:
    """Where a column's scales start. Columns past the end take the last one's."""
    _, rows, count = w.scales.shape
    row = (column // FORMATS[w.format].block_rows).at_most(rows - 1)
    return (expert.widened() * rows + row.widened()) * count


def as_float(w: QArray, bits: Int) -> Register:
    return _FLOAT_OF_BITS[(FORMATS[w.format].scale_dtype or w.scales.dtype).name](bits)


def _e8m0(byte: Int) -> Register:
    # A shift alone would make byte 0 zero, where it is 2^-127, and byte 255 infinity, where it is NaN.
    is_special = (byte < 1) | (byte >= 255)
    return Int(is_special.choose((byte * 2**23 + 2**22).value, (byte * 2**23).value)).as_float()


_FLOAT_OF_BITS: dict[str, Callable[[Int], Register]] = {
    "float32": Int.as_float,
    "bfloat16": lambda bits: ptx.widen_bfloat16_pair(bits)[0],
    "float16": lambda bits: ptx.cvt_f16_pair(bits)[0],
    "float8_e4m3fn": lambda bits: ptx.cvt_f16_pair(ptx.cvt_float8_pair("e4m3", bits))[0],
    "float8_e8m0fnu": _e8m0,
}
