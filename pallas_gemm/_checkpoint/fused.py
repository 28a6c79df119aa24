"""Tensors that hold all experts. Under the same names, some models have `[E, N, K]` and others `[E, K, N]`."""

import warnings

from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.tensors import Tensor

_GATE_UP, _DOWN = "gate_up_proj", "down_proj"
_K_FIRST = ("gpt_oss", "llama4")


def is_transposed(checkpoint: Checkpoint, tensor: Tensor, usually: bool) -> bool:
    """Whether K comes before N, as the other projection or else the model's width or type shows."""
    parent, dot, name = tensor.name.rpartition(".")
    if name not in (_GATE_UP, _DOWN) or len(tensor.shape) != 3:
        return usually
    pair = [parent + dot + each for each in (_GATE_UP, _DOWN)]
    if all(map(checkpoint.is_readable, pair)):
        gate_up, down = (checkpoint[each].shape[1:] for each in pair)
        for transposed, step in ((False, 1), (True, -1)):
            if len(down) == 2 and gate_up[::step] == (2 * down[::step][1], down[::step][0]):
                return transposed
    first, second = (size in checkpoint.config_values("hidden_size") for size in tensor.shape[1:])
    if first != second:
        return first == (name == _GATE_UP)
    return usually or any(str(each).startswith(_K_FIRST) for each in checkpoint.config_values("model_type"))


def is_bias(tensor: Tensor) -> bool:
    return tensor.name.endswith("bias")


def axis_of_n(checkpoint: Checkpoint, tensor: Tensor) -> int:
    """Finds N in a plain tensor, which is returned as it is stored."""
    return -1 if len(tensor.shape) < 2 or is_bias(tensor) or is_transposed(checkpoint, tensor, False) else -2


def warn_if_interleaved(checkpoint: Checkpoint, tensor: Tensor) -> None:
    if _GATE_UP in tensor.name and "gpt_oss" in checkpoint.config_values("model_type"):
        warnings.warn(f"gpt-oss interleaves gate and up, so the parts of {tensor.name!r} are not those", stacklevel=4)
