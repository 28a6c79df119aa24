"""Names for the values that a kernel's body is traced with."""

import jax

type Scalar = jax.Array | int  # An int32 or a bool, which a Python value stands for where it is known early.
type Ref = jax.Ref  # Memory: an argument of the kernel, or its scratch.
