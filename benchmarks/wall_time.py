"""Times whole programs by the wall clock, which counts the host's work too."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_ROUNDS = 21
QUEUED = 20  # A decoder queues one call after another, and waits only for the last.
METHOD = f"wall time, median of {_ROUNDS}"


def waited(result: Any) -> Any:
    if isinstance(result, jax.Array):
        return result.block_until_ready()
    import torch

    torch.cuda.synchronize()
    return result


def microseconds(calls: Mapping[str, Callable[[], Any]], queued: int) -> dict[str, float]:
    """The median time of a call, when `queued` of them are made before waiting."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(queued - 1):
                call()
            waited(call())
            times[name].append((time.perf_counter() - start) * 1e6 / queued)
    return {name: statistics.median(values) for name, values in times.items()}
