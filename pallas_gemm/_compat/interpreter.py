"""Adds rules of our own to Pallas's GPU interpreter, through its private modules."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import state
from jax._src.pallas.mosaic.interpret.utils import Access
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory
from jax.experimental import io_callback
from jax.extend import core

_rule_p = core.Primitive("pallas_gemm_rule")
_rule_p.multiple_results = True


def modelled(rule: Callable[..., None], *args: Any) -> None:
    """Has the interpreter call `rule(machine, *args)`. Refs arrive as handles for it, and scalars as ints."""
    leaves, tree = jax.tree.flatten(args)
    _rule_p.bind(*leaves, rule=rule, tree=tree)


@_rule_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, rule: Any, tree: Any) -> Any:
    refs = [index for index, aval in enumerate(avals) if isinstance(aval, state.AbstractRef)]
    return (), {gpu_core._memory_effect, *map(state.WriteEffect, refs)}


class Machine:
    """The cluster, as one thread sees it. Accesses are made by an engine that runs behind the thread, in order."""

    def __init__(self, thread: Any) -> None:
        self._thread, self._memory = thread, gpu_callbacks._get_shared_memory()
        self._engine = thread.warp(0)  # Our interpreted kernels have no warps, so its clock is free.
        self._memory.incr_clock(thread)

    @property
    def rank(self) -> int:
        return self._thread.block_id

    def _key(self, handle: np.ndarray, rank: int) -> Any:
        return dataclasses.replace(gpu_callbacks.HostAllocationKey.from_array(handle), block_id=rank)

    def _tick(self) -> Any:
        self._memory.update_clock(self._thread, self._engine)
        with self._memory.lock:
            self._memory.clocks[self._engine].inc(self._memory.thread_to_vc_position(self._engine))
        return self._memory.get_clock(self._engine)

    def _access(self, key: Any, rows: slice, columns: slice) -> Any:
        shape = self._memory.buffer_shape_and_dtype(key).shape
        extent = tuple(slice(*part.indices(size)) for part, size in zip((rows, columns), shape, strict=True))
        if any((part.stop or 0) > size for part, size in zip((rows, columns), shape, strict=True)):
            raise IndexError(f"the kernel reaches {rows}, {columns} of a buffer of shape {shape}")
        return Access(range=extent, permutation=None)

    def read(self, ref: Any, rank: int, rows: slice, columns: slice, needs_fence: bool = False) -> np.ndarray:
        """With `needs_fence`, what threads wrote is seen only after their `commit_smem`."""
        key, clock = self._key(ref, rank), self._tick()
        access = self._access(key, rows, columns)
        seen = clock.async_smem_clock if needs_fence else clock.generic_clock
        gpu_callbacks.get_races().check_read(self._engine, seen, key, access)
        return self._memory.get_buffer_content(key, access, self._engine, increment_clock=False)[0]

    def write(self, ref: Any, rank: int, rows: slice, columns: slice, values: np.ndarray) -> None:
        key, clock = self._key(ref, rank), self._tick()
        access = self._access(key, rows, columns)
        gpu_callbacks.get_races().check_write(self._engine, clock.generic_clock, key, access)
        self._memory.store_buffer_content(key, access, values, self._engine, increment_clock=False)

    def arrive(self, barriers: Any, index: int, rank: int, after_accesses: bool) -> None:
        """At once, or when the engine has done all that it was given."""
        clock = self._tick() if after_accesses else self._memory.get_clock(self._thread)
        self._memory.get_barrier(self._key(barriers[index], rank)).arrive(None, clock)


def _interpret(interpreter: Any, eqn: Any, token: Any, values: Callable[[], Any]) -> tuple[Any, list[Any]]:
    @gpu_callbacks.fail_on_exception
    def call(token: Any, thread: Any, leaves: Any) -> Any:
        leaves = [np.asarray(leaf) if leaf.ndim else int(leaf) for leaf in leaves]
        eqn.params["rule"](Machine(thread), *jax.tree.unflatten(eqn.params["tree"], leaves))
        return token

    return io_callback(call, gpu_callbacks.TOKEN_SHAPE_DTYPE, token, interpreter.thread, list(values())), []


def _free_if_drained(barrier: Any, free: Callable[[Any], None] = shared_memory.Barrier.deallocate) -> None:
    """An arrival that nobody waits for may land after its block has exited. jax 0.12 no longer checks this."""
    free(barrier)
    if barrier.has_zero_ref_count() and set(barrier.last_observed_phase_by_thread.values()) - {barrier.phase}:
        raise RuntimeError("the kernel ends without waiting for a barrier's last phase")


@functools.cache
def _primitives() -> Any:
    return types.SimpleNamespace(**vars(jaxpr_interpret.gpu_primitives) | {"inline_mgpu_p": _rule_p})


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """The interpreter has no table of rules, so ours take the place of the one for `inline_mgpu`."""
    with (
        mock.patch.object(jaxpr_interpret, "gpu_primitives", _primitives()),
        mock.patch.object(jaxpr_interpret.JaxprInterpreter, "_interpret_inline_mgpu_p", _interpret),
        mock.patch.object(shared_memory.Barrier, "deallocate", _free_if_drained),
    ):
        yield
