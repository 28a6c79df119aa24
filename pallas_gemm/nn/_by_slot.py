"""The two products of adapters at decode, with each row as a product of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_gemm import _dispatch
from pallas_gemm._core import Device, Slots
from pallas_gemm._core.device import current_device
from pallas_gemm._primitives.operation import Launch
from pallas_gemm._primitives.shortcut import take_shortcut


class Inputs(NamedTuple):
    x: jax.Array
    a: jax.Array  # [adapters, K, planes * rank]
    b: jax.Array  # [adapters, rank, N]
    ids: jax.Array  # Each is for an equal run of rows.
    scales: jax.Array  # [adapters, planes * rank], where either axis may broadcast.
    base: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Adapters:
    products: tuple[Slots, Slots]
    device: Device

    def as_dot(self, arrays: Any) -> None:
        """No policy is asked, because a derivative takes the grouped products."""

    def launches(self) -> list[Launch]:
        return [Launch(slots, _dispatch.Choice("skinny", None, {})) for slots in self.products]

    def run(self, arrays: Inputs) -> jax.Array:
        return _dispatch.load_slots_backend().run_low_rank(self.products, arrays, self.device)


def by_slot_or(
    grouped: Callable[[], jax.Array], inputs: Inputs, splits: tuple[int, ...], out_dtype: np.dtype
) -> jax.Array:
    """Each row of `x` through its adapter, plus `base`. `grouped` means the same."""
    rows, dtype, device = (len(inputs.x), 1), inputs.x.dtype, current_device()
    products = (
        Slots.of([inputs.a], False, rows, x_dtype=dtype, out_dtype=dtype),
        Slots.of([inputs.b], False, rows, x_dtype=dtype, out_dtype=out_dtype, plane_splits=splits),
    )
    if _dispatch.why_sort(products, device) or _dispatch.load_slots_backend().why_not_low_rank(products):
        return grouped()
    return take_shortcut(_Adapters(products, device), inputs, grouped)
