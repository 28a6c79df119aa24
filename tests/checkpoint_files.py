"""Writes small checkpoints in the layouts of the libraries that publish them."""

import json
import pathlib
import tempfile

import numpy as np
import safetensors.numpy
from absl.testing import parameterized

from tests import quantized_oracle as oracle

FORMAT_OF_LAYOUT = {
    "plain": None,
    "deepseek": "fp8_128x128",
    "gpt-oss": "mxfp4",
    "gpt-oss-original": "mxfp4",
    "modelopt": "nvfp4",
    "compressed-tensors": "nvfp4",
}


def module(rng, layout, prefix, shape):
    """A module's tensors, and the float64 weight that they stand for."""
    if layout == "plain":
        weight = rng.normal(size=shape).astype("bfloat16")
        return {f"{prefix}.weight": weight}, weight.astype(np.float64)
    q = oracle.random_qarray(rng, shape, FORMAT_OF_LAYOUT[layout])
    unscaled = oracle.decoded_values(q) * oracle.spread(oracle.decoded_scales(q), shape, q.format)
    factor = np.float32(rng.uniform(2, 50))
    if layout == "deepseek":
        tensors, weight = {".weight": q.values, ".weight_scale_inv": q.scales}, unscaled
    elif layout == "modelopt":
        tensors = {".weight": q.values, ".weight_scale": q.scales, ".weight_scale_2": np.array(factor)}
        tensors[".input_scale"], weight = np.array(3, np.float32), unscaled * factor
    elif layout == "compressed-tensors":
        tensors = {".weight_packed": q.values, ".weight_scale": q.scales, ".weight_global_scale": np.array([factor])}
        tensors[".input_global_scale"], weight = np.array([3], np.float32), unscaled / factor
    else:
        mark = "_" if layout == "gpt-oss" else "."
        tensors = {f"{mark}blocks": q.values.reshape(*shape[:-1], -1, 16), f"{mark}scales": oracle.bits(q.scales)}
        tensors["_bias"], weight = np.zeros(shape[:-1], np.float32), unscaled
    return {prefix + suffix: tensor for suffix, tensor in tensors.items()}, weight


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


class FolderTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.rng = np.random.default_rng(0)
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def assert_holds(self, loaded, weight):
        np.testing.assert_allclose(numbers(loaded), weight, rtol=2.0**-23, strict=True)
