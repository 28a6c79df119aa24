"""An epilogue as a flat, hashable list of elementwise steps, which every backend can evaluate."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_ON_ANY_TYPE = frozenset({"eq", "ne", "select_n", "convert"})
_ON_NUMBERS = _ON_ANY_TYPE | {"lt", "le", "gt", "ge", "abs", "neg", "sign", "add", "sub", "mul", "div", "max", "min"}
_POWERS = {"exp", "exp2", "expm1", "log", "log1p", "pow", "rsqrt", "sqrt"}
_CURVES = {"atan2", "cos", "erf", "erfc", "logistic", "sin", "tanh"}
FLOAT_STEPS = _ON_NUMBERS | _POWERS | _CURVES | {"ceil", "floor", "round", "round_even", "is_finite"}
BOOLEAN_STEPS = _ON_ANY_TYPE | {"and", "not", "or", "xor"}
INTEGER_STEPS = _ON_NUMBERS | BOOLEAN_STEPS | {"rem", "shift_left", "shift_right_arithmetic", "shift_right_logical"}

# The steps that a kernel can hold, by the type of their last input.
STEPS_BY_DTYPE: dict[np.dtype, frozenset[str]] = {
    **dict.fromkeys(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)), FLOAT_STEPS),
    **dict.fromkeys(map(np.dtype, (jnp.int32, jnp.uint32)), INTEGER_STEPS),
    np.dtype(jnp.bool): BOOLEAN_STEPS,
}


@dataclasses.dataclass(frozen=True)
class Constant:
    # Bytes, because NaN differs from itself and -0.0 equals 0.0.
    bits: bytes
    dtype: np.dtype

    @classmethod
    def of(cls, value: Any, dtype: Any) -> "Constant":
        return cls(np.asarray(value).astype(dtype).tobytes(), np.dtype(dtype))

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


type Atom = int | Constant  # An int counts through the program's inputs, then its steps.


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    inputs: tuple[Atom, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Program:
    """Its inputs are the accumulator (gate and up, if gated), then the operands."""

    input_dtypes: tuple[np.dtype, ...]
    steps: tuple[Step, ...]
    output: Atom

    def dtype_of(self, atom: Atom) -> np.dtype:
        if isinstance(atom, Constant):
            return atom.dtype
        return (*self.input_dtypes, *(step.dtype for step in self.steps))[atom]

    def fold[T](self, inputs: Sequence[T], constant: Callable[[Constant], T], apply: Callable[..., T]) -> T:
        """Evaluates the program over any kind of value, with `apply(step, *values)`."""
        values = list(inputs)

        def read(atom: Atom) -> T:
            return constant(atom) if isinstance(atom, Constant) else values[atom]

        for step in self.steps:
            values.append(apply(step, *map(read, step.inputs)))
        return read(self.output)

    def pruned(self) -> "Program":
        """Without the steps that the output does not depend on."""
        first, needed = len(self.input_dtypes), {self.output}
        for atom, step in reversed(list(enumerate(self.steps, first))):
            needed.update(step.inputs if atom in needed else ())
        kept = [atom for atom in range(first, first + len(self.steps)) if atom in needed]
        moved: dict[Atom, Atom] = {atom: place for place, atom in enumerate(kept, first)}
        steps = (self.steps[atom - first] for atom in kept)
        renamed = (dataclasses.replace(s, inputs=tuple(moved.get(each, each) for each in s.inputs)) for s in steps)
        return Program(self.input_dtypes, tuple(renamed), moved.get(self.output, self.output))

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        """Evaluates the program on arrays that broadcast against the first."""
        typed = [value.astype(dtype) for value, dtype in zip(inputs, self.input_dtypes, strict=True)]
        result = self.fold(typed, lambda constant: jnp.asarray(constant.value), _apply_to_arrays)
        return jnp.broadcast_to(result, inputs[0].shape)


IDENTITY = Program((np.dtype(jnp.float32),), (), 0)


def _apply_to_arrays(step: Step, *values: jax.Array) -> jax.Array:
    values = tuple(jnp.broadcast_arrays(*values))
    match step.name:
        case "convert":
            return values[0].astype(step.dtype)
        case "round_even":
            return lax.round(values[0], lax.RoundingMethod.TO_NEAREST_EVEN)
        case "and" | "or" | "xor" | "not":
            return getattr(lax, f"bitwise_{step.name}")(*values)
        case _:
            return getattr(lax, step.name)(*values)
