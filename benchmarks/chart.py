"""Draws the README's chart from the stored run, and prints that run as the manual's table. It needs matplotlib.

python -m benchmarks.chart [--measure]
"""

import argparse
import dataclasses
import json
import pathlib
import subprocess
import sys
import textwrap

import jax

from benchmarks import against_peers, moe, peers
from benchmarks.results import HEADER, Result, mean_ratios
from pallas_gemm.cli import _timing
from pallas_gemm.cli._measure import with_progress

ROOT = pathlib.Path(__file__).parents[1]
STORED, CHART = ROOT / "benchmarks/results.json", ROOT / "docs/speed.svg"


@dataclasses.dataclass(frozen=True)
class Run:
    card: str
    commit: str
    versions: dict[str, str]
    method: str
    results: list[Result]

    @classmethod
    def load(cls, path: pathlib.Path) -> "Run":
        fields = json.loads(path.read_text())
        return cls(results=[Result(**each) for each in fields.pop("results")], **fields)

    def save(self, path: pathlib.Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    def table(self) -> str:
        lines, family = [HEADER, ["---"] * len(HEADER)], None
        for result in self.results:
            lines.append([result.family if result.family != family else "", *result.cells()[1:]])
            family = result.family
        return "\n".join(f"| {' | '.join(line)} |".replace("|  |", "| |") for line in lines)


def measure() -> Run:
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    results = against_peers.against_peers(against_peers.MODELS, with_ragged_dot=False)
    results += [moe.measure(block).result for block in with_progress(moe.MODELS + moe.TRAINING)]
    return Run(jax.devices()[0].device_kind, commit, peers.versions(), _timing.method(), results)


def draw(run: Run, path: pathlib.Path) -> None:
    """A bar is a family's mean ratio, and a dot one of its shapes. A family with no ratio is left out."""
    import matplotlib
    from matplotlib.figure import Figure

    means, labels = mean_ratios(run.results), []
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(means)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(means)), list(means.values()), 0.7, color="lightsteelblue")
    for place, (family, mean) in enumerate(means.items()):
        rows = [result for result in run.results if result.family == family and result.ratio]
        axes.plot([result.ratio for result in rows if result.ratio], [place] * len(rows), ".", color="navy")
        axes.text(0.02, place, f"{mean:.2f}", va="center")
        labels.append(f"{family}, against {', '.join(dict.fromkeys(str(result.fastest_peer) for result in rows))}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(means)), labels)
    axes.invert_yaxis()
    axes.set(xlabel="the fastest other library's time over ours", title=run.card)
    about = f"Bars are geometric means, and dots are shapes. Commit {run.commit}, "
    about += ", ".join(map(" ".join, run.versions.items()))
    figure.supxlabel(textwrap.fill(about, 125), fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true", help="first replace the stored run, on the GPU at hand")
    if parser.parse_args().measure:
        if not _timing.on_gpu():
            parser.error("--measure needs a GPU")
        run = measure()
        if not all(result.is_right for result in run.results):
            sys.exit(f"{run.table()}\na result is wrong, so {STORED.name} stays as it was")
        run.save(STORED)
    run = Run.load(STORED)
    print(run.table())
    draw(run, CHART)
    return 0


if __name__ == "__main__":
    sys.exit(main())
