"""The dense layer."""

import os
from collections.abc import Sequence
from typing import Any, Self

import jax
from flax import nnx
from jax import lax

import pallas_gemm as pg
from pallas_gemm._checkpoint.linear import Affine, read_linear
from pallas_gemm._checkpoint.load import Placement
from pallas_gemm._core import checks
from pallas_gemm.nn import _weights


class Linear(nnx.Linear):
    """`nnx.Linear` through `pg.matmul`, with the same arguments, `kernel` and `bias`, and with its `recipe`."""

    kernel: Any
    _widths: tuple[int, ...] | None = None  # Of the modules that a loaded layer was joined from.

    def __init__(self, in_features: int, out_features: int, *, recipe: str | None = None, **options: Any) -> None:
        self.recipe = None if recipe is None else checks.recipe(recipe)
        super().__init__(in_features, out_features, **options)

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], name: str | Sequence[str], *, dtype: Any = None, sharding: Placement = None
    ) -> Self:
        """Reads a module with its bias, if it has one. A quantized weight stays quantized.

        Args:
          path: As in `pg.load_weight`.
          name: The module's name, or several, whose results then lie side by side.
          dtype: Of the product, and of the parameters that are not quantized. Those default to their stored type.
          sharding: As in `pg.load_weight`: that of the weight as `[out_features, in_features]`.
        """
        affine, widths = read_linear(path, name, sharding)
        out_features, in_features = affine.shape
        options: dict[str, Any] = {"dtype": dtype, "kernel_init": nnx.initializers.zeros}
        layer = nnx.eval_shape(lambda: cls(in_features, out_features, **options, rngs=nnx.Rngs(0)))
        layer._hold(affine, dtype)
        layer._widths = widths
        return layer

    def _hold(self, affine: Affine, dtype: Any) -> None:
        self.kernel, self.bias = (_weights.loaded(each, dtype) for each in affine)
        self.use_bias, self.param_dtype = affine.bias is not None, _weights.loaded_dtype(dtype, *affine)

    def quantize(self, format: str) -> None:
        """Replaces `kernel` with a `Quantized` one of shape `[out_features, in_features]`, which ends any `recipe`."""
        self.kernel, self.recipe = _weights.quantized(self._kernel(self.in_features), format), None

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
            if self.recipe is not None:
                raise ValueError(f"dot_general: got another function, expected the default for recipe={self.recipe!r}")
            return super().__call__(inputs, out_sharding)
        out_dtype = self.preferred_element_type
        if transposed and _weights.is_narrow(kernel):
            dtype = _weights.computation_dtype(self.dtype, inputs, self.param_dtype)
            if self.precision is None and _weights.stays_bfloat16(self.dtype, dtype, inputs, kernel):
                out_dtype = dtype if out_dtype is None else out_dtype
            else:
                inputs, _, bias = self.promote_dtype((inputs, None, bias), dtype=dtype)
        else:
            inputs, kernel, bias = self.promote_dtype((inputs, kernel, bias), dtype=self.dtype)
        if inputs.ndim:
            _weights.require_inputs("kernel", held, inputs.shape[-1])
        result = pg.matmul(
            inputs[None] if inputs.ndim == 1 else inputs,
            kernel,
            bias=bias,
            out_dtype=out_dtype,
            precision=self.precision,
            recipe=self.recipe,
            out_sharding=None if inputs.ndim == 1 else out_sharding,
            transpose_rhs=transposed,
        )
        if inputs.ndim > 1:
            return result
        return result[0] if out_sharding is None else jax.sharding.reshard(result[0], out_sharding)
