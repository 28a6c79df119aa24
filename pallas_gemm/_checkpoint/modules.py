"""Finds the layout of the tensors under one module's prefix, or says why there is none.

A module is read only if the tensors that bear on its weight are exactly those of a known layout, so that an
unknown quantization is never taken for a known one.
"""

import re

from pallas_gemm._checkpoint.fitting import Module, fit
from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.layouts import LAYOUTS, Layout
from pallas_gemm._checkpoint.schemes import Misfit, OtherLayout, method
from pallas_gemm._checkpoint.tensors import DTYPES, Tensor

WAY_OUT = "With raw=True, load_weight returns a tensor as it is stored"
# Suffixes that hold a weight or change its meaning. Biases and the scales of activations do neither.
_BEARS_ON_WEIGHT = re.compile(
    r"[._](_?weight([._].+)?|blocks|scales?|scale_inv|scale_weight|zeros?|zero_point|biases|qweight.*|qzeros|g_idx"
    r"|absmax|quant_map|quant_state.*|SCB|W_q|codes|codebooks|pre_quant_scale|svdquant_.+"
    r"|scale_packed|compressed)"
)
# A looser guess, for float8 values that would otherwise load bare: any scale but those of activations.
_MAY_SCALE_WEIGHT = re.compile(r"(?!.*[._](input|output|act|[kv]+_scale))[._][^.]*scal[^.]*", re.IGNORECASE)
# Beside quantized values, these say that the inputs must be changed to fit the weight.
_CHANGES_INPUTS = {
    re.compile(r"\.[^.]*(hadamard|rotation|transform).*"): "rotated",
    re.compile(r"\.(smooth[^.]*|input_quantizer\._pre_quant_scale)"): "smoothed",
}
# Patterns over "suffix:dtype " of a module's tensors, in order. They only put a name to a refusal.
_FOREIGN = {
    r"\.weight\.absmax:|\.SCB:": "bitsandbytes",
    r"\.weight:U8 .*\.weight_scale:(F32|BF16|F16) ": "packed bytes with float scales, as in ModelOpt's INT4",
    r"\.weight:[IU]32 .*\.weight_scale:": "integers packed into a `.weight` of 32 bits, as in Quark's INT4",
    r"\.scale:B?F(16|32) \.weight:I8 |\.weight:I8 \.weight_scale_inv:B?F(16|32) ": (
        "integers with float scales under this name, as in block-wise INT8 and packed W4AFP8"
    ),
    r"\.scale_packed:|\.compressed:": "sparse weights",
    r"\.pre_quant_scale:": "a scale on the inputs, from AWQ or SmoothQuant",
    r"\.weight:F8_\w+ .*\.weight_zero_point:|:[IU]8 .*\.weight_zero_point:": "zero points on other values than INT4",
    r"\.weight:(F64|F32|BF16|F16) .*scale": "scales beside values that are not quantized",
}
_PLAIN_DTYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")


def find_tensor(checkpoint: Checkpoint, name: str) -> Module:
    tensor = checkpoint[name]
    return Module(tensor, {"values": tensor if tensor.dtype_code in DTYPES else tensor.as_bytes()})


def find_module(checkpoint: Checkpoint, name: str) -> Module:
    module = name.removesuffix(".weight")
    prefix = module if any(module + each in checkpoint for each in (".weight", ".weight_packed", ".qweight")) else name
    suffixes = [*filter(_BEARS_ON_WEIGHT.fullmatch, checkpoint.suffixes(prefix))]
    # A bare name holds the values only if no other tensor does.
    if prefix in checkpoint and not any(layout.values.suffix in suffixes for layout in LAYOUTS):
        suffixes.insert(0, "")
    if not suffixes:
        raise checkpoint.missing(name)
    tensors = {suffix: checkpoint[prefix + suffix] for suffix in suffixes}
    try:
        if tensor := _lone_weight(tensors):
            _require_plain(checkpoint, prefix, tensor, by_full_name=tensor.name == name)
            return Module(tensor, {"values": tensor})
        return _quantized(checkpoint, prefix, tensors)
    except Misfit as cause:
        found = ", ".join(tensor.summary for tensor in tensors.values())
        raise ValueError(f"{tensors[suffixes[0]].file} stores {prefix!r} as {found}: {cause}. {WAY_OUT}") from None


def _lone_weight(tensors: dict[str, Tensor]) -> Tensor | None:
    # Some models call a norm's weight `.scale`. It has one axis, and no one-byte values lie beside it.
    wide = all(tensor.dtype_code in _PLAIN_DTYPES[:4] for tensor in tensors.values())
    if wide and tensors.keys() <= {".weight", ".scale"} and ".scale" in tensors and len(tensors[".scale"].shape) <= 1:
        return tensors.get(".weight", tensors[".scale"])
    return tensors.get("", tensors.get(".weight")) if len(tensors) == 1 else None


def _require_plain(checkpoint: Checkpoint, prefix: str, tensor: Tensor, by_full_name: bool) -> None:
    if tensor.name == f"{prefix}.scale" and not by_full_name:
        checkpoint.require_every_shard(f"{tensor} may be the scale of values that were not found")
    if tensor.dtype_code not in _PLAIN_DTYPES:
        checkpoint.require_every_shard(f"no scales were found for {tensor}")
        raise Misfit("expected floating-point numbers, or the prefix of a quantized module with its scales")
    if tensor.dtype.itemsize > 1 or "scale" in tensor.name.rpartition(".")[2]:
        return
    # Float8 values without their scales are numbers too, so nothing later would notice the loss.
    # An index may be older than the file, and lack some of its names.
    in_file = (name.removeprefix(prefix) for name in checkpoint.tensors_in(tensor.file) if name.startswith(prefix))
    others = sorted({*checkpoint.suffixes(prefix), *in_file} - {tensor.name.removeprefix(prefix)})
    if scales := [prefix + suffix for suffix in others if _MAY_SCALE_WEIGHT.fullmatch(suffix)]:
        raise Misfit(f"it seems to have the scales {scales}, which fit no known layout")
    checkpoint.require_every_shard(f"no scales were found for {tensor}")
    if declaring := checkpoint.file_that_declares_quantization:
        beside = [prefix + suffix for suffix in others if suffix.startswith(".")]
        raise Misfit(
            f"{declaring.name} declares a quantization, but the scales are missing, or have an unknown name."
            f" The module's other tensors are {beside}"
        )
    if not by_full_name:
        raise Misfit(
            f"it is float8, but scales such as {prefix + '.weight_scale_inv'!r} are missing."
            f" If it has none, ask for {tensor.name!r}"
        )


def _quantized(checkpoint: Checkpoint, prefix: str, tensors: dict[str, Tensor]) -> Module:
    for pattern, kind in _CHANGES_INPUTS.items():
        if others := [prefix + suffix for suffix in checkpoint.suffixes(prefix) if pattern.fullmatch(suffix)]:
            raise Misfit(f"it also has {others}, and {kind} weights are not supported")
    causes = []
    for layout in LAYOUTS:
        if _has_place_for(layout, tensors) and not _absent(layout, tensors):
            try:
                return fit(checkpoint, prefix, layout, tensors)
            except Misfit as cause:
                causes.append(cause)
    closest = [cause for cause in causes if not isinstance(cause, OtherLayout)] or causes
    raise Misfit("; ".join(dict.fromkeys(map(str, closest))) or _why_unknown(checkpoint, prefix, tensors))


def _has_place_for(layout: Layout, tensors: dict[str, Tensor], any_type: bool = False) -> bool:
    dtypes = {stored.suffix: stored.dtypes for stored in layout.tensors}
    return all(
        suffix in dtypes and (any_type or tensor.dtype_code in dtypes[suffix]) for suffix, tensor in tensors.items()
    )


def _absent(layout: Layout, tensors: dict[str, Tensor]) -> list[str]:
    return [stored.suffix for stored in layout.tensors if not stored.optional and stored.suffix not in tensors]


def _why_unknown(checkpoint: Checkpoint, prefix: str, tensors: dict[str, Tensor]) -> str:
    declared = f" (config.json declares quant_method {method(checkpoint)!r})" if method(checkpoint) else ""
    signature = "".join(f"{suffix}:{tensor.dtype_code} " for suffix, tensor in tensors.items())
    for pattern, scheme in _FOREIGN.items():
        if re.search(pattern, signature):
            return f"there is no support for {scheme}{declared}"
    for layout in LAYOUTS:
        if _has_place_for(layout, tensors):
            absent = " and ".join(repr(prefix + suffix) for suffix in _absent(layout, tensors))
            checkpoint.require_every_shard(f"{prefix!r} lacks {absent}")
            return f"{layout.name} would also need the missing {absent}{declared}"
    named = [each for each in LAYOUTS if _has_place_for(each, tensors, any_type=True) and not _absent(each, tensors)]
    wrong_types = [
        (layout, [s for s in layout.tensors if s.suffix in tensors and tensors[s.suffix].dtype_code not in s.dtypes])
        for layout in named
    ]
    if wrong_types:
        layout, (stored, *_) = min(wrong_types, key=lambda pair: (pair[0].values in pair[1], len(pair[1])))
        return f"{layout.name} expected dtype {' or '.join(stored.dtypes)} for {prefix + stored.suffix!r}{declared}"
    return f"this layout is unknown{declared}"
