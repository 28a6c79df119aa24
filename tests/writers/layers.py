"""Compares the loaded layers with those of transformers and PEFT: `python -m tests.writers.layers PYTHON`.

PYTHON is an interpreter that has PyTorch, transformers, PEFT and compressed-tensors.
"""

import argparse
import json
import pathlib

import jax
import numpy as np
import safetensors.numpy

from pallas_gemm import nn
from tests.writers import check

TOLERANCE = 1e-5  # Of the largest result.


def result(case, terms, x):
    if "layer" in terms:
        layer = nn.MoE.from_checkpoint(case / "model", terms["layer"])
        for held in (layer.w_in, layer.w_out):
            assert (held.get_value().format if isinstance(held, nn.Quantized) else None) == terms["format"]
        return jax.jit(nn.MoE.__call__)(layer, x)
    base = nn.Linear.from_checkpoint(case / "model", terms["names"])
    layer = nn.MultiLoRA.from_peft(sorted(case.glob("adapter*")), terms["names"], base_module=base)
    return jax.jit(nn.MultiLoRA.__call__)(layer, x, np.arange(len(x)))


def compare(case: pathlib.Path) -> tuple[bool, str]:
    terms = json.loads((case / "terms.json").read_text())
    numbers, refusal = safetensors.numpy.load_file(case / "numbers.safetensors"), terms.get("refusal")
    try:
        with jax.default_matmul_precision("highest"):
            ours = result(case, terms, numbers["x"])
    except ValueError as error:
        cause = str(error).replace(str(case), "")
        return bool(refusal and refusal in cause), f"refused: {cause}"
    error = np.abs(ours - numbers["expected"]).max() / np.abs(numbers["expected"]).max()
    return not refusal and error <= TOLERANCE, f"error {error:.1e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    check(parser.parse_args().python, "write_layers.py", [], compare)
