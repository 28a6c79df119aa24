"""The two products of adapters at decode, with each row as a product of its own.

The first is narrow and its K is long, so it takes the kernel that `pg.moe` has for few tokens, which splits K. The
second's K is only the rank. In both, each id is for an equal run of rows, and `grouped` means the same.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_gemm import _dispatch
from pallas_gemm._api import epilogues
from pallas_gemm._api.call import operand_kind
from pallas_gemm._core import Arrays, Device, Slots
from pallas_gemm._core.device import current_device
from pallas_gemm._epilogue import Epilogue
from pallas_gemm._epilogue.program import Program
from pallas_gemm._primitives.operation import Launch
from pallas_gemm._primitives.shortcut import take_shortcut


@dataclasses.dataclass(frozen=True)
class _Product:
    slots: Slots
    device: Device

    def as_dot(self, arrays: tuple[Any, ...]) -> None:
        """No policy is asked, because a derivative takes the grouped product."""


class _Shrink(_Product):
    def launches(self) -> list[Launch]:
        return [Launch(self.slots, _dispatch.choose_for_slots(self.slots, self.device))]

    def run(self, arrays: tuple[jax.Array, ...]) -> jax.Array:
        (x, a, ids, scales), [launch] = arrays, self.launches()
        scales = scales.reshape(len(a), 1, -1) if scales.ndim else lax.expand_dims(scales, range(3))
        operands, backend = Arrays(x, (a,), (), (scales,), None, None), _dispatch.load_slots_backend()
        return backend.run([self.slots], [operands], [launch.choice.config], ids, None, self.device)[:, 0]


class _Expand(_Product):
    def launches(self) -> list[Launch]:
        return [Launch(self.slots, _dispatch.Choice("skinny", None, {}))]

    def run(self, arrays: tuple[Any, ...]) -> jax.Array:
        return _dispatch.load_slots_backend().run_low_rank(self.slots, *arrays)


def shrink_or(
    grouped: Callable[[], jax.Array], x: jax.Array, a: jax.Array, ids: jax.Array, scaled: Epilogue, transposed: bool
) -> jax.Array:
    """Each row of `x` times its adapter, through an epilogue whose one operand is the scales."""
    program = epilogues.read(scaled, (len(x), a.shape[1 if transposed else 2]), may_reuse=False)[1]
    assert isinstance(program, Program)
    kinds, device = tuple(map(operand_kind, scaled.operands)), current_device()
    slots = Slots.of(
        [a], transposed, (len(x), 1), x_dtype=x.dtype, out_dtype=x.dtype, program=program, operand_kinds=kinds
    )
    if _dispatch.why_sort([slots], device):
        return grouped()
    return take_shortcut(_Shrink(slots, device), (x, a, ids, *jax.tree.leaves(scaled)), grouped)


def expand_or(
    grouped: Callable[[], jax.Array],
    x: jax.Array,
    b: jax.Array,
    ids: jax.Array,
    base: jax.Array | None,
    splits: tuple[int, ...],
    out_dtype: np.dtype,
) -> jax.Array:
    """Each plane of a row of `x` times its columns of a `[rank, N]` adapter, plus `base`."""
    slots = Slots.of([b], False, (len(x), 1), x_dtype=x.dtype, out_dtype=out_dtype, plane_splits=splits)
    device = current_device()
    if _dispatch.why_sort([slots], device) or _dispatch.load_slots_backend().why_not_low_rank(slots):
        return grouped()
    return take_shortcut(_Expand(slots, device), (x, b, ids, base), grouped)
