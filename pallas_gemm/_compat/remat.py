"""The uses of `jax.checkpoint` that need JAX's private modules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import lax
from jax._src import config
from jax._src.core import mem_kind_to_space
from jax._src.interpreters import partial_eval
from jax.extend import core
from jax.extend.core import primitives


def transposable_checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of tangents. JAX cannot transpose the checkpoint that `jax_remat3` makes."""

    def call(*args: Any) -> Any:
        with config.remat3(False):
            # The barrier against reuse would also copy weights that a scan slices.
            return jax.checkpoint(function, prevent_cse=False)(*args)

    return call


class Dot(NamedTuple):
    """The `dot_general` that stands for an equation."""

    lhs: jax.core.ShapedArray
    rhs: jax.core.ShapedArray
    dimension_numbers: Any
    precision: Any
    preferred_element_type: Any

    @classmethod
    def of(cls, lhs: Any, rhs: Any, rank: int, summed: tuple[int, int], precision: Any, out_dtype: Any) -> Self:
        """For factors with `rank` leading axes that broadcast. Those that both have in full are the batch."""
        batch = tuple(axis for axis in range(rank) if lhs.shape[axis] != 1 != rhs.shape[axis])
        numbers = ((summed[0] % lhs.ndim,), (summed[1] % rhs.ndim,)), (batch, batch)
        return cls(lhs, rhs, numbers, precision, out_dtype)


def count_as_dot(primitive: core.Primitive, as_dot: Callable[..., Dot | None]) -> None:
    """Shows a primitive with multiple results to policies as `as_dot(*avals, **params)`, unless that is None.

    The policies themselves stay as they are, so it does not matter when a program took hold of one.
    """

    def verdict(policy: Callable[..., Any], eqn: core.JaxprEqn) -> Any:
        avals = [var.aval for var in eqn.invars]
        if (dot := as_dot(*avals, **eqn.params)) is None:
            return policy(primitive, *avals, **eqn.params)
        params = dot._asdict()
        return policy(lax.dot_general_p, params.pop("lhs"), params.pop("rhs"), **params, out_sharding=None)

    def rule(policy: Callable[..., Any], unknown: Sequence[bool], at_hand: Sequence[bool], eqn: core.JaxprEqn) -> Any:
        """Returns the equation of each pass, which results are unknown and at hand in the second, and its residuals."""
        yes, no, missing = [True] * len(eqn.outvars), [False] * len(eqn.outvars), _missing(eqn.invars, at_hand)
        if any(unknown):
            return None, eqn, yes, yes, missing
        case = partial_eval.ensure_enum(verdict(policy, eqn))
        if isinstance(case, partial_eval.Offloadable):
            forward, backward = _offloaded(eqn, case.src, case.dst)
            return forward, backward, no, yes, backward.invars
        return (eqn, None, no, no, []) if case is partial_eval.Saveable else (eqn, eqn, no, yes, missing)

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def repeat_generally_if_named(primitive: core.Primitive) -> None:
    """Where a policy keeps the equation's `name`, the second pass runs its jaxpr `general` on its first operands."""

    def rule(policy: Callable[..., Any], unknown: Sequence[bool], at_hand: Sequence[bool], eqn: core.JaxprEqn) -> Any:
        general, again, yes = eqn.params["general"], eqn, [True] * len(eqn.outvars)
        case = partial_eval.ensure_enum(policy(primitives.name_p, eqn.outvars[0].aval, name=eqn.params["name"]))
        if case is not partial_eval.Recompute:
            inputs = eqn.invars[: len(general.in_avals)]
            again = _as_equation(core.jaxpr_as_fun(general), inputs, eqn).replace(outvars=eqn.outvars)
        missing = _missing(again.invars, at_hand[: len(again.invars)])
        return None if any(unknown) else eqn, again, [any(unknown)] * len(yes), yes, missing

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def _missing(inputs: Sequence[Any], at_hand: Sequence[bool]) -> list[core.Var]:
    return [var for var, has in zip(inputs, at_hand, strict=True) if isinstance(var, core.Var) and not has]


def _as_equation(function: Callable[..., Any], inputs: Sequence[Any], like: core.JaxprEqn) -> core.JaxprEqn:
    with like.ctx.manager:
        [call] = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in inputs)).eqns
    return call.replace(invars=list(inputs), source_info=like.source_info)


def _offloaded(eqn: core.JaxprEqn, source: str, target: str) -> tuple[core.JaxprEqn, core.JaxprEqn]:
    """One equation that also sends its results to the memory `target`, and one that brings them back."""

    def moved(arrays: Sequence[jax.Array], kind: str) -> Any:
        return jax.device_put(arrays, mem_kind_to_space(kind), may_alias=False)

    def and_send(*operands: jax.Array) -> list[jax.Array]:
        results = eqn.primitive.bind(*operands, **eqn.params)
        return [*results, *moved(results, target)]

    forward = _as_equation(and_send, eqn.invars, eqn)
    sent = forward.outvars[len(eqn.outvars) :]
    backward = _as_equation(lambda *sent: moved(sent, source), sent, eqn)
    return forward.replace(outvars=[*eqn.outvars, *sent]), backward.replace(outvars=eqn.outvars)
