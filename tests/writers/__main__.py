"""Compares `load_weight` with the libraries that write checkpoints: `python -m tests.writers PYTHON [WRITER ...]`.

PYTHON is an interpreter that has PyTorch and the writers. It needs no GPU, no network and no JAX.
"""

import argparse
import json
import pathlib
import re

import numpy as np
import safetensors.numpy

import pallas_gemm as pg
from tests.writers import check


def compare(case: pathlib.Path) -> tuple[bool, str]:
    """Whether all weights of a case agree with the writer's own numbers, or are refused if they must be."""
    terms = json.loads((case / "terms.json").read_text())
    formats, errors = set(), []
    for name, expected in safetensors.numpy.load_file(case / "expected.safetensors").items():
        try:
            loaded = pg.load_weight(case / "model", name)
        except ValueError as error:
            cause = str(error).partition("): ")[2]
            return bool(terms["refusal"] and re.search(terms["refusal"], cause)), f"refused: {cause}"
        formats.add(
            getattr(loaded, "format", "plain") + ("+zeros" if getattr(loaded, "zeros", None) is not None else "")
        )
        ours = np.asarray(pg.dequantize(loaded) if isinstance(loaded, pg.QArray) else loaded, np.float32)
        if ours.shape != expected.shape or not expected.any():
            return False, f"{name} has shape {ours.shape}, and the writer's has {expected.shape} or is all zeros"
        relative = np.abs(ours - expected) / np.maximum(np.abs(expected), 1e-30)
        errors.append(np.quantile(relative, 1 - terms["ties"], method="higher"))
    agrees = not terms["refusal"] and formats != {"plain"} and np.max(errors) <= terms["tolerance"]
    return agrees, f"{len(errors)} weights as {', '.join(sorted(formats))}, relative error {np.max(errors):.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("writers", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    check(arguments.python, "write.py", arguments.writers, compare)


if __name__ == "__main__":
    main()
