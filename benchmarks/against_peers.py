"""Times pallas_gemm beside XLA and, where it is installed, PyTorch, on the GPU at hand.

python -m benchmarks.against_peers [models] [formats] [swiglu] [others] [narrow]
"""

import argparse
import dataclasses
import functools
import os
import statistics
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves memory for PyTorch.

import jax

import pallas_gemm as pg
from benchmarks import torch_peer
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import MODEL_CASES, Case, blockwise, weights_in
from pallas_gemm.cli._measure import OURS, Measurement, jitted, measure, with_progress, xla

# For each of MODEL_CASES on an H200: the reference's time over that of the fastest library we know of.
_PAR_BY_FAMILY = {
    "dense": (1.01, 1.0, 1.0, 1.0),
    "skinny": (1.0, 1.0, 1.0, 1.0, 1.03, 1.0),
    "grouped": (1.02, 1.07, 1.18, 1.11),
    "grouped decode": (1.31, 1.31),
    "FP8": (1.11, 1.11, 1.14, 1.37),
    "grouped FP8": (1.96, 1.96, 2.11),
    "mxfp4 weights": (1.0, 1.0),
}
PAR = {
    case: par
    for family, pars in _PAR_BY_FAMILY.items()
    for case, par in zip((case for case in MODEL_CASES if case.family == family), pars, strict=True)
}

OTHER_CASES = (
    Case("dense", 777, 6144, 4096),
    Case("dense", 5000, 2560, 9728),
    Case("dense", 12288, 3584, 1024),
    Case("dense", 200, 11008, 4096),
    Case("skinny", 3, 6144, 2560),
    Case("skinny", 24, 1024, 8192),
    Case("skinny", 48, 18944, 3584),
    Case("skinny", 12, 2880, 2880),
    Case("grouped", 6000, 2816, 2048, experts=60),
    Case("grouped", 20000, 4096, 1408, experts=64),
    Case("grouped", 12001, 6144, 5120, experts=16),
    Case("grouped", 49152, 3072, 4096, experts=128),
    Case("grouped", 32771, 4096, 14336, experts=8),
    Case("grouped", 16381, 2048, 512, experts=512),
    Case("grouped decode", 257, 2048, 7168, experts=256),
    Case("grouped decode", 96, 5760, 2880, experts=32),
    Case("grouped decode", 2000, 1024, 2048, experts=512),
    blockwise(1000, 2304, 7168),
    blockwise(3000, 1536, 4096, experts=128),
    weights_in("mxfp4", 1300, 2880, 2880, experts=32),
)

# Too few tiles for the GPU, unless K is split.
NARROW_CASES = (
    Case("dense", 128, 4096, 14336),
    Case("dense", 128, 2048, 4096),
    Case("dense", 512, 512, 8192),
    Case("dense", 4096, 128, 7168),
    blockwise(64, 2112, 7168),
    blockwise(128, 4096, 7168),
    weights_in("mxfp4", 8, 4096, 4096),
    weights_in("fp8_128x128", 16, 4096, 14336),
)

FORMAT_CASES = tuple(
    weights_in(format, case.m, case.n, case.k, case.experts)
    for format in ("nvfp4", "fp8_128x128")
    for case in MODEL_CASES
    if case.family == "mxfp4 weights"
)


def _reference(case: Case) -> str:
    return "xla" if case.experts is None and case.w_format is None else "torch"


def _figure(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _against_peers(cases: tuple[Case, ...], with_ragged_dot: bool) -> list[Measurement]:
    results, rows = [], []
    ratios: dict[str, list[float]] = {}
    for case in with_progress(cases):
        with_xla = with_ragged_dot or case.experts is None
        result = measure(case, {"torch": torch_peer.enter} | ({"xla": xla} if with_xla else {}))
        speedup = result.speedup_over(_reference(case))
        over_par = speedup and speedup / PAR.get(case, 1)
        if over_par:
            ratios.setdefault(case.family, []).append(over_par)
        times = [_figure(result.microseconds.get(name), 1) for name in (OURS, "xla", "torch")]
        rows.append(
            [
                case.family,
                case.shape,
                result.backend,
                f"{result.errors[OURS]:.1e}",
                *times,
                _figure(speedup, 3),
                _figure(over_par, 3),
            ]
        )
        results.append(result)
    print(
        format_table(["family", "shape", "backend", "error", "us", "XLA", "torch", "over reference", "over par"], rows)
    )
    for family, values in ratios.items():
        print(f"{family}: {statistics.geometric_mean(values):.3f} of par")
    return results


def _cost_of_swiglu() -> list[Measurement]:
    results, rows, costs = [], [], []
    cases = [case for case in MODEL_CASES if case.family in ("dense", "grouped", "grouped decode")]
    for case in with_progress([dataclasses.replace(case, swiglu=True) for case in cases]):
        result = measure(
            case, {"plain": lambda inputs: jitted(_cases.ours, inputs._replace(bias=None))}, check_peers=False
        )
        fused, plain = result.microseconds[OURS], result.microseconds["plain"]
        costs.append(fused / plain)
        rows.append([case.family, case.shape, f"{plain:.1f}", f"{fused:.1f}", f"{fused / plain:.3f}"])
        results.append(result)
    print(format_table(["family", "shape", "plain us", "bias and SwiGLU us", "ratio"], rows))
    print(f"bias and SwiGLU: {statistics.geometric_mean(costs):.3f} of the plain product's time")
    return results


def _formats(with_ragged_dot: bool) -> list[Measurement]:
    rows = []
    for shape in ((4096, 7168), (16384, 7168)):
        x, quantize = _cases.normal(0, shape, 1.0), jax.jit(functools.partial(pg.quantize, format="fp8_1x128"))
        moved = x.nbytes + sum(leaf.nbytes for leaf in jax.tree.leaves(quantize(x)))
        time = _timing.microseconds({OURS: lambda x=x, run=quantize: jax.block_until_ready(run(x))})[OURS]
        rows.append([str(shape), f"{time:.1f}", f"{moved / time / 1e6:.2f}"])
    print(format_table(["quantize to fp8_1x128", "us", "TB/s"], rows))
    return _against_peers(FORMAT_CASES, with_ragged_dot)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-ragged-dot", action="store_true", help="leave out lax.ragged_dot, which is slow to compile"
    )
    parser.add_argument("--plot", help="draw the models suite into this file; needs matplotlib")
    parser.add_argument(
        "suites", nargs="*", choices=["models", "formats", "swiglu", "others", "narrow"], help="default: all"
    )
    arguments = parser.parse_args()
    if not _timing.on_gpu():
        parser.error("this needs a GPU; `pallas-gemm bench` runs anywhere")
    suites = {
        "models": lambda: _against_peers(MODEL_CASES, not arguments.no_ragged_dot),
        "formats": lambda: _formats(not arguments.no_ragged_dot),
        "swiglu": _cost_of_swiglu,
        "narrow": lambda: _against_peers(NARROW_CASES, with_ragged_dot=False),
        "others": lambda: _against_peers(OTHER_CASES, not arguments.no_ragged_dot),
    }
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; {_timing.method()}")
    results = [result for name in arguments.suites or suites for result in suites[name]()]
    if arguments.plot:
        from benchmarks import chart

        speedups = {each.case: each.speedup_over(_reference(each.case)) for each in results if each.case in PAR}
        timed = {case: speedup for case, speedup in speedups.items() if speedup}
        chart.draw(timed, PAR, jax.devices()[0].device_kind, arguments.plot)
    return 0 if all(result.is_right for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
