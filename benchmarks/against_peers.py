"""Times the products beside XLA, and beside PyTorch, DeepGEMM, Humming and tokamax where those are installed.

python -m benchmarks.against_peers [models] [weights] [formats] [others] [serving] [narrow] [swiglu] [quantize]
"""

import argparse
import dataclasses
import functools
import statistics
import sys
from collections.abc import Sequence

import jax

import pallas_gemm as pg
from benchmarks import peers
from benchmarks.product_peers import PEERS
from benchmarks.results import Result, report
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import MODEL_CASES, Case, blockwise, weights_in
from pallas_gemm.cli._measure import OURS, jitted, measure, with_progress, xla


def _int4(block: int, m: int, n: int, k: int, experts: int | None = None) -> Case:
    """With 16-bit scales, as checkpoints have them."""
    return dataclasses.replace(weights_in(f"int4_1x{block}", m, n, k, experts), w_scale_dtype="bfloat16")


MODELS = (*MODEL_CASES, weights_in("mxfp4", 4096, 5760, 2880, experts=128))

WEIGHT_CASES = (
    _int4(128, 1, 4096, 4096),
    _int4(128, 16, 28672, 4096),
    _int4(128, 2048, 28672, 4096),
    _int4(32, 256, 4096, 7168, experts=48),
    _int4(32, 16384, 4096, 7168, experts=48),
    weights_in("mxfp4", 1, 4096, 4096),
    weights_in("mxfp4", 16, 28672, 4096),
    weights_in("mxfp4", 64, 8192, 28672),
    weights_in("mxfp4", 256, 28672, 4096),
    weights_in("fp8_128x128", 1, 4096, 4096),
    weights_in("fp8_128x128", 16, 4096, 14336),
    *(Case("FP8 by channel", m, 8192, 8192, x_format="fp8_1xK", w_format="fp8_1xK") for m in (4096, 32)),
)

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
    Case("dense", 128, 5120, 2048),
    Case("dense", 256, 2048, 4096),
    Case("dense", 512, 256, 7168),
    Case("dense", 128, 4096, 14336),
    Case("dense", 128, 2048, 4096),
    Case("dense", 512, 512, 8192),
    Case("dense", 4096, 128, 7168),
    blockwise(64, 2112, 7168),
    blockwise(128, 4096, 7168),
    weights_in("mxfp4", 8, 4096, 4096),
    weights_in("fp8_128x128", 16, 4096, 14336),
)

# Projections of Qwen2.5, Qwen3, Llama 3, DeepSeek-V3 and gpt-oss, for 1 to 512 tokens. The last four are experts.
SERVING_CASES = (
    Case("dense", 1, 3584, 18944),
    Case("dense", 4, 7168, 2048),
    Case("dense", 24, 5120, 8192),
    Case("dense", 48, 10240, 8192),
    Case("dense", 96, 4096, 4096),
    Case("dense", 192, 6144, 4096),
    Case("dense", 384, 2880, 4096),
    Case("dense", 512, 1536, 7168),
    _int4(128, 1, 37888, 3584),
    _int4(128, 8, 5120, 25600),
    _int4(128, 32, 6144, 4096),
    _int4(128, 64, 4096, 14336),
    _int4(128, 128, 10240, 8192),
    _int4(128, 512, 5120, 13824),
    weights_in("mxfp4", 4, 5120, 2880),
    weights_in("mxfp4", 32, 8192, 8192),
    weights_in("fp8_128x128", 2, 7168, 18432),
    weights_in("fp8_128x128", 48, 24576, 1536),
    weights_in("fp8_128x128", 256, 4096, 7168),
    blockwise(128, 7168, 2048),
    _int4(128, 2048, 1536, 2048, experts=128),
    weights_in("mxfp4", 64, 5760, 2880, experts=32),
    weights_in("mxfp4", 1024, 2880, 2880, experts=32),
    weights_in("fp8_128x128", 512, 2048, 768, experts=128),
)

FORMAT_CASES = tuple(
    weights_in(format, case.m, case.n, case.k, case.experts)
    for format in ("nvfp4", "fp8_128x128")
    for case in MODEL_CASES
    if case.family == "mxfp4 weights"
)


def against_peers(cases: Sequence[Case], with_ragged_dot: bool) -> list[Result]:
    results = []
    for case in with_progress(cases):
        taken = measure(case, PEERS | ({"XLA": xla} if with_ragged_dot or case.experts is None else {}))
        results.append(Result.checked(case.family, case.shape, taken.microseconds, taken.errors, _cases.ERROR_LIMIT))
    return results


def _cost_of_swiglu() -> bool:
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
    return all(result.is_right for result in results)


def _speed_of_quantize() -> bool:
    rows, is_right = [], True
    for shape in ((4096, 7168), (16384, 7168)):
        x, quantize = _cases.normal(0, shape, 1.0), jax.jit(functools.partial(pg.quantize, format="fp8_1x128"))
        is_right &= _cases.error(pg.dequantize(quantize(x)), x.astype("float32")) <= 2**-4  # Half a step of e4m3.
        moved = x.nbytes + sum(leaf.nbytes for leaf in jax.tree.leaves(quantize(x)))
        time = _timing.microseconds({OURS: lambda x=x, run=quantize: jax.block_until_ready(run(x))})[OURS]
        rows.append([str(shape), f"{time:.1f}", f"{moved / time / 1e6:.2f}"])
    print(format_table(["quantize to fp8_1x128", "us", "TB/s"], rows))
    return is_right


def main() -> int:
    def compared(cases: Sequence[Case]) -> bool:
        results = against_peers(cases, not arguments.no_ragged_dot)
        print(report(results))
        return all(result.is_right for result in results)

    suites = {
        "models": lambda: compared(MODELS),
        "weights": lambda: compared(WEIGHT_CASES),
        "formats": lambda: compared(FORMAT_CASES),
        "others": lambda: compared(OTHER_CASES),
        "serving": lambda: compared(SERVING_CASES),
        "narrow": lambda: compared(NARROW_CASES),
        "swiglu": _cost_of_swiglu,
        "quantize": _speed_of_quantize,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-ragged-dot", action="store_true", help="leave out lax.ragged_dot, which is slow to compile"
    )
    parser.add_argument("suites", nargs="*", choices=list(suites), help="default: all")
    arguments = parser.parse_args()
    if not _timing.on_gpu():
        parser.error("this needs a GPU; `pallas-gemm bench` runs anywhere")
    verdicts = [suites[name]() for name in arguments.suites or suites]
    print(peers.title())
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
