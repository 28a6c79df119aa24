"""Draws the README's chart. It needs matplotlib."""

import statistics
from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from pallas_gemm.cli._cases import Case

_REFERENCES = {"dense": "XLA", "skinny": "XLA", "FP8": "cuBLAS"}


def draw(speedups: Mapping[Case, float], par: Mapping[Case, float], device: str, path: str) -> None:
    families = list(dict.fromkeys(case.family for case in speedups))
    figure = Figure(figsize=(7.2, 3.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(families))
    bars = (
        ("pallas_gemm", speedups, -0.2, "tab:blue"),
        ("the best of XLA, PyTorch, DeepGEMM and tokamax", par, 0.2, "silver"),
    )
    for label, values, shift, color in bars:
        means = [statistics.geometric_mean(values[case] for case in speedups if case.family == f) for f in families]
        axes.bar_label(axes.barh(places + shift, means, 0.4, label=label, color=color), fmt="%.2f", padding=2)
    axes.set_yticks(places, [f"{family}, over {_REFERENCES.get(family, 'torch bfloat16')}" for family in families])
    axes.invert_yaxis()
    axes.set(xlabel="speedup, geometric mean", title=device, xmargin=0.1)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
