"""The public products. They check how the arguments fit together, and describe the call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_gemm import _dispatch
from pallas_gemm._api import epilogues
from pallas_gemm._api.call import Inputs, evaluate
from pallas_gemm._compat.jax_tracing import canonical_precision
from pallas_gemm._core import checks, grouping
from pallas_gemm._core.device import current_device
from pallas_gemm._epilogue import Epilogue
from pallas_gemm._formats.qarray import QArray, values_of
from pallas_gemm._primitives import array_types
from pallas_gemm._primitives.product import Product
from pallas_gemm.configs import Config, GradientConfig


def matmul(
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    epilogue: Callable[..., Any] | Epilogue | None = None,
    out_dtype: Any = None,
    precision: Any = None,
    recipe: str | None = None,
    out_sharding: Any = None,
    transpose_rhs: bool = False,
    transpose_out: bool = False,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Computes `epilogue(x @ w + bias)` in float32, and rounds it once.

    Args:
      x: `[..., M, K]`. Like `w`, an array or a `pg.QArray`.
      w: `[K, N]`, or `[..., K, N]` with the leading axes of `x`. A `(gate, up)` pair if the epilogue is gated.
      bias: `[N]`, or a `(gate, up)` pair.
      epilogue: An elementwise function of the accumulator, or a `pg.Epilogue`.
      out_dtype: Defaults to the operands' common type.
      precision: For float32 operands, as in `jnp.matmul`.
      recipe: "fp8" quantizes plain operands in blocks, for this product and for both of its gradients.
      out_sharding: The sharding of the result, as in `jnp.matmul`.
      transpose_rhs: `w` is `[..., N, K]`, as checkpoints store it.
      transpose_out: Swap the last two axes of the result.
      backend: Runs this backend or raises `pg.UnsupportedError`. None picks the fastest.
      config: From `pallas_gemm.configs`. It implies its backend. A `GradientConfig` also says how `dw` runs.

    Returns:
      `[..., M, N]`, with N halved if the epilogue is gated.
    """
    epilogue = epilogues.as_epilogue("epilogue", epilogue)
    x, weights = _matrices(x, w, epilogue)
    if x.ndim < 2:
        raise ValueError(f"x: got shape {x.shape}, expected [..., M, K]")
    n = _columns(x, weights, [(), x.shape[:-2]], transpose_rhs, epilogue)
    inputs = Inputs(x, weights, _biases(bias, epilogue, n, experts=None), groups=None, fill=None)
    epilogue = epilogues.with_checked_operands(epilogue, _result_shape(x.shape[:-1], n, epilogue), experts=None)
    options = out_dtype, precision, recipe, transpose_rhs, transpose_out, backend, config
    product = described(inputs, epilogue, (), *options)
    return _sharded(evaluate(product, inputs, epilogue), out_sharding)


def grouped_matmul(
    x: Any,
    w: Any,
    groups: Any,
    *,
    plane_splits: Sequence[int] = (),
    fill: Any = 0,
    bias: Any = None,
    epilogue: Callable[..., Any] | Epilogue | None = None,
    out_dtype: Any = None,
    precision: Any = None,
    recipe: str | None = None,
    out_sharding: Any = None,
    transpose_rhs: bool = False,
    transpose_out: bool = False,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Multiplies each group of rows by its own expert. Other keywords are those of `matmul`.

    Args:
      x: `[M, K]`, or `[M, P, K]` with `P - 1` plane splits.
      w: `[E, K, N]`, or `[E, N, K]` with `transpose_rhs`.
      groups: The sizes `[E]` of consecutive groups, or a `pg.Groups`.
      plane_splits: Static columns at which the product moves on to the next plane of `x`.
      fill: What rows get that are in no group, or in a skipped one: a scalar, or an array shaped like the
        result. None leaves them unspecified, and saves writing them.
      bias: `[N]` or `[E, N]`, or a `(gate, up)` pair of those.

    Returns:
      `[M, N]`, with N halved if the epilogue is gated.
    """
    epilogue = epilogues.as_epilogue("epilogue", epilogue)
    x, weights = _matrices(x, w, epilogue)
    if x.ndim not in (2, 3):
        raise ValueError(f"x: got shape {x.shape}, expected [M, K], or [M, P, K] with plane_splits")
    if weights[0].ndim != 3:
        raise ValueError(f"w: got shape {weights[0].shape}, expected [E, K, N], or [E, N, K] with transpose_rhs")
    m, experts = len(x), len(weights[0])
    n = _columns(x, weights, [(experts,)], transpose_rhs, epilogue)
    splits = checks.plane_splits(plane_splits, n)
    if (x.shape[1] if x.ndim == 3 else 1) != len(splits) + 1:
        expected = (m, len(splits) + 1, x.shape[-1]) if splits else (m, x.shape[-1])
        raise ValueError(f"x: got shape {x.shape}, expected {expected} for plane_splits={splits}")
    if isinstance(groups, jax.Array):  # Mapping over `Groups` would take a tenth of an eager call.
        row_groups = grouping.as_groups(array_types.gathered(groups), experts)
    else:
        row_groups = jax.tree.map(array_types.gathered, grouping.as_groups(groups, experts))
    grouping.check_values(row_groups, m)
    shape = _result_shape((m,), n, epilogue)
    if type(fill) is int and fill == 0:
        fill = ()
    elif fill is not None:
        fill = checks.array("fill", float(fill) if isinstance(fill, int) else fill)
        returned = shape[::-1] if checks.flag("transpose_out", transpose_out) else shape
        checks.require_shape("fill", fill, [(), returned], "a scalar or the shape of the result")
    inputs = Inputs(x, weights, _biases(bias, epilogue, n, experts), row_groups, fill)
    epilogue = epilogues.with_checked_operands(epilogue, shape, experts)
    options = out_dtype, precision, recipe, transpose_rhs, transpose_out, backend, config
    product = described(inputs, epilogue, splits, *options)
    return _sharded(evaluate(product, inputs, epilogue), out_sharding)


def _is_gated(epilogue: Epilogue | None) -> bool:
    return epilogue is not None and epilogue.gated is not None


def _matrices(x: Any, w: Any, epilogue: Epilogue | None) -> tuple[Any, tuple[Any, ...]]:
    weights = checks.one_or_pair("w", w, _is_gated(epilogue), checks.matrix_operand)
    return checks.matrix_operand("x", x), weights


def _columns(x: Any, weights: Any, leading: list[Any], transpose_rhs: Any, epilogue: Epilogue | None) -> int:
    """N before gating, once `w` is known to fit `x`."""
    shape, k = weights[0].shape, x.shape[-1]
    k_axis, n_axis = (-1, -2) if checks.flag("transpose_rhs", transpose_rhs) else (-2, -1)
    if isinstance(weights[0], QArray) and not transpose_rhs:
        raise ValueError("transpose_rhs: got False, expected True, because a QArray as w is [..., N, K]")
    if len(shape) < 2 or shape[:-2] not in leading or shape[k_axis] != k:
        matrix = ("N", k) if transpose_rhs else (k, "N")
        expected = " or ".join(f"({', '.join(map(str, (*lead, *matrix)))})" for lead in dict.fromkeys(leading))
        raise ValueError(f"w: got shape {shape}, expected {expected} for x of shape {x.shape} and {transpose_rhs=}")
    n = shape[n_axis] * len(weights)
    if _is_gated(epilogue) and n % 2:
        raise ValueError(f"w: got shape {shape} with N = {n}, expected an even N for a gated epilogue")
    return n


def _result_shape(rows: tuple[int, ...], n: int, epilogue: Epilogue | None) -> tuple[int, ...]:
    return (*rows, n // 2 if _is_gated(epilogue) else n)


def _biases(bias: Any, epilogue: Epilogue | None, n: int, experts: int | None) -> tuple[Any, ...]:
    if bias is None:
        return ()
    parts = checks.one_or_pair("bias", bias, _is_gated(epilogue), checks.array)
    width = n // len(parts)
    allowed: list[tuple[int, ...]] = [(width,)] if experts is None else [(width,), (experts, width)]
    checks.require_shape("bias", parts[0], allowed, "one entry for each column of w")
    return parts


# JAX's cache compares an object with itself much sooner than with an equal one.
_interned = functools.lru_cache(maxsize=256)(Product)


def described(
    inputs: Inputs,
    epilogue: Epilogue | None,
    plane_splits: tuple[int, ...],
    out_dtype: Any,
    precision: Any = None,
    recipe: Any = None,
    transpose_rhs: Any = False,
    transpose_out: Any = False,
    backend: Any = None,
    config: Any = None,
) -> Product:
    dtypes = values_of(inputs.x).dtype, values_of(inputs.w[0]).dtype
    return (_interned if config is None else Product)(
        plane_splits=plane_splits,
        out_dtype=checks.out_dtype(out_dtype, *dtypes),
        precision=_precision(precision, *dtypes),
        recipe=None if recipe is None else checks.recipe(recipe, x=inputs.x, w=inputs.w[0]),
        transpose_rhs=bool(transpose_rhs),
        transpose_out=checks.flag("transpose_out", transpose_out),
        backend=_dispatch.requested_backend(backend, config),
        config=config.forward if isinstance(config, GradientConfig) else config,
        gradient_config=config if isinstance(config, GradientConfig) else None,
        gating=epilogue.gated if epilogue else None,
        device=current_device(),
        traced_groups=inputs.groups is not None and grouping.has_traced_bounds(inputs.groups),
    )


def _precision(requested: Any, x_dtype: np.dtype, w_dtype: np.dtype) -> Any:
    """The precision that `jnp.matmul` would use here, `jax.default_matmul_precision` included."""
    try:
        precision = canonical_precision(requested)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision: got {requested!r}, expected None, 'default', 'high', 'highest' or a jax.lax.Precision"
        ) from None
    return (precision or (lax.Precision.DEFAULT,) * 2) if np.float32 in (x_dtype.type, w_dtype.type) else None


def _sharded(result: jax.Array, out_sharding: Any) -> jax.Array:
    if out_sharding is None:
        return result
    if not isinstance(out_sharding, jax.sharding.NamedSharding | jax.sharding.PartitionSpec):
        raise TypeError(f"out_sharding: got {out_sharding!r}, expected a NamedSharding or a PartitionSpec")
    return jax.sharding.reshard(result, out_sharding)
