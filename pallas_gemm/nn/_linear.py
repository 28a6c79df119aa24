"""The dense layer."""

from typing import Any

import jax
from flax import nnx
from jax import lax

import pallas_gemm as pg
from pallas_gemm.nn import _weights


class Linear(nnx.Linear):
    """`nnx.Linear` through `pg.matmul`, with the same arguments, `kernel` and `bias`."""

    kernel: Any

    def quantize(self, format: str) -> None:
        """Replaces `kernel` with a `Quantized` one of shape `[out_features, in_features]`."""
        self.kernel = _weights.quantized(self._kernel(self.in_features), format)

    def _kernel(self, features: int) -> nnx.Variable:
        """`features` is the input's width, which under `shard_map` may be a part of `in_features`."""
        if self.kernel.get_value().shape == (self.out_features, self.in_features):
            return self.kernel  # An input of the wrong width must not turn it.
        return _weights.oriented((self.kernel, features, None))[0]

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        held = self._kernel(inputs.shape[-1] if inputs.ndim else self.in_features)
        kernel, bias = _weights.value_of(held), _weights.value_of(self.bias)
        transposed = _weights.is_transposed(held)
        if self.dot_general is not lax.dot_general:
            if transposed:
                raise ValueError("dot_general: got another function, expected the default for a kernel in nn.Quantized")
            return super().__call__(inputs, out_sharding)
        if transposed and _weights.is_narrow(kernel):
            dtype = _weights.computation_dtype(self.dtype, inputs, self.param_dtype)
            inputs, _, bias = self.promote_dtype((inputs, None, bias), dtype=dtype)
        else:
            inputs, kernel, bias = self.promote_dtype((inputs, kernel, bias), dtype=self.dtype)
        if inputs.ndim:
            _weights.require_inputs("kernel", held, inputs.shape[-1])
        result = pg.matmul(
            inputs[None] if inputs.ndim == 1 else inputs,
            kernel,
            bias=bias,
            out_dtype=self.preferred_element_type,
            precision=self.precision,
            out_sharding=None if inputs.ndim == 1 else out_sharding,
            transpose_rhs=transposed,
        )
        if inputs.ndim > 1:
            return result
        return result[0] if out_sharding is None else jax.sharding.reshard(result[0], out_sharding)
