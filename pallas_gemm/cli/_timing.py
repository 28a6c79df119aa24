"""Times contestants side by side: in turns, each call from a cold cache, and the median of 9."""

import functools
import pathlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

ROUNDS = 9

_BUSY, _WALL = "GPU-busy time with the L2 cache flushed", "wall time"
_FALLBACK = "wall clock time, because the GPU profiler failed"
_clocks: dict[str, None] = {}  # Those that have timed a GPU in this process, in order.


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def method() -> str:
    """How the times were taken so far, or will be."""
    return f"{', then '.join(_clocks) or (_BUSY if on_gpu() else _WALL)}, median of {ROUNDS}"


def microseconds[Name](contestants: Mapping[Name, Callable[[], Any]]) -> dict[Name, float]:
    """Each contestant makes one call, and returns when the device has finished it."""
    calls = list(contestants.values())
    for call in calls:
        call()
    times = _gpu_times(calls * ROUNDS) if on_gpu() else _wall_times(calls * ROUNDS)
    return {name: statistics.median(times[index :: len(calls)]) for index, name in enumerate(contestants)}


def _gpu_times(calls: list[Callable[[], Any]]) -> list[float]:
    if _FALLBACK not in _clocks:
        try:
            times = _busy_times(calls)
            _clocks[_BUSY] = None
            return times
        except RuntimeError as error:  # A fault of the calls themselves comes again below.
            print(f"timing by the wall clock from here on, which counts the host too: {error}", file=sys.stderr)
            _clocks[_FALLBACK] = None
    return _wall_times(calls)


def _wall_times(calls: list[Callable[[], Any]]) -> list[float]:
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times


@functools.cache
def _larger_than_l2() -> jax.Array:
    return jnp.ones((2**16, 2**10), jnp.float32)


@jax.jit
def flush_l2(array: jax.Array) -> jax.Array:
    """It reads, because lines that were written would be written back during the timed call."""
    return array.sum(axis=1)


def _busy_times(calls: list[Callable[[], Any]]) -> list[float]:
    """The time in which the profiler (CUPTI) saw any kernel, copy or memset, between one flush and the next."""
    flush_l2(_larger_than_l2()).block_until_ready()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for call in calls:
                flush_l2(_larger_than_l2()).block_until_ready()
                call()
        profiles = [jax.profiler.ProfileData.from_file(str(path)) for path in pathlib.Path(folder).rglob("*.xplane.pb")]
    events = [
        (event.start_ns, event.duration_ns, "flush_l2" in str(dict(event.stats).get("hlo_module")))
        for profile in profiles
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    times: list[float] = []
    reach = 0.0  # With dependent launch, a kernel starts before the last one ends.
    for start, duration, is_flush in sorted(events):
        if is_flush and (not times or times[-1]):
            times.append(0.0)
        elif not is_flush and times:
            times[-1] += max(start + duration - max(start, reach), 0) / 1e3
            reach = max(reach, start + duration)
    if (recorded := sum(map(bool, times))) != len(calls):
        raise RuntimeError(
            f"the GPU profiler recorded {recorded} of {len(calls)} calls; CUPTI may be too old for this jax, or in use"
        )
    return times
