"""Decodes e2m1 and its scales in NVIDIA's own instructions. No interpreter runs these."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_gemm._backends.triton.decoders import fp8_as_float16, interleaved
from pallas_gemm._backends.triton.launch import native
from pallas_gemm._core import Device
from pallas_gemm._formats import E4M3


def _on_fours(text: str, dtype: DTypeLike, *tiles: jax.Array) -> jax.Array:
    """Runs PTX on four elements at a time. They fill as many registers as one has bytes, the result's first."""
    result = jax.ShapeDtypeStruct(tiles[0].shape, dtype)
    registers = ["=r"] * result.dtype.itemsize + ["r"] * sum(tile.dtype.itemsize for tile in tiles)
    return native().inline_ptx(text, ",".join(registers), 4, *tiles, result=result)


def scaled_e2m1(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """Bytes of e2m1 times the bfloat16 scales of their blocks, in NVIDIA's instructions for two bfloat16 at a time.

    A byte is what one register of a matrix instruction holds. So, unlike with words, Triton decodes straight into those
    registers, and not into shared memory.
    """
    rows, blocks = scales.shape
    scales = jnp.broadcast_to(scales[:, :, None], (rows, blocks, codes.shape[1] // blocks)).reshape(codes.shape)
    # SM80 multiplies bfloat16 only by an fma, to which -0 adds nothing.
    text = (
        "{ .reg .b32 low, unit, none, twice, p<4>; .reg .b16 s<4>; mov.b32 unit, 0x7E807E80; mov.b32 none, 0x80008000;"
    )
    text += " shl.b32 low, $4, 4; mov.b32 {s0, s1}, $5; mov.b32 {s2, s3}, $6;"
    for i in range(4):
        # Each nibble goes under eight copies of its sign. Moved into place, it is its number over `unit`, 2^126.
        text += (
            f" prmt.b32 p{i}, low, $4, {0xC480 + 0x1111 * i}; shl.b32 p{i}, p{i}, 2; and.b32 p{i}, p{i}, 0x81C081C0;"
        )
        text += f" mov.b32 twice, {{s{i}, s{i}}};"
        text += "".join(f" fma.rn.bf16x2 p{i}, p{i}, {factor}, none;" for factor in ("unit", "twice"))
    text += "".join(f" mov.b32 ${i}, p{i};" for i in range(4)) + " }"
    pairs = _on_fours(text, jnp.uint32, codes, scales)
    return interleaved(
        [lax.bitcast_convert_type(half.astype(jnp.uint16), jnp.bfloat16) for half in (pairs, pairs >> 16)]
    )


def scales_as_bfloat16(codes: jax.Array, dtype: np.dtype | None, device: Device) -> jax.Array:
    """Bytes of e4m3 or e8m0, exactly, on NVIDIA."""
    if dtype == E4M3:
        return fp8_as_float16(codes, E4M3, device).astype(jnp.float32).astype(jnp.bfloat16)
    # A code is an exponent. But 0 is the subnormal 2^-127, and adding 0 times infinity turns 255 into NaN.
    text = "{ .reg .b32 least, zero, p<2>; mov.b32 least, 0x00400040; mov.b32 zero, 0;"
    for i in range(2):
        text += f" prmt.b32 p{i}, $2, 0, {0x4140 + 0x202 * i}; shl.b32 p{i}, p{i}, 7; max.bf16x2 p{i}, p{i}, least;"
    text += " fma.rn.bf16x2 $0, p0, zero, p0; fma.rn.bf16x2 $1, p1, zero, p1; }"
    return _on_fours(text, jnp.bfloat16, codes)
