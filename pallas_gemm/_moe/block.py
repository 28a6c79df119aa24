"""Sort, gather, two grouped products, and a weighted sum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_gemm import _dispatch
from pallas_gemm._api import epilogues
from pallas_gemm._core import checks, grouping
from pallas_gemm._epilogue import Epilogue, swiglu
from pallas_gemm._epilogue.program import Program
from pallas_gemm._formats import format_named, qarray
from pallas_gemm._moe import arguments, few_tokens, routing
from pallas_gemm._moe.derivative import differentiable
from pallas_gemm._moe.experts import Options, described
from pallas_gemm._moe.parts import gathered_for, map_over_parts

SWIGLU = swiglu()


def moe(
    x: Any,
    w_in: Any,
    w_out: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: Callable[..., Any] | Epilogue | None = SWIGLU,
    bias_in: Any = None,
    bias_out: Any = None,
    quantize: str | None = None,
    recipe: str | None = None,
    out_dtype: Any = None,
    transpose_rhs: bool = False,
    backend: str | None = None,
) -> jax.Array:
    """Sums `weight * (activation(x @ w_in[id] + bias_in[id]) @ w_out[id] + bias_out[id])` over each token's experts.

    Args:
      x: `[..., H]`.
      w_in: `[E, H, 2I]`, a `(gate, up)` pair of `[E, H, I]`, or `[E, H, I]` if the activation is not gated.
      w_out: `[E, I, H]`. Like `w_in`, it may be a `pg.QArray`.
      expert_ids: `[..., top_k]`. An id outside `[0, E)` adds nothing.
      expert_weights: `[..., top_k]`, used as they are.
      activation: An elementwise function or a `pg.Epilogue`.
      bias_in: `[E, 2I]`, a `(gate, up)` pair of `[E, I]`, or `[E, I]` if the activation is not gated.
      bias_out: `[E, H]`.
      quantize: A format for the left operands of both products. Gradients pass straight through it.
      recipe: "fp8" quantizes plain operands in blocks, for both products and for their gradients.
      out_dtype: Defaults to the common type of `x`, `w_in` and `w_out`.
      transpose_rhs: The weights are `[E, 2I, H]` and `[E, H, I]`, as checkpoints store them.
      backend: Runs both products on this backend or raises `pg.UnsupportedError`. None picks the fastest.

    Returns:
      `[..., H]`.
    """
    x, expert_ids, expert_weights = arguments.tokens(x, expert_ids, expert_weights)
    first, second = arguments.experts(x, w_in, w_out, bias_in, bias_out, activation, transpose_rhs)
    format = None if quantize is None else format_named("quantize", quantize).by_row
    width = second.w.shape[2 if transpose_rhs else 1]
    if format is not None:
        for k in (x.shape[-1], width):
            qarray.check_whole_blocks("quantize", (k,), format)
    if recipe is not None:
        checks.recipe(recipe, w_in=arguments.parts(first.w)[0], w_out=second.w)
        if format is not None:
            raise ValueError(f"quantize: got {quantize!r}, expected None, since recipe='fp8' has its own format")
    backend = _dispatch.requested_backend(backend, None)
    dtypes = [qarray.values_of(operand).dtype for operand in (x, jax.tree.leaves(first.w)[0], second.w)]
    inner_dtype = x.dtype if x.dtype.itemsize > 1 else checks.common_dtype(*dtypes)
    out_dtype = checks.out_dtype(out_dtype, inner_dtype, checks.common_dtype(inner_dtype, *dtypes))
    if x.size == 0 or expert_ids.size == 0:
        return jnp.zeros_like(x, out_dtype)
    run, tokens = _block, (x, expert_ids, expert_weights)
    if (activation := first.epilogue) is None:
        run = _compiled_block
    elif not grouping.is_traced((tokens, first, second)):
        # No derivative can follow, so the activation's program may stand for it, and is a key for jit.
        traced, program = epilogues.read(activation, (expert_ids.size, width), may_reuse=True)
        if isinstance(program, Program) and not grouping.is_traced(traced.consts):
            flat = Epilogue(program, *activation.operands, *traced.consts, gated=activation.gated)
            run, first = _compiled_block, first._replace(epilogue=flat)
    return run(tokens, (first, second), Options(format, recipe, inner_dtype, out_dtype, bool(transpose_rhs), backend))


def _block(
    tokens: tuple[jax.Array, jax.Array, jax.Array], layers: tuple[arguments.Layer, arguments.Layer], options: Options
) -> jax.Array:
    def gathered(layer: arguments.Layer) -> arguments.Layer:
        return layer._replace(w=gathered_for(tokens[0], layer.w), bias=gathered_for(tokens[0], layer.bias))

    layers = gathered(layers[0]), gathered(layers[1])

    def of_part(x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        routes = routing.route(ids, len(layers[1].w), use_kernel=options.backend != "xla")
        return differentiable(*described(x, weights, routes, layers, options))

    def sorted_block() -> jax.Array:
        return map_over_parts(of_part, *map(jnp.asarray, tokens))

    if options.backend or options.recipe:
        return sorted_block()
    return few_tokens.by_slot_or(sorted_block, tokens, layers, options.format, options.out_dtype, options.transpose_rhs)


_compiled_block = jax.jit(_block, static_argnums=2)
