"""How each writer names and packs a quantized weight, apart from the loader's own table."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests import quantized_oracle as oracle

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


class Weight(NamedTuple):
    """Values with a scale, and maybe a zero point, for each block of any size."""

    values: np.ndarray  # Bytes of the floating-point formats, or one unsigned or signed code to an element.
    scales: np.ndarray
    zeros: np.ndarray
    factor: np.ndarray  # One for each matrix.
    shape: tuple


def random_weight(rng, kind, block, shape):
    """Also returns its numbers, without the factor. None in `block` stands for the whole axis."""
    steps = [step or size for step, size in zip(block, shape[-2:], strict=True)]
    rows, columns = (np.arange(size) // step for size, step in zip(shape[-2:], steps, strict=True))
    grid = (*shape[:-2], rows[-1] + 1, columns[-1] + 1)
    zeros = rng.integers(0, 16, grid) if kind == "int4+zeros" else np.full(grid, 8 if kind == "int4" else 0)
    scales = meant = (2.0 ** rng.uniform(-8, -4, grid)).astype(np.float32)
    if kind.startswith("int"):
        values = numbers = rng.integers(-128, 128, shape, np.int8) if kind == "int8" else rng.integers(0, 16, shape)
    else:
        q = oracle.random_qarray(rng, shape, kind if "fp4" in kind else "fp8_1x128")
        values, numbers = q.values, oracle.decoded_values(q)
    if kind == "nvfp4":
        scales, meant = q.scales, oracle.decoded_scales(q)
    elif kind in ("mxfp4", "fp8+e8m0"):
        scales = rng.integers(118, 126, grid, np.uint8)
        meant = oracle.E8M0[scales]
    each = (..., rows[:, None], columns)
    factor = rng.uniform(2, 50, (*shape[:-2], 1, 1)).astype(np.float32)
    return Weight(values, scales, zeros, factor, shape), (numbers - zeros[each]) * meant[each].astype(np.float64)


def words(codes, bits=4, order=None):
    """Packs the last axis into int32, and pads the last word."""
    count = 32 // bits
    padded = np.pad(codes.astype(np.uint32), [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    fields = (padded[..., column::count] << bits * field for field, column in enumerate(order or range(count)))
    return sum(fields).view(np.int32)


def e8m0(weight):
    return weight.scales.view("float8_e8m0fnu")


def named(values, scales, spell=lambda weight: weight.scales):
    return lambda weight: {values: weight.values, scales: spell(weight)}


def gpt_oss(mark):
    return lambda w: {
        f"{mark}blocks": w.values.reshape(*w.shape[:-1], -1, 16),
        f"{mark}scales": w.scales,
        "_bias": np.zeros(w.shape[:-1], np.float32),
    }


def modelopt_nvfp4(w):
    return {".weight": w.values, ".weight_scale": w.scales, ".weight_scale_2": w.factor.squeeze(), ".input_scale": ONE}


def llama4_nvfp4(w):
    return {"": w.values.mT, "_weight_scale": w.scales.mT, "_weight_scale_2": w.factor.squeeze(), "_input_scale": ONE}


def compressed_nvfp4(w):
    tensors = {".weight_packed": w.values, ".weight_scale": w.scales, ".weight_global_scale": w.factor[..., 0]}
    return tensors | {".input_global_scale": ONE}


def packed(w):
    values = words(w.values.astype(int) + 128, 8) if w.values.dtype == np.int8 else words(w.values)
    return {".weight_packed": values, ".weight_scale": w.scales, ".weight_shape": np.array(w.shape)}


def packed_with_zeros(w):
    return packed(w) | {".weight_zero_point": words(w.zeros.mT).mT}


def awq(w):
    values, zeros = (words(codes.mT, order=AWQ_ORDER) for codes in (w.values, w.zeros))
    return {".qweight": values, ".qzeros": zeros, ".scales": w.scales.mT}


def gptq(group, stored_less=0x11111111):
    return lambda w: {
        ".qweight": words(w.values).mT,
        ".qzeros": words(w.zeros.mT) - np.int32(stored_less),
        ".scales": w.scales.mT,
        ".g_idx": np.arange(w.shape[-1], dtype=np.int32) // group,
    }


def group(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": weights}


def compressed_config(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group(**weights)}, "ignore": ["lm_head"]}


def int_config(bits, size, symmetric=True):
    strategy = "group" if size else "channel"
    return compressed_config(num_bits=bits, type="int", strategy=strategy, group_size=size, symmetric=symmetric)


def gptq_config(size, **more):
    return {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": False, "desc_act": False, **more}


def awq_config(size, **more):
    return {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM", "zero_point": True, **more}


def fp8_config(*block):
    return {"quant_method": "fp8", "weight_block_size": list(block) or None}


class Layout(NamedTuple):
    format: str  # That it must load as.
    kind: str
    block: tuple
    write: Callable
    config: dict
    power: int = 0  # Of the factor in the weight.
    fused: bool = False
    needs_config: bool = False


ONE = np.array(3, np.float32)
SQUARE, TENSOR, CHANNEL = (128, 128), (None, None), (1, None)
INV, SCALE = (".weight", ".weight_scale_inv"), (".weight", ".weight_scale")
MODELOPT = {"quant_method": "modelopt"}
QUARK_WEIGHT = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": QUARK_WEIGHT}}

LAYOUTS = {
    "deepseek": Layout("fp8_128x128", "fp8", SQUARE, named(*INV), fp8_config(128, 128)),
    "deepseek-v4": Layout("fp8_128x128", "fp8+e8m0", SQUARE, named(".weight", ".scale", e8m0), fp8_config(128, 128)),
    "deepseek-v4-f32": Layout("fp8_128x128", "fp8", SQUARE, named(".weight", ".scale"), fp8_config(128, 128)),
    "deepseek-v4-experts": Layout(
        "mxfp4", "mxfp4", (1, 32), lambda w: {".weight": w.values.view("i1"), ".scale": e8m0(w)}, fp8_config(128, 128)
    ),
    "transformers-e8m0": Layout("fp8_128x128", "fp8+e8m0", SQUARE, named(*INV, e8m0), fp8_config(128, 128)),
    "transformers-u8": Layout("fp8_128x128", "fp8+e8m0", SQUARE, named(*INV), fp8_config(128, 128)),
    "transformers-tensor": Layout("fp8_1xK", "fp8", TENSOR, named(*INV), fp8_config()),
    "transformers-1x32": Layout("mxfp8", "fp8+e8m0", (1, 32), named(*INV), fp8_config(1, 32), needs_config=True),
    "transformers-64x256": Layout("fp8_1x128", "fp8", (64, 256), named(*INV), fp8_config(64, 256), needs_config=True),
    "transformers-fused": Layout("fp8_128x128", "fp8", SQUARE, named("", "_scale_inv"), fp8_config(128, 128), 0, True),
    "transformers-fused-tensor": Layout("fp8_1xK", "fp8", TENSOR, named("", "_scale_inv"), fp8_config(), fused=True),
    "gpt-oss": Layout("mxfp4", "mxfp4", (1, 32), gpt_oss("_"), {"quant_method": "mxfp4"}, fused=True),
    "gpt-oss-original": Layout("mxfp4", "mxfp4", (1, 32), gpt_oss("."), {}, fused=True),
    "modelopt": Layout("nvfp4", "nvfp4", (1, 16), modelopt_nvfp4, MODELOPT, power=1),
    "modelopt-block": Layout(
        "fp8_128x128", "fp8", SQUARE, named(*SCALE, lambda w: w.scales[:, None, :, None]), MODELOPT
    ),
    "modelopt-tensor": Layout("fp8_1xK", "fp8", TENSOR, named(*SCALE, lambda w: w.scales.reshape(())), MODELOPT),
    "modelopt-channel": Layout("fp8_1xK", "fp8", CHANNEL, named(*SCALE, lambda w: w.scales[:, 0]), MODELOPT),
    "modelopt-llama4": Layout("nvfp4", "nvfp4", (1, 16), llama4_nvfp4, MODELOPT, power=1, fused=True),
    "modelopt-llama4-fp8": Layout(
        "fp8_1xK",
        "fp8",
        TENSOR,
        lambda w: {"": w.values.mT, "_weight_scale": w.scales.squeeze()},
        compressed_config(strategy="channel") | MODELOPT,
        fused=True,
    ),
    "modelopt-llama4-channel": Layout(
        "fp8_1xK", "fp8", CHANNEL, lambda w: {"": w.values.mT, "_weight_scale": w.scales[..., 0]}, MODELOPT, fused=True
    ),
    "quark": Layout("mxfp4", "mxfp4", (1, 32), named(*SCALE), QUARK),
    "compressed-tensors": Layout("nvfp4", "nvfp4", (1, 16), compressed_nvfp4, compressed_config(num_bits=4), power=-1),
    "compressed-block": Layout(
        "fp8_128x128", "fp8", SQUARE, named(*SCALE), compressed_config(strategy="block", block_structure=[128, 128])
    ),
    "compressed-tensor": Layout(
        "fp8_1xK",
        "fp8",
        TENSOR,
        lambda w: {".weight": w.values, ".weight_scale": w.scales[0], ".input_scale": ONE},
        compressed_config(num_bits=8, type="float", strategy="tensor"),
    ),
    "compressed-channel": Layout("fp8_1xK", "fp8", CHANNEL, named(*SCALE), compressed_config(strategy="channel")),
    "compressed-mxfp8": Layout("mxfp8", "fp8+e8m0", (1, 32), named(*SCALE), compressed_config(group_size=32)),
    "compressed-mxfp4": Layout(
        "mxfp4", "mxfp4", (1, 32), named(".weight_packed", ".weight_scale"), compressed_config(group_size=32)
    ),
    "kimi": Layout("int4_1x32", "int4", (1, 32), packed, int_config(4, 32)),
    "w4a16-channel": Layout("int4_1xK", "int4", CHANNEL, packed, int_config(4, None)),
    "w4a16-asymmetric": Layout("int4_1x64", "int4+zeros", (1, 64), packed_with_zeros, int_config(4, 64, False)),
    "w8a16": Layout("int8_1x128", "int8", (1, 128), packed, int_config(8, 128)),
    "w8a8": Layout("int8_1xK", "int8", CHANNEL, named(*SCALE), int_config(8, None)),
    "w4afp8": Layout("int8_1x128", "int8", (1, 128), named(*SCALE), int_config(4, 128)),
    "awq": Layout("int4_1x128", "int4+zeros", (1, 128), awq, awq_config(128)),
    "awq-channel": Layout("int4_1xK", "int4+zeros", CHANNEL, awq, awq_config(-1)),
    "awq-256": Layout("int4_1x128", "int4+zeros", (1, 256), awq, awq_config(256)),
    "gptq": Layout("int4_1x128", "int4+zeros", (1, 128), gptq(128), gptq_config(128), needs_config=True),
    "gptq-symmetric": Layout("int4_1x32", "int4", (1, 32), gptq(32), gptq_config(32, sym=True), needs_config=True),
    "gptq-channel": Layout(
        "int4_1xK", "int4+zeros", CHANNEL, gptq(2**30), gptq_config(-1, desc_act=True), needs_config=True
    ),
    "gptq-v2": Layout(
        "int4_1x64", "int4+zeros", (1, 64), gptq(64, 0), gptq_config(64, checkpoint_format="gptq_v2"), needs_config=True
    ),
}
