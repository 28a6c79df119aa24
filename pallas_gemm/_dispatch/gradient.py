"""Chooses how a weight gradient runs: the backend, its config, the splits of the rows, and the factors' form."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

from pallas_gemm import _dispatch
from pallas_gemm._backends.gradient import DenseFp8Plan, Plan
from pallas_gemm._core import Device, WeightGradient, ceil_div
from pallas_gemm._dispatch import BACKENDS, Choice, UnsupportedError, load_backend, tuning_cache
from pallas_gemm._dispatch.jax_changes import why_set_aside
from pallas_gemm.configs import GradientConfig

BY_RULE = GradientConfig()
_GATHERING = ("hopper", "blackwell", "xla")  # Their kernels take `Gathered` factors.
_TILE = 128, 256  # So much of a weight gradient keeps one multiprocessor busy.
_LARGEST_EXPERT = 3  # It is taken to have so many times the mean rows.
_FEWEST_ROWS = 512  # With fewer in a share, storing its sums takes the time.


def _seen_by(backend: str, problem: WeightGradient, device: Device) -> WeightGradient:
    """Without an FP8 kernel, a backend multiplies the values that the recipe has rounded the factors to."""
    if problem.recipe is None:
        return problem
    if backend == "xla":
        return problem.decoded(np.dtype(jnp.float32))
    if load_backend(backend).why_no_weight_gradient(problem.quantized, device) is None:
        return problem.quantized
    return problem.decoded(np.dtype(jnp.float16))


def _unable_backends(problem: WeightGradient, device: Device) -> dict[str, str]:
    def why_not(name: str) -> str | None:
        if not hasattr(load_backend(name), "weight_gradient"):
            return "it has no kernel for the gradient of the weights"
        return load_backend(name).why_no_weight_gradient(_seen_by(name, problem, device), device)

    return {name: reason for name in BACKENDS if (reason := why_not(name)) is not None}


def _slow_backends(problem: WeightGradient, device: Device) -> dict[str, str]:
    reasons = {"triton": "cuBLAS is faster at dense products"} if problem.is_dense and device.platform == "cuda" else {}
    if problem.is_dense and problem.out.size < device.cores * _TILE[0] * _TILE[1]:
        few_tiles = "the gradient has too few tiles for the GPU, and XLA splits the rows"
        reasons |= {name: few_tiles for name in BACKENDS if name != "xla"}
    return reasons


def _tiles(problem: WeightGradient) -> int:
    """Those of one expert."""
    return ceil_div(problem.p, _TILE[0]) * ceil_div(problem.q, _TILE[1])


def _filling_splits(problem: WeightGradient, device: Device) -> int:
    """Each multiprocessor gets two shares, unless their sums would move more bytes than the factors."""
    affordable = problem.m * (problem.p + problem.q) // (4 * problem.p * problem.q) - problem.experts
    return max(min(2 * device.cores // _tiles(problem), problem.m // _FEWEST_ROWS, affordable), 1)


def _default_splits(problem: WeightGradient, backend: str, device: Device) -> int:
    """Rows are split if the largest expert's tiles would last half as long again as a multiprocessor's fair share.

    Hopper takes narrower tiles first, and there a split was measured to gain only at 16 times that share.
    """
    fair_share, largest = _tiles(problem) / device.cores, min(_LARGEST_EXPERT / problem.experts, 1)
    is_wanted = largest > (16 if device.capability == 90 else 1.5) * fair_share and backend != "xla"
    return _filling_splits(problem, device) if is_wanted else 1


def _plan(problem: WeightGradient, device: Device, backend: str, config: GradientConfig) -> Plan:
    seen, splits = _seen_by(backend, problem, device), config.splits
    if splits is None:
        splits = _default_splits(problem, backend, device)
        splits = 1 if load_backend(backend).why_no_weight_gradient(seen.split(splits), device) else splits
    return Plan(problem, seen, splits, load_backend(backend), config.kernel, device)


def _untuned(
    problem: WeightGradient, device: Device, preferred: str | None, config: GradientConfig
) -> tuple[Choice, Plan | DenseFp8Plan]:
    """The backend of the product if that can run its weight gradient, and otherwise the fastest that can."""
    shown = None if config == BY_RULE else config
    if problem.is_dense and problem.recipe and config == BY_RULE:
        product = dataclasses.replace(problem.quantized, m=problem.m).as_product
        if preferred is not None and load_backend(preferred).why_not(product, device):
            preferred = None
        choice = _dispatch.choose(product, device, preferred, None)
        plan = DenseFp8Plan(problem, product, load_backend(choice.backend), choice.config, device)
        return dataclasses.replace(choice, config=None), plan
    rejected, preferred = _unable_backends(problem, device), config.backend or preferred
    if preferred is not None and (reason := rejected.get(preferred) or why_set_aside(preferred, device)):
        if config.backend:
            raise UnsupportedError(f"backend {preferred!r} cannot run {problem}: {reason}")
        rejected[preferred], preferred = reason, None
    if preferred is None:
        rejected = _slow_backends(problem.split(config.splits or 1), device) | rejected
    for backend in [preferred] if preferred else [name for name in BACKENDS if name not in rejected]:
        if not (reason := why_set_aside(backend, device)):
            break
        rejected[backend] = reason
    chosen = _plan(problem, device, backend, config)
    if fault := chosen.fault():
        raise ValueError(f"{fault}, for {problem}")
    return Choice(backend, shown, {name: rejected[name] for name in BACKENDS if name in rejected}), chosen


def choose(
    problem: WeightGradient, device: Device, preferred: str | None, config: GradientConfig | None
) -> tuple[Choice, Plan | DenseFp8Plan]:
    """The choice shows a config only if one was given or tuned."""
    if config is not None:
        return _untuned(problem, device, preferred, dataclasses.replace(config, forward=None))
    tuned = tuning_cache.fastest_first(problem, device)
    if tuned and preferred in _unable_backends(problem, device):
        preferred = None
    for each in tuned:
        assert isinstance(each, GradientConfig)
        if preferred not in (None, each.backend):
            continue
        try:
            choice, plan = _untuned(problem, device, preferred, each)
        except ValueError as error:
            tuning_cache.warn(f"has a config that cannot work ({error})")
            continue
        slower = [name for name in BACKENDS if preferred is None and name != choice.backend]
        reasons = {name: choice.rejected.get(name, f"tuning found {choice.backend!r} faster") for name in slower}
        return dataclasses.replace(choice, rejected=reasons or choice.rejected), plan
    return _untuned(problem, device, preferred, BY_RULE)


def choose_gathering(
    problem: WeightGradient, device: Device, preferred: str | None, config: GradientConfig | None
) -> tuple[Choice, Plan] | None:
    """What `choose` gives for copies of the factors, if that should do without the copies. A recipe always does."""
    choice, plan = choose(dataclasses.replace(problem, gathers=(False, False)), device, preferred, config)
    assert isinstance(plan, Plan)
    if problem.recipe:
        return choice, dataclasses.replace(plan, problem=problem)
    columns = problem.q if problem.gathers[0] else problem.p
    if choice.backend not in _GATHERING or not _dispatch.wants_to_gather(columns, preferred, None):
        return None
    plan = dataclasses.replace(plan, problem=problem, seen=problem)
    return None if plan.fault() else (choice, plan)


def candidate_configs(problem: WeightGradient, device: Device) -> dict[str, list[GradientConfig]]:
    """Those of each backend that can run it, the likeliest first. All are valid."""
    unable, filling = _unable_backends(problem, device), _filling_splits(problem, device)

    def of_backend(name: str) -> list[GradientConfig]:
        seen, kernels = _seen_by(name, problem, device), load_backend(name).gradient_configs
        counts = [1] if name == "xla" else dict.fromkeys([filling, 1, ceil_div(filling, 2), ceil_div(filling, 4)])
        by_count = [[GradientConfig(kernel=each, splits=n) for each in kernels(seen.split(n), device)] for n in counts]
        configs = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_count)))
        return [config for config in configs if _plan(problem, device, name, config).fault() is None]

    return {name: of_backend(name) for name in BACKENDS if name not in unable and not why_set_aside(name, device)}
