"""Finds what an epilogue can read besides its arguments, so that a trace is reused only while none of it changes."""

import builtins
import dataclasses
import dis
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm._epilogue import Swiglu

_PURE_PACKAGES = ("jax", "math", "numpy", "operator")
_PURE_BUILTINS = (abs, bool, float, int, len, max, min, pow, range, round, sum, tuple, list, dict, zip, enumerate)
_NUMBERS = (bool, int, float, np.generic)
_IMMUTABLE = (type(None), np.dtype, np.ufunc, jnp.ufunc, type(jnp.float32))
_CLOSED = (*_NUMBERS, str, np.ndarray, jax.Array, types.CodeType, types.FunctionType, types.WrapperDescriptorType)
_JITTED = type(jax.jit(abs))
_UNKNOWN = object()
_ATTRIBUTE_DEPTH = 6


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> tuple[str, ...] | None:
    """Returns None if the code reaches values that no name shows."""
    steps = list(dis.get_instructions(code))
    inner = [_global_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    if None in inner or "random" in code.co_names or any(step.opname == "IMPORT_NAME" for step in steps):
        return None
    return sum(filter(None, inner), tuple(step.argval for step in steps if step.opname == "LOAD_GLOBAL"))


def _parts(value: object) -> list[object] | None:
    """What a function or a container holds, or None for anything else."""
    if isinstance(value, types.FunctionType):
        is_jax = value.__globals__.get("__name__", "").startswith("jax.")
        names = () if is_jax else _global_names(value.__code__)
        read = [value.__globals__.get(name, vars(builtins).get(name)) for name in names or ()]
        own = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
        return [_UNKNOWN if names is None else value.__code__, *own, *(value.__closure__ or ()), *read]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, jax.custom_jvp | jax.custom_vjp):
        return [value.fun]
    if type(value) is _JITTED:
        return [vars(value).get("__wrapped__", _UNKNOWN)]
    if isinstance(value, Swiglu):
        return list(vars(value).values())
    if isinstance(value, tuple | list | dict) and type(value).__module__ == "builtins":
        return [*value, *(value.values() if isinstance(value, dict) else ())]
    return None


def reachable(fn: object) -> Iterator[object]:
    """The code and the values in `fn`'s closure, defaults and globals. A string tells how they nest."""
    pending: list[object] = [fn]
    seen: dict[int, int] = {}
    while pending:
        if id(value := pending.pop()) in seen:
            yield f"as {seen[id(value)]}"
        elif (parts := _parts(value)) is None:
            yield value
        else:
            seen[id(value)] = len(seen)
            yield f"{type(value).__name__} of {len(parts)}"
            pending += parts


def reachable_by_attributes(fn: Callable[..., object]) -> list[object]:
    """Also what the objects among those values hold under a name that the code mentions."""
    found: dict[int, object] = {}
    pending: list[object] = [fn]
    names = {"__call__", "__func__", "__self__"}
    for _ in range(_ATTRIBUTE_DEPTH):
        found |= {id(value): value for value in reachable(pending)}
        names.update(*(_attribute_names(value) for value in found.values() if isinstance(value, types.CodeType)))
        owners = [value for value in found.values() if not (isinstance(value, _CLOSED) or _is_constant(value))]
        held = [_attribute(owner, name) for owner in owners for name in names]
        held += [field for owner in owners if isinstance(owner, tuple) for field in owner]
        if not (pending := [value for value in held if value is not None and id(value) not in found]):
            break
        found |= {id(value): value for value in pending}
    return list(found.values())


def _attribute_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_attribute_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _attribute(owner: object, name: str) -> object:
    """Runs none of the owner's code."""
    stored = inspect.getattr_static(owner, name, None)
    if isinstance(stored, property):
        return stored.fget
    return getattr(owner, name, None) if inspect.ismemberdescriptor(stored) else stored


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Two functions with equal snapshots compute the same."""

    key: tuple[Hashable, ...]
    fn: Callable[..., object] = dataclasses.field(compare=False)
    values: list[object] = dataclasses.field(compare=False)  # Held, so that no other object takes the id of one.


def _is_constant(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _PURE_PACKAGES
    if isinstance(value, _IMMUTABLE) or any(value is builtin for builtin in _PURE_BUILTINS):
        return True
    # A larger array would stay in memory for as long as its snapshot.
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.ndim


def snapshot(fn: Callable[..., object]) -> Snapshot | None:
    """None if `fn` can read something that may change unseen, such as an object's attributes or a NumPy array."""
    if type(fn) is Swiglu and all(each is None or type(each) is float for each in vars(fn).values()):
        return Snapshot((repr(vars(fn)),), fn, [])  # The usual epilogue is spared the walk.
    key: list[Hashable] = []
    for value in (values := list(reachable(fn))):
        if isinstance(value, _NUMBERS):
            key.append((type(value).__name__, repr(value)))  # As numbers, 1 equals 1.0, and 0.0 equals -0.0.
        elif isinstance(value, str | types.CodeType):
            key.append(value)
        elif _is_constant(value):
            key.append(id(value))
        else:
            return None
    return Snapshot(tuple(key), fn, values)
