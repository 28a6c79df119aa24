"""Reads weights from safetensors checkpoints.

`tensors` knows one file, `folder` which file has which tensor, and `schemes` what the config declares. `layouts` is
the table of what writers store, `modules` finds a module's row, and `fitting` checks it. The result is `views`, which
`assembly` combines and `placement` reads onto devices. `load` ties them together.

The layers read through `linear`, `moe` with its table of `families`, and `peft`, which stacks each `adapter`.
"""

from pallas_gemm._checkpoint.load import load_weight

__all__ = ["load_weight"]
