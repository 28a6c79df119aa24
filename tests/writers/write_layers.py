"""Has transformers and PEFT save tiny models and run one layer of each: `python write_layers.py FOLDER`.

Each case is a folder with the saved `model`, any `adapter*` folders, the layer's `numbers`, and the `terms` that say
which layer it is. This runs in the writers' environment, and imports nothing of ours.
"""

import copy
import json
import pathlib
import sys
import types

import peft
import safetensors.torch
import torch
import transformers

H, LAYER = 256, 1
SIZES = {"hidden_size": H, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 32, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
DEEPSEEK = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 128}
DEEPSEEK |= {"num_experts_per_tok": 3, "first_k_dense_replace": 1, "n_shared_experts": 2}
QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 384}
MODELS = {
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_moe-unnormalized": ("qwen3_moe", QWEN),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "olmoe": ("olmoe", {"num_experts": 6, "num_experts_per_tok": 3}),
    "granitemoe": ("granitemoe", {"num_local_experts": 5}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 6, "intermediate_size": H, "swiglu_limit": 1.5}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "deepseek_v3-plain": ("deepseek_v3", DEEPSEEK | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    "llama4_text": ("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 64}),
    "llama4_text-top2": ("llama4_text", {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": H}),
}


def randomized(model):
    """New models have zeros for biases and some routers, which would hide a fault."""
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape) * (0.3 if "bias" in name else H**-0.5))
    return model.eval()


def tiny(name):
    model_type, options = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | options))
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def record(case, x, expected, **terms):
    safetensors.torch.save_file({"x": x, "expected": expected.contiguous()}, case / "numbers.safetensors")
    (case / "terms.json").write_text(json.dumps(terms))


def record_moe(case, decoder, format=None):
    layer, x = decoder.layers[LAYER], torch.randn(3, 11, H)
    [block] = (getattr(layer, name) for name in ("mlp", "block_sparse_moe", "feed_forward") if hasattr(layer, name))
    result = block(x)
    record(case, x, (result[0] if isinstance(result, tuple) else result).reshape(x.shape), layer=LAYER, format=format)


def families(folder):
    for name in MODELS:
        model = tiny(name)
        for suffix, options in {"": {}, " fused": {"save_original_format": False, "max_shard_size": "1MB"}}.items():
            model.save_pretrained(folder / f"{name}{suffix}/model", **options)
            record_moe(folder / f"{name}{suffix}", model.model)
    model = tiny("mixtral").model
    model.save_pretrained(folder / "mixtral without a head/model")
    record_moe(folder / "mixtral without a head", model)
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
    config = transformers.Llama4Config(text_config=SIZES | MODELS["llama4_text"][1], vision_config=vision)
    model = randomized(transformers.Llama4ForConditionalGeneration(config))
    model.save_pretrained(folder / "llama4/model")
    record_moe(folder / "llama4", model.language_model.model)


def quantized(folder, name, format, config, convert):
    """`convert(name, weight)` gives an expert's stored tensors, and the weight that the writer reads from them."""
    case = folder / f"{name} {format}"
    tiny(name).save_pretrained(case / "plain")
    stored = safetensors.torch.load_file(case / "plain/model.safetensors")
    plain = dict(stored)
    for key in [key for key in plain if "expert" in key and "bias" not in key]:
        tensors, plain[key] = convert(key, stored.pop(key))
        stored |= tensors
    (case / "model").mkdir()
    for tensors, subfolder in ((plain, "plain"), (stored, "model")):
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, case / subfolder / "model.safetensors", {"format": "pt"})
    settings = json.loads((case / "plain/config.json").read_text()) | {"quantization_config": config}
    (case / "model/config.json").write_text(json.dumps(settings))
    record_moe(case, transformers.AutoModelForCausalLM.from_pretrained(case / "plain").model, format)


def quantized_families(folder):
    """transformers' quantized layers want a GPU, so its plain ones run on the weights that the writer reads back."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())

    def fp8(key, weight):
        tensors = Fp8Quantize(quantizer).convert({key: weight})
        dequantize = Fp8Dequantize(quantizer)._dequantize_one
        return tensors, dequantize(tensors[key], tensors[f"{key}_scale_inv"], torch.float32)

    def mxfp4(key, weight):
        experts, k, n = weight.shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, (experts, n, k // 32), dtype=torch.uint8)
        read = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, read

    scheme = ct.QuantizationScheme(targets=["re:.*expert"], weights=ct.QuantizationArgs(num_bits=4, group_size=32))

    def int4(key, weight):
        groups = weight.unflatten(1, (-1, 32))
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        tensors = PackedQuantizationCompressor.compress({"weight": weight, "weight_scale": scale}, scheme)
        read = PackedQuantizationCompressor.decompress(dict(tensors), scheme)["weight"]
        return {key.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}, read

    packed = ct.QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized").model_dump(mode="json")
    for name in ("deepseek_v3", "qwen3_moe"):
        quantized(folder, name, "fp8_128x128", quantizer.quantization_config.to_dict(), fp8)
    for name in ("deepseek_v3", "mixtral"):
        quantized(folder, name, "int4_1x32", packed, int4)
    quantized(folder, "gpt_oss", "mxfp4", transformers.Mxfp4Config().to_dict(), mxfp4)


def adapters(folder, title, base, names, configs, refusal=None):
    """Row i of the numbers is adapter i's, and the last row is the base's."""
    case, x, rows = folder / f"peft {title}", torch.randn(len(configs) + 1, 5, H), []
    base.save_pretrained(case / "model")
    for index, options in enumerate(configs):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options)).eval()
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.copy_(torch.randn(weight.shape) * weight.shape[-1] ** -0.5)
        model.save_pretrained(case / f"adapter{index}")
        model = peft.PeftModel.from_pretrained(copy.deepcopy(base), case / f"adapter{index}").base_model.model
        rows.append(torch.cat([model.get_submodule(name)(x[index]) for name in names], -1))
    rows.append(torch.cat([base.get_submodule(name)(x[-1]) for name in names], -1))
    record(case, x, torch.stack(rows), names=names, refusal=refusal)


def pefts(folder):
    llama = randomized(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, attention_bias=True)))
    names = [f"model.layers.{LAYER}.self_attn.{each}_proj" for each in "qkv"]
    qkv = {"target_modules": ["q_proj", "k_proj", "v_proj"]}
    mixed = [
        {},
        {"target_modules": "all-linear", "r": 16, "lora_alpha": 24, "lora_dropout": 0.1},
        qkv | {"r": 5, "use_rslora": True},
        qkv
        | {
            "rank_pattern": {"k_proj": 3, f"layers.{LAYER}.self_attn.v_proj": 12},
            "alpha_pattern": {"^model.*q_proj": 7},
        },
        qkv | {"layers_to_transform": [0]},
        qkv | {"modules_to_save": ["lm_head"], "init_lora_weights": "gaussian"},
    ]
    adapters(folder, "mixed", llama, names, mixed)
    adapters(folder, "without K", llama, names, [{}, {"r": 4}])
    gpt2 = transformers.GPT2Config(n_embd=H, n_layer=2, n_head=4, vocab_size=32, bos_token_id=1, eos_token_id=2)
    conv1d = [{"target_modules": ["attn.c_proj"], "fan_in_fan_out": True}]
    adapters(folder, "gpt2", randomized(transformers.GPT2LMHeadModel(gpt2)), ["transformer.h.1.attn.c_proj"], conv1d)
    refused = {
        "DoRA": {"use_dora": True},
        "lora_bias": {"lora_bias": True},
        "trained bias": {"bias": "lora_only"},
        "modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ["k_proj"]},
        "pissa": {"init_lora_weights": "pissa"},
        "olora": {"init_lora_weights": "olora"},
        "layer_replication": {"layer_replication": [[0, 1], [0, 2]]},
    }
    for refusal, options in refused.items():
        adapters(folder, refusal, llama, names, [options], refusal)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        for write in (families, quantized_families, pefts):
            write(pathlib.Path(sys.argv[1]))
