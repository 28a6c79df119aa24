"""The `pallas-gemm` command."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Sequence

import jax

from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _timing, _tune
from pallas_gemm.cli._cases import ERROR_LIMIT, MODEL_CASES, SMALL_CASES, Case, blockwise, weights_in
from pallas_gemm.cli._measure import OURS, Measurement, measure, with_progress, xla

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pallas-gemm",
        description="With no command, runs each kind of product on this device and checks it against float32.",
    )
    commands = parser.add_subparsers(dest="command")
    bench = commands.add_parser("bench", help="time model shapes beside XLA")
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")
    _tune.add_arguments(commands.add_parser("tune", help="find the fastest configs for shapes, and keep them"))
    arguments = parser.parse_args(argv)
    if arguments.command == "tune":
        return _tune.main(arguments)
    if arguments.command == "bench":
        cases = MODEL_CASES if _timing.on_gpu() else SMALL_CASES
        results = [measure(case, {"xla": xla}) for case in with_progress(cases)]
        print(_as_json(results) if arguments.json else _as_table(results, with_xla=True))
    else:
        results = [measure(case, {}) for case in with_progress(_one_of_each_kind())]
        print(_as_table(results, with_xla=False))
    wrong = [result for result in results if not result.is_right]
    for result in wrong:
        error = f"an error of {result.errors[OURS]:.1e}, and the limit is {ERROR_LIMIT:.0e}"
        print(f"wrong result: {result.case} has {error}", file=sys.stderr)
    return 1 if wrong else 0


def _one_of_each_kind() -> list[Case]:
    size = 4096 if _timing.on_gpu() else 256
    return [
        Case("dense", size, size, size),
        Case("dense, odd sizes", size // 4 + 1, size // 4 + 3, size // 4 + 5),
        Case("skinny", 8, size, size),
        Case("grouped", 2 * size, size // 2, size, experts=16),
        Case("grouped, bias and SwiGLU", 2 * size, size // 2, size, experts=16, swiglu=True),
        Case("grouped decode", 32, size // 2, size, experts=16),
        blockwise(size, size, size),
        Case("FP8 by channel", size, size, size, x_format="fp8_1xK", w_format="fp8_1xK"),
        *(weights_in(format, 32, size // 2, size, experts=16) for format in ("mxfp4", "int8_1xK", "int4_1x32")),
        Case("int4_1x128 weights with zeros", 32, size, size, w_format="int4_1x128", w_has_zeros=True),
    ]


def _as_table(results: Sequence[Measurement], with_xla: bool) -> str:
    header = ["product", "shape", "backend", "error", "us", "TFLOP/s"] + ["XLA us", "speedup"] * with_xla
    rows = []
    for result in results:
        row = [result.case.family, result.case.shape, result.backend, f"{result.errors[OURS]:.1e}"]
        row += [f"{result.microseconds[OURS]:.1f}", f"{result.tflops:.3g}"]
        if with_xla:
            speedup = result.speedup_over("xla")
            row += ["-", "-"] if speedup is None else [f"{result.microseconds['xla']:.1f}", f"{speedup:.2f}"]
        rows.append(row)
    title = f"{jax.devices()[0].device_kind}, jax {jax.__version__}; {_timing.method()}"
    return f"{title}\n\n{format_table(header, rows)}"


def _as_json(results: Sequence[Measurement]) -> str:
    rows = [
        {
            **dataclasses.asdict(result.case),
            "backend": result.backend,
            "error": result.errors[OURS] if math.isfinite(result.errors[OURS]) else None,
            "microseconds": result.microseconds[OURS],
            "xla_microseconds": result.microseconds.get("xla"),
            "speedup": result.speedup_over("xla"),
        }
        for result in results
    ]
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "method": _timing.method()}
    return json.dumps({**about, "results": rows}, indent=2)
