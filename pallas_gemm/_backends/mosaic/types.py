"""Names for a kernel's values. A body is traced with the first two, and lowered with the rest."""

from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from jax.experimental.mosaic import gpu as mgpu
    from jaxlib.mlir import ir

type Barriers = jax.Ref  # An array of mbarriers.
type Fragment = jax.Array  # A piece of the result in a warpgroup's registers; see `ops.fragments`.

type Register = ir.Value  # One thread's value.
type MemRef = ir.Value  # What a `Ref` becomes.
type Lowered = mgpu.FragmentedArray  # What a `Scalar` or a `Fragment` becomes.
