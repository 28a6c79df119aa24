"""Prints a kernel's jaxpr as Triton source, for the Triton package to compile.

Every operand of an operator has one type, as in the jaxpr, so none of Triton's rules of promotion applies.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
_RENAMED = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e4m3fnuz": "float8e4b8", "float8_e5m2": "float8e5"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "rem": "%", "and": "&", "or": "|", "xor": "^", "shift_left": "<<"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBRARY = ("ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p", "rsqrt", "sin", "sqrt", "tanh")
_TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"libdevice.{name}({{0}})" for name in _LIBRARY},
    "abs": "tl.abs({0})",
    "atan2": "libdevice.atan2({0}, {1})",
    "bitcast_convert_type": "{0}.to({type}, bitcast=True)",
    "cumsum": "tl.cumsum({0}, {axis}, {reverse})",
    "is_finite": "tl.abs({0}) < float('inf')",
    "logistic": "1.0 / (1.0 + libdevice.exp(-{0}))",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "neg": "-{0}",
    "not": "~{0}",
    "pow": "libdevice.pow({0}, {1})",
    "reduce_max": "tl.max({0}, {axes[0]})",
    "reduce_sum": "tl.sum({0}, {axes[0]})",
    "reshape": "tl.reshape({0}, {shape})",
    "shift_right_arithmetic": "({0}.to(tl.int{bits}) >> {1}.to(tl.int{bits})).to({type})",
    "shift_right_logical": "({0}.to(tl.uint{bits}) >> {1}.to(tl.uint{bits})).to({type})",
    "sign": "({0} > 0).to({type}) - ({0} < 0).to({type})",
    "squeeze": "tl.reshape({0}, {shape})",
    "stack": "tl.join({0}, {1})",  # Triton joins and splits along the last axis only, and so do the kernels.
    "transpose": "tl.permute({0}, {permutation})",
    "unstack": "tl.split({0})",
}

# An operation that JAX lacks. `write(printer, *operands)` returns the expression of its results.
inline_p = core.Primitive("pallas_gemm_triton_source")
inline_p.multiple_results = True
inline_p.def_abstract_eval(lambda *_, write, results: results)


def type_name(dtype: Any) -> str:
    name = np.dtype(dtype).name
    return f"tl.{_RENAMED.get(name, name)}"


def constant(value: Any, dtype: Any, shape: Sequence[int] = ()) -> str:
    """A float is given by its bits, because Triton would drop the sign of a zero."""
    scalar = np.asarray(value).astype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        return f"tl.full({list(shape)}, {int(scalar)}, {type_name(dtype)})"
    unsigned = f"uint{8 * scalar.itemsize}"
    return f"{constant(scalar.view(unsigned), unsigned, shape)}.to({type_name(dtype)}, bitcast=True)"


def print_kernel(name: str, jaxpr: core.Jaxpr) -> str:
    """The source of a module with the kernel `name`. The jaxpr takes the block's index, and then arrays to point to."""
    printer = Printer()
    printer.function(jaxpr, name, ["tl.program_id(0)"])
    return "\n\n".join([_HEADER, *printer.functions])


class Printer:
    def __init__(self) -> None:
        self.functions: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, expression: str) -> str:
        self._lines.append(f"{(name := self._name())} = {expression}")
        return name

    def _assign(self, names: Sequence[str], expression: str) -> None:
        self._lines.append(f"{', '.join(names)} = {expression}" if names else expression)

    def _block(self, head: str, fill: Callable[[], object]) -> list[str]:
        outer, self._lines = self._lines, []
        fill()
        inner, self._lines = self._lines or ["pass"], outer
        return [head, *(f"    {line}" for line in inner)]

    def function(self, jaxpr: core.Jaxpr, name: str | None = None, first: Sequence[str] = ()) -> str:
        """Defines a function, and returns its name. `first` has the values of the inputs that are no parameters."""
        name, parameters = name or self._name(), [self._name() for _ in jaxpr.invars[len(first) :]]

        def fill() -> None:
            if results := self._jaxpr(jaxpr, [*map(self.let, first), *parameters]):
                self._lines.append(f"return {', '.join(results)}")

        lines = self._block(f"def {name}({', '.join(parameters)}):", fill)
        self.functions.append("\n".join(["@triton.jit", *lines, ""]))
        return name

    def _jaxpr(self, jaxpr: core.Jaxpr, inputs: Sequence[str]) -> list[str]:
        names = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> str:
            return names[atom] if isinstance(atom, core.Var) else self.let(constant(atom.val, atom.aval.dtype))

        for eqn in jaxpr.eqns:
            names.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, inputs: list[str]) -> list[str]:
        match eqn.primitive.name:
            case "jit":
                return self._jaxpr(eqn.params["jaxpr"].jaxpr, inputs)
            case "cond":
                return self._condition(eqn, *inputs)
            case "scan" | "while":
                return self._loop(eqn, inputs)
        expression = eqn.params["write"](self, *inputs) if eqn.primitive is inline_p else _expression(eqn, inputs)
        self._assign(results := [self._name() for _ in eqn.outvars], expression)
        return results

    def _condition(self, eqn: Any, index: str, *inputs: str) -> list[str]:
        """Prints a `pl.when`."""
        otherwise, then = eqn.params["branches"]
        assert not otherwise.jaxpr.eqns and not eqn.outvars
        block = self._block(f"if {index} != 0:", lambda: self._jaxpr(then.jaxpr, inputs))
        self._lines += block
        return []

    def _loop(self, eqn: Any, inputs: list[str]) -> list[str]:
        """Prints a `lax.fori_loop`. Its first carry counts the steps, and Triton pipelines only a loop over a range."""
        carries = len(eqn.outvars)
        start, *state = inputs[-carries:]
        if eqn.primitive.name == "scan":
            body, end = eqn.params["jaxpr"].jaxpr, self.let(f"{start} + {eqn.params['length']}")
        else:
            body, test = eqn.params["body_jaxpr"].jaxpr, eqn.params["cond_jaxpr"].jaxpr
            [(_, bound)] = [each.invars for each in test.eqns]
            end = [*inputs[: eqn.params["cond_nconsts"]], start, *state][test.invars.index(bound)]
        consts, counter, state = inputs[-len(body.invars) : -carries], self._name(), list(map(self.let, state))

        def fill() -> None:
            # In Triton's interpreter, a range gives Python's integers.
            _, *results = self._jaxpr(body, [*consts, self.let(f"tl.cast({counter}, tl.int32)"), *state])
            if state:
                self._assign(state, ", ".join(results))

        block = self._block(f"for {counter} in range({start}, {end}):", fill)
        self._lines += block
        return [end, *state]


def _expression(eqn: Any, inputs: list[str]) -> str:
    result, params = eqn.outvars[0].aval, eqn.params
    match eqn.primitive.name:
        case "broadcast_in_dim":
            return _broadcast(inputs[0], eqn.invars[0].aval.shape, params["broadcast_dimensions"], result.shape)
        case "iota":
            size = result.shape[params["dimension"]]
            return _broadcast(f"tl.arange(0, {size})", (size,), (params["dimension"],), result.shape)
        case "convert_element_type":
            return _converted(inputs[0], eqn.invars[0].aval.dtype, result.dtype)
        case "div":
            return (" / " if jnp.issubdtype(result.dtype, jnp.floating) else " // ").join(inputs)
        case "select_n":
            which, chosen, *others = inputs
            for index, case in enumerate(others, 1):
                is_case = which if eqn.invars[0].aval.dtype == bool else f"{which} == {index}"
                chosen = f"tl.where({is_case}, {case}, {chosen})"
            return chosen
        case name if name in _TEMPLATES:
            facts = {"type": type_name(result.dtype), "bits": 8 * result.dtype.itemsize, "shape": list(result.shape)}
            return _TEMPLATES[name].format(*inputs, **params | facts)
    raise NotImplementedError(f"jax {jax.__version__} traces the kernel to `{eqn.primitive}`, which has no Triton form")


def _broadcast(value: str, shape: Sequence[int], places: Sequence[int], target: Sequence[int]) -> str:
    if new_axes := [axis for axis in range(len(target)) if shape and axis not in places]:
        value = f"tl.expand_dims({value}, {new_axes})"
    return value if shape and math.prod(shape) == math.prod(target) else f"tl.broadcast_to({value}, {list(target)})"


def _converted(value: str, dtype: np.dtype, target: np.dtype) -> str:
    if jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(target, jnp.integer):  # As in Pallas, it is clamped.
        least, most = (constant(limit, dtype) for limit in (np.iinfo(target).min, np.iinfo(target).max))
        value = f"tl.minimum(tl.maximum({value}, {least}), {most})"
    return f"{value}.to({type_name(target)})"
