"""What a checkpoint's config declares for one module, in the words of each writer."""

import dataclasses
import fnmatch
import re
from typing import Any, NamedTuple

from pallas_gemm._checkpoint.folder import Checkpoint

type Json = dict[str, Any]


class Misfit(Exception):
    """Why a module's tensors cannot be read."""


class OtherLayout(Misfit):
    """A cause worth telling only if no layout with the same names comes closer."""


class Block(NamedTuple):
    """What shares a scale. None stands for the whole axis."""

    rows: int | None
    k: int | None

    def __str__(self) -> str:
        return {PER_TENSOR: "the tensor", PER_CHANNEL: "each channel"}.get(self, f"each {self.rows} x {self.k} block")


PER_TENSOR, PER_CHANNEL = Block(None, None), Block(1, None)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """None stands for what the config leaves open."""

    source: str = "config.json"
    bits: int | None = None
    number: str | None = None  # "int" or "float", or a writer's word for something else.
    block: Block | None = None
    symmetric: bool | None = None
    zeros_minus_one: bool = False
    act_order: bool = False


_FILES_OF_METHODS = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}
_MUST_AGREE = ("quant_method", "bits", "group_size", "sym", "checkpoint_format")
_QUARK_TYPES = {"fp4": (4, "float"), "fp8_e4m3": (8, "float"), "int8": (8, "int")}


def method(checkpoint: Checkpoint) -> str:
    return str(checkpoint.quantization_config.get("quant_method") or "").lower()


def require_method(checkpoint: Checkpoint, methods: tuple[str, ...]) -> None:
    """Other methods use the same names and shapes with other meanings."""
    config = checkpoint.quantization_config
    if (declared := method(checkpoint)) and not declared.startswith(methods):
        raise OtherLayout(f"config.json declares quant_method {declared!r}, which is not supported for such tensors")
    if config.get("weight_scale_semantics"):
        raise Misfit("config.json declares weight_scale_semantics: GPTQModel's FP8 has scales that divide")
    quark_rotates = re.search("rotation|quarot", str(config.get("algo_config")))
    for key, rotates in {"transform_config": True, "rotation": True, "algo_config": quark_rotates}.items():
        if rotates and config.get(key):
            raise Misfit(f"config.json declares a {key}, and rotated weights are not supported")


def undeclared(checkpoint: Checkpoint, prefix: str) -> list[Scheme]:
    """These tensors can mean one thing only. They are found beside modules of the scheme that a config names."""
    return [Scheme()]


def of_block_size(checkpoint: Checkpoint, prefix: str) -> list[Scheme]:
    size = checkpoint.quantization_config.get("weight_block_size")
    return [Scheme(block=None if size is None else _block("weight_block_size", size))]


def of_groups(checkpoint: Checkpoint, prefix: str) -> list[Scheme]:
    """Returns all schemes that may apply, the likeliest first. A file does not say of which class a module was."""
    config = checkpoint.quantization_config
    if "global_quant_config" in config:
        return _of_quark(config, prefix)
    groups = [group for group in _object(config.get("config_groups")).values() if _object(group).get("weights")]
    if not groups:
        return of_block_size(checkpoint, prefix)
    if _is_listed(prefix, config.get("ignore")):
        return [Scheme()]  # An earlier quantization may have left it as it is.
    named = [group for group in groups if _is_listed(prefix, group.get("targets"))]
    likely = named or sorted(groups, key=lambda group: not _is_listed("Linear", group.get("targets")))
    return [_of_group(_object(group["weights"])) for group in likely]


def _of_group(weights: Json) -> Scheme:
    block = {"tensor": PER_TENSOR, "channel": PER_CHANNEL}.get(str(weights.get("strategy")))
    if size := weights.get("block_structure"):
        block = _block("block_structure", size.split("x") if isinstance(size, str) else size)
    return Scheme(
        bits=weights.get("num_bits"),
        number=weights.get("type"),
        block=block or _group(weights.get("group_size")),
        symmetric=weights.get("symmetric"),
        act_order=weights.get("actorder") in ("group", "dynamic", True),
    )


def _of_quark(config: Json, prefix: str) -> list[Scheme]:
    layers = _object(config.get("layer_quant_config"))
    named = [layer for pattern, layer in layers.items() if fnmatch.fnmatchcase(prefix, pattern)]
    others = [config["global_quant_config"], *_object(config.get("layer_type_quant_config")).values(), *layers.values()]
    schemes = []
    for weight in (_object(_object(layer).get("weight")) for layer in named or others):
        dtype, extent = weight.get("dtype"), weight.get("qscheme")
        if extent == "per_channel" and weight.get("ch_axis", 0) not in (0, -2):
            raise Misfit(f"config.json declares ch_axis {weight['ch_axis']}, so its scales are not by output channel")
        bits, number = _QUARK_TYPES.get(str(dtype), (None, dtype))
        block = {"per_tensor": PER_TENSOR, "per_channel": PER_CHANNEL}.get(str(extent))
        schemes.append(Scheme(bits=bits, number=number, block=block or _group(weight.get("group_size"))))
    return schemes


def of_awq(checkpoint: Checkpoint, prefix: str) -> list[Scheme]:
    source, settings = _settings(checkpoint, prefix, "awq")
    for key, known in {"version": "gemm", "checkpoint_format": "gemm"}.items():
        if str(settings.get(key) or known).lower() != known:
            raise Misfit(f"{source} declares {key} {settings[key]!r}, and of AWQ only GEMM is supported")
    return [Scheme(source, settings.get("bits"), block=_group(settings.get("group_size")))]


def of_gptq(checkpoint: Checkpoint, prefix: str) -> list[Scheme]:
    source, settings = _settings(checkpoint, prefix, "gptq")
    if not settings:
        raise Misfit(
            "GPTQ stores zero points in two ways, and there is no quantization_config in a config.json, nor a"
            " quantize_config.json, to say in which"
        )
    # The versions have the same tensors, so nothing else would show that another part's config was taken.
    parts = (each for each in checkpoint.quantization_configs if str(each.get("quant_method")).lower() == "gptq")
    if len(formats := sorted(set(map(_gptq_format, parts)))) > 1:
        raise Misfit(f"parts of config.json declare checkpoint_format {formats}, and none says which modules it has")
    if (format := _gptq_format(settings)) not in ("gptq", "gptq_v2"):
        raise Misfit(f"{source} declares checkpoint_format {format!r}, expected 'gptq' or 'gptq_v2'")
    block = _group(settings.get("group_size"))
    act_order = bool(settings.get("desc_act")) and not settings.get("static_groups") and block != PER_CHANNEL
    return [Scheme(source, settings.get("bits"), None, block, settings.get("sym"), format == "gptq", act_order)]


def _gptq_format(settings: Json) -> str:
    named = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else str(named).lower()


def _settings(checkpoint: Checkpoint, prefix: str, method: str) -> tuple[str, Json]:
    """GPTQ and AWQ keep theirs in config.json, in a file of their own, or in both."""
    file = _FILES_OF_METHODS[method]
    configs = {"config.json": checkpoint.quantization_config, file: checkpoint.json_file(file)}
    source = "config.json" if checkpoint.quantization_config else file
    settings: Json = {}
    said: dict[str, str] = {}
    for name, config in configs.items():
        for key, value in ((key, value) for key, value in config.items() if value is not None):
            setting, statement = _SYNONYMS.get(key, key), f"{name} declares {key} {value!r}"
            if str(settings.setdefault(setting, value)).lower() != str(value).lower() and setting in _MUST_AGREE:
                raise Misfit(f"{said[setting]}, but {statement}")
            said.setdefault(setting, statement)
    if not str(settings.get("quant_method", method)).lower().startswith(method) or settings.get("rotation"):
        raise Misfit(f"{file} declares rotated weights or another method than {method!r}, which is not supported")
    for pattern, overrides in _object(settings.get("dynamic")).items():
        if _matches(pattern.removeprefix("+:").removeprefix("-:"), prefix):
            return source, settings | _object(overrides)
    return source, settings


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _is_listed(name: str, targets: object) -> bool:
    patterns = map(str, targets if isinstance(targets, list) else [targets])
    return any(_matches(each[3:], name) if each.startswith("re:") else each == name for each in patterns)


def _matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise Misfit(f"its config has the pattern {pattern!r}, which is no regular expression ({error})") from None


def _group(size: object) -> Block | None:
    return None if size is None else PER_CHANNEL if size == -1 else _block("group_size", [1, size])


def _block(key: str, size: object) -> Block:
    if not (isinstance(size, list) and len(size) == 2 and all(re.fullmatch(r"[1-9]\d*", str(each)) for each in size)):
        raise Misfit(f"its config has a {key} that gives blocks of {size}, expected two positive integers")
    return Block(*map(int, size))
