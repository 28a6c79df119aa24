"""How a layer holds and reads a weight, plain or quantized."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import pallas_gemm as pg


class Quantized(nnx.Variable):
    """Holds a matrix as checkpoints do, `[..., out, in]`: a `pg.QArray`, or an array that was left unquantized.

    It is no `nnx.Param`, so training leaves it alone.
    """


def value_of(variable: nnx.Variable | None) -> Any:
    if variable is None:
        return None
    return value if isinstance(value := variable.get_value(), pg.QArray) else variable[...]


def is_transposed(variable: nnx.Variable) -> bool:
    """Whether it is `[..., out, in]`, where Flax has `[..., in, out]`."""
    return isinstance(variable, Quantized) or isinstance(variable.get_value(), pg.QArray)


def oriented(*matrices: tuple[nnx.Variable, int | None, int | None]) -> list[nnx.Variable]:
    """Takes a plain array out of `Quantized` if only `[..., in, out]` fits the width known beside it, `in` or `out`.

    A square one shows nothing, so it goes the way of the others.
    """

    def lies_as_in_flax(variable: nnx.Variable, inputs: int | None, outputs: int | None) -> bool:
        rows, columns = variable.get_value().shape[-2:]
        return rows != columns and (rows == inputs or columns == outputs)

    def is_plain(variable: nnx.Variable) -> bool:
        value = variable.get_value()
        return isinstance(variable, Quantized) and not isinstance(value, pg.QArray) and value.ndim >= 2

    any_does = any(is_plain(each[0]) and lies_as_in_flax(*each) for each in matrices)
    return [
        nnx.Param(value_of(variable))
        if any_does and is_plain(variable) and not lies_as_in_flax(variable, outputs, inputs)
        else variable
        for variable, inputs, outputs in matrices
    ]


def is_narrow(weight: jax.Array | pg.QArray) -> bool:
    """Quantized and float8 weights reach the kernels as they are, and have no say in the type of a product."""
    return isinstance(weight, pg.QArray) or weight.dtype.itemsize == 1


def matrix(variable: nnx.Variable, dtype: DTypeLike, transposed: bool) -> jax.Array | pg.QArray:
    """The `w` of a product in `dtype`, with `transpose_rhs=transposed`."""
    weight = value_of(variable)
    if isinstance(weight, pg.QArray):
        return weight
    return (weight if is_transposed(variable) == transposed else weight.mT).astype(dtype)


def require_inputs(name: str, variable: nnx.Variable, features: int) -> None:
    if is_transposed(variable) and (shape := value_of(variable).shape)[-1] != features:
        raise ValueError(
            f"{name}: got shape {shape}, expected (..., {features}) for this input, because nn.Quantized holds"
            " [..., out, in]"
        )


def quantized(variable: nnx.Variable, format: str) -> Quantized:
    weight = value_of(variable)
    if isinstance(weight, pg.QArray):
        weight = pg.dequantize(weight)
    return Quantized(pg.quantize(weight if is_transposed(variable) else weight.mT, format))


def computation_dtype(dtype: DTypeLike | None, *values: ArrayLike | DTypeLike) -> DTypeLike:
    """As in Flax: `dtype`, or else one that holds the input and the parameters."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*values) if dtype is None else dtype


def stays_bfloat16(asked: DTypeLike | None, result: DTypeLike, x: jax.Array, *weights: jax.Array | pg.QArray) -> bool:
    """No kernel decodes weights for float32 rows, so bfloat16 ones are widened only if the layer's `dtype` asks."""
    return asked is None and (x.dtype, result) == (jnp.bfloat16, jnp.float32) and all(map(is_narrow, weights))


def loaded(weight: Any, dtype: DTypeLike | None) -> Any:
    """The variable for a checkpoint's array, or None for None."""
    if isinstance(weight, pg.QArray):
        return Quantized(weight)
    if weight is None:
        return nnx.data(None)
    if is_narrow(weight) and weight.ndim > 1:
        return Quantized(weight.mT)
    return nnx.Param(weight if dtype is None else weight.astype(dtype))


def loaded_dtype(dtype: DTypeLike | None, *weights: Any) -> DTypeLike:
    """The `param_dtype` of a loaded layer. Python's `float` is weak, and leaves the result's type to the input."""
    plain = [each.dtype for each in weights if each is not None and not is_narrow(each)]
    return computation_dtype(dtype, *plain) if plain or dtype is not None else float


def require_features(x: jax.Array, features: int) -> None:
    if x.shape[-1:] != (features,):
        raise ValueError(f"x: got shape {x.shape}, expected (..., {features}), the layer's input features")
