"""Reports how each product in a function would run."""

import collections
import dataclasses
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from pallas_gemm._core.table import format_table
from pallas_gemm._primitives.operation import Contraction, Launch, launches
from pallas_gemm.configs import Config

_COLUMNS = 100


@dataclasses.dataclass(frozen=True)
class Entry:
    product: str
    backend: str
    config: Config | None  # None for the gradient of the weights.
    rejected: dict[str, str]  # Why each backend cannot run the product, or was passed over.
    unfused: str | None  # Why the epilogue runs after the kernel; None if it runs inside.


class Explanation(list[Entry]):
    """A list of entries that prints as a table."""

    def __repr__(self) -> str:
        room = _COLUMNS - 2 - max(map(len, ["backend", *(entry.backend for entry in self)]))
        rows = []
        for entry in self:
            first, *rest = (
                line
                for fact in _facts(entry)
                for line in textwrap.wrap(fact, room, subsequent_indent="  ", break_on_hyphens=False)
            )
            rows += [[entry.backend, first], *(["", line] for line in rest)]
        return format_table(["backend", "product, config and reasons"], rows)


def _facts(entry: Entry) -> Iterator[str]:
    yield entry.product
    if entry.config and (fields := dataclasses.asdict(entry.config)):
        yield "config: " + " ".join(f"{name}={value}" for name, value in fields.items())
    if entry.unfused:
        yield f"epilogue unfused: {entry.unfused}"
    by_reason = collections.defaultdict(list)
    for name, reason in entry.rejected.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"not {' or '.join(names)}: {reason}"


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn` and returns one entry for each product, with `.backend`, `.config` and `.rejected`.

    The arguments may be `jax.ShapeDtypeStruct`s. Nothing is compiled or run, but the first product that
    goes to "ffi" or "hip" builds that backend.
    """
    traced = jax.make_jaxpr(fn)(*args, **kwargs)
    entries = Explanation()
    for problem, choice in launches_in(traced.jaxpr):
        unfused = getattr(problem, "unfused", None)
        entries.append(Entry(str(problem), choice.backend, choice.config, choice.rejected, unfused))
    return entries


def launches_in(jaxpr: core.Jaxpr) -> Iterator[Launch]:
    for eqn in jaxpr.eqns:
        if "shortcut" in eqn.params:
            yield from eqn.params["shortcut"].launches()
            continue
        if isinstance(eqn.params.get("operation"), Contraction):
            yield from launches(eqn.params["operation"], eqn.params["tree"], [var.aval for var in eqn.invars])
        for inner in core.jaxprs_in_params(eqn.params):
            yield from launches_in(inner)
