"""Turns an epilogue's program into code for the one-register machine of ffi/epilogue.h."""

import dataclasses
import enum
import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_gemm._core import Problem
from pallas_gemm._core.problem import OperandKind
from pallas_gemm._epilogue.program import Constant, Program, Step


class Source(enum.IntEnum):
    """Where an instruction's second input comes from."""

    NONE = 0
    CONSTANT = 1
    SLOT = 2
    ARRAY = 3
    PER_EXPERT = 4
    ROW = 5
    COLUMN = 6


class Instruction(NamedTuple):
    operation: str
    source: Source = Source.NONE
    argument: int = 0


class Code(NamedTuple):
    instructions: tuple[Instruction, ...]
    slots: int


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """A value that an instruction can read at any time."""

    source: Source
    argument: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Node:
    """A value that passes through the register. An accumulator has no inputs."""

    operation: str
    inputs: tuple["_Node | _Leaf", ...] = ()


type _Value = _Node | _Leaf

_FLOAT32 = np.dtype(np.float32)
_ZERO, _ONE, _ALL_BITS = (_Leaf(Source.CONSTANT, bits) for bits in (0, 1, 2**32 - 1))
_DEPEND_ON_SIGN = {"abs", "sign", "div", "rem", "max", "min", "lt", "le", "gt", "ge"}
_COMMUTATIVE = {"add", "mul", "max", "min", "eq", "ne", "and", "or", "xor"}


def _suffix(dtype: np.dtype) -> str:
    return "f" if jnp.issubdtype(dtype, jnp.floating) else "i" if dtype == np.int32 else "u"


def _constant(constant: Constant) -> _Leaf:
    wide = np.float32 if _suffix(constant.dtype) == "f" else np.uint32
    return _Leaf(Source.CONSTANT, int(constant.value.astype(wide).view(np.uint32)))


def _rounded(value: _Value, dtype: np.dtype) -> _Value:
    return _Node(f"as_{dtype.name}_f", (value,)) if dtype.itemsize == 2 else value


def _converted(value: _Value, source: np.dtype, target: np.dtype) -> _Value:
    is_float = _suffix(source) == "f"
    if target == np.bool:
        return _Node("ne_f" if is_float else "ne_u", (value, _ZERO))
    if _suffix(target) == "f":
        return _rounded(value if is_float else _Node(f"as_float_{_suffix(source)}", (value,)), target)
    return _Node("as_signed_f" if target == np.int32 else "as_unsigned_f", (value,)) if is_float else value


def _translated(program: Program, step: Step, *values: _Value) -> _Value:
    source = program.dtype_of(step.inputs[-1])
    match step.name:
        case "convert":
            return _converted(values[0], source, step.dtype)
        case "not":
            return _Node("xor_u", (values[0], _ONE if source == np.bool else _ALL_BITS))
        case "select_n":  # On the bits, since an instruction has only two inputs.
            condition, if_false, if_true = values
            change = _Node("mul_u", (_Node("xor_u", (if_true, if_false)), condition))
            return _Node("xor_u", (change, if_false))
    suffix = "u" if source == np.int32 and step.name not in _DEPEND_ON_SIGN else _suffix(source)
    return _rounded(_Node(f"{step.name}_{suffix}", values), step.dtype)


def _in_order(result: _Node) -> list[_Node]:
    """What `result` needs, each value soon before its use and the deeper input first, which keeps few alive."""
    depths: dict[_Node, int] = {}
    order: dict[_Node, None] = {}

    def computed_inputs(node: _Node) -> list[_Node]:
        return [value for value in node.inputs if isinstance(value, _Node) and value.inputs]

    pending = [result]
    while pending:
        inputs = computed_inputs(pending[-1])
        if unknown := [value for value in inputs if value not in depths]:
            pending += unknown
        else:
            depths[pending.pop()] = 1 + max((depths[value] for value in inputs), default=0)
    pending = [result]
    while pending:
        if waiting := [value for value in computed_inputs(pending[-1]) if value not in order]:
            pending.append(max(waiting, key=depths.__getitem__))
        else:
            order[pending.pop()] = None
    return list(order)


def _reads(order: list[_Node], held: _Node) -> list[tuple[str, _Value | None, _Node | None]]:
    """Each instruction as its operation, what it reads beside the register, and the node that it completes."""
    reads: list[tuple[str, _Value | None, _Node | None]] = []
    for node in order:
        first, second = (*node.inputs, None)[:2]
        if second is held and node.operation[:-2] in _COMMUTATIVE:
            first, second = second, first
        if first is not held:
            reads.append(("load", first, None))
        if node.operation != "load":
            reads.append((node.operation, second, node))
        held = node
    return reads


@functools.lru_cache(maxsize=256)
def _assemble(program: Program, kinds: tuple[OperandKind, ...], gated: bool) -> Code:
    accumulators = [_Node("accumulator") for _ in range(1 + gated)]
    numbers = itertools.count()
    operands = [_Leaf(Source[kind.upper()], 0 if kind in ("row", "column") else next(numbers)) for kind in kinds]
    inputs: list[_Value] = [*accumulators, *operands]
    result = program.fold(inputs, _constant, functools.partial(_translated, program))
    result = _converted(result, program.dtype_of(program.output), _FLOAT32)
    if not isinstance(result, _Node) or not result.inputs:
        result = _Node("load", (result,))
    reads = _reads(_in_order(result), accumulators[-1])
    last_read = {value: position for position, (_, value, _) in enumerate(reads) if isinstance(value, _Node)}

    instructions = []
    slots = {accumulators[0]: 0} if gated and accumulators[0] in last_read else {}

    def save_if_read_later(node: _Node | None) -> None:
        if node in last_read:
            slots[node] = next(slot for slot in itertools.count() if slot not in slots.values())
            instructions.append(Instruction("save", Source.NONE, slots[node]))

    save_if_read_later(accumulators[-1])
    for position, (operation, value, node) in enumerate(reads):
        if isinstance(value, _Node):
            slot = slots.pop(value) if last_read[value] == position else slots[value]
            instructions.append(Instruction(operation, Source.SLOT, slot))
        else:
            instructions.append(Instruction(operation, *(dataclasses.astuple(value) if value else ())))
        save_if_read_later(node)
    used = [each.argument + 1 for each in instructions if each.operation == "save"]
    return Code(tuple(instructions), max([int(gated), *used]))


def assemble(problem: Problem) -> Code:
    return _assemble(problem.program, problem.operand_kinds, problem.gating is not None)
