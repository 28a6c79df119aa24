"""One thread's values while a kernel is lowered, and the way to write inline PTX on them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_gemm._backends.mosaic.types import Lowered, MemRef, Register

type Predicate = Int | Register | None  # None stands for every thread.

_TYPE_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def type_name(dtype: np.dtype) -> str:
    """PTX's name for the type of a tensor core's operand."""
    return _TYPE_NAMES[dtype.name]


def constant(kind: ir.Type, value: float) -> Register:
    return mgpu.c(value, kind)


def integer_type(bits: int = 32) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


@dataclasses.dataclass(frozen=True, eq=False)
class Int:
    """One thread's integer."""

    value: Register

    @classmethod
    def of(cls, source: object) -> "Int":
        """From a Python int, a kernel's scalar, or a shared-memory ref or barrier, which gives its address."""
        if isinstance(source, Int):
            return source
        if isinstance(source, int):
            return cls(constant(integer_type(), source))
        if isinstance(source, mgpu.FragmentedArray):
            return cls(source.registers.item())
        pointer = source.get_ptr() if isinstance(source, mgpu.BarrierRef) else utils.memref_ptr(cast(MemRef, source))
        return cls(llvm.ptrtoint(integer_type(), pointer))

    def _with(self, operation: Callable[[Register, Register], Register], other: "Int | int") -> "Int":
        right = other.value if isinstance(other, Int) else constant(self.value.type, other)
        return Int(operation(self.value, right))

    def __add__(self, other: "Int | int") -> "Int":
        return self if isinstance(other, int) and other == 0 else self._with(arith.addi, other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self._with(arith.subi, other)

    def __mul__(self, other: "Int | int") -> "Int":
        return self._with(arith.muli, other)

    def __floordiv__(self, other: int) -> "Int":
        return self._with(arith.divui, other)

    def __mod__(self, other: int) -> "Int":
        return self._with(arith.remui, other)

    def __xor__(self, other: "Int | int") -> "Int":
        return self._with(arith.xori, other)

    def __and__(self, other: "Int | int") -> "Int":
        return self._with(arith.andi, other)

    def __or__(self, other: "Int | int") -> "Int":
        return self._with(arith.ori, other)

    def __lt__(self, other: "Int | int") -> "Int":
        return self._with(lambda a, b: arith.cmpi(arith.CmpIPredicate.slt, a, b), other)

    def __ge__(self, other: "Int | int") -> "Int":
        return self._with(lambda a, b: arith.cmpi(arith.CmpIPredicate.sge, a, b), other)

    def equals(self, other: "Int | int") -> "Int":
        return self._with(lambda a, b: arith.cmpi(arith.CmpIPredicate.eq, a, b), other)

    def at_most(self, other: "Int | int") -> "Int":
        return self._with(arith.minsi, other)

    def at_least(self, other: "Int | int") -> "Int":
        return self._with(arith.maxsi, other)

    def widened(self) -> "Int":
        return Int(arith.extsi(integer_type(64), self.value))

    def narrowed(self) -> "Int":
        return Int(arith.trunci(integer_type(), self.value))

    @classmethod
    def bits_of(cls, value: Register) -> "Int":
        return cls(arith.bitcast(integer_type(), value))

    def as_float(self) -> Register:
        """The float32 with these bits."""
        return arith.bitcast(ir.F32Type.get(), self.value)

    def choose(self, if_true: Register, if_false: Register) -> Register:
        return arith.select(self.value, if_true, if_false)

    def as_scalar(self) -> Lowered:
        return mgpu.FragmentedArray.splat(self.value, (), is_signed=True)


def asm(
    text: str,
    *args: Int | Register,
    returns: ir.Type | Sequence[ir.Type] = (),
    when: Predicate = None,
    pure: bool = False,
) -> Any:
    values = [arg.value if isinstance(arg, Int) else arg for arg in args]
    predicate: Any = when.value if isinstance(when, Int) else when
    return utils.inline_ptx(text, *values, result_types=returns, predicate=predicate, has_side_effects=not pure)


def vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"
