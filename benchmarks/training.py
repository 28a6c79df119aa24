"""Times a grouped product with both its gradients, beside `torch._grouped_mm` with autograd.

python -m benchmarks.training [models] [others]
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.against_peers import OTHER_CASES
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import MODEL_CASES, Case, Inputs
from pallas_gemm.cli._measure import OURS, with_progress

PARTS = {"all": slice(0, 3), "y": slice(0, 1), "dx": slice(1, 2), "dw": slice(2, 3)}

type Contestants = dict[tuple[str, str], Callable[[], Any]]


def _step(part: str, inputs: Inputs, dy: jax.Array) -> tuple[jax.Array, ...]:
    y, pull_back = jax.vjp(lambda x, w: _cases.ours(inputs._replace(x=x, w=w)), inputs.x, inputs.w)
    return (y, *pull_back(dy))[PARTS[part]]


def _ours(inputs: Inputs, dy: jax.Array) -> Contestants:
    def call(step: Any) -> Any:
        return jax.block_until_ready(step(inputs, dy))

    return {(OURS, part): functools.partial(call, jax.jit(functools.partial(_step, part))) for part in PARTS}


def _torch(inputs: Inputs, dy: jax.Array) -> Contestants:
    import torch

    x, w, sizes, cotangent = (torch.from_dlpack(each) for each in jax.block_until_ready((*inputs[:3], dy)))
    ends = sizes.cumsum(0, dtype=torch.int32)
    tracked_x, tracked_w = (each.detach().requires_grad_() for each in (x, w))

    def forward(x: Any, w: Any) -> Any:
        return torch._grouped_mm(x, w.mT, offs=ends)

    def whole() -> Any:
        y = forward(tracked_x, tracked_w)
        return y.detach(), *torch.autograd.grad(y, (tracked_x, tracked_w), cotangent)

    def call(step: Callable[[], Any]) -> Any:
        result = step()
        torch.cuda.synchronize()
        return result

    steps: dict[str, Callable[[], Any]] = {
        "all": whole,
        "y": functools.partial(forward, x, w),
        "dx": functools.partial(torch.autograd.grad, forward(tracked_x, w), tracked_x, cotangent, retain_graph=True),
        "dw": functools.partial(torch.autograd.grad, forward(x, tracked_w), tracked_w, cotangent, retain_graph=True),
    }
    return {("torch", part): functools.partial(call, step) for part, step in steps.items()}


@functools.partial(_cases._quickly_compiled, static_argnums=3)
def exact_weight_gradient(x: jax.Array, dy: jax.Array, sizes: jax.Array, longest: int) -> jax.Array:
    padded = [jnp.pad(each, ((0, longest), (0, 0))) for each in (dy, x)]

    def of_expert(span: tuple[jax.Array, jax.Array]) -> jax.Array:
        left, right = (lax.dynamic_slice_in_dim(each, span[0], longest) for each in padded)
        left = jnp.where(jnp.arange(longest)[:, None] < span[1], left, 0)
        return jnp.matmul(left.T, right, preferred_element_type=jnp.float32)

    return lax.map(of_expert, (jnp.cumsum(sizes) - sizes, sizes))


def prepare(case: Case) -> tuple[Contestants, dict[str, float]]:
    """The calls to time, and the worst error of each library's three results."""
    inputs, dy = _cases.make_inputs(case), _cases.normal(3, (case.m, case.n), 1.0)
    assert inputs.sizes is not None
    contestants = _ours(inputs, dy) | _torch(inputs, dy)
    answers = (
        _cases.float32_answer(inputs),
        _cases.float32_answer(inputs._replace(x=dy, w=inputs.w.mT)),
        exact_weight_gradient(inputs.x, dy, inputs.sizes, int(inputs.sizes.max())),
    )
    errors = {
        name: max(map(_cases.error, map(jax.dlpack.from_dlpack, contestants[name, "all"]()), answers))
        for name in (OURS, "torch")
    }
    return contestants, errors


def main() -> int:
    suites = {"models": MODEL_CASES, "others": OTHER_CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=list(suites), help="default: all")
    arguments = parser.parse_args()
    if not _timing.on_gpu():
        parser.error("this needs a GPU, and PyTorch")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; {_timing.method()}; ours / PyTorch's, in us")
    worst = 0.0
    for suite in arguments.suites or suites:
        rows, speedups = [], []
        for case in with_progress([case for case in suites[suite] if case.family == "grouped"]):
            contestants, errors = prepare(case)
            times = _timing.microseconds({" ".join(key): call for key, call in contestants.items()})
            pairs = [f"{times[f'{OURS} {part}']:.0f} / {times[f'torch {part}']:.0f}" for part in PARTS]
            speedups.append(times["torch all"] / times[f"{OURS} all"])
            rows.append([case.shape, f"{errors[OURS]:.1e} / {errors['torch']:.1e}", *pairs, f"{speedups[-1]:.3f}"])
            worst = max(worst, *errors.values())
        print(format_table(["shape", "error", *PARTS, "speedup"], rows))
        print(f"{suite}: a speedup of {statistics.geometric_mean(speedups):.3f}")
    return 0 if worst <= _cases.ERROR_LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
