"""Reads an epilogue's jaxpr: refuses one that mixes elements, and turns a simple one into a Program."""

import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from pallas_gemm._epilogue.program import STEPS_BY_DTYPE, Atom, Constant, Program, Step

_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_UNCHANGED = {"broadcast_in_dim", "copy", "name", "reshape", "squeeze", "stop_gradient", "pvary", "reshard"}
_ALWAYS_MIXING = {"conv_general_dilated", "fft", "ragged_dot_general", "select_and_scatter_add"}


def _called_jaxpr(eqn: core.JaxprEqn) -> tuple[core.Jaxpr, Sequence[Any]] | None:
    if eqn.primitive.name not in _CALLS:
        return None
    inner: Any = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
    return getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())


def _is_gaussian(jaxpr: core.Jaxpr) -> bool:
    """Whether it is the exp(-x * x) in JAX's derivative of erf, whose last bits take steps that kernels lack."""
    source = jaxpr.debug_info
    is_of_jax = pathlib.Path(source.func_filename or "").is_relative_to(jax.__path__[0])
    return is_of_jax and source.func_name == "exp_neg_sq"


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _dtype(atom: Any) -> np.dtype:
    return atom.aval.dtype


type _Axes = tuple[int, ...] | None  # Where a value holds the result's axes; None if it holds no input.


def check_elementwise(jaxpr: core.Jaxpr, shape: tuple[int, ...]) -> None:
    """Raises unless `jaxpr`, whose inputs all have `shape`, leaves each element in its place."""
    in_place = tuple(range(len(shape)))
    [axes] = _follow_axes(jaxpr, [in_place] * len(jaxpr.invars))
    returned = _shape(jaxpr.outvars[0])
    if returned != shape and (axes is not None or returned):
        raise ValueError(f"epilogue: got a function that returns shape {returned}, expected {shape}")
    if axes not in (None, in_place):
        raise _mixing("transpose")


def _follow_axes(jaxpr: core.Jaxpr, inputs: Sequence[_Axes]) -> list[_Axes]:
    """Follows the result's axes through `jaxpr`, and raises where an operation works along one."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Axes:
        return None if isinstance(atom, core.Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        held = [read(atom) for atom in eqn.invars]
        if all(axes is None for axes in held):
            continue
        if called := _called_jaxpr(eqn):
            outputs = _follow_axes(called[0], held)
        else:
            for body in core.jaxprs_in_params(eqn.params):
                _follow_control_flow(eqn, held, body)
            outputs = [_axes_after(eqn, held)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _follow_control_flow(eqn: core.JaxprEqn, held: Sequence[_Axes], body: core.Jaxpr) -> None:
    """Matches a loop's or branch's inputs by shape, which needs no knowledge of each primitive's order."""
    by_shape = {_shape(atom): axes for atom, axes in zip(eqn.invars, held, strict=True) if axes is not None}
    _follow_axes(body, [by_shape.get(_shape(var)) for var in body.invars])
    inner_shapes = {_shape(var) for var in body.invars}
    if eqn.primitive.name == "scan" and any(0 in by_shape[shape] for shape in by_shape.keys() - inner_shapes):
        raise _mixing("scan")


def _axes_after(eqn: core.JaxprEqn, held: Sequence[_Axes]) -> _Axes:
    first, axes = next((index, axes) for index, axes in enumerate(held) if axes is not None)
    name, params = eqn.primitive.name, eqn.params
    before, after = _shape(eqn.invars[first]), _shape(eqn.outvars[0])
    worked: Sequence[int] = ()
    if name == "broadcast_in_dim":
        return tuple(params["broadcast_dimensions"][axis] for axis in axes)
    if name == "transpose":
        return tuple(params["permutation"].index(axis) for axis in axes)
    if name in ("reshape", "squeeze"):
        return axes if before == after else _axes_after_reshape(name, axes, before, after)
    if name == "stack":
        return tuple(axis + (axis >= params["axis"]) for axis in axes)
    if name == "gather" and first == 1:  # A table indexed by the accumulator.
        kept = [axis for axis in range(len(after)) if axis not in params["dimension_numbers"].offset_dims]
        return tuple(kept[axis] for axis in axes)
    if name == "dot_general":
        worked = params["dimension_numbers"][0][first]
    elif name.startswith(("reduce", "arg", "cum")) or name in ("rev", "sort", "concatenate", "top_k"):
        given = next((params[key] for key in ("axes", "dimensions", "axis", "dimension") if key in params), ())
        worked = given if isinstance(given, tuple) else (given,)
    elif name in ("slice", "split", "dynamic_slice", "gather", "unstack") and len(before) == len(after):
        worked = [axis for axis in axes if before[axis] != after[axis]]
    elif name == "pad":
        worked = [axis for axis in axes if any(params["padding_config"][axis])]
    elif name in _ALWAYS_MIXING or name.startswith(("scatter", "dynamic_update")):
        worked = axes
    if name == "gather" or name.startswith("reduce_window"):
        worked = axes
    if set(worked) & set(axes) or any(other not in (None, axes) for other in held):
        raise _mixing(name)
    if len(after) < len(before):
        return tuple(axis - sum(gone < axis for gone in worked) for axis in axes)
    return axes


def _axes_after_reshape(name: str, axes: tuple[int, ...], before: Any, after: Any) -> _Axes:
    """A flattened value stays elementwise, but then every one of its axes is the result's."""
    if name == "squeeze" or len(before) == len(axes):
        sizes = tuple(before[axis] for axis in axes)
        for start in range(len(after) - len(sizes) + 1):
            if after[start : start + len(sizes)] == sizes:
                return tuple(range(start, start + len(sizes)))
    return tuple(range(len(after)))


def _mixing(name: str) -> ValueError:
    return ValueError(
        f"epilogue: got a function that mixes elements (through {name}), expected an elementwise one."
        " Apply it to the product's result instead."
    )


class _Unfusable(Exception):
    pass


def to_program(jaxpr: core.Jaxpr, consts: Sequence[Any]) -> Program | str:
    """The program for an elementwise `jaxpr`, or why no kernel can hold it.

    The scalars that the function closes over become the program's last inputs.
    """
    inputs: list[Any] = [*jaxpr.invars, *jaxpr.constvars]
    if any(np.ndim(const) for const in consts):
        return "it closes over an array; pass that as an operand of pg.Epilogue"
    builder = _Builder([var.aval.dtype for var in inputs])
    try:
        for dtype in builder.input_dtypes:
            builder.require("convert", dtype)
        [output] = builder.inline(jaxpr, dict(zip(inputs, range(len(inputs)), strict=True)))
    except _Unfusable as reason:
        return str(reason)
    return Program(tuple(builder.input_dtypes), tuple(builder.steps), output)


def programs_of(function: Callable[..., Sequence[jax.Array]], *types: Any) -> list[Program]:
    """A program for each result of an elementwise function with no closure, or none if kernels lack a step."""
    traced = jax.make_jaxpr(function)(*types)
    jaxpr, builder = traced.jaxpr, _Builder([each.dtype for each in traced.in_avals])
    try:
        atoms = [*range(len(jaxpr.invars)), *(builder.constant(const, const.dtype) for const in traced.consts)]
        outputs = builder.inline(jaxpr, dict(zip([*jaxpr.invars, *jaxpr.constvars], atoms, strict=True)))
    except _Unfusable:
        return []
    return [Program(tuple(builder.input_dtypes), tuple(builder.steps), output).pruned() for output in outputs]


class _Builder:
    def __init__(self, input_dtypes: list[np.dtype]) -> None:
        self.input_dtypes = input_dtypes
        self.steps: list[Step] = []

    def require(self, name: str, dtype: np.dtype) -> None:
        if name not in STEPS_BY_DTYPE.get(dtype, ()):
            raise _Unfusable(f"kernels have no {name} on {dtype}")

    def add(self, name: str, inputs: Sequence[Atom], input_dtype: np.dtype, dtype: np.dtype) -> Atom:
        self.require(name, input_dtype)
        self.require("convert", dtype)
        self.steps.append(Step(name, tuple(inputs), dtype))
        return len(self.input_dtypes) + len(self.steps) - 1

    def inline(self, jaxpr: core.Jaxpr, known: dict[Any, Atom]) -> list[Atom]:
        def read(atom: Any) -> Atom:
            return self.constant(atom.val, _dtype(atom)) if isinstance(atom, core.Literal) else known[atom]

        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            if (called := _called_jaxpr(eqn)) and _is_gaussian(called[0]):
                outputs = [self.gaussian(inputs[0], _dtype(eqn.outvars[0]))]
            elif called:
                inner, consts = called
                inputs += [self.constant(const, const.dtype) for const in consts]
                outputs = self.inline(inner, dict(zip([*inner.invars, *inner.constvars], inputs, strict=True)))
            elif len(eqn.outvars) == 1 and inputs:
                outputs = [self.translate(eqn, inputs)]
            else:
                raise _Unfusable(f"kernels have no {eqn.primitive.name}")
            known.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def constant(self, value: Any, dtype: np.dtype) -> Constant:
        if np.ndim(value):
            raise _Unfusable("it holds a constant array; pass that as an operand of pg.Epilogue")
        return Constant.of(value, dtype)

    def translate(self, eqn: Any, inputs: list[Atom]) -> Atom:
        name, dtype, input_dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype, eqn.invars[-1].aval.dtype

        def step(name: str, *inputs: Atom) -> Atom:
            return self.add(name, inputs, input_dtype, dtype)

        match name:
            case _ if name in _UNCHANGED:
                return inputs[0]
            case "convert_element_type":
                if isinstance(inputs[0], Constant) and input_dtype.kind == dtype.kind:
                    return Constant.of(inputs[0].value, dtype)
                return inputs[0] if dtype == input_dtype else step("convert", *inputs)
            case "square" | "integer_pow":
                return self.power(inputs[0], eqn.params.get("y", 2), dtype)
            case "one_minus_square":  # The derivative of tanh.
                one = Constant.of(1, dtype)
                return step("mul", step("sub", one, *inputs), step("add", one, *inputs))
            case "clamp":
                return step("min", step("max", inputs[1], inputs[0]), inputs[2])
            case "add_any":
                return step("add", *inputs)
            case "round" if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
                return step("round_even", *inputs)
            case "select_n" if len(inputs) == 3 and eqn.invars[0].aval.dtype == bool:
                return step(name, *inputs)
        if any(atom.aval.dtype != input_dtype for atom in eqn.invars) or dtype not in (input_dtype, bool):
            raise _Unfusable(f"kernels have no {name} on mixed types")
        return step(name, *inputs)

    def gaussian(self, x: Atom, dtype: np.dtype) -> Atom:
        exponent = self.add("neg", (self.power(x, 2, dtype),), dtype, dtype)
        return self.add("exp", (exponent,), dtype, dtype)

    def power(self, base: Atom, exponent: int, dtype: np.dtype) -> Atom:
        one = Constant.of(1, dtype)
        if exponent < 0:
            return self.add("div", (one, self.power(base, -exponent, dtype)), dtype, dtype)
        if exponent < 2:
            return base if exponent else one
        root = self.power(base, exponent // 2, dtype)
        square = self.add("mul", (root, root), dtype, dtype)
        return self.add("mul", (square, base), dtype, dtype) if exponent % 2 else square
