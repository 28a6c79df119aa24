"""The other libraries' products. Each gets its operands as it wants them, and is not charged for that."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import pallas_gemm as pg
from benchmarks.peers import entered, tensor, torch_contestant
from pallas_gemm.cli._cases import Inputs, for_xla, plain
from pallas_gemm.cli._measure import Contestant, Entrant, jitted

_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8_128x128": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    **{f"int4_1x{block}": {"dtype": "uint4", "group_size": block} for block in (32, 64, 128)},
}
_HUMMING_ROWS = {None: None, "fp8_1x128": {"dtype": "float8e4m3", "group_size": 128}}


class Padded(NamedTuple):
    """The slots of a layout in which each group takes whole tiles."""

    rows: np.ndarray  # For each slot, its row of x, or M for padding.
    experts: np.ndarray  # For each slot, padding too.
    places: np.ndarray  # For each row of x, its slot.


def padded(sizes: Any, height: int) -> Padded:
    sizes = np.asarray(sizes)
    extra = -sizes % height
    places = np.arange(sizes.sum()) + np.repeat(np.cumsum(extra) - extra, sizes)
    rows = np.full((sizes + extra).sum(), len(places), np.int32)
    rows[places] = np.arange(len(places))
    return Padded(rows, np.repeat(np.arange(len(sizes), dtype=np.int32), sizes + extra), places)


def _formats(inputs: Inputs) -> tuple[str | None, ...]:
    return tuple(each.format if isinstance(each, pg.QArray) else None for each in (inputs.x, inputs.w))


def _pytorch(inputs: Inputs) -> Contestant:
    """cuBLAS, or CUTLASS for groups. Dense FP8 stays quantized, and any other operand becomes bfloat16."""
    import torch

    if inputs.sizes is None and _formats(inputs) == ("fp8_1x128", "fp8_128x128"):
        return torch_contestant(_cublas_blockwise(torch.nn.functional, inputs.x, inputs.w))
    if inputs.sizes is None and _formats(inputs) == ("fp8_1xK", "fp8_1xK"):
        x, w, x_scales, w_scales = map(tensor, (inputs.x.values, inputs.w.values, inputs.x.scales, inputs.w.scales))
        return torch_contestant(lambda: torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.bfloat16))
    x, w = tensor(plain(inputs.x)), tensor(plain(inputs.w))
    if inputs.sizes is None:
        return torch_contestant(lambda: x @ w.mT)
    ends = tensor(jnp.cumsum(inputs.sizes))
    return torch_contestant(lambda: torch._grouped_mm(x, w.mT, offs=ends))


def _cublas_blockwise(functional: Any, x: pg.QArray, w: pg.QArray) -> Callable[[], Any]:
    """It wants scales by columns, with the weights' blocks of K padded to a multiple of 4."""
    x_values, w_values, kinds = tensor(x.values), tensor(w.values), functional.ScalingType
    x_scales, w_scales = tensor(x.scales.T), tensor(jnp.pad(w.scales, ((0, 0), (0, -w.scales.shape[1] % 4))))
    return lambda: functional.scaled_mm(
        x_values, w_values.T, x_scales.T, kinds.BlockWise1x128, w_scales.T, kinds.BlockWise128x128
    )


def _deepgemm(inputs: Inputs) -> Contestant | None:
    is_fp8 = _formats(inputs) == ("fp8_1x128", "fp8_128x128")
    if not is_fp8 and (any(_formats(inputs)) or inputs.sizes is None):
        return None
    import deep_gemm

    rows, groups = [inputs.x.values, inputs.x.scales] if is_fp8 else [inputs.x], []
    places: Any = slice(None)
    if inputs.sizes is None:
        product = deep_gemm.fp8_gemm_nt
    else:
        product = getattr(deep_gemm, f"m_grouped_{'fp8' if is_fp8 else 'bf16'}_gemm_nt_contiguous")
        layout = padded(inputs.sizes, deep_gemm.get_mk_alignment_for_contiguous_layout())
        rows = [jnp.take(each, layout.rows, axis=0, fill_value=0) for each in rows]
        groups = [tensor(jnp.where(layout.rows < len(layout.places), layout.experts, -1))]
        places = layout.places
    if is_fp8:
        x = tensor(rows[0]), deep_gemm.get_mn_major_tma_aligned_tensor(tensor(rows[1]))
        w = tensor(inputs.w.values), tensor(inputs.w.scales)
    else:
        x, w = tensor(rows[0]), tensor(inputs.w)
    out = tensor(jnp.zeros((len(rows[0]), inputs.w.shape[-2]), jnp.bfloat16))

    def launch() -> Any:
        product(x, w, out, *groups)
        return out

    return torch_contestant(launch, places)


def _humming(method: str, inputs: Inputs) -> Contestant | None:
    x_format, w_format = _formats(inputs)
    if x_format not in _HUMMING_ROWS or w_format not in _HUMMING_WEIGHTS or inputs.w.zeros is not None:
        return None
    if (method == "dense") != (inputs.sizes is None):
        return None
    from humming.tune import get_heuristics_config

    layer, m = _humming_layer(x_format, inputs.w), inputs.x.shape[0]
    ranges = get_heuristics_config(layer.humming_config, gemm_type=method)
    [tuning] = [config for above, up_to, config in ranges if above < m <= up_to]
    arrays = {"inputs": inputs.x.values, "input_scale": inputs.x.scales} if x_format else {"inputs": inputs.x}
    if method == "indexed":
        height = tuning["block_shape"][0]
        rows, experts, _ = padded(inputs.sizes, height)
        arrays |= {"sorted_ids": rows, "expert_ids": experts[::height], "num_tokens_padded": len(rows)}
    keywords = {name: tensor(jnp.asarray(array)) for name, array in arrays.items()}
    if method == "grouped_contiguous":
        keywords["expert_layout"] = tensor(jnp.asarray(np.r_[0, np.asarray(inputs.sizes)].cumsum())).long()
    configs = {"compute_config": json.dumps({"gemm_type": method}), "tuning_config": json.dumps(tuning)}
    return torch_contestant(functools.partial(layer, **keywords, **configs))


def _humming_layer(x_format: str | None, w: pg.QArray) -> Any:
    import torch
    from humming.layer import HummingLayer

    experts = w.shape[0] if len(w.shape) == 3 else None
    rows = _HUMMING_ROWS[x_format]
    formats = {"weight_config": dict(_HUMMING_WEIGHTS[w.format]), "input_config": rows and dict(rows)}
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    with torch.device("cuda"):
        layer = HummingLayer(*w.shape[-2:], num_experts=experts, torch_dtype=torch.bfloat16, **formats, **padding)
    scales = w.scales.view(jnp.float8_e8m0fnu) if w.format == "mxfp4" else w.scales
    layer.load_from_tensors({"weight": tensor(w.values).view(torch.int32), "weight_scale": tensor(scales)})
    layer.transform()
    return layer


def _tokamax(inputs: Inputs) -> Contestant | None:
    if inputs.sizes is None or any(_formats(inputs)):
        return None
    import tokamax

    return jitted(lambda inputs: tokamax.ragged_dot(*inputs[:3], implementation="mosaic"), for_xla(inputs))


PEERS: dict[str, Entrant] = {
    "PyTorch": functools.partial(entered, "PyTorch", _pytorch),
    "DeepGEMM": functools.partial(entered, "DeepGEMM", _deepgemm),
    "tokamax": functools.partial(entered, "tokamax", _tokamax),
    "Humming": functools.partial(entered, "Humming", _humming, "dense"),
    "Humming (indexed)": functools.partial(entered, "Humming", _humming, "indexed"),
    "Humming (contiguous)": functools.partial(entered, "Humming", _humming, "grouped_contiguous"),
}
