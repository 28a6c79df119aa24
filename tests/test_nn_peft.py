"""`MultiLoRA.from_peft`."""

import jax
import numpy as np
from absl.testing import parameterized

from pallas_gemm import nn
from tests.checkpoint_files import FolderTestCase, write_file
from tests.harness import BF16, F32
from tests.model_folders import H, write_adapter
from tests.moe_oracle import MoeTestCase, assert_near

Q, K, V = NAMES = [f"model.layers.1.self_attn.{each}_proj" for each in "qkv"]
EARLIER_Q, UP = Q.replace("1", "0"), "model.layers.1.mlp.up_proj"
WIDTHS = {Q: 16, K: 8, V: 4, EARLIER_Q: 16, UP: 9}
X = np.random.default_rng(1).standard_normal((6, H), np.float32)


class PeftTest(FolderTestCase, MoeTestCase):
    def setUp(self):
        super().setUp()
        self.weights = {name: np.float32(self.rng.normal(size=(WIDTHS[name], H))) for name in NAMES}
        model = write_file(self.folder, {f"{name}.weight": weight for name, weight in self.weights.items()})
        self.base, self.paths = nn.Linear.from_checkpoint(model, NAMES), []

    def add(self, ranks, widths=WIDTHS, **options):
        self.paths.append(self.folder / f"adapter{len(self.paths)}")
        return write_adapter(self.paths[-1], ranks, widths, **options)

    def loaded(self, names=NAMES, **options):
        return nn.MultiLoRA.from_peft(self.paths, names, **{"base_module": self.base} | options)

    def test_adapters_that_differ_in_every_way(self):
        patterns = {"rank_pattern": {"k_proj": 3, "proj": 1}, "alpha_pattern": {r"^model.*1\.self_attn\.[qk]_proj": 5}}
        products_and_scales = [
            (self.add({Q: 4, V: 4}), {Q: 2, V: 2}),
            (self.add({Q: 9, K: 9, V: 9}, use_rslora=True, lora_alpha=2), dict.fromkeys(NAMES, 2 / 3)),
            (self.add({Q: 2, K: 3, V: 2}, dtype=BF16, **patterns), {Q: 5 / 2, K: 5 / 3, V: 4}),
            (self.add({UP: 4}), {}),
            (self.add({EARLIER_Q: 4}, layers_to_transform=0), {}),
            ({}, {}),
        ]
        expected = [
            np.concatenate([(self.weights[n] + scales.get(n, 0) * products.get(n, 0)) @ row for n in NAMES])
            for row, (products, scales) in zip(X, products_and_scales, strict=True)
        ]
        assert_near(jax.jit(nn.MultiLoRA.__call__)(self.loaded(), X, np.arange(6)), np.stack(expected))

    def test_width_of_a_module_that_no_adapter_has(self):
        self.add({Q: 4, V: 4})
        for base in (self.base, lambda x: self.base(x)):
            self.assertEqual(self.loaded(base_module=base).out_features, (16, 8, 4))
        with self.assertRaisesRegex(ValueError, r"names: got \[.*k_proj'\], which no adapter has.* base_module"):
            self.loaded(base_module=None)

    def test_a_layer_that_no_adapter_has_adds_nothing(self):
        self.add({EARLIER_Q: 4}, layers_to_transform=[0])
        layer = self.loaded(Q, base_module=None)
        self.assertEqual((layer.in_features, layer.out_features), (H, (16,)))
        self.assertFalse(np.asarray(layer.lora_b[...]).any())

    def test_types(self):
        self.add({Q: 4}, dtype=BF16)
        for asked, held in ((None, BF16), (F32, F32)):
            layer = nn.MultiLoRA.from_peft(self.paths[0], Q, dtype=asked)
            result = jax.eval_shape(layer, X.astype(BF16), np.arange(6))
            self.assertEqual([each.dtype for each in (layer.lora_a, layer.lora_b, result)], [held] * 3)

    @parameterized.parameters(
        ({"use_dora": True}, "sets use_dora, and there is no support for DoRA"),
        ({"alora_invocation_tokens": [3]}, "Activated LoRA"),
        ({"lora_bias": True}, "a bias on lora_B"),
        ({"peft_type": "IA3"}, "has peft_type 'IA3', expected 'LORA'"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4', so the adapter belongs to changed base weights"),
        ({"target_parameters": ["q_proj.weight"]}, "through target_parameters"),
        ({"extra": {f"{Q}.lora_magnitude_vector": X[0]}}, "it is DoRA's"),
        ({"extra": {f"{K}.bias": X[0]}}, "it is a trained bias"),
        ({"extra": {f"{K}.weight": X}}, "trained whole, by modules_to_save"),
        ({"extra": {f"{K}.lora_A.weight": X}}, "no tensor for .*k_proj.lora_B.weight"),
        ({"r": 8}, "rank 8, but there are"),
        ({"lora_alpha": None}, "has lora_alpha None"),
        ({"inputs": 48}, "48 inputs for .*q_proj', expected the 32 of base_module.* another base model"),
        ({"widths": {Q: 20}}, "20 outputs for .*q_proj', expected the 16 of base_module.* another base model"),
    )
    def test_refused(self, options, message):
        self.add({Q: 4}, **options)
        with self.assertRaisesRegex(ValueError, message):
            self.loaded()

    @parameterized.parameters(EARLIER_Q, "transformer.h.1.attn.c_attn")
    def test_modules_of_another_base(self, name):
        self.add({Q: 4})
        self.add({name: 4}, {name: 16})
        with self.assertRaisesRegex(ValueError, f"adapter1 has no factors for .*{name}.* another base model"):
            self.loaded()

    def test_adapters_of_two_bases(self):
        self.add({Q: 4}, base_model_name_or_path="org/base")
        self.add({Q: 4}, base_model_name_or_path="org/base-instruct")
        with self.assertWarnsRegex(UserWarning, "'org/base', but .* 'org/base-instruct'") as caught:
            self.loaded()
        self.assertEqual(caught.filename, __file__)
        self.add({Q: 4}, inputs=48)
        with self.assertRaisesRegex(ValueError, "adapter2 has 48 inputs .* the 32 of .*adapter0"):
            self.loaded(Q, base_module=None)

    def test_arguments_are_refused(self):
        with self.assertRaisesRegex(ValueError, "paths: got none"):
            self.loaded()
        with self.assertRaisesRegex(FileNotFoundError, "adapter_config.json is missing"):
            nn.MultiLoRA.from_peft([self.folder], Q)
        self.add({Q: 4})
        with self.assertRaisesRegex(TypeError, "paths: got set, expected .* in the order of their ids"):
            nn.MultiLoRA.from_peft(set(self.paths), Q)
        with self.assertRaisesRegex(ValueError, "which no adapter has in any layer.*q_proj"):
            self.loaded(Q.replace("q_proj", "query"))
