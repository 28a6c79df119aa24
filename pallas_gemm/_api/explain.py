"""Reports how each product in a function would run."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from pallas_gemm._core.table import format_table
from pallas_gemm._primitives.operation import Contraction, Launch, launches
from pallas_gemm.configs import Config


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
        rows = []
        for entry in self:
            notes = [f"not {name}: {reason}" for name, reason in entry.rejected.items()]
            if entry.unfused:
                notes.insert(0, f"epilogue unfused: {entry.unfused}")
            fields = dataclasses.asdict(entry.config) if entry.config else {}
            settings = " ".join(f"{name}={value}" for name, value in fields.items())
            rows.append([entry.product, entry.backend, settings, "; ".join(notes)])
        return format_table(["product", "backend", "config", "notes"], rows)


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn` and returns one entry for each product, with `.backend`, `.config` and `.rejected`.

    The arguments may be `jax.ShapeDtypeStruct`s. Nothing is compiled or run, but the first product that
    goes to "ffi" builds that backend.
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
