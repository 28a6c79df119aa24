"""Times the "triton" and "gluon" backends beside XLA and, where it is installed, PyTorch, on the GPU at hand.

python -m benchmarks.portable
"""

import functools
import sys

import jax

import pallas_gemm as pg
from benchmarks.product_peers import PEERS
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import MODEL_CASES, Case, blockwise
from pallas_gemm.cli._measure import Contestant, jitted, with_progress, xla

CASES = (
    *(case for case in MODEL_CASES if case.family in ("dense", "grouped", "grouped decode", "mxfp4 weights")),
    Case("dense", 777, 6144, 4096),
    Case("dense", 5000, 2560, 9728),
    Case("dense", 1100, 4096, 4096),
    Case("dense", 2489, 2560, 7168),
    Case("dense", 12288, 3584, 1024),
    Case("grouped", 6000, 2816, 2048, experts=60),
    Case("grouped", 20000, 4096, 1408, experts=64),
    blockwise(4096, 4096, 7168),
    blockwise(16384, 4096, 7168, experts=32),
)
COLUMNS = ("triton", "gluon", "xla", "torch")


def checked_contestants(case: Case) -> dict[str, Contestant]:
    inputs = _cases.make_inputs(case)
    entrants = {"torch": PEERS["PyTorch"](inputs), "xla": xla(inputs) if case.family == "dense" else None}
    answer = _cases.float32_answer(inputs)
    for backend in ("triton", "gluon"):
        contestant = jitted(functools.partial(_cases.ours, backend=backend), inputs)
        try:
            error = _cases.error(contestant.call(), answer)
        except pg.UnsupportedError:
            continue
        if error > _cases.ERROR_LIMIT:
            sys.exit(f"{backend} is wrong on {case}: a row has a relative error of {error:.1e}")
        entrants[backend] = contestant
    return {name: each for name, each in entrants.items() if each is not None}


def timed_row(case: Case, contestants: dict[str, Contestant]) -> list[str]:
    times = _timing.microseconds({name: each.call for name, each in contestants.items()})
    reference = times.get("xla", times.get("torch"))
    speedup = f"{reference / times['triton']:.2f}" if reference and "triton" in times else "-"
    return [case.family, case.shape, *(f"{times[name]:.1f}" if name in times else "-" for name in COLUMNS), speedup]


def main() -> None:
    if not _timing.on_gpu():
        sys.exit("this needs a GPU")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; microseconds of {_timing.method()}")
    rows = [timed_row(case, checked_contestants(case)) for case in with_progress(CASES)]
    print(format_table(["family", "shape", *COLUMNS, "speedup of triton"], rows))


if __name__ == "__main__":
    main()
