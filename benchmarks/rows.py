"""Plots time against M for one weight shape, beside XLA, on the GPU at hand. It needs matplotlib.

python -m benchmarks.rows [--plot docs/rows.svg]
"""

import argparse
import sys
from collections.abc import Sequence

import jax
import matplotlib
from matplotlib.figure import Figure

from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _timing
from pallas_gemm.cli._cases import Case
from pallas_gemm.cli._measure import OURS, Measurement, measure, with_progress, xla

WIDTH = 4096
CASES = tuple(Case("dense", m, WIDTH, WIDTH) for m in (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512))


def plot(results: Sequence[Measurement], path: str) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    rows = [result.case.m for result in results]
    axes.plot(rows, [result.microseconds["xla"] for result in results], "s--", color="gray", label="XLA")
    for backend in dict.fromkeys(result.backend for result in results):
        own = [(result.case.m, result.microseconds[OURS]) for result in results if result.backend == backend]
        axes.plot(*zip(*own, strict=True), "o-", label=f'pallas_gemm, "{backend}"')
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    title = f"N = K = {WIDTH}, bfloat16, {jax.devices()[0].device_kind}"
    axes.set(xlabel="M", ylabel="microseconds", ylim=(0, None), title=title)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="rows.svg", help="the file to draw into")
    arguments = parser.parse_args()
    if not _timing.on_gpu():
        parser.error("this needs a GPU")
    results = [measure(case, {"xla": xla}) for case in with_progress(CASES)]
    rows = []
    for result in results:
        ours, theirs = result.microseconds[OURS], result.microseconds["xla"]
        rows.append([str(result.case.m), result.backend, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.3f}"])
    print(format_table(["M", "backend", "us", "XLA us", "speedup"], rows))
    plot(results, arguments.plot)
    return 0 if all(result.is_right for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
