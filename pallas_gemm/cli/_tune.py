"""The `tune` command."""

import argparse
import re
import sys
from collections.abc import Iterator

from pallas_gemm._core.device import current_device
from pallas_gemm._core.table import format_table
from pallas_gemm._dispatch import tuning_cache
from pallas_gemm._formats import FORMATS, ZEROS
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._cases import Case
from pallas_gemm.cli._gradient_search import GradientSearch
from pallas_gemm.cli._search import Search


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*(?:[,x][1-9][0-9]*){2,3}", text):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected M,N,K or E,M,N,K, all positive")
    return tuple(map(int, re.split("[,x]", text)))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a positive integer")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", type=_shape, metavar="[E,]M,N,K", help="with E, a grouped product")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--x-format", choices=FORMATS, help="quantize x")
    parser.add_argument("--w-format", choices=FORMATS, help="quantize w")
    parser.add_argument("--w-zeros", action="store_true", help="give INT4 weights zero points")
    parser.add_argument("--layout", choices=["KN", "NK"], help="of w, where NK is transpose_rhs=True (default: both)")
    parser.add_argument("--batch", type=_count, help="of both operands of a dense product")
    parser.add_argument("--gated", action="store_true", help="with a gated epilogue; N counts gate and up")
    parser.add_argument("--gradient", action="store_true", help="tune the gradient of the weights, not the product")
    parser.add_argument("--recipe", choices=["fp8"], help="of the gradient")
    parser.add_argument("--candidates", type=_count, default=16, help="the most for a backend (default: 16)")


def _case(shape: tuple[int, ...], arguments: argparse.Namespace) -> Case:
    experts, (m, n, k) = shape[0] if len(shape) == 4 else None, shape[-3:]
    if experts and arguments.batch:
        raise ValueError("--batch is for dense products, and a shape has E")
    if arguments.recipe and not arguments.gradient:
        raise ValueError("--recipe needs --gradient; for its product, give --x-format fp8_1x128 --w-format fp8_128x128")
    if arguments.gradient and any((arguments.x_format, arguments.w_format, arguments.batch, arguments.gated)):
        raise ValueError("--gradient takes no --x-format, --w-format, --batch or --gated")
    if arguments.gated and n % 2:
        raise ValueError(f"--gated needs an even N, and a shape has {n}")
    if arguments.w_format and arguments.layout == "KN":
        raise ValueError("--w-format needs the layout NK")
    if arguments.w_zeros and not (arguments.w_format and ZEROS in FORMATS[arguments.w_format].sides):
        raise ValueError("--w-zeros needs an INT4 --w-format")
    for format in (FORMATS[name] for name in (arguments.x_format, arguments.w_format) if name):
        if not format.partial_blocks and k % format.k_unit:
            raise ValueError(f"{format.name} needs K to be a multiple of {format.k_unit}, and a shape has {k}")
    formats = arguments.x_format, arguments.w_format
    return Case(
        "tuned", m, n, k, experts, arguments.batch, *formats, arguments.gated, arguments.dtype, arguments.w_zeros
    )


def _tuned_row(search: Search, candidates: int) -> list[str]:
    times = search.run(candidates)
    for config, fault in search.faults.items():
        print(f"left out {config} for {search.problem}: {fault}", file=sys.stderr)
    if not times:
        raise ValueError(f"no config gives the right result for {search.problem}")
    winners, untuned = search.winners(times), search.untuned
    tuning_cache.store(search.problem, search.device, winners)
    best = min(winners, key=winners.__getitem__)
    before = f"{times[untuned]:.1f}" if untuned in times else "-"
    return [str(search.problem), "NK" if search.transpose_rhs else "KN", before, f"{winners[best]:.1f}", str(best)]


def _searches(case: Case, layouts: list[str], arguments: argparse.Namespace) -> Iterator[Search]:
    if arguments.gradient:
        yield from GradientSearch.for_layouts(case, layouts, arguments.recipe, current_device())
        return
    inputs = _cases.make_inputs(case)
    answer = _cases.float32_answer(inputs)
    for layout in layouts:
        laid_out = inputs if layout == "NK" else inputs._replace(w=inputs.w.mT)
        yield Search(laid_out, answer, layout == "NK", current_device())


def main(arguments: argparse.Namespace) -> int:
    layouts = [arguments.layout] if arguments.layout else ["NK"] if arguments.w_format else ["KN", "NK"]
    rows = []
    try:
        tuning_cache.read(current_device())  # Before any time is spent.
        for case in [_case(shape, arguments) for shape in arguments.shapes]:
            for search in _searches(case, layouts, arguments):
                rows.append(_tuned_row(search, arguments.candidates))
    except tuning_cache.UnreadableCacheError as error:
        advice = "It is left as it is; move it away, or set PALLAS_GEMM_TUNING_FILE"
        print(f"the tuning cache {tuning_cache.path()} {error}. {advice}", file=sys.stderr)
        return 1
    except (ValueError, OSError) as error:
        print(f"pallas-gemm tune: {error}", file=sys.stderr)
        return 1
    finally:
        if rows:
            print(format_table(["product", "layout", "default us", "tuned us", "config"], rows))
            print(f"\nTimed by {_timing.method()}. Kept in {tuning_cache.path()}")
    return 0
