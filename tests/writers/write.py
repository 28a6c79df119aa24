"""Has each writer quantize a tiny model or layer, and dequantize it again: `python write.py FOLDER [WRITER ...]`.

Each case is a folder with the writer's `model`, its `expected` numbers as `[..., N, K]`, and the `terms` of the
comparison. This runs in the writers' environment, and imports nothing of ours.
"""

import copy
import importlib.metadata
import json
import os
import pathlib
import sys
import types

import safetensors.torch
import torch
import transformers

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 32}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
TOKENS = torch.arange(32)[None]


def record(case, expected, refusal=None, rounded_to=torch.float32, ties=0):
    """`ties` is the share of numbers that may differ, if the writer rounded once to export and again to simulate."""
    # The two sides may take a product's factors in another order, so float32 gets some slack.
    tolerance = max(torch.finfo(rounded_to).eps / 2, 2.0**-21)
    numbers = {name: weight.detach().float().contiguous().clone() for name, weight in expected.items()}
    safetensors.torch.save_file(numbers, case / "expected.safetensors")
    (case / "terms.json").write_text(json.dumps({"refusal": refusal, "tolerance": tolerance, "ties": ties}))


def save(case, tensors, config=None):
    (case / "model").mkdir(parents=True)
    safetensors.torch.save_file({name: t.contiguous() for name, t in tensors.items()}, case / "model/model.safetensors")
    if config:
        (case / "model/config.json").write_text(json.dumps({"quantization_config": config}))


def uneven(*shape):
    """Rows and runs of K differ in size, so that a scale in the wrong place shows."""
    runs = (2 ** (3 * torch.rand(shape[-1] // 16))).repeat_interleave(16)
    return 0.01 * (torch.randn(shape) + 0.3) * runs * 2 ** (3 * torch.rand(*shape[:-1], 1))


def tiny(config=None, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_config(config or transformers.LlamaConfig(**SIZES, **HEADS))
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data = uneven(*weight.shape)
    model.config.architectures = [type(model).__name__]
    return model.to(dtype).eval()


def linears(model):
    found = model.named_modules()
    return {name: module for name, module in found if isinstance(module, torch.nn.Linear) and name.endswith("_proj")}


def compressed_tensors(case):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def calibrate(module):
        args, weight = module.quantization_scheme.weights, module.weight.data
        rows, columns = args.block_structure or (
            1,
            args.group_size if args.strategy.endswith("group") else weight.shape[1],
        )
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if args.strategy == "tensor":
            low, high = low.min()[None], high.max()[None]
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, args, getattr(module, "weight_global_scale", None))
        module.weight_scale.data = scale.to(module.weight_scale.dtype)
        module.weight_zero_point.data = zero.to(module.weight_zero_point.dtype)

    def integers(bits, size, symmetric=True, targets=("Linear",)):
        weights = ct.QuantizationArgs(num_bits=bits, group_size=size, symmetric=symmetric)
        return ct.QuantizationScheme(targets=list(targets), weights=weights)

    presets = "FP8 FP8_DYNAMIC FP8_BLOCK MXFP8 MXFP4 NVFP4 W4A16 W4A16_ASYM W8A16 W8A8 W4AFP8 W3A16 MXFP6A16"
    cases = {name: [ct.preset_name_to_scheme(name, ["Linear"])] for name in presets.split()} | {
        "kimi": [integers(4, 32)],
        "int4-channel": [integers(4, -1, symmetric=False)],
        "int4-256": [integers(4, 256, symmetric=False)],
        "int8-channel": [integers(8, -1)],
        "int8-asymmetric": [integers(8, 128, symmetric=False)],
        "mixed": [integers(8, 128), integers(4, 64, targets=["re:.*mlp"])],
    }
    refusals = {"W3A16": "3 bits", "MXFP6A16": "6-bit", "int8-asymmetric": "zero points"}
    for name, schemes in cases.items():
        model, folder = tiny(dtype=torch.bfloat16 if name == "kimi" else torch.float32), case(name)
        groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
        ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
        for module in linears(model).values():
            calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder / "model")
        compressor.update_config(folder / "model")
        compressor.decompress_model(model)
        weights = {name: module.weight for name, module in linears(model).items()}
        record(folder, weights, refusals.get(name), module.weight.dtype)


def nvidia_modelopt(case):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    def dequantized(name, values, scale, double_scale):
        kind = name.partition("-")[0]
        shape = torch.Size([*values.shape[:-1], values.shape[-1] * (2 if "FP4" in kind else 1)])
        reader = getattr(qtensor, f"{kind}QTensor")(shape, torch.float32, values)
        scale = scale.reshape(-1, 1) if kind == "MXFP4" else scale
        return reader.dequantize(
            scale=scale, double_scale=double_scale, block_sizes={-1: 16 if kind == "NVFP4" else 32}
        )

    llama4 = transformers.Llama4TextConfig(**SIZES, **HEADS, num_local_experts=3, pad_token_id=0)
    llama4.intermediate_size = 384
    recipes = {
        "FP8": mtq.FP8_DEFAULT_CFG,
        "FP8-channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "FP8-block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
        "INT8": mtq.INT8_WEIGHT_ONLY_CFG,
        "MXFP8": mtq.MXFP8_DEFAULT_CFG,
        "MXFP4": mtq.MXFP4_DEFAULT_CFG,
        "NVFP4": mtq.NVFP4_DEFAULT_CFG,
        "INT4": mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG,
    }
    recipes |= {f"{name}-llama4": recipes[name] for name in ("FP8", "FP8-channel", "NVFP4")}
    for name, recipe in recipes.items():
        is_fused, folder = name.endswith("llama4"), case(name)
        model = mtq.quantize(tiny(copy.deepcopy(llama4) if is_fused else None), recipe, lambda model: model(TOKENS))
        if is_fused:
            prefix = "model.layers.0.feed_forward.experts"
            weights = {f"{prefix}.{p}": (model.get_submodule(prefix), p) for p in ("gate_up_proj", "down_proj")}
        else:
            weights = {name: (module, "weight") for name, module in linears(model).items()}
        # It simulates the MX and NVFP4 formats only on a GPU, so those it reads back from what it exported.
        is_simulated, expected = name.startswith(("FP8", "INT8")), {}
        for prefix, (module, field) in weights.items():
            weight = getattr(module, field).data.clone()
            quantizer = getattr(module, f"{field}_weight_quantizer" if is_fused else "weight_quantizer")
            weight = weight.mT.contiguous() if is_fused else weight
            expected[prefix] = quantizer(weight) if is_simulated else weight
        for module in model.modules():
            if isinstance(module, mtq.nn.TensorQuantizer) and not is_simulated:
                module.disable_quant()
        export_hf_checkpoint(model, export_dir=folder / "model")
        stored = safetensors.torch.load_file(folder / "model/model.safetensors")
        for prefix in () if is_simulated or name == "INT4" else weights:
            keys = [prefix + suffix for suffix in (("", "_weight_scale") if is_fused else (".weight", ".weight_scale"))]
            values, scale = (stored[key].mT.contiguous() if is_fused else stored[key] for key in keys)
            expected[prefix] = dequantized(name, values, scale, stored.get(f"{keys[1]}_2"))
        record(folder, expected, "ModelOpt's INT4" if name == "INT4" else None, ties=1e-4 * is_simulated)


def transformers_(case):
    """Its quantizer wants a GPU, but the operations that it applies to each weight do not."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    options = {"block": {}, "ue8m0": {"scale_fmt": "ue8m0"}, "tensor": {"weight_block_size": None}}
    for name, option in options.items():
        quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**option))
        weights = {"dense.weight": uneven(256, 384), "experts.gate_up_proj": uneven(3, 256, 384)}
        tensors = Fp8Quantize(quantizer).convert(weights)
        dequantize = Fp8Dequantize(quantizer)._dequantize_one
        expected = {key: dequantize(tensors[key], tensors[f"{key}_scale_inv"], torch.float32) for key in weights}
        save(case(name), tensors, quantizer.quantization_config.to_dict())
        record(case(name), expected)
    # It only reads DeepSeek V4, so these bytes are random.
    exponents = torch.randint(118, 126, (64, 4), dtype=torch.uint8)
    tensors = {
        "expert.weight": torch.randint(-128, 128, (64, 64), dtype=torch.int8),
        "expert.scale": exponents.view(torch.float8_e8m0fnu),
        "dense.weight": torch.randn(256, 384).to(torch.float8_e4m3fn),
        "dense.scale": exponents[:2, :3].clone().view(torch.float8_e8m0fnu),
    }
    save(case("deepseek-v4"), tensors, transformers.FineGrainedFP8Config(scale_fmt="ue8m0").to_dict())
    expected = {
        p: dequantize(tensors[f"{p}.weight"], tensors[f"{p}.scale"], torch.float32) for p in ("expert", "dense")
    }
    record(case("deepseek-v4"), expected)


def gptqmodel(case):
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from gptqmodel.quantization import GPTQ
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.quantization.config import AWQConfig, FP8Config, GPTQConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    n, k = 96, 512
    cases = {
        "symmetric": {},
        "asymmetric": {"sym": False, "group_size": 32},
        "v2": {"sym": False, "group_size": 64, "format": "gptq_v2"},
        "channel": {"sym": False, "group_size": -1},
        "256": {"sym": False, "group_size": 256},
        "act-order": {"desc_act": True},
        "static-groups": {"desc_act": True, "static_groups": True},
        "8-bit": {"bits": 8},
        "awq": {"sym": False},
        "awq-channel": {"sym": False, "group_size": -1},
    }
    for name, options in cases.items():
        options = {"bits": 4, "group_size": 128, "sym": True, "desc_act": False} | options
        config, linear = GPTQConfig(**options, act_group_aware=False), torch.nn.Linear(k, n, bias=False)
        linear.weight.data = uneven(n, k)
        linear.weight.data[::3] = linear.weight.data[::3].abs()  # Their zero points of 0 borrow in version 1.
        solver = GPTQ(linear, qcfg=config)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(uneven(1, 1024, k), None)
        linear.weight.data, scales, zeros, g_idx, *_ = solver.quantize()
        settings = {key: options[key] for key in ("bits", "group_size", "sym", "desc_act")}
        layer = (AwqTorchLinear if "awq" in name else TorchLinear)(
            **settings, in_features=k, out_features=n, bias=False
        )
        layer.pack(linear, scales, zeros, g_idx)
        tensors = {f"p.{key}": tensor for key, tensor in layer.state_dict().items()}
        if "awq" in name:
            config = AWQConfig(**options)
            expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, layer.group_size)
        else:
            layer.post_init()
            expected = layer.dequantize_weight()
            if config.format == "gptq":
                convert_gptq_v2_to_v1_format_module(layer, config)
        save(case(name), tensors, config.to_dict() if "awq" in name else None)
        config.save_pretrained(case(name) / "model")
        record(case(name), {"p": expected.T}, {"act-order": "act-order", "8-bit": "8-bit"}.get(name), expected.dtype)

    options = {"weight_scale_method": "block", "weight_block_size": (32, 128)}
    layer = TorchFP8Linear(bits=8, group_size=-1, sym=True, desc_act=False, in_features=k, out_features=n, **options)
    layer.pack(linear, None, None)
    save(
        case("FP8"), {f"p.{key}": tensor for key, tensor in layer.state_dict().items()}, FP8Config(**options).to_dict()
    )
    record(case("FP8"), {"p": linear.weight}, "scales that divide")


def amd_quark(case):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch import quantization as quark
    from quark.torch.quantization.config.config import QConfig, QLayerConfig

    specs = {
        "MXFP4": quark.OCP_MXFP4Spec(ch_axis=-1, is_dynamic=False),
        "FP8": quark.FP8E4M3PerTensorSpec(is_dynamic=False),
        "FP8-channel": quark.FP8E4M3PerChannelSpec(ch_axis=0, is_dynamic=False),
        "INT4": quark.Uint4PerGroupSpec(ch_axis=-1, group_size=128, is_dynamic=False),
    }
    for name, spec in specs.items():
        config = QConfig(global_quant_config=QLayerConfig(weight=spec.to_quantization_spec()), exclude=["lm_head"])
        model = ModelQuantizer.freeze(
            ModelQuantizer(config).quantize_model(tiny(), torch.utils.data.DataLoader(TOKENS))
        )
        expected = {prefix: module.weight.clone() for prefix, module in linears(model).items()}
        export_safetensors(model, case(name) / "model")
        record(case(name), expected, "Quark's INT4" if name == "INT4" else None)


WRITERS = {
    "compressed-tensors": compressed_tensors,
    "nvidia-modelopt": nvidia_modelopt,
    "transformers": transformers_,
    "gptqmodel": gptqmodel,
    "amd-quark": amd_quark,
}

if __name__ == "__main__":
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Quark would compile for minutes.
    for writer in sys.argv[2:] or WRITERS:
        torch.manual_seed(0)
        stem = f"{sys.argv[1]}/{writer} {importlib.metadata.version(writer)}"
        with torch.no_grad():
            WRITERS[writer](lambda name, stem=stem: pathlib.Path(f"{stem} {name}"))
