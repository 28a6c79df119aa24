"""The families of models whose MoE layers are known, one to a row."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pallas_gemm._epilogue import swiglu

_SILU: dict[str, tuple[str, ...]] = {"hidden_act": ("silu", "swish")}


class FeedForward(NamedTuple):
    """Modules under a block. Those of the first product are joined along N, and `{}` is an expert's number."""

    first: tuple[str, ...]
    second: str


@dataclasses.dataclass(frozen=True)
class Family:
    """Where there are several names, the one that the checkpoint has is read."""

    blocks: tuple[str, ...]  # Under a decoder layer.
    routers: tuple[str, ...]
    experts: tuple[FeedForward, ...]
    defaults: Mapping[str, Any]  # The keys of the config that are read, with the values that transformers assumes.
    keywords: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _: {}  # Those of `nn.MoE`, from the config.
    shared: FeedForward | None = None
    selection_bias: str | None = None
    # Keys of the config for which other values would mean other arithmetic.
    supported: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=_SILU.copy)


def _projections(prefix: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> FeedForward:
    return FeedForward((f"{prefix}.{gate}", f"{prefix}.{up}"), f"{prefix}.{down}")


_FUSED = FeedForward(("experts.gate_up_proj",), "experts.down_proj")
_FUSED_OR_NOT = _FUSED, _projections("experts.{}")

_QWEN3 = Family(
    blocks=("mlp",),
    routers=("gate",),
    experts=_FUSED_OR_NOT,
    defaults={"num_experts_per_tok": 8, "norm_topk_prob": False},
    keywords=lambda config: {"normalize": bool(config["norm_topk_prob"])},
)
_LLAMA4 = Family(
    blocks=("feed_forward",),
    routers=("router",),
    experts=_FUSED_OR_NOT,
    defaults={"num_experts_per_tok": 1},
    keywords=lambda _: {"scoring": "sigmoid", "normalize": False, "weight_inputs": True},
    shared=_projections("shared_expert"),
)

FAMILIES = {
    "qwen3_moe": _QWEN3,
    "olmoe": _QWEN3,
    "mixtral": Family(
        blocks=("block_sparse_moe", "mlp"),
        routers=("gate",),
        experts=(_FUSED, _projections("experts.{}", "w1", "w3", "w2")),
        defaults={"num_experts_per_tok": 2},
    ),
    "granitemoe": Family(
        blocks=("block_sparse_moe",),
        routers=("router.layer", "router"),
        experts=(_FUSED, FeedForward(("input_linear",), "output_linear")),
        defaults={"num_experts_per_tok": 2},
    ),
    "gpt_oss": Family(
        blocks=("mlp",),
        routers=("router",),
        experts=(_FUSED,),
        defaults={"num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        keywords=lambda config: {
            "activation": swiglu("interleaved", config["swiglu_alpha"], config["swiglu_limit"], up_shift=1.0)
        },
        supported={},
    ),
    "deepseek_v3": Family(
        blocks=("mlp",),
        routers=("gate",),
        experts=_FUSED_OR_NOT,
        defaults={
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "n_group": 8,
            "topk_group": 4,
            "routed_scaling_factor": 2.5,
            "n_shared_experts": 1,
        },
        keywords=lambda config: {
            "scoring": "sigmoid",
            "normalize": bool(config["norm_topk_prob"]),
            "num_groups": config["n_group"] or 1,
            "top_groups": config["topk_group"] or 1,
            "routed_scale": config["routed_scaling_factor"],
        },
        shared=_projections("shared_experts"),
        selection_bias="gate.e_score_correction_bias",
        supported={**_SILU, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    ),
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
}
