"""A checkpoint that is partial, stale or in a lookalike layout never gives a wrong weight in silence."""

import os
import warnings

import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests import checkpoint_files as files

EXPERTS = "model.layers.0.mlp.experts.{}.up_proj"
FLOAT8 = np.ones((4, 8), "float8_e4m3fn")
ONE = np.ones((1, 1), np.float32)


def numbered(pattern, *numbers):
    return {pattern.format(number) + ".weight": number * ONE for number in numbers}


class ExpertCountTest(files.FolderTestCase):
    def assert_experts(self, count, path=None, name=EXPERTS, **options):
        self.assertEqual(pg.load_weight(path or self.folder, name, **options).ravel().tolist(), [*range(count)])

    @parameterized.parameters(
        ("model-{}-of-11", 1),
        ("model-{:03}-of-011", 1),
        ("model-{:05}-of-000011", 1),
        ("model-{:05}-of-00011", 0),
        ("model.safetensors-{:05}-of-00011", 1),
        ("model-{:05}-of-00011.fp16", 1),
        ("llama4_{}_of_11", 1),
    )
    def test_shard_names(self, pattern, first):
        shards = [
            files.write_file(self.folder, numbered(EXPERTS, expert), pattern.format(first + expert) + ".safetensors")
            for expert in range(11)
        ]
        self.assert_experts(11)
        shards[-1].unlink()
        with self.assertRaisesRegex(FileNotFoundError, f"{shards[-1].name} is missing.*more than the 10 experts"):
            pg.load_weight(self.folder, EXPERTS)
        with self.assertRaisesRegex(FileNotFoundError, f"{shards[-1].name} is missing"):
            pg.load_weight(self.folder, EXPERTS.format(10))
        self.assert_experts(10, experts=range(10))

    def test_one_shard_will_do_if_the_config_vouches_for_it(self):
        shard = files.write_file(self.folder, numbered(EXPERTS, 0, 1), "model-2-of-61.safetensors")
        with self.assertRaisesRegex(ValueError, "one shard of several.*more than the 2 experts"):
            pg.load_weight(shard, EXPERTS)
        files.write_json(self.folder / "config.json", {"n_routed_experts": 2})
        for path in (shard, self.folder):
            self.assert_experts(2, path)

    @parameterized.parameters(
        ({"num_experts": 3, "num_experts_per_tok": 2},),
        ({"num_local_experts": 3},),
        ({"n_routed_experts": 3, "n_shared_experts": 2},),
        ({"ffn_config": {"moe_num_experts": 3}},),
        ({"num_experts": None, "text_config": {"num_local_experts": 3}},),
        ({"thinker_config": {"text_config": {"num_experts": 3}}},),
        ({"num_experts": [1, 3, 3]},),
    )
    def test_config(self, config):
        files.write_json(self.folder / "config.json", config)
        files.write_shards(self.folder, numbered(EXPERTS, 0, 1))
        with self.assertRaisesRegex(ValueError, "config.json declares 3 experts.*more than the 2"):
            pg.load_weight(self.folder, EXPERTS)
        self.assert_experts(2, experts=[0, 1])
        files.write_shards(self.folder, numbered(EXPERTS, 0, 1, 2))
        self.assert_experts(3)

    @parameterized.parameters("model.layers.{}.q_proj", "moe.shared_experts.{}.up", "talker.experts.{}.up")
    def test_counts_of_other_things(self, name):
        talker = {"talker_config": {"num_experts": 2}} if "talker" in name else {}
        files.write_json(self.folder / "config.json", {"num_experts": 8, **talker})
        files.write_file(self.folder, numbered(name, 0, 1))
        self.assert_experts(2, name=name)

    @parameterized.parameters("transformer", "snapshots/0123abc")
    def test_model_in_a_subfolder(self, below):
        (self.folder / below).mkdir(parents=True)
        files.write_file(self.folder / below, numbered(EXPERTS, 0, 1))
        with self.assertRaisesRegex(FileNotFoundError, f"{below} has: pass that folder"):
            pg.load_weight(self.folder, EXPERTS)
        weight_map = dict.fromkeys(numbered(EXPERTS, 0, 1), f"{below}/model.safetensors")
        files.write_json(self.folder / "model.safetensors.index.json", {"weight_map": weight_map})
        self.assert_experts(2)


class LostScalesTest(files.FolderTestCase):
    @parameterized.parameters(
        ("a.weight", "a.qscale_weight"), ("a.weight", "a.scaling_factor"), ("a", "a_dequant_scale")
    )
    def test_unknown_name(self, name, scales):
        with self.assertRaisesRegex(ValueError, f"seems to have the scales .'{scales}'"):
            pg.load_weight(files.write_file(self.folder, {name: FLOAT8, scales: ONE}), name)

    @parameterized.parameters(
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}),
        ("config.json", {"llm_config": {"quantization_config": {"quant_method": "fp8"}}}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    )
    def test_declared_quantization(self, file, config):
        files.write_file(self.folder, {"a.weight": FLOAT8, "a.sf": ONE, "b": FLOAT8, "c.weight_scale": FLOAT8})
        files.write_json(self.folder / file, config)
        for name, others in (("a.weight", "'a.sf'"), ("b", "")):
            with self.assertRaisesRegex(ValueError, rf"{file} declares a quantization.*are \[{others}\]"):
                pg.load_weight(self.folder, name)
        np.testing.assert_array_equal(pg.load_weight(self.folder, "c.weight_scale"), FLOAT8)

    def test_in_another_shard(self):
        files.write_shards(self.folder, {"a.weight": FLOAT8, "a.weight_scale_inv": ONE}).unlink()
        with self.assertRaisesRegex(ValueError, "one shard of several.*no scales were found"):
            pg.load_weight(self.folder / "model-00001-of-00002.safetensors", "a.weight")
        (self.folder / "model-00002-of-00002.safetensors").unlink()
        with self.assertRaisesRegex(FileNotFoundError, "00002-of-00002.safetensors is missing.*no scales were found"):
            pg.load_weight(self.folder, "a.weight")

    def test_left_out_of_the_index(self):
        files.write_file(self.folder, {"a.weight": FLOAT8, "a.weight_scale_inv": ONE})
        files.write_json(
            self.folder / "model.safetensors.index.json", {"weight_map": {"a.weight": "model.safetensors"}}
        )
        with self.assertRaisesRegex(ValueError, "a.weight_scale_inv"):
            pg.load_weight(self.folder, "a.weight")

    def test_scales_of_activations_and_of_neighbours_are_not_its_own(self):
        others = dict.fromkeys(
            ["a.input_scale", "a.k_scale", "a.qscale_act", "a.bias", "a_2.weight_scale", "ab_scale"], ONE
        )
        loaded = pg.load_weight(files.write_file(self.folder, {"a.weight": FLOAT8, **others}), "a.weight")
        np.testing.assert_array_equal(loaded, FLOAT8, strict=True)


class ComfyUITest(files.FolderTestCase):
    @parameterized.parameters("header", "tensor", "tensor in another shard")
    def test_nvfp4_is_refused_and_plain_weights_load(self, mark):
        tensors = files.module(self.rng, "modelopt", "m", (128, 64))[0] | {"norm.weight": ONE}
        marker = {"m.comfy_quant": np.frombuffer(b'{"format": "nvfp4"}', np.uint8)}
        metadata = {"_quantization_metadata": '{"layers": {"m": {"format": "nvfp4"}}}'} if mark == "header" else None
        files.write_file(self.folder, tensors | marker if mark == "tensor" else tensors, metadata=metadata)
        if mark == "tensor in another shard":
            files.write_file(self.folder, marker, "other.safetensors")
        for name in ("m", "m.weight"):
            with self.assertRaisesRegex(ValueError, "model.safetensors .* is ComfyUI's 'nvfp4'"):
                pg.load_weight(self.folder, name)
        self.assertEqual(pg.load_weight(self.folder, "norm"), 1)


class StaleIndexTest(files.FolderTestCase):
    def setUp(self):
        super().setUp()
        self.index = files.write_shards(self.folder, {"a": ONE}, 1)
        self.shard = self.folder / "model-00001-of-00001.safetensors"
        self.single = files.write_file(self.folder, {"a": 2 * ONE})

    def assert_reads(self, value, stale):
        with self.assertWarnsRegex(UserWarning, f"{stale.name} looks stale"):
            self.assertEqual(pg.load_weight(self.folder, "a"), value)

    def test_the_newer_save_is_read_with_a_warning(self):
        os.utime(self.shard, (2000, 2000))
        self.assert_reads(2, stale=self.index)
        os.utime(self.single, (1000, 1000))
        self.assert_reads(1, stale=self.single)
        self.shard.unlink()
        self.assert_reads(2, stale=self.index)

    def test_file_of_other_tensors_is_no_rival(self):
        files.write_file(self.folder, {"b": ONE})
        with warnings.catch_warnings(action="error"):
            self.assertEqual(pg.load_weight(self.folder, "a"), 1)
