"""Tiny model folders and adapters as transformers and PEFT save them, and what their layers mean, in float64."""

import numpy as np

from tests.checkpoint_files import module, prefixed, write_file, write_json
from tests.checkpoint_layouts import LAYOUTS

H, EXPERTS, TOP_K, LAYER = 32, 8, 2, 1
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_DEEPSEEK = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "n_shared_experts": 2}
# The block, the router, the experts' tensors, and the config.
FAMILIES = {
    "qwen3_moe": ("mlp", "gate", _PROJECTIONS, {"norm_topk_prob": True}),
    "olmoe": ("mlp", "gate", ("experts.gate_up_proj", "experts.down_proj"), {}),
    "mixtral": ("block_sparse_moe", "gate", ("w1", "w3", "w2"), {}),
    "granitemoe": ("block_sparse_moe", "router.layer", ("input_linear.weight", "output_linear.weight"), {}),
    "gpt_oss": ("mlp", "router", ("experts.gate_up_proj", "experts.down_proj"), {"swiglu_limit": 1.5}),
    "deepseek_v3": ("mlp", "gate", _PROJECTIONS, _DEEPSEEK),
    "llama4": ("feed_forward", "router", ("experts.gate_up_proj", "experts.down_proj"), {}),
}


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


class Model:
    """Change `tensors` or `config`, and then `save`. The experts are in the `layout`, or in float32."""

    def __init__(self, family, layout=None):
        block, router, names, settings = FAMILIES[family]
        self.family, self.rng, self.tensors = family, np.random.default_rng(0), {}
        self.prefix = f"{'language_model.' * (family == 'llama4')}model.layers.{LAYER}.{block}."
        text = {"num_hidden_layers": 2, "num_experts_per_tok": TOP_K, "hidden_act": "silu"} | settings
        self.config = {"model_type": family} | ({"text_config": text} if family == "llama4" else text)
        if layout:
            self.config["quantization_config"] = LAYOUTS[layout].config
        self.router = self._plain(f"{router}.weight", EXPERTS, H)
        if len(names) == 3:
            pairs = [self._feed_forward(f"experts.{number}", names, H, layout) for number in range(EXPERTS)]
            self.experts = [np.stack(each) for each in zip(*pairs, strict=True)]
        else:
            shapes = (EXPERTS, 2 * H, H), (EXPERTS, H, H)
            self.experts = [self._fused(*each, layout) for each in zip(names, shapes, strict=True)]
        self.router_bias, self.biases, self.shared = 0, np.zeros((2, EXPERTS)), None
        if family == "gpt_oss":
            self.router_bias = self._plain("router.bias", EXPERTS)
            self.biases = [
                self._plain(f"{name}_bias", *w.shape[:2]) for name, w in zip(names, self.experts, strict=True)
            ]
        if family == "deepseek_v3":
            self.selection_bias = self._plain("gate.e_score_correction_bias", EXPERTS)
            self.shared = self._feed_forward("shared_experts", _PROJECTIONS, 2 * H, layout)
        if family == "llama4":
            self.shared = self._feed_forward("shared_expert", _PROJECTIONS, H, layout)

    def _plain(self, name, *shape):
        self.tensors[name] = np.float32(self.rng.normal(size=shape) * shape[-1] ** -0.5)
        return np.float64(self.tensors[name])

    def _matrix(self, name, shape, layout):
        if layout is None:
            return self._plain(f"{name}.weight", *shape)
        tensors, weight = module(self.rng, layout, name, shape)
        self.tensors |= tensors
        return weight

    def _fused(self, name, shape, layout):
        if layout:
            return self._matrix(name, shape, layout)
        if self.family in ("gpt_oss", "llama4"):
            return self._plain(name, shape[0], *shape[:0:-1]).mT
        return self._plain(name, *shape)

    def _feed_forward(self, prefix, names, width, layout):
        shapes = (width, H), (width, H), (H, width)
        gate, up, down = (self._matrix(f"{prefix}.{n}", shape, layout) for n, shape in zip(names, shapes, strict=True))
        return np.concatenate([gate, up]), down

    def save(self, folder):
        write_file(folder, prefixed(self.prefix, self.tensors))
        write_json(folder / "config.json", self.config)
        return folder

    def scores(self, token):
        logits = self.router @ token + self.router_bias
        return _sigmoid(logits) if self.family in ("deepseek_v3", "llama4") else np.exp(logits) / np.exp(logits).sum()

    def route(self, token):
        ranks = scores = self.scores(token)
        if self.family == "deepseek_v3":
            groups = (scores + self.selection_bias).reshape(_DEEPSEEK["n_group"], -1)
            groups[np.argsort(-np.sort(groups)[:, -2:].sum(axis=1))[_DEEPSEEK["topk_group"] :]] = -np.inf
            ranks = groups.ravel()
        ids = np.argsort(-ranks)[:TOP_K]
        total = 1 if self.family in ("olmoe", "llama4") else scores[ids].sum()
        return ids, scores[ids] / total * self.config.get("routed_scaling_factor", 1)

    def _expert(self, token, w_in, w_out, bias_in=0, bias_out=0):
        sums = w_in @ token + bias_in
        if self.family == "gpt_oss":
            gate, up = sums[::2].clip(max=1.5), sums[1::2].clip(-1.5, 1.5)
            return w_out @ (gate * _sigmoid(1.702 * gate) * (up + 1)) + bias_out
        gate, up = np.split(sums, 2)
        return w_out @ (gate * _sigmoid(gate) * up)

    def _token(self, token):
        total = self._expert(token, *self.shared) if self.shared else 0
        for expert, weight in zip(*self.route(token), strict=True):
            before, after = (weight, 1) if self.family == "llama4" else (1, weight)
            total += after * self._expert(before * token, *(each[expert] for each in (*self.experts, *self.biases)))
        return total

    def __call__(self, x):
        return np.apply_along_axis(self._token, -1, np.float64(x))


def write_adapter(folder, ranks, widths, inputs=H, dtype=np.float32, extra=None, **config):
    """Returns `B @ A` of each module in `ranks`."""
    rng, tensors, products = np.random.default_rng(list(folder.name.encode())), dict(extra or {}), {}
    for name, rank in ranks.items():
        a, b = (rng.normal(size=shape).astype(dtype) for shape in ((rank, inputs), (widths[name], rank)))
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        products[name] = b.astype(np.float64) @ a.astype(np.float64)
    folder.mkdir()
    write_file(folder, prefixed("base_model.model.", tensors), "adapter_model.safetensors")
    targets = sorted({name.rpartition(".")[2] for name in ranks})
    usual = {"peft_type": "LORA", "r": next(iter(ranks.values())), "lora_alpha": 8, "target_modules": targets}
    write_json(folder / "adapter_config.json", usual | config)
    return products
