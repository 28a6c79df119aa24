"""Writes small checkpoints in the layouts of the libraries that publish them."""

import json
import pathlib
import tempfile

import numpy as np
import safetensors.numpy
from absl.testing import parameterized

from tests import quantized_oracle as oracle
from tests.checkpoint_layouts import LAYOUTS, random_weight


def prefixed(prefix, tensors):
    return {prefix + suffix: tensor for suffix, tensor in tensors.items()}


def module(rng, layout, prefix, shape):
    """A module's tensors, and the float64 weight that they stand for."""
    if layout == "plain":
        weight = rng.normal(size=shape).astype("bfloat16")
        return {f"{prefix}.weight": weight}, weight.astype(np.float64)
    layout = LAYOUTS[layout] if isinstance(layout, str) else layout
    weight, unscaled = random_weight(rng, layout.kind, layout.block, shape)
    return prefixed(prefix, layout.write(weight)), unscaled * weight.factor.astype(np.float64) ** layout.power


def gated_experts(rng, layout, count, shape):
    """Tensors `e.N.gate` and `e.N.up`, and their weights stacked and joined."""
    tensors, weights = {}, []
    for expert in range(count):
        (gate, gate_weight), (up, up_weight) = (module(rng, layout, f"e.{expert}.{n}", shape) for n in ("gate", "up"))
        tensors |= gate | up
        weights.append(np.concatenate([gate_weight, up_weight], -2))
    return tensors, np.stack(weights)


def numbers(loaded):
    return oracle.dequantized(loaded) if hasattr(loaded, "scales") else np.asarray(loaded).astype(np.float64)


def write_file(folder, tensors, name="model.safetensors", metadata=None):
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / name, metadata=metadata or {"format": "pt"})
    return folder / name


def write_shards(folder, tensors, count=2):
    """Deals the tensors out in turn, which parts values from their scales. Returns the index."""
    weight_map = {}
    for number in range(count):
        names, shard = list(tensors)[number::count], f"model-{number + 1:05}-of-{count:05}.safetensors"
        write_file(folder, {name: tensors[name] for name in names}, shard)
        weight_map |= dict.fromkeys(names, shard)
    return write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_config(folder, quantization_config):
    return write_json(folder / "config.json", {"quantization_config": quantization_config})


class FolderTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.rng = np.random.default_rng(0)
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def write(self, layout, shape):
        """A model whose only module is `m`. Returns its weight."""
        tensors, weight = module(self.rng, layout, "m", shape)
        write_file(self.folder, tensors)
        write_config(self.folder, LAYOUTS[layout].config)
        return weight

    def assert_holds(self, loaded, weight):
        np.testing.assert_allclose(numbers(loaded), weight, rtol=2.0**-23, strict=True)
