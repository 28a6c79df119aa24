"""The block for few tokens, in two launches: every slot is a product of one row, so nothing is sorted or copied."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from pallas_gemm import _dispatch
from pallas_gemm._api import epilogues
from pallas_gemm._api.call import operand_kind
from pallas_gemm._core import Arrays, Device, Slots
from pallas_gemm._core.device import current_device
from pallas_gemm._epilogue import PerExpert
from pallas_gemm._formats import Format
from pallas_gemm._moe.arguments import Layer, parts
from pallas_gemm._primitives.operation import Launch
from pallas_gemm._primitives.shortcut import take_shortcut


class _Inputs(NamedTuple):
    """The caller's arrays, in the caller's shapes."""

    tokens: tuple[jax.Array, jax.Array, jax.Array]
    weights: list[tuple[Any, ...]]
    biases: list[tuple[Any, ...]]
    operands: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _BySlot:
    products: tuple[Slots, Slots]
    device: Device

    def launches(self) -> list[Launch]:
        return [Launch(each, _dispatch.choose_for_slots(each, self.device)) for each in self.products]

    def as_dot(self, arrays: _Inputs) -> None:
        """No policy is asked, because a derivative takes the sorted block."""

    def run(self, arrays: _Inputs) -> jax.Array:
        x, ids, gates = arrays.tokens
        first, second = (
            Arrays(x, tuple(map(_weights, w)), tuple(each[:, None] for each in bias), operands, None, None)
            for w, bias, operands in zip(
                arrays.weights, arrays.biases, (tuple(map(_operand, arrays.operands)), ()), strict=True
            )
        )
        backend, configs = _dispatch.load_slots_backend(), [launch.choice.config for launch in self.launches()]
        return backend.run(self.products, (first, second), configs, ids, gates, self.device).reshape(x.shape)


def _with_three_axes(array: jax.Array) -> jax.Array:
    return lax.expand_dims(array, range(3 - array.ndim))


def _weights(w: Any) -> Any:
    return jax.tree.map(_with_three_axes, w)


def _operand(operand: Any) -> jax.Array | None:
    if isinstance(operand, PerExpert):
        return operand.array.reshape(len(operand.array), 1, -1)
    return _with_three_axes(operand) if operand_kind(operand) == "array" else None


def by_slot_or(
    sorted_block: Callable[[], jax.Array],
    tokens: tuple[jax.Array, jax.Array, jax.Array],
    layers: tuple[Layer, Layer],
    format: Format | None,
    out_dtype: np.dtype,
    transpose_rhs: bool,
) -> jax.Array:
    """Takes this path where it is the faster, and otherwise calls `sorted_block`."""
    (x, ids, _), activation, device = tokens, layers[0].epilogue, current_device()

    def product(layer: Layer, out_dtype: np.dtype, adds: bool) -> Slots:
        gating = layer.epilogue.gated if layer.epilogue else None
        fields = {"x_dtype": x.dtype, "out_dtype": out_dtype, "has_bias": layer.bias is not None, "gating": gating}
        return Slots.of(parts(layer.w), transpose_rhs, ids.shape, format, adds, **fields)

    first, second = product(layers[0], x.dtype, adds=False), product(layers[1], out_dtype, adds=True)
    if _dispatch.why_sort((first, second), device):
        return sorted_block()
    operands: tuple[Any, ...] = ()
    if activation is not None:
        traced, program = epilogues.read(activation, (ids.size, second.problem.k), may_reuse=False)
        if isinstance(program, str):
            return sorted_block()
        operands = (*activation.operands, *traced.consts)
        kinds = tuple(map(operand_kind, operands))
        first = first._replace(problem=dataclasses.replace(first.problem, program=program, operand_kinds=kinds))
    inputs = _Inputs(tokens, [parts(each.w) for each in layers], [parts(each.bias) for each in layers], operands)
    return take_shortcut(_BySlot((first, second), device), inputs, sorted_block)
