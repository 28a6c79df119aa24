"""One LoRA adapter as PEFT saves it: each module's factors and scale, or why it means other arithmetic."""

import math
import re
from typing import Any, NamedTuple

from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.tensors import Tensor

_CONFIG, _PREFIX = "adapter_config.json", "base_model.model."
_A, _B = ".lora_A.weight", ".lora_B.weight"
_FROZEN = ".base_layer.weight"  # PEFT saves a copy of an output head that it adapts.
_FLOATS = ("F64", "F32", "F16", "BF16")
# Keys of the config that make an adapter more than `x @ A @ B`.
_VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias on lora_B",
    "layer_replication": "repeated layers",
}
# PEFT runs these again when it loads the adapter, and they rewrite the base's weights.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Factors(NamedTuple):
    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scale: float


class Adapter:
    def __init__(self, path: Any) -> None:
        self._checkpoint = Checkpoint(path)
        self.path, self._file = self._checkpoint.path, self._checkpoint.config_file.with_name(_CONFIG)
        if not self._file.exists():
            raise FileNotFoundError(f"{self._file} is missing, so {self.path} is no adapter that PEFT saved")
        self._config = self._checkpoint.json_file(_CONFIG)
        self._require_plain_lora()
        self.base: str | None = self._config.get("base_model_name_or_path")
        self.modules = [name.removesuffix(_A) for name in self._checkpoint.suffixes(_PREFIX) if name.endswith(_A)]

    def _require_plain_lora(self) -> None:
        if (kind := self._config.get("peft_type", "LORA")) != "LORA":
            raise ValueError(f"{self._file} has peft_type {kind!r}, expected 'LORA'")
        for key, variant in _VARIANTS.items():
            if self._config.get(key):
                raise ValueError(f"{self._file} sets {key}, and there is no support for {variant}, only for plain LoRA")
        if (start := str(self._config.get("init_lora_weights"))).lower().startswith(_CHANGE_THE_BASE):
            raise ValueError(
                f"{self._file} has init_lora_weights {start!r}, so the adapter belongs to changed base weights."
                " Have PEFT convert it to plain LoRA, or set that key to true if your base is the changed one"
            )

    def factors(self, module: str) -> Factors | None:
        """None if the adapter leaves the module alone."""
        self._require_only_factors(module)
        names = _PREFIX + module + _A, _PREFIX + module + _B
        if not any(name in self._checkpoint for name in names):
            return None
        a, b = (self._checkpoint[name] for name in names)
        rank, alpha = self._number("r", "rank_pattern", module), self._number("lora_alpha", "alpha_pattern", module)
        if any(len(each.shape) != 2 or each.dtype_code not in _FLOATS for each in (a, b)):
            raise ValueError(f"{self.path} has {a.summary} and {b.summary}, expected two matrices of 16 bits or more")
        if not 0 < rank == a.shape[0] == b.shape[1]:
            raise ValueError(f"{self._file} gives {module!r} rank {rank}, but there are {a.summary} and {b.summary}")
        return Factors(a, b, alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _require_only_factors(self, module: str) -> None:
        prefix = _PREFIX + module
        for suffix in (f".{each}" for each in self._checkpoint.suffixes(f"{prefix}.")):
            if suffix in (_A, _B, _FROZEN):
                continue
            if f"{prefix}.weight" in self._checkpoint:
                cause = "the module was trained whole, by modules_to_save"
            elif suffix in (".bias", ".base_layer.bias"):
                cause = "it is a trained bias"
            else:
                cause = "it is DoRA's" if "magnitude" in suffix else "it is no factor of a linear layer's LoRA"
            raise ValueError(f"{self.path} has {prefix + suffix!r}, expected only lora_A and lora_B: {cause}")
        if _names(self._config.get("target_parameters"), f"{module}.weight"):
            raise ValueError(f"{self._file} adapts {module!r} through target_parameters, expected target_modules")

    def _number(self, key: str, patterns: str, module: str) -> float:
        """The first pattern that matches the end of the module's name overrides the key."""
        matching = (
            value
            for pattern, value in (self._config.get(patterns) or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        number = next(matching, self._config.get(key, 8))  # 8 is PEFT's default of both.
        if not isinstance(number, int | float):
            raise ValueError(f"{self._file} has {key} {number!r} for {module!r}, expected a number")
        return number

    def should_have(self, module: str) -> bool:
        """Whether the config targets the module, so that PEFT would have saved its factors if the base had it."""
        config, layer = self._config, re.search(r"\.(\d+)\.", module)
        layers = config.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers
        if layers and not (layer and int(layer[1]) in layers):
            return False
        return _names(config.get("target_modules"), module) and not _names(config.get("exclude_modules"), module)


def _names(targets: str | list[str] | None, module: str) -> bool:
    """A string is a regular expression for whole names, and a list has the ends of names."""
    if isinstance(targets, str):
        return re.fullmatch(targets, module) is not None
    return any(f".{module}".endswith(f".{target}") for target in targets or ())
