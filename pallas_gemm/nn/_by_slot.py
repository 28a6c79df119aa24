"""The first product of adapters at decode, on the kernel that `pg.moe` has for few tokens.

That product is narrow and its K is long. This kernel splits K, which a grouped one does not.
"""

import dataclasses
from collections.abc import Callable

import jax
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
class _Shrink:
    slots: Slots
    device: Device

    def launches(self) -> list[Launch]:
        return [Launch(self.slots, _dispatch.choose_for_slots(self.slots, self.device))]

    def as_dot(self, arrays: tuple[jax.Array, ...]) -> None:
        """No policy is asked, because a derivative takes the grouped product."""

    def run(self, arrays: tuple[jax.Array, ...]) -> jax.Array:
        (x, a, ids, scales), [launch] = arrays, self.launches()
        scales = scales.reshape(len(a), 1, -1) if scales.ndim else lax.expand_dims(scales, range(3))
        operands, backend = Arrays(x, (a,), (), (scales,), None, None), _dispatch.load_slots_backend()
        return backend.run([self.slots], [operands], [launch.choice.config], ids, None, self.device)[:, 0]


def by_slot_or(
    grouped: Callable[[], jax.Array], x: jax.Array, a: jax.Array, ids: jax.Array, scaled: Epilogue, transposed: bool
) -> jax.Array:
    """Row i of `x` times `a[ids[i]]`, through an epilogue whose one operand is the scales. `grouped` means the same."""
    program = epilogues.read(scaled, (len(x), a.shape[1 if transposed else 2]), may_reuse=False)[1]
    assert isinstance(program, Program)
    kinds, device = tuple(map(operand_kind, scaled.operands)), current_device()
    slots = Slots.of(
        [a], transposed, (len(x), 1), x_dtype=x.dtype, out_dtype=x.dtype, program=program, operand_kinds=kinds
    )
    if _dispatch.why_sort([slots], device):
        return grouped()
    return take_shortcut(_Shrink(slots, device), (x, a, ids, *jax.tree.leaves(scaled)), grouped)
