"""What the tensors under one module's prefix mean.

A module is read only if the tensors that bear on its weight are exactly those of a known layout, so that an
unknown quantization is never taken for a known one.
"""

import dataclasses
import math
import re

import numpy as np

from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.tensors import DTYPES, Tensor
from pallas_gemm._formats import FLOAT_SCALES, FORMATS, Format


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The suffixes of one way to store a quantized weight."""

    format: Format
    values: str
    scales: str
    global_scale: str | None = None
    global_scale_divides: bool = False
    axis_per_block: bool = False  # Values are `[..., N, blocks, bytes of a block]`.

    @property
    def suffixes(self) -> set[str]:
        return {suffix for suffix in (self.values, self.scales, self.global_scale) if suffix}


_LAYOUTS = (
    # DeepSeek and Qwen. Despite their name, the scales multiply.
    _Layout(FORMATS["fp8_128x128"], ".weight", ".weight_scale_inv"),
    # gpt-oss, as transformers and as OpenAI's own code name it.
    _Layout(FORMATS["mxfp4"], "_blocks", "_scales", axis_per_block=True),
    _Layout(FORMATS["mxfp4"], ".blocks", ".scales", axis_per_block=True),
    # ModelOpt.
    _Layout(FORMATS["nvfp4"], ".weight", ".weight_scale", ".weight_scale_2"),
    # compressed-tensors.
    _Layout(FORMATS["nvfp4"], ".weight_packed", ".weight_scale", ".weight_global_scale", global_scale_divides=True),
)
# Suffixes that hold a weight or change its meaning. Biases and the scales of activations do neither.
_BEARS_ON_WEIGHT = re.compile(
    r"[._](_?weight([._].+)?|blocks|scales?|scale_inv|scale_weight|zeros?|zero_point|biases|qweight.*|qzeros|g_idx"
    r"|absmax|quant_map|quant_state.*|SCB|W_q|codes|codebooks|pre_quant_scale|svdquant_.+)"
)
# A looser guess, for float8 values that would otherwise load bare: any scale but those of activations.
_MAY_SCALE_WEIGHT = re.compile(r"(?!.*[._](input|output|act|[kv]+_scale))[._][^.]*scal[^.]*", re.IGNORECASE)
_FOREIGN_SUFFIXES = {
    ".qweight": "GPTQ or AWQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".pre_quant_scale": "AWQ or SmoothQuant",
    ".weight_shape": "packed integers",
    ".weight_zero_point": "zero points",
}
_KNOWN_METHODS = ("fp8", "mxfp4", "nvfp4", "modelopt", "compressed-tensors")
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_SUPPORTED = "Supported are FP8 in 128 x 128 blocks, gpt-oss's MXFP4, and NVFP4"


@dataclasses.dataclass(frozen=True)
class Module:
    """One weight as stored. A plain one has `values` only."""

    values: Tensor
    format: Format | None = None
    scales: Tensor | None = None
    global_scale: float | None = None  # It multiplies.


def find_module(checkpoint: Checkpoint, name: str) -> Module:
    prefix = name.removesuffix(".weight") if name in checkpoint else name
    found = set(filter(_BEARS_ON_WEIGHT.fullmatch, checkpoint.suffixes(prefix)))
    if prefix == name and name in checkpoint and not found:
        return _plain(checkpoint, prefix, checkpoint[name])
    if not found:
        raise checkpoint.missing(name)
    if found == {".weight"}:
        module = _plain(checkpoint, prefix, checkpoint[f"{prefix}.weight"])
        if prefix == name and module.values.dtype.itemsize == 1:
            raise ValueError(
                f"{module.values} is float8, but its scales {prefix + '.weight_scale_inv'!r} are missing."
                f" If it has none, ask for {module.values.name!r}"
            )
        return module
    for layout in _LAYOUTS:
        if found == layout.suffixes:
            _check_config(checkpoint, prefix, layout.format)
            return _quantized(checkpoint, prefix, layout)
    raise _unrecognised(checkpoint, prefix, found)


def _plain(checkpoint: Checkpoint, prefix: str, tensor: Tensor) -> Module:
    if tensor.dtype_code not in _PLAIN_DTYPES:
        checkpoint.require_every_shard(f"no scales were found for {tensor}")
        raise ValueError(
            f"got {tensor}, expected floating-point numbers, or the prefix of a quantized module with its scales"
        )
    if tensor.dtype.itemsize == 1 and "scale" not in tensor.name.rpartition(".")[2]:
        _require_no_scales(checkpoint, prefix, tensor)
    return Module(tensor)


def _require_no_scales(checkpoint: Checkpoint, prefix: str, tensor: Tensor) -> None:
    """Float8 values without their scales are numbers too, so nothing later would notice the loss."""
    # An index may be older than the file, and lack some of its names.
    in_file = (name.removeprefix(prefix) for name in checkpoint.tensors_in(tensor.file) if name.startswith(prefix))
    others = sorted({*checkpoint.suffixes(prefix), *in_file} - {tensor.name.removeprefix(prefix)})
    if scales := [prefix + suffix for suffix in others if _MAY_SCALE_WEIGHT.fullmatch(suffix)]:
        raise ValueError(f"{tensor} seems to have the scales {scales}, which fit no known layout. {_SUPPORTED}")
    checkpoint.require_every_shard(f"no scales were found for {tensor}")
    if declaring := checkpoint.file_that_declares_quantization:
        beside = [prefix + suffix for suffix in others if suffix.startswith(".")]
        raise ValueError(
            f"{declaring} declares a quantization, but the scales of {tensor} are missing, or have an unknown name."
            f" The module's other tensors are {beside}. {_SUPPORTED}"
        )


def _check_config(checkpoint: Checkpoint, prefix: str, format: Format) -> None:
    config = checkpoint.quantization_config
    method, block = config.get("quant_method"), config.get("weight_block_size")
    if method is not None and not str(method).lower().startswith(_KNOWN_METHODS):
        declared = f"quant_method {method!r}"
    elif format.block_rows > 1 and block not in (None, [format.block_rows, format.block_k]):
        declared = f"weight_block_size {block}"
    elif config.get("transform_config"):
        declared = "a transform_config, whose rotations change what weights mean"
    else:
        return
    raise ValueError(f"{checkpoint.config_file} declares {declared}, so {prefix!r} is not supported. {_SUPPORTED}")


def _quantized(checkpoint: Checkpoint, prefix: str, layout: _Layout) -> Module:
    format = layout.format
    values, scales = checkpoint[prefix + layout.values], checkpoint[prefix + layout.scales]
    is_by_comfyui = values.by_comfyui or scales.by_comfyui or f"{prefix}.comfy_quant" in checkpoint
    if is_by_comfyui and format.scale_dtype is not None:
        raise ValueError(
            f"{values} is ComfyUI's {format.name!r}, which is not supported: it has the usual names, but its scales"
            " are tiled, and its 4-bit values are in the other order"
        )
    _require_dtype(values, (format.values_dtype,), format)
    _require_dtype(scales, format.scale_dtypes, format)
    if layout.axis_per_block:
        block_bytes = format.block_k // format.values_per_byte
        if len(values.shape) < 3 or values.shape[-1] != block_bytes:
            raise ValueError(f"got {values}, expected the shape [..., N, K / {format.block_k}, {block_bytes}]")
        values = dataclasses.replace(values, shape=(*values.shape[:-2], values.shape[-2] * block_bytes))
    if len(values.shape) < 2:
        raise ValueError(f"got {values}, expected at least two axes")
    shape = format.logical_shape(values.shape)
    if not format.partial_blocks and shape[-1] % format.block_k:
        raise ValueError(f"got {values} with K = {shape[-1]}, expected a multiple of {format.block_k}")
    if scales.shape != format.scales_shape(shape):
        raise ValueError(
            f"got {scales}, expected scales of shape {list(format.scales_shape(shape))}, one for each"
            f" {format.block_rows} x {format.block_k} block of a weight of shape {list(shape)}."
            " Per-tensor scales, per-channel scales and other block sizes are not supported"
        )
    if layout.global_scale is None:
        return Module(values, format, scales)
    return Module(values, format, scales, _global_multiplier(checkpoint[prefix + layout.global_scale], layout))


def _global_multiplier(tensor: Tensor, layout: _Layout) -> float:
    _require_dtype(tensor, FLOAT_SCALES, layout.format)
    if math.prod(tensor.shape) != 1:
        raise ValueError(f"got {tensor}, expected a global scale of one element")
    buffer = np.empty(tensor.shape, tensor.dtype)
    tensor.read(tuple(map(range, tensor.shape)), buffer)
    stored = buffer.astype(np.float32).reshape(())
    with np.errstate(divide="ignore", over="ignore"):
        multiplier = float(1 / stored if layout.global_scale_divides else stored)
    if not (np.isfinite(stored) and 0 <= multiplier < math.inf):
        raise ValueError(f"got {stored} in {tensor}, expected a finite, positive global scale")
    return multiplier


def _require_dtype(tensor: Tensor, allowed: tuple[np.dtype, ...], format: Format) -> None:
    codes = [code for code, dtype in DTYPES.items() if dtype in allowed]
    if tensor.dtype_code not in codes:
        raise ValueError(f"got {tensor}, expected dtype {' or '.join(codes)} for {format.name!r}. {_SUPPORTED}")


def _unrecognised(checkpoint: Checkpoint, prefix: str, found: set[str]) -> ValueError:
    suffixes = sorted(found)
    stored = f"{checkpoint.location(prefix + suffixes[0])} stores {prefix!r} with {', '.join(suffixes)}"
    scheme = next((scheme for suffix, scheme in _FOREIGN_SUFFIXES.items() if suffix in found), None)
    if found == {".weight", ".weight_scale"} and (weight := checkpoint[f"{prefix}.weight"]).dtype_code != "U8":
        scales = checkpoint[f"{prefix}.weight_scale"]
        per_channel = [size for size in scales.shape if size != 1] == list(weight.shape[:-1])
        extent = "per-tensor" if math.prod(scales.shape) == 1 else "per-channel" if per_channel else "grouped"
        scheme = f"{weight.dtype_code} with {extent} scales"
    if scheme is None and prefix not in checkpoint:
        for layout in _LAYOUTS:
            if found < layout.suffixes:
                absent = " and ".join(repr(prefix + suffix) for suffix in sorted(layout.suffixes - found))
                checkpoint.require_every_shard(f"{prefix!r} lacks {absent}")
                return ValueError(f"{stored}, but {layout.format.name!r} also needs the missing {absent}. {_SUPPORTED}")
    if method := checkpoint.quantization_config.get("quant_method"):
        stored += f", under quant_method {method!r}"
    return ValueError(f"{stored}. This quantization ({scheme or 'unknown'}) is not supported. {_SUPPORTED}")
