"""Instructions that only compute. A register holds 32 lanes of uint64."""

import functools
import operator

import jax.numpy as jnp
import numpy as np

from tests.emulator.program import elements

_FLOATS = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": jnp.bfloat16,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
}
_ORDERS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


@functools.cache
def bits_in(kind):
    if kind == "pred":
        return 1
    base = kind.removesuffix("x2")
    return (8 * np.dtype(_FLOATS[base]).itemsize if base in _FLOATS else int(base[1:])) * (1 + (base != kind))


def decode(raw, kind):
    """As float64, int64 or uint64. A packed type gives `[2, 32]`."""
    bits = bits_in(kind)
    if kind.endswith("x2"):
        return np.stack([decode(raw >> np.uint64(shift), kind[:-2]) for shift in (0, bits // 2)])
    if kind in _FLOATS:
        return raw.astype(f"u{bits // 8}").view(_FLOATS[kind]).astype(np.float64)
    if kind[0] == "s":
        return raw.astype(f"i{bits // 8}").astype(np.int64)
    return raw & np.uint64(2**bits - 1)


def encode(values, kind):
    bits = bits_in(kind)
    if kind.endswith("x2"):
        return encode(values[0], kind[:-2]) | encode(values[1], kind[:-2]) << np.uint64(bits // 2)
    if kind in _FLOATS:
        return values.astype(_FLOATS[kind]).view(f"u{bits // 8}").astype(np.uint64)
    return values.astype(np.uint64) & np.uint64(2**bits - 1)


def _divide(a, b):
    if a.dtype == np.float64:
        return a / b
    whole = np.abs(a) // np.maximum(np.abs(b), 1)
    return np.where((a < 0) != (b < 0), -whole, whole) if a.dtype == np.int64 else whole


_PLAIN = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "div": _divide,
    "rem": lambda a, b: a - _divide(a, b) * b,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "popc": np.bitwise_count,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a**-0.5,
    "tanh": np.tanh,
}


def _plain(warp, instruction):
    (name, *modes, kind), (_, *sources) = instruction.parts, instruction.operands
    values = [decode(warp.get(source), kind) for source in sources]
    if "f32" in modes:  # Mixed precision: the last operand and the result are float32.
        kind, values[-1] = "f32", decode(warp.get(sources[-1]), "f32")
    if "hi" in modes:
        if bits_in(kind) > 32:
            return np.array([int(a) * int(b) >> 64 & 2**64 - 1 for a, b in zip(*values, strict=True)], np.uint64)
        return encode(values[0] * values[1] >> bits_in(kind), kind)
    if "wide" in modes:
        kind = f"{kind[0]}{2 * bits_in(kind)}"
        values[2:] = [decode(warp.get(source), kind) for source in sources[2:]]
    operation = {"min": np.minimum, "max": np.maximum}[name] if "NaN" in modes else _PLAIN[name]
    return encode(operation(*values), kind)


def _move(warp, instruction):
    target, source = instruction.operands
    bits = bits_in(instruction.parts[-1])
    parts = [warp.get(name) for name in elements(source)]
    each = bits // len(parts)
    whole = sum((part & np.uint64(2**each - 1)) << np.uint64(index * each) for index, part in enumerate(parts))
    count = len(elements(target))
    return [whole >> np.uint64(index * bits // count) & np.uint64(2 ** (bits // count) - 1) for index in range(count)]


def _shift(warp, instruction):
    kind = instruction.parts[-1]
    value, count = decode(warp.get(instruction.operands[1]), kind), warp.get(instruction.operands[2]) & 0xFFFFFFFF
    count = np.minimum(count, 63).astype(value.dtype)
    return encode(value << count if instruction.parts[0] == "shl" else value >> count, kind)


def _funnel_shift(warp, instruction):
    low, high, count = (decode(warp.get(name), "u32") for name in instruction.operands[1:])
    count, both = count & 31 if "wrap" in instruction.parts else np.minimum(count, 32), high << 32 | low
    return encode(both << count >> 32 if "l" in instruction.parts else both >> count, "u32")


def _extract(warp, instruction):
    kind, (value, start, length) = instruction.parts[-1], map(warp.get, instruction.operands[1:])
    top = value << (64 - start - length)
    return encode(
        top.astype(np.int64) >> (64 - length).astype(np.int64) if kind[0] == "s" else top >> (64 - length), kind
    )


def _permute(warp, instruction):
    low, high, selector = (decode(warp.get(name), "u32") for name in instruction.operands[1:])
    result = np.zeros(32, np.uint64)
    for place in range(4):
        choice = selector >> 4 * place & 15
        byte = (high << 32 | low) >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _compare(warp, instruction):
    _, order, *modes, kind = instruction.parts
    a, b = (decode(warp.get(name), kind) for name in instruction.operands[1:3])
    unordered = (a != a) | (b != b)
    if order in ("nan", "num"):
        holds = unordered == (order == "nan")
    else:
        holds = np.where(unordered, order.endswith("u"), _ORDERS[order[:2]](a, b))
    for name in instruction.operands[3:]:
        other = (warp.get(name.lstrip("!")) & 1 == 1) != name.startswith("!")
        holds = getattr(np, f"logical_{modes[0]}")(holds, other)
    return holds.astype(np.uint64)


def _convert(warp, instruction):
    *modes, target, source = instruction.parts
    values = [decode(warp.get(name), source) for name in instruction.operands[1:]]
    value = np.stack(values[::-1]) if len(values) > 1 else values[0]
    for mode, rounding in (("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil), ("rni", np.rint)):
        value = rounding(value) if mode in modes else value
    if value.dtype == np.float64 and target[0] in "su":
        limits = np.iinfo(f"{target[0].replace('s', 'i')}{bits_in(target) // 8}")
        value = np.clip(np.nan_to_num(value), limits.min, limits.max).astype(np.int64)
    raw = encode(value, target)
    return decode(raw, target).astype(np.uint64) if target[0] == "s" else raw


def _select(warp, instruction):
    if_true, if_false, condition = map(warp.get, instruction.operands[1:])
    return np.where(condition & 1, if_true, if_false)


ARITHMETIC = dict.fromkeys(_PLAIN, _plain) | {
    "mov": _move,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract,
    "prmt": _permute,
    "setp": _compare,
    "cvt": _convert,
    "cvta": lambda warp, instruction: warp.get(instruction.operands[1]),
    "selp": _select,
}
