"""Evaluates an epilogue's program on fragments, register by register.

Every float is held as float32, and rounded after each step whose type is narrower.
"""

import math as host_math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import fragments
from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._backends.mosaic.types import Fragment, Lowered, Register
from pallas_gemm._compat.mosaic_lowering import Lowering, native
from pallas_gemm._epilogue.program import Constant, Program, Step

_BOOL = np.dtype(bool)
_F, _I = arith.CmpFPredicate, arith.CmpIPredicate


def _like(value: Register, number: float) -> Register:
    return ptx.constant(value.type, float(number) if isinstance(value.type, ir.FloatType) else int(number))


def _instruction(name: str) -> Callable[..., Register]:
    return lambda *values: ptx.float_instruction(name, *values)


def _logistic(value: Register) -> Register:
    power = ptx.float_instruction("ex2.approx.ftz", arith.mulf(value, _like(value, -host_math.log2(host_math.e))))
    return ptx.float_instruction("rcp.approx.ftz", arith.addf(power, _like(value, 1)))


def _float_sign(value: Register) -> Register:
    return arith.select(arith.cmpf(_F.ONE, value, _like(value, 0)), math.copysign(_like(value, 1), value), value)


def _divide(operation: Callable[..., Register], by_zero: Callable[[Register], Register]) -> Callable[..., Register]:
    """Division by zero is undefined for the compiler, and has a fixed result in XLA."""

    def divide(left: Register, right: Register) -> Register:
        is_zero = arith.cmpi(_I.eq, right, _like(right, 0))
        return arith.select(is_zero, by_zero(left), operation(left, arith.select(is_zero, _like(right, 1), right)))

    return divide


def _shift(operation: Callable[..., Register]) -> Callable[..., Register]:
    return lambda value, bits: arith.select(
        arith.cmpi(_I.ult, bits, _like(bits, 32)), operation(value, bits), _like(value, 0)
    )


def _comparisons(compare: Callable[..., Register], **predicates: int) -> dict[str, Callable[..., Register]]:
    return {name: lambda a, b, how=how: compare(how, a, b) for name, how in predicates.items()}


_FLOAT: dict[str, Callable[..., Register]] = {
    **{
        name: getattr(math, name)
        for name in ["atan2", "ceil", "cos", "erf", "erfc", "exp", "exp2", "expm1", "floor", "log", "log1p"]
    },
    **{name: getattr(math, name) for name in ["round", "sin", "tanh"]},
    **{name: getattr(arith, name + "f") for name in ["add", "mul", "neg", "sub"]},
    **_comparisons(arith.cmpf, eq=_F.OEQ, ne=_F.UNE, lt=_F.OLT, le=_F.OLE, gt=_F.OGT, ge=_F.OGE),
    "abs": math.absf,
    "div": _instruction("div.full"),
    "is_finite": lambda value: arith.cmpf(_F.OLT, math.absf(value), _like(value, host_math.inf)),
    "logistic": _logistic,
    "max": arith.maximumf,
    "min": arith.minimumf,
    "pow": math.powf,
    "round_even": math.roundeven,
    "rsqrt": _instruction("rsqrt.approx"),
    "sign": _float_sign,
    "sqrt": _instruction("sqrt.approx"),
}
_BITS: dict[str, Callable[..., Register]] = {
    **{name: getattr(arith, name + "i") for name in ["add", "and", "mul", "or", "sub", "xor"]},
    **_comparisons(arith.cmpi, eq=_I.eq, ne=_I.ne),
    "neg": lambda value: arith.subi(_like(value, 0), value),
    "not": lambda value: arith.xori(value, _like(value, -1)),
    "shift_left": _shift(arith.shli),
    "shift_right_arithmetic": lambda value, bits: arith.shrsi(value, arith.minui(bits, _like(bits, 31))),
    "shift_right_logical": _shift(arith.shrui),
}
_SIGNED: dict[str, Callable[..., Register]] = {
    **_BITS,
    **_comparisons(arith.cmpi, lt=_I.slt, le=_I.sle, gt=_I.sgt, ge=_I.sge),
    "abs": math.absi,
    "div": _divide(arith.divsi, lambda left: _like(left, -1)),
    "max": arith.maxsi,
    "min": arith.minsi,
    "rem": _divide(arith.remsi, lambda left: left),
    "sign": lambda value: arith.maxsi(arith.minsi(value, _like(value, 1)), _like(value, -1)),
}
_UNSIGNED: dict[str, Callable[..., Register]] = {
    **_BITS,
    **_comparisons(arith.cmpi, lt=_I.ult, le=_I.ule, gt=_I.ugt, ge=_I.uge),
    "abs": lambda value: value,
    "div": _divide(arith.divui, lambda left: _like(left, -1)),
    "max": arith.maxui,
    "min": arith.minui,
    "rem": _divide(arith.remui, lambda left: left),
    "sign": lambda value: arith.minui(value, _like(value, 1)),
}


def _is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _constant(constant: Constant) -> Register:
    if _is_float(constant.dtype):
        return ptx.constant(ir.F32Type.get(), float(constant.value))
    bits = 1 if constant.dtype == _BOOL else 32
    return ptx.constant(ptx.integer_type(bits), int(constant.value.astype(np.int32)))


def _convert(value: Register, source: np.dtype, target: np.dtype) -> Register:
    if source == target or (_is_float(source) == _is_float(target) and _BOOL not in (source, target)):
        return value
    if target == _BOOL:
        return (_FLOAT if _is_float(source) else _BITS)["ne"](value, _like(value, 0))
    if _is_float(source):
        return ptx.cvt_rzi(value, signed=target == np.int32)
    if _is_float(target):
        return (arith.sitofp if source == np.int32 else arith.uitofp)(ir.F32Type.get(), value)
    return arith.extui(ptx.integer_type(), value)


def _on_registers(program: Program, inputs: Sequence[Register]) -> Register:
    def apply(step: Step, *values: Register) -> Register:
        source = program.dtype_of(step.inputs[-1])
        if step.name == "convert":
            result = _convert(values[0], source, step.dtype)
        elif step.name == "select_n":
            result = arith.select(values[0], values[2], values[1])
        else:
            table = _FLOAT if _is_float(source) else _SIGNED if source == np.int32 else _UNSIGNED
            result = table[step.name](*values)
        if _is_float(step.dtype) and step.dtype.itemsize == 2:
            return arith.extf(result.type, arith.truncf(utils.dtype_to_ir_type(step.dtype), result))
        return result

    # Booleans are loaded as int32.
    typed = [
        _convert(value, np.dtype(np.int32), dtype) if dtype == _BOOL else value
        for value, dtype in zip(inputs, program.input_dtypes, strict=True)
    ]
    return _convert(program.fold(typed, _constant, apply), program.dtype_of(program.output), np.dtype(np.float32))


def evaluate(program: Program, inputs: Sequence[Fragment]) -> Fragment:
    """The program's result as float32, from fragments of float32 and int32."""
    if not program.steps and program.output == 0:
        return inputs[0]
    if interpreting():
        return program(*inputs).astype(jnp.float32)

    shape = inputs[0].shape

    def emit(_: Lowering, inputs: list[Lowered]) -> Lowered:
        elements = zip(*map(fragments.registers, inputs), strict=True)
        return fragments.from_registers([_on_registers(program, element) for element in elements], shape[0])

    return native(emit, list(inputs), results=jax.ShapeDtypeStruct(shape, jnp.float32))
