"""Conversions and arithmetic on registers."""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math

from pallas_gemm._backends.mosaic.ptx.values import Int, asm, constant, integer_type, vector
from pallas_gemm._backends.mosaic.ptx.warp import in_register
from pallas_gemm._backends.mosaic.types import Register


def add_floats(values: Sequence[Register]) -> Register:
    """As a balanced tree, which is shorter than a chain and as fixed in its order."""
    half = len(values) // 2
    return arith.addf(add_floats(values[:half]), add_floats(values[half:])) if half else values[0]


def mov_b64(low: Register, high: Register) -> Register:
    return asm("mov.b64 $0, {$1, $2};", low, high, returns=integer_type(64), pure=True)


def cvt_pair(kind: str, low: Register, high: Register) -> Register:
    """Rounds two float32 into one register of `kind`, "bf16" or "f16"."""
    return asm(f"cvt.rn.{kind}x2.f32 $0, $1, $2;", high, low, returns=integer_type(), pure=True)


def prmt(first: Int, second: Int, selector: Int) -> Int:
    return Int(asm("prmt.b32 $0, $1, $2, $3;", first, second, selector, returns=integer_type(), pure=True))


def prmt_byte(word: Int, index: Int) -> Int:
    return Int(asm("prmt.b32 $0, $1, 0, $2;", word, index + 0x4440, returns=integer_type(), pure=True))


def prmt_zip(first: Int, second: Int) -> list[Int]:
    """Both low halves in one register, and both high halves in another."""
    texts = [f"prmt.b32 $0, $1, $2, {selector};" for selector in (0x5410, 0x7632)]
    return [Int(asm(text, first, second, returns=integer_type(), pure=True)) for text in texts]


def widen_float4_pair(bits: Int, shift: int, factors: Sequence[Int]) -> Int:
    """Two e2m1 values 16 bits apart, as bfloat16s 2^-126 times as large, and then times each pair of `factors`.

    It is one piece of text because a kernel has hundreds of them, and compile time follows the number of pieces.
    ptxas shares the work that neighbouring pairs have in common.
    """
    # One copy of a byte puts its high nibble's magnitude in place, and another the sign. The low one is 4 bits short.
    copies = "shl.b32 $0, $1, 2; shl.b32 signs, $1, 8;" if shift < 8 else "shr.u32 $0, $1, 6; mov.b32 signs, $1;"
    text = f"{{ .reg .b32 signs; {copies} lop3.b32 $0, $0, signs, 0x01DC01DC, 0xE4; }}"
    text += " shl.b32 $0, $0, 4;" * (shift % 8 == 0) + " and.b32 $0, $0, 0x81C081C0;"
    text += "".join(f" mul.rn.bf16x2 $0, $0, ${2 + index};" for index in range(len(factors)))
    return Int(asm(text, bits, *factors, returns=integer_type(), pure=True))


FLOAT4_DIVISOR = 32


def look_up_float4_pair(bits: Int, second: bool, scale: Int) -> Int:
    """The two e2m1 values in the first or second byte, as bfloat16s, times `scale` over `FLOAT4_DIVISOR`.

    prmt looks up four nibbles at once, and gives 0 for one with its top bit set. So one table serves each sign. They
    hold the last bits of 0.75 + value / 32, and one exact fma takes the 0.75 off.
    """
    text = f"""{{ .reg .b32 negative, offset;
        prmt.b32 $0, $3, 0x70605850, $1;
        xor.b32 negative, $1, 0x8888; prmt.b32 negative, $4, 0x10202830, negative;
        add.u32 $0, $0, negative; prmt.b32 $0, $0, $5, {0x4342 if second else 0x4140};
        mov.b32 offset, 0xBF40BF40; mul.rn.bf16x2 offset, offset, $2; fma.rn.bf16x2 $0, $0, $2, offset; }}"""
    constants = (in_register(Int.of(each)) for each in (0x4C484440, 0x34383C40, 0x3F))
    return Int(asm(text, bits, scale, *constants, returns=integer_type(), pure=True))


def widen_int4_pair(kind: str, bits: Int, mask: int, base: int, factor: Int, offset: Int, scale: Sequence[Int]) -> Int:
    """Takes `bits & mask | base` for two floats, times `factor` plus `offset`, and then times the sum of `scale`."""
    text = f"lop3.b32 $0, $1, {mask:#010x}, {base}, 0xEA; fma.rn.{kind}x2 $0, $0, $2, $3;"
    if len(scale) == 2:
        text += f" {{ .reg .b32 low; mul.rn.{kind}x2 low, $0, $5; fma.rn.{kind}x2 $0, $0, $4, low; }}"
    elif scale:
        text += f" mul.rn.{kind}x2 $0, $0, $4;"
    return Int(asm(text, bits, factor, offset, *scale, returns=integer_type(), pure=True))


def fma_pair(kind: str, left: Int, right: Int, addend: Int) -> Int:
    return Int(asm(f"fma.rn.{kind}x2 $0, $1, $2, $3;", left, right, addend, returns=integer_type(), pure=True))


def widen_int8_pair(bits: Int, high: bool) -> Int:
    """Two bytes as two float16. Each goes into the last bits of 1024 with 128 added, and then 1152 comes off."""
    text = f"prmt.b32 $0, $1, 0x64646464, {0x4342 if high else 0x4140}; sub.rn.f16x2 $0, $0, $2;"
    return Int(asm(text, bits ^ 0x80808080, Int.of(0x64806480), returns=integer_type(), pure=True))


def cvt_float8_pair(encoding: str, bits: Int, high: bool = False) -> Int:
    """Two bytes, "e4m3" or "e5m2", as two float16."""
    text = f"{{ .reg .b16 half<2>; mov.b32 {{half0, half1}}, $1; cvt.rn.f16x2.{encoding}x2 $0, half{int(high)}; }}"
    return Int(asm(text, bits, returns=integer_type(), pure=True))


def cvt_f16_pair(bits: Int) -> list[Register]:
    """Two float16, as float32."""
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return list(asm(text, bits, returns=[ir.F32Type.get()] * 2, pure=True))


def widen_bfloat16_pair(bits: Int) -> list[Register]:
    return [(bits * 2**16).as_float(), (bits & 0xFFFF0000).as_float()]


def cvt_to_e4m3(values: Sequence[Register]) -> Int:
    """Rounds four float32 into one register. They saturate, and NaN stays NaN."""
    convert = "cvt.rn.satfinite.e4m3x2.f32"
    text = f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
    return Int(asm(text, *values, returns=integer_type(), pure=True))


def cvt_e4m3_pair(low: Register, high: Register) -> Register:
    """As the last, for two float32 and 16 bits."""
    return asm("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", high, low, returns=integer_type(16), pure=True)


def float_instruction(name: str, *values: Register) -> Register:
    operands = vector(0, len(values) + 1).strip("{}")
    return asm(f"{name}.f32 {operands};", *values, returns=values[0].type, pure=True)


def cvt_rzi(value: Register, signed: bool) -> Register:
    """Saturates, and turns NaN into 0, as XLA does."""
    return asm(f"cvt.rzi.{'s' if signed else 'u'}32.f32 $0, $1;", value, returns=integer_type(), pure=True)


def exceeds(value: Register, limit: float) -> Int:
    """It compares the magnitude."""
    return Int(arith.cmpf(arith.CmpFPredicate.OGT, math.absf(value), constant(value.type, limit)))
