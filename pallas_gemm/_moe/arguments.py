"""Checks that the arguments of `moe` fit together, and names them as its caller does."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_gemm._api import epilogues
from pallas_gemm._core import checks, grouping
from pallas_gemm._epilogue import ROW, Epilogue, Index, PerExpert
from pallas_gemm._formats.qarray import QArray


class Layer(NamedTuple):
    """One of the two products, as `grouped_matmul` takes it."""

    w: Any
    bias: Any
    epilogue: Epilogue | None


def parts(one_or_pair: Any) -> tuple[Any, ...]:
    return () if one_or_pair is None else one_or_pair if isinstance(one_or_pair, tuple) else (one_or_pair,)


def tokens(x: Any, expert_ids: Any, expert_weights: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    if isinstance(x, QArray):
        raise TypeError("x: got a QArray, expected an array; `quantize` names a format for it")
    x, weights = checks.matrix_operand("x", x), checks.array("expert_weights", expert_weights)
    ids = grouping.ids_as_int32("expert_ids", expert_ids)
    if x.ndim == 0:
        raise ValueError("x: got shape (), expected [..., H]")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        expected = ", ".join(map(str, (*x.shape[:-1], "top_k")))
        raise ValueError(f"expert_ids: got shape {ids.shape}, expected ({expected}) for x of shape {x.shape}")
    checks.require_shape("expert_weights", weights, [ids.shape], "the shape of expert_ids")
    return x, ids, weights


def experts(
    x: jax.Array, w_in: Any, w_out: Any, bias_in: Any, bias_out: Any, activation: Any, transpose_rhs: Any
) -> tuple[Layer, Layer]:
    activation = epilogues.as_epilogue("activation", activation)
    _require_no_rows(activation)
    gated, hidden = activation is not None and activation.gated is not None, x.shape[-1]
    parts = checks.one_or_pair("w_in", w_in, gated, checks.matrix_operand)
    w_out, shape = checks.matrix_operand("w_out", w_out), parts[0].shape
    step = -1 if checks.flag("transpose_rhs", transpose_rhs) else 1
    if not transpose_rhs and any(isinstance(w, QArray) for w in (parts[0], w_out)):
        raise ValueError("transpose_rhs: got False, expected True, because a QArray as weights is [E, N, K]")
    if len(shape) != 3 or shape[1:][::step][0] != hidden:
        expected = ", ".join(map(str, ("E", *(hidden, "2I" if gated and len(parts) == 1 else "I")[::step])))
        raise ValueError(f"w_in: got shape {shape}, expected ({expected}) for x of shape {x.shape}, {transpose_rhs=}")
    count, columns = shape[0], shape[1:][::step][1] * len(parts)
    if gated and columns % 2:
        raise ValueError(f"w_in: got shape {shape} with 2I = {columns}, expected an even number for a gated activation")
    width = columns // 2 if gated else columns
    fitting = f"for w_in of shape {shape} and {'a gated' if gated else 'an ungated'} activation"
    checks.require_shape("w_out", w_out, [(count, *(width, hidden)[::step])], fitting)
    if bias_in is not None:
        biases = checks.one_or_pair("bias_in", bias_in, gated, checks.array)
        bias_in = biases if len(biases) == 2 else biases[0]
        checks.require_shape("bias_in", biases[0], [(count, columns // len(biases))], fitting)
    if bias_out is not None:
        bias_out = checks.array("bias_out", bias_out)
        checks.require_shape("bias_out", bias_out, [(count, hidden)], f"for w_out of shape {w_out.shape}")
    activation = epilogues.with_checked_operands(activation, (1, width), count)
    return Layer(parts if len(parts) == 2 else parts[0], bias_in, activation), Layer(w_out, bias_out, None)


def _require_no_rows(activation: Epilogue | None) -> None:
    for operand in activation.operands if activation else ():
        shape = () if isinstance(operand, Index | PerExpert) else jnp.shape(operand)
        if operand is ROW or any(size != 1 for size in shape[:-1]):
            raise ValueError(
                f"activation: got {'pg.ROW' if operand is ROW else f'an operand of shape {shape}'}, expected"
                " operands that vary only by column or by expert, because rows are sorted by expert"
            )
