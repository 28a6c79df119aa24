"""Runs a kernel in Pallas's GPU interpreter, with rules of our own. Only a simulation imports this module."""

import contextlib
import dataclasses
import functools
import os
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.lib import xla_client
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic.interpret.utils import Access
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory
from jax.experimental import io_callback

from pallas_gemm._compat.mosaic_lowering import native_p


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
        eqn.params["emit"](Machine(thread), *jax.tree.unflatten(eqn.params["tree"], leaves))
        return token

    return io_callback(call, gpu_callbacks.TOKEN_SHAPE_DTYPE, token, interpreter.thread, list(values())), []


def _free_if_drained(barrier: Any, free: Callable[[Any], None] = shared_memory.Barrier.deallocate) -> None:
    """An arrival that nobody waits for may land after its block has exited. jax 0.12 no longer checks this."""
    free(barrier)
    if barrier.has_zero_ref_count() and set(barrier.last_observed_phase_by_thread.values()) - {barrier.phase}:
        raise RuntimeError("the kernel ends without waiting for a barrier's last phase")


@contextlib.contextmanager
def _our_rules() -> Iterator[None]:
    """The interpreter has no table of rules, so ours take the place of the one for `inline_mgpu`."""
    primitives = types.SimpleNamespace(**vars(jaxpr_interpret.gpu_primitives) | {"inline_mgpu_p": native_p})
    with (
        mock.patch.object(jaxpr_interpret, "gpu_primitives", primitives),
        mock.patch.object(jaxpr_interpret.JaxprInterpreter, "_interpret_inline_mgpu_p", _interpret),
        mock.patch.object(shared_memory.Barrier, "deallocate", _free_if_drained),
    ):
        yield


@functools.cache
def _interpreter_device() -> Any:
    """A CPU device of our own, with a host thread for each thread of a cluster to block in.

    The default one has a thread for each core, and on a small machine the interpreter deadlocks there.
    """
    with mock.patch.dict(os.environ, PJRT_NPROC="32"):
        client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.local_devices()[0]


class Interpreter:
    """Runs one function that holds an interpreted kernel, and raises if the kernel has a race."""

    _lock = threading.Lock()  # The interpreter's memory is global.

    def __init__(self, function: Callable[..., jax.Array]) -> None:
        self._function = jax.jit(function)
        self._threads: dict[Any, Any] = {}
        self._compiling = threading.Lock()

    def __call__(self, *arrays: Any) -> Any:
        own_threads = mock.patch.object(thread_map, "_run_jaxpr", self._run_thread)
        with self._lock, jax.enable_x64(False), own_threads, _our_rules():
            try:
                result = jax.tree.map(np.asarray, self._function(*self._moved(arrays)))
                if gpu_callbacks.get_races().races_found:  # jax 0.11 only prints a race.
                    raise RuntimeError("the interpreter found a race in the kernel")
            finally:
                gpu_callbacks.reset_gpu_interpret_mode_state()
        return result

    def _moved(self, arrays: Any) -> Any:
        return jax.device_put(jax.tree.map(np.asarray, arrays), _interpreter_device())

    def _run_thread(self, jaxpr: Any, consts: Any, *args: Any) -> None:
        consts, args = self._moved((consts, args))
        with self._compiling, jax.enable_x64(False):  # Or each thread would compile the same program.
            if jaxpr not in self._threads:
                self._threads[jaxpr] = jax.jit(functools.partial(thread_map._run, jaxpr)).lower(consts, *args).compile()
        jax.block_until_ready(self._threads[jaxpr](consts, *args))
