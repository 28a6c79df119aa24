"""Fits the constants of the Hopper kernel's cost model to the times in cost_model_times.csv.

python -m benchmarks.fit_cost_model            # says which constants would do better; needs no GPU
python -m benchmarks.fit_cost_model --measure  # first rewrites the times, on a Hopper GPU

Only the order of a product's configs matters. So the fit lowers the regret: the mean over all products of how much
slower the config is that the model puts first than the fastest that was timed.
"""

import argparse
import concurrent.futures
import csv
import dataclasses
import functools
import math
import multiprocessing
import os
import pathlib
import statistics
from contextlib import AbstractContextManager

import jax

from pallas_gemm._api.explain import launches_in
from pallas_gemm._backends.mosaic.sm90 import cost_model, heuristics
from pallas_gemm._backends.mosaic.sm90.heuristics import Candidate
from pallas_gemm._backends.mosaic.sm90.mainloops import decoding, fp8
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import Case, blockwise, weights_in
from pallas_gemm.configs import HopperConfig

TIMES = pathlib.Path(__file__).with_name("cost_model_times.csv")
_H200 = Device("cuda", "sm_90", cores=132)
_TIMED = 12  # Configs of each product.
_FACTORS = (0.5, 0.7, 0.85, 0.95, 1.05, 1.2, 1.4, 2.0)
_WORTH_A_CHANGE = 0.0005  # A smaller gain in regret is noise.

_DENSE = """4096,4096,4096 8192,8192,8192 2048,28672,8192 512,7168,7168 128,5120,2048 256,2048,4096 512,256,7168
    777,6144,4096 5000,2560,9728 12288,3584,1024 200,11008,4096 128,4096,14336 512,512,8192 4096,128,7168
    384,3072,3072 64,28672,4096 96,6144,4096 256,4096,4096 192,4608,3584 128,3584,18944 384,2560,9728 512,1536,7168
    128,24576,1536 256,576,7168 96,2880,4096 512,3072,2048 256,1024,3072 128,2048,8192 192,6144,4096 384,2880,4096
    160,5120,5120"""
_FP8 = """4096,4096,7168 4096,24576,1536 64,7168,16384 1000,2304,7168 128,4096,7168 16384,4096,7168,32
    512,4096,7168,32"""
_MXFP4 = """64,8192,28672 256,28672,4096 32,4096,4096 128,4096,14336 512,4096,4096 2048,28672,4096 1000,8192,8192
    64,28672,4096 256,5760,2880,128 16384,5760,2880,32 128,10240,8192"""
CASES = [
    make(*map(int, shape.split(",")))
    for make, shapes in (
        (functools.partial(weights_in, "mxfp4"), _MXFP4),
        (blockwise, _FP8),
        (functools.partial(Case, "dense"), _DENSE),
    )
    for shape in shapes.split()
]

type Timed = list[tuple[Candidate, float]]


def _problem(case: Case) -> Problem:
    [launch] = launches_in(jax.make_jaxpr(lambda: _cases.ours(_cases.make_inputs(case)))().jaxpr)
    return launch.problem


def _candidates(case: Case) -> dict[HopperConfig, Candidate]:
    """The likeliest come first, each under the config that it would run with."""
    problem = _problem(case)
    ranked = sorted(heuristics.candidates(problem, _H200), key=lambda each: each.nanoseconds(_H200))
    configs = ((each.config(_H200), each) for each in ranked)
    return {heuristics.with_paced_stores(problem, config, _H200): each for config, each in configs if config}


def _name(config: HopperConfig) -> str:
    fields = vars(dataclasses.replace(config, panel_m=HopperConfig.panel_m))  # The model does not choose the panel.
    return " ".join(f"{name}={value}" for name, value in fields.items() if value != getattr(HopperConfig, name))


def _time(case: Case, gpu: AbstractContextManager[object]) -> list[tuple[str, str, str]]:
    """It takes the likeliest few, and then the likeliest of each other kind of tile."""
    ranked = list(_candidates(case))
    kinds = {dataclasses.replace(each, tile_m=16, row_step=16, stages=None): each for each in reversed(ranked)}
    configs = list(dict.fromkeys([*ranked[:4], *sorted(kinds.values(), key=ranked.index)]))[:_TIMED]
    make = jax.jit(functools.partial(_cases.make_inputs, case)).lower().compile()
    products = [jax.jit(functools.partial(_cases.ours, config=each)).lower(make.out_info).compile() for each in configs]
    with gpu:
        inputs = make()
        calls = [lambda product=product: product(inputs).block_until_ready() for product in products]
        times = _timing.microseconds(dict(zip(configs, calls, strict=True)))
    return [(str(case), _name(config), f"{time:.2f}") for config, time in times.items()]


def measure() -> None:
    """Processes compile side by side, and take turns at the GPU."""
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_ALLOCATOR="platform")
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Or compiling would use the GPU too.
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        rows = [row for rows in pool.map(functools.partial(_time, gpu=manager.Lock()), CASES) for row in rows]
    with TIMES.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("product", "config", "microseconds"), *rows])


def load() -> dict[Case, Timed]:
    with TIMES.open(newline="") as file:
        times = {(row["product"], row["config"]): float(row["microseconds"]) for row in csv.DictReader(file)}

    def timed(case: Case) -> Timed:
        keyed = {(str(case), _name(config)): each for config, each in _candidates(case).items()}
        return [(each, times[key]) for key, each in keyed.items() if key in times]

    return {case: timed(case) for case in CASES}


def _slowdown(timed: Timed) -> float:
    return min(timed, key=lambda each: each[0].nanoseconds(_H200))[1] / min(time for _, time in timed)


def regret(data: dict[Case, Timed]) -> float:
    return math.expm1(statistics.mean(math.log(_slowdown(timed)) for timed in data.values()))


def fit(data: dict[Case, Timed]) -> dict[str, float]:
    """Changes one constant at a time, the most useful first, and returns the changed ones."""
    tables = {name: table for table in (cost_model.COSTS, fp8.COSTS, decoding.COSTS) for name in table}
    changed: dict[str, float] = {}

    def regret_with(change: tuple[str, float]) -> float:
        name, value = change
        before, tables[name][name] = tables[name][name], value
        result, tables[name][name] = regret(data), before
        return result

    while True:
        changes = [(name, float(f"{table[name] * by:.3g}")) for name, table in tables.items() for by in _FACTORS]
        name, value = min(changes, key=regret_with)
        if regret_with((name, value)) > regret(data) - _WORTH_A_CHANGE:
            return changed
        tables[name][name] = changed[name] = value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", action="store_true")
    if parser.parse_args().measure:
        measure()
    data = load()
    before = {case: _slowdown(timed) for case, timed in data.items()}
    print(f"The regret is {regret(data):.1%} with the present constants.")
    if changed := fit(data):
        print(f"It would be {regret(data):.1%} with {changed}.")
    for case, timed in data.items():
        print(f"{case}: {before[case]:.3f} times the fastest, and {_slowdown(timed):.3f} after the fit")


if __name__ == "__main__":
    main()
