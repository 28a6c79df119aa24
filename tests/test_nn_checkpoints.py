"""`MoE.from_checkpoint` and `Linear.from_checkpoint`."""

import jax
import numpy as np
from absl.testing import parameterized
from flax import nnx

from pallas_gemm import nn
from tests.checkpoint_files import FolderTestCase, module, write_file, write_json, write_shards
from tests.harness import BF16, F16, F32
from tests.model_folders import EXPERTS, FAMILIES, LAYER, TOP_K, H, Model
from tests.moe_oracle import MoeTestCase, assert_near

X = np.random.default_rng(1).standard_normal((2, 7, H), np.float32)
call = jax.jit(lambda layer, x: layer(x))


class MoETest(FolderTestCase, MoeTestCase):
    def loaded(self, model, **options):
        return nn.MoE.from_checkpoint(model.save(self.folder), LAYER, **options)

    @parameterized.parameters(*FAMILIES)
    def test_family(self, family):
        model = Model(family)
        assert_near(call(self.loaded(model), X), model(X))

    @parameterized.parameters(("gpt_oss", "gpt-oss", "mxfp4"), ("deepseek_v3", "deepseek", "fp8_1x128"))
    def test_quantized_weights_stay_so(self, family, layout, format):
        model = Model(family, layout)
        layer = self.loaded(model)
        self.assertEqual(layer.w_in.get_value().format, format)
        assert_near(call(layer, X), model(X))

    def test_is_the_layer_that_keywords_build(self):
        layer = self.loaded(Model("deepseek_v3"))
        options = {"scoring": "sigmoid", "use_selection_bias": True, "num_groups": 4, "top_groups": 2}
        options |= {"routed_scale": 1.5, "shared_features": 2 * H}
        built = nnx.eval_shape(lambda: nn.MoE(H, H, EXPERTS, TOP_K, **options, rngs=nnx.Rngs(0)))
        self.assertEqual(*(jax.tree.map(np.shape, nnx.state(each)) for each in (layer, built)))
        self.assertCountEqual(nnx.state(layer, nnx.Param), ["router", "shared", "w_in", "w_out"])
        assert_near(call(nnx.merge(nnx.graphdef(built), nnx.state(layer)), X), call(layer, X))

    def test_balance_loss_follows_the_routing(self):
        model, tokens = Model("deepseek_v3"), X.reshape(-1, H)
        counts = np.bincount(np.ravel([model.route(token)[0] for token in tokens]), minlength=EXPERTS)
        probabilities = np.mean([scores / scores.sum() for scores in map(model.scores, tokens)], axis=0)
        loss = jax.jit(nn.MoE.balance_loss)(self.loaded(model), X)
        assert_near(loss, EXPERTS * counts @ probabilities / counts.sum())

    def test_biases_of_experts_that_are_stored_one_by_one(self):
        model, biases = Model("mixtral"), self.rng.normal(size=(EXPERTS, H)).astype(F32)
        model.tensors |= {f"experts.{number}.w3.bias": bias for number, bias in enumerate(biases)}
        layer = self.loaded(model)
        np.testing.assert_array_equal(layer.bias_in[...], np.hstack([0 * biases, biases]))
        self.assertIsNone(layer.bias_out)

    def test_types(self):
        layer = self.loaded(Model("llama4"), dtype=BF16)
        self.assertEqual([each.dtype for each in (layer.w_in, layer.shared.w_out)], [BF16] * 2)
        self.assertEqual((layer.router.kernel.dtype, jax.eval_shape(layer, X).dtype), (F32, BF16))
        layer = self.loaded(Model("deepseek_v3", "deepseek"))
        for dtype in (BF16, F16, F32):
            self.assertEqual(jax.eval_shape(layer, X[0, 0].astype(dtype)).dtype, dtype)

    @parameterized.parameters(
        ({"model_type": "qwen2_moe"}, "has model_type 'qwen2_moe', expected one of 'qwen3_moe'"),
        ({"model_type": None}, "has model_type None"),
        ({"hidden_act": "gelu"}, "has hidden_act 'gelu', expected 'silu' for 'deepseek_v3'"),
        ({"scoring_func": "softmax"}, "has scoring_func 'softmax'"),
        ({"num_experts_per_tok": None}, "has num_experts_per_tok None"),
        ({"num_hidden_layers": 1}, "layer: got 1, which is out of range, expected 0 to 0"),
        ({"n_routed_experts": 16}, "declares 16 experts"),
        ({"n_group": 3}, "num_groups: got 3, expected a divisor"),
    )
    def test_config_is_refused(self, changes, message):
        model = Model("deepseek_v3")
        model.config |= changes
        with self.assertRaisesRegex(ValueError, message):
            self.loaded(model)

    @parameterized.parameters(
        ("down_proj.weight", (H, H), "layer: got 1, which is dense"),
        ("shared_expert.up_proj.weight", (H, H), "shared_expert.up_proj.weight', for which .* no place"),
        ("gate.weight", (EXPERTS + 1, H), r"experts as \(8, 64, 32\).* router of 9 experts"),
        ("gate.bias", (3,), r"gate.bias' of shape \(3,\), expected \(8,\)"),
    )
    def test_tensor_is_refused(self, name, shape, message):
        model = Model("qwen3_moe")
        model.tensors[name] = np.zeros(shape, F32)
        with self.assertRaisesRegex(ValueError, message):
            self.loaded(model)

    def test_arguments_are_refused(self):
        folder = Model("olmoe").save(self.folder)
        with self.assertRaisesRegex(ValueError, "layer: got -1, which is out of range"):
            nn.MoE.from_checkpoint(folder, -1)
        with self.assertRaisesRegex(TypeError, "layer: got 'model.layers.1', expected the number"):
            nn.MoE.from_checkpoint(folder, "model.layers.1")
        with self.assertRaisesRegex(ValueError, "no tensor for 'model.layers.0.mlp'"):
            nn.MoE.from_checkpoint(folder, 0)
        by_width = jax.NamedSharding(jax.make_mesh((1,), ("a",)), jax.P(None, "a"))
        with self.assertRaisesRegex(ValueError, "sharding: .* of the experts' axis alone"):
            nn.MoE.from_checkpoint(folder, 1, sharding=by_width)
        (folder / "config.json").unlink()
        with self.assertRaisesRegex(FileNotFoundError, "config.json is missing"):
            nn.MoE.from_checkpoint(folder, 1)


class LinearTest(FolderTestCase, MoeTestCase):
    @parameterized.parameters(("plain", nnx.Param), ("quark", nn.Quantized))
    def test_joined_modules_with_and_without_a_bias(self, layout, kind):
        (q, q_weight), (k, k_weight) = module(self.rng, layout, "q", (24, H)), module(self.rng, layout, "k", (8, H))
        write_file(self.folder, q | k | {"k.bias": X[0, 0, :8]})
        layer = nn.Linear.from_checkpoint(self.folder, ["q", "k"])
        self.assertIsInstance(layer.kernel, kind)
        assert_near(call(layer, X), np.concatenate([X @ q_weight.T, X @ k_weight.T + X[0, 0, :8]], axis=-1))
        alone = nn.Linear.from_checkpoint(self.folder, "q")
        self.assertEqual((alone.bias, alone.in_features, alone.out_features), (None, H, 24))
        self.assertEqual(jax.eval_shape(alone, X.astype(BF16)).dtype, BF16)

    def test_dtype(self):
        write_file(self.folder, {"m.weight": X[0], "m.bias": X[1, :, 0]})
        layer = nn.Linear.from_checkpoint(self.folder, "m.weight", dtype=BF16)
        self.assertEqual([each.dtype for each in (layer.kernel, layer.bias, jax.eval_shape(layer, X))], [BF16] * 3)

    def test_float8_without_scales(self):
        weight = X[0].astype("float8_e4m3fn")
        write_file(self.folder, {"m.weight": weight})
        assert_near(call(nn.Linear.from_checkpoint(self.folder, "m.weight"), X), X @ np.float32(weight).T)

    def test_gpt2_stores_inputs_first(self):
        weight = np.float32(self.rng.normal(size=(H, H)))
        write_file(self.folder, {"h.0.attn.c_proj.weight": weight, "h.0.attn.c_proj.bias": X[0, 0]})
        write_json(self.folder / "config.json", {"model_type": "gpt2"})
        assert_near(call(nn.Linear.from_checkpoint(self.folder, "h.0.attn.c_proj"), X), X @ weight + X[0, 0])

    def test_errors(self):
        write_shards(self.folder, {"m.weight": X[0], "m.bias": X[1, :, 0], "experts": X}).unlink()
        with self.assertRaisesRegex(ValueError, "name: got 'experts' .* expected the matrix of a linear layer"):
            nn.Linear.from_checkpoint(self.folder, "experts")
        (self.folder / "model-00002-of-00002.safetensors").unlink()
        with self.assertRaisesRegex(FileNotFoundError, "'m' may have a bias that was not found"):
            nn.Linear.from_checkpoint(self.folder, "m")
