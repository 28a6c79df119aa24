"""Reads the MoE block of one decoder layer, by the row of its model's family."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, Sharding

from pallas_gemm._checkpoint.families import FAMILIES, Family, FeedForward
from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.linear import Affine, leading_axes, read_affine
from pallas_gemm._checkpoint.load import checked_sharding, read_weight
from pallas_gemm._formats.qarray import values_of

# A model is saved with its head or without, and alone or as the text part of a larger one.
_DECODER_LAYERS = ("model.layers", "layers", "language_model.model.layers", "model.language_model.layers")


class Block(NamedTuple):
    top_k: int
    keywords: dict[str, Any]  # Those of `nn.MoE` that the tensors do not show.
    router: Affine
    selection_bias: jax.Array | None
    experts: tuple[Affine, Affine]
    shared: tuple[Affine, Affine] | None


def read_block(path: Any, layer: Any, sharding: Any) -> Block:
    """`sharding` is that of the experts' axis. What has no such axis goes whole to each of its devices."""
    if isinstance(layer, bool) or not hasattr(layer, "__index__"):
        raise TypeError(f"layer: got {layer!r}, expected the number of a decoder layer")
    by_expert = _checked_experts_axis(sharding)
    whole, checkpoint = leading_axes(by_expert, 0), Checkpoint(path)
    family, config = _family_and_config(checkpoint)
    prefix = _find_block(checkpoint, family, config, operator.index(layer))

    def read(modules: FeedForward, sharding: Sharding | None) -> tuple[Affine, Affine]:
        first = read_affine(checkpoint, [prefix + name for name in modules.first], sharding)
        return first, read_affine(checkpoint, [prefix + modules.second], sharding)

    router = _first_present(checkpoint, prefix, family.routers)
    second = _first_present(checkpoint, prefix, [each.second for each in family.experts])
    experts = next(each for each in family.experts if each.second == second)
    shared = family.shared if config.get("n_shared_experts", 1) else None
    _refuse_other_modules(checkpoint, prefix, [router, *experts.first, second, *(family.shared or ())[1:]])
    selection_bias = family.selection_bias and read_weight(checkpoint, [prefix + family.selection_bias], whole)
    block = Block(
        top_k=config["num_experts_per_tok"],
        keywords=family.keywords(config),
        router=read_affine(checkpoint, [prefix + router], whole),
        selection_bias=values_of(selection_bias),
        experts=read(experts, by_expert),
        shared=shared and read(shared, whole),
    )
    _check_shapes(f"{prefix[:-1]!r} in {checkpoint.path}", block)
    return block


def _checked_experts_axis(given: Any) -> Sharding | None:
    sharding = checked_sharding(given)
    if isinstance(sharding, NamedSharding) and any(sharding.spec[1:]):
        raise ValueError(f"sharding: got {sharding.spec}, expected one of the experts' axis alone, like P('experts')")
    return leading_axes(sharding, 1)


def _family_and_config(checkpoint: Checkpoint) -> tuple[Family, dict[str, Any]]:
    file = checkpoint.config_file
    if not file.exists():
        raise FileNotFoundError(f"{file} is missing, and only it says how the model routes its tokens")
    config = checkpoint.json_file(file.name)
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"{file} has model_type {model_type!r}, expected one of {', '.join(map(repr, FAMILIES))}."
            " For another family, build nn.MoE with its keywords, and assign weights from pg.load_weight"
        )
    family = FAMILIES[model_type]
    config = {**family.defaults, **(config.get("text_config") or config)}
    for key, values in family.supported.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"{file} has {key} {config[key]!r}, expected {values[0]!r} for {model_type!r}")
    if not isinstance(top_k := config["num_experts_per_tok"], int):
        raise ValueError(f"{file} has num_experts_per_tok {top_k!r}, expected an integer")
    return family, config


def _find_block(checkpoint: Checkpoint, family: Family, config: dict[str, Any], layer: int) -> str:
    """The prefix of its tensors, with the last dot."""
    count = config.get("num_hidden_layers")
    if layer < 0 or (count is not None and layer >= count):
        expected = (
            "at least 0" if count is None else f"0 to {count - 1}, as {checkpoint.config_file} has {count} layers"
        )
        raise ValueError(f"layer: got {layer}, which is out of range, expected {expected}")
    blocks = [f"{layers}.{layer}.{block}." for layers in _DECODER_LAYERS for block in family.blocks]
    prefix = _first_present(checkpoint, "", blocks)
    if checkpoint.suffixes(prefix + "down_proj"):
        raise ValueError(
            f"layer: got {layer}, which is dense in {checkpoint.path}, expected one with experts."
            f" nn.Linear.from_checkpoint reads its modules, such as {prefix + 'down_proj'!r}"
        )
    return prefix


def _first_present(checkpoint: Checkpoint, prefix: str, names: Sequence[str]) -> str:
    for name in names:
        if checkpoint.suffixes(prefix + name.replace("{}", "0")):
            return name
    raise checkpoint.missing(prefix + names[0].replace("{}", "0").removesuffix("."))


def _refuse_other_modules(checkpoint: Checkpoint, prefix: str, known: Sequence[str]) -> None:
    """A variant of the family may have kept its `model_type`, and would give other results without them."""
    children = {name.partition(".")[0] for name in known}
    if others := [prefix + name for name in checkpoint.suffixes(prefix) if name.partition(".")[0] not in children]:
        raise ValueError(f"{checkpoint.path} has {others[0]!r}, for which the layers of its family have no place")


def _check_shapes(title: str, block: Block) -> None:
    *stack, count, features = block.router.shape
    if stack or (block.selection_bias is not None and block.selection_bias.shape != (count,)):
        raise ValueError(f"the router of {title} is {block.router.shape}, expected a matrix, and one bias for each row")
    for kind, lead, pair in (("experts", (count,), block.experts), ("shared expert", (), block.shared)):
        if pair is None:
            continue
        shapes, width = [each.shape for each in pair], pair[1].shape[-1]
        if shapes != (expected := [(*lead, 2 * width, features), (*lead, features, width)]):
            raise ValueError(
                f"{title} has its {kind} as {shapes[0]} and {shapes[1]}, expected {expected[0]} and {expected[1]} for a"
                f" router of {count} experts and {features} features"
            )
