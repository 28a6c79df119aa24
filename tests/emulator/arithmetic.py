"""Instructions that only compute. A register is 32 lanes of an unsigned type of its own width, or of bool.

`assignments` decodes an instruction once, into pairs of a target and a function from the registers to its new value.
Such a function never changes an array in place, so registers may share one.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np

from tests.emulator.machine import Unmodelled
from tests.emulator.program import bits_in, elements, literal

UNSIGNED = {1: np.dtype(bool), **{bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}}
FLOATS = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(jnp.bfloat16),
    "e4m3": np.dtype(jnp.float8_e4m3fn),
    "e5m2": np.dtype(jnp.float8_e5m2),
}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_TO_INTEGER = {"rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil, "rni": np.rint}
_SMALLEST_NORMAL = 2.0**-126


@functools.cache
def _dtype(kind):
    """A packed type has two elements for each lane."""
    kind = kind.removesuffix("x2")
    return FLOATS.get(kind) or (np.dtype(f"i{bits_in(kind) // 8}") if kind[0] == "s" else UNSIGNED[bits_in(kind)])


def _is_float(kind):
    return kind.removesuffix("x2") in FLOATS


@functools.lru_cache(2**12)
def constant(value, bits):
    return np.full(32, value % 2**bits, UNSIGNED[bits])


def _then(first, second):
    if isinstance(first, np.ndarray):
        return second(first)
    return lambda registers: second(first(registers))


def _operand(instruction, name, kind):
    """Its numbers if it is a literal, and otherwise a function that gets them. Narrow floats become float32."""
    bits, dtype = bits_in(kind), _dtype(kind)
    if name[0] == "!":
        return _then(_operand(instruction, name[1:], kind), np.logical_not)
    if (value := literal(name)) is not None:
        get = constant(value, bits)
    elif instruction.program.width(name) != bits:
        get = _then(operator.itemgetter(name), operator.methodcaller("astype", UNSIGNED[bits]))
    elif dtype != UNSIGNED[bits] and dtype.itemsize >= 4:
        return lambda registers: registers[name].view(dtype)
    else:
        get = operator.itemgetter(name)
    if _is_float(kind) and dtype.itemsize < 4:
        return _then(get, lambda raw: raw.view(dtype).astype(np.float32))
    return get if dtype == UNSIGNED[bits] else _then(get, operator.methodcaller("view", dtype))


def _applied(operation, operands):
    """The commonest cases are written out, since they take most of the emulator's time."""
    are_fixed = [isinstance(each, np.ndarray) for each in operands]
    if are_fixed == [False, True]:
        first, second = operands
        return lambda registers: operation(first(registers), second)
    gets = [(lambda _, fixed=each: fixed) if isinstance(each, np.ndarray) else each for each in operands]
    if len(gets) == 1:
        return _then(gets[0], operation)
    if len(gets) == 2:
        first, second = gets
        return lambda registers: operation(first(registers), second(registers))
    return lambda registers: operation(*[get(registers) for get in gets])


def _assignment(instruction, operation, kinds, result, target=None):
    """`operation` takes the sources, as `kinds`, and returns numbers that convert to `result` as they should."""
    target, sources = target or instruction.operands[0], instruction.operands[1:]
    compute = _applied(operation, [_operand(instruction, *each) for each in zip(sources, kinds, strict=True)])
    dtype, stored = _dtype(result), UNSIGNED[instruction.program.width(target)]
    if bits_in(result) < instruction.program.width(target):
        whole = UNSIGNED[bits_in(result)] if _is_float(result) else dtype
        return [(target, lambda registers: compute(registers).astype(dtype).view(whole).astype(stored))]
    if dtype == stored:
        return [(target, lambda registers: compute(registers).astype(dtype, copy=False))]
    return [(target, lambda registers: compute(registers).astype(dtype, copy=False).view(stored))]


def _unsigned(kind):
    return kind.replace("s", "u") if kind[0] == "s" else kind


def _quotient(a, b):
    """Rounded toward zero."""
    b = np.where(b == 0, 1, b).astype(a.dtype)
    return (a - np.fmod(a, b)) // b


_WRAPPING = {  # The same bits whether or not the operands are signed.
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_INTEGER = _WRAPPING | {"div": _quotient, "rem": np.fmod, "abs": np.abs, "min": np.minimum, "max": np.maximum}
_FLOAT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "tanh": np.tanh,
}


def _plain(instruction):
    (name, *modes, kind), count = instruction.parts, len(instruction.operands) - 1
    if _is_float(kind):
        return _float(instruction)
    if name in ("mul", "mad"):
        return _integer_product(instruction)
    instruction.allow(kind, *["relu"] * (name in ("min", "max")))
    if name in _WRAPPING and instruction.program.width(instruction.operands[0]) == bits_in(kind) and "x" not in kind:
        operands = [_operand(instruction, source, _unsigned(kind)) for source in instruction.operands[1:]]
        return [(instruction.operands[0], _applied(_WRAPPING[name], operands))]
    operation = (lambda a, b: np.maximum(_INTEGER[name](a, b), 0)) if modes else _INTEGER[name]
    return _assignment(instruction, operation, [kind] * count, kind)


def _integer_product(instruction):
    name, mode, kind = instruction.parts
    instruction.allow("lo", "hi", "wide", kind)
    bits, result = bits_in(kind), _unsigned(kind)
    if mode == "lo":
        kind, multiply = result, np.multiply
    elif bits == 64:
        wrapped = np.frompyfunc(lambda a, b: (a * b >> 64) % 2**64, 2, 1)
        multiply = lambda a, b: wrapped(a, b).astype(np.uint64)  # noqa: E731
    else:
        wide, shift = _dtype(f"{kind[0]}{2 * bits}"), bits * (mode == "hi")
        result = f"u{2 * bits - shift}"
        multiply = lambda a, b: (a.astype(wide) * b >> shift).astype(_dtype(result))  # noqa: E731
    if name == "mul":
        return _assignment(instruction, multiply, [kind, kind], result)
    return _assignment(instruction, lambda a, b, c: multiply(a, b) + c, [kind, kind, result], result)


def _flushed(values):
    return np.where(np.abs(values) < _SMALLEST_NORMAL, values * 0, values)


def _directed(exact, dtype, mode):
    nearest = exact.astype(dtype)
    widened, away = nearest.astype(np.float64), {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode]
    overshoots = {"rz": np.abs(widened) > np.abs(exact), "rm": widened > exact, "rp": widened < exact}[mode]
    return np.where(overshoots, np.nextafter(nearest, dtype.type(away)), nearest)


def _with_modes(operation, modes, dtype):
    """Adds what .ftz, .sat and a rounding other than to nearest ask for."""
    direction = next((mode for mode in modes if mode in _ROUNDINGS[1:]), None)
    if not direction and "ftz" not in modes and "sat" not in modes:
        return operation

    def compute(*values):
        values = [_flushed(each) for each in values] if "ftz" in modes else values
        result = operation(*(each.astype(np.float64) for each in values))
        result = _directed(result, dtype, direction) if direction else result.astype(dtype)
        result = np.fmin(np.fmax(result, 0), 1) if "sat" in modes else result
        return _flushed(result) if "ftz" in modes else result

    return compute


def _float(instruction):
    """An approximate instruction gets the exact result."""
    name, *modes, kind = instruction.parts
    instruction.allow(kind, "f32", "approx", "full", "ftz", "sat", "NaN", *_ROUNDINGS)
    kinds = [kind] * (len(instruction.operands) - 1)
    if "f32" in modes:  # Mixed precision: the last operand and the result are float32.
        kind = kinds[-1] = "f32"
    operation = {"min": np.minimum, "max": np.maximum}[name] if "NaN" in modes else _FLOAT[name]
    if name in ("min", "max") and len(kinds) == 3:
        operation = lambda *values, pair=operation: functools.reduce(pair, values)  # noqa: E731
    return _assignment(instruction, _with_modes(operation, modes, _dtype(kind)), kinds, kind)


def _move(instruction):
    _, kind = instruction.parts
    (targets, sources), bits = map(elements, instruction.operands), bits_in(kind)
    each, whole = bits // len(sources), UNSIGNED[bits]
    parts = [_operand(instruction, name, "pred" if bits == 1 else f"b{each}") for name in sources]
    if len(sources) > 1:
        return [(targets[0], _applied(lambda *parts: np.array(parts).T.copy().view(whole).ravel(), parts))]
    if len(targets) == 1:
        return [(targets[0], _applied(np.asarray, parts) if isinstance(parts[0], np.ndarray) else parts[0])]
    piece = bits // len(targets)
    return [
        (target, _applied(lambda value, shift=index * piece: (value >> shift).astype(UNSIGNED[piece]), parts))
        for index, target in enumerate(targets)
        if target != "_"
    ]


def _shift(instruction):
    """NumPy, too, takes a count past the width as the width."""
    (name, kind), (target, value, count) = instruction.parts, instruction.operands
    dtype, stored = _dtype(kind), UNSIGNED[bits_in(kind)]
    count = _then(_operand(instruction, count, "u32"), lambda count: np.minimum(count, 64).astype(dtype))
    compute = _applied(np.left_shift if name == "shl" else np.right_shift, [_operand(instruction, value, kind), count])
    return [(target, compute if dtype == stored else _then(compute, operator.methodcaller("view", stored)))]


def _funnel_shift(instruction):
    _, direction, mode, kind = instruction.parts

    def shift(low, high, count):
        count, both = count & 31 if mode == "wrap" else np.minimum(count, 32), high.astype(np.uint64) << 32 | low
        return both << count >> 32 if direction == "l" else both >> count

    return _assignment(instruction, shift, [kind] * 3, kind)


def _extract(instruction):
    _, kind = instruction.parts
    wide = _dtype(f"{kind[0]}64")

    def extract(value, start, length):
        length = (length & 255).astype(wide)
        field = value.astype(wide) >> (start & 255).astype(wide)
        return field << 64 - length >> 64 - length

    return _assignment(instruction, extract, [kind, "u32", "u32"], kind)


def _insert(instruction):
    _, kind = instruction.parts

    def insert(field, base, start, length):
        start, length = ((each & 255).astype(base.dtype) for each in (start, length))
        mask = (np.ones_like(base) << length) - 1 << start
        return base & ~mask | field << start & mask

    return _assignment(instruction, insert, [kind, kind, "u32", "u32"], kind)


def _count(instruction):
    name, kind = instruction.parts

    def leading_zeros(value):
        return np.array([bits_in(kind) - each.bit_length() for each in value.tolist()])

    return _assignment(instruction, np.bitwise_count if name == "popc" else leading_zeros, [kind], "u32")


def _logic_table(instruction):
    instruction.allow("b32")

    def look_up(a, b, c, table):
        rows = [row for row in range(8) if table[0] >> row & 1]
        terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
        return functools.reduce(operator.or_, terms, a & 0)

    return _assignment(instruction, look_up, ["b32"] * 4, "b32")


_NIBBLES, _LANE_BYTES = np.uint32([0, 4, 8, 12]), 8 * np.arange(32)[:, None]


def _permute(instruction):
    """Each nibble of the selector picks one of 8 bytes, and its high bit spreads that byte's sign."""
    instruction.allow("b32")

    def choices(selector):
        nibbles = selector[:, None] >> _NIBBLES & 15
        return _LANE_BYTES + (nibbles & 7), nibbles > 7 if (nibbles > 7).any() else None

    def permute(low, high, indices, spreads):
        chosen = np.array([low, high]).T.copy().view(np.uint8).take(indices)
        return (chosen if spreads is None else np.where(spreads, (chosen >> 7) * 255, chosen)).view(np.uint32).ravel()

    low, high, selector = (_operand(instruction, name, "b32") for name in instruction.operands[1:])
    if isinstance(selector, np.ndarray):
        fixed = choices(selector)
        return [(instruction.operands[0], _applied(lambda low, high: permute(low, high, *fixed), [low, high]))]
    return [(instruction.operands[0], _applied(lambda a, b, c: permute(a, b, *choices(c)), [low, high, selector]))]


def _compare(instruction):
    _, order, *modes, kind = instruction.parts
    instruction.allow(order, kind, "and", "or", "xor")

    def compare_floats(a, b):
        unordered = (a != a) | (b != b)
        if order in ("nan", "num"):
            return unordered == (order == "nan")
        return np.where(unordered, order.endswith("u"), _ORDERS[order[:2]](a, b))

    if "|" in instruction.operands[0] or kind.endswith("x2"):
        raise Unmodelled(f"two results in {instruction}")
    compare = compare_floats if _is_float(kind) else _ORDERS[order]
    if not modes:
        return _assignment(instruction, compare, [kind, kind], "pred")
    return _assignment(instruction, lambda a, b, c: _WRAPPING[modes[0]](compare(a, b), c), [kind, kind, "pred"], "pred")


def _convert(instruction):
    """With two sources, the first goes into the upper half."""
    _, *modes, target, source = instruction.parts
    instruction.allow(target, source, *_ROUNDINGS, *_TO_INTEGER, "ftz", "sat", "satfinite")
    dtype, kinds = _dtype(target), [source] * (len(instruction.operands) - 1)
    convert = (lambda high, low: np.array([low, high]).T.ravel()) if len(kinds) == 2 else np.asarray
    for mode in modes:
        convert = _after(convert, _TO_INTEGER[mode]) if mode in _TO_INTEGER else convert
    if _is_float(target):
        if "satfinite" in modes:
            largest = float(jnp.finfo(dtype).max)
            convert = _after(convert, lambda value: np.clip(value, -largest, largest))
        convert = _with_modes(convert, modes, dtype)
    elif _is_float(source) or "sat" in modes:
        convert = _after(convert, functools.partial(_saturated, limits=np.iinfo(dtype)))
    return _assignment(instruction, convert, kinds, target)


def _after(first, second):
    return lambda *values: second(first(*values))


def _saturated(values, limits):
    clamped = [0 if each != each else int(min(max(each, limits.min), limits.max)) for each in values.tolist()]
    return np.array(clamped, limits.dtype)


def _select(instruction):
    kind = f"b{bits_in(instruction.parts[-1])}"
    return _assignment(instruction, lambda a, b, condition: np.where(condition, a, b), [kind, kind, "pred"], kind)


def _to_other_space(instruction):
    """An address is the same number in its own state space and in the generic one."""
    return _assignment(instruction, np.asarray, [instruction.parts[-1]], instruction.parts[-1])


ARITHMETIC = dict.fromkeys([*_INTEGER, *_FLOAT, "mad"], _plain) | {
    "mov": _move,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract,
    "bfi": _insert,
    "popc": _count,
    "clz": _count,
    "lop3": _logic_table,
    "prmt": _permute,
    "setp": _compare,
    "cvt": _convert,
    "cvta": _to_other_space,
    "selp": _select,
}


def assignments(instruction):
    pairs = ARITHMETIC[instruction.parts[0]](instruction)
    if not instruction.guard:
        return pairs
    holds = _operand(instruction, instruction.guard, "pred")

    def guarded(target, compute):
        return target, lambda registers: np.where(holds(registers), compute(registers), registers[target])

    return [guarded(*pair) for pair in pairs]
