"""Chooses the backend of a weight gradient."""

from pallas_gemm._core import Device, WeightGradient
from pallas_gemm._dispatch import BACKENDS, Choice, load_backend

_GRADIENT_TILE = 128 * 256  # The elements of a weight gradient that keep one multiprocessor busy.


def choose(problem: WeightGradient, device: Device, preferred: str | None, is_dense: bool) -> Choice:
    """The backend of the product if that can run its weight gradient, and otherwise the fastest that can."""
    reasons = {
        name: load_backend(name).why_no_weight_gradient(problem, device)
        if hasattr(load_backend(name), "weight_gradient")
        else "it has no kernel for the gradient of the weights"
        for name in BACKENDS
    }
    if preferred is not None and reasons[preferred] is None:
        backend = preferred
    else:
        if is_dense and problem.out.size < device.cores * _GRADIENT_TILE:
            few_tiles = "the gradient has too few tiles for the GPU, and only XLA splits the rows"
            reasons.update({name: reason or few_tiles for name, reason in reasons.items() if name != "xla"})
        if is_dense and device.platform == "cuda":
            reasons["triton"] = reasons["triton"] or "cuBLAS is faster at dense products"
        backend = next(name for name in BACKENDS if reasons[name] is None)
    return Choice(backend, None, {name: reason for name, reason in reasons.items() if reason is not None})
