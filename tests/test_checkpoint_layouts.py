"""Every layout gives the numbers that its writer meant, whole or in parts."""

import tracemalloc

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests import checkpoint_files as files
from tests import checkpoint_layouts as layouts
from tests.checkpoint_layouts import LAYOUTS

FP8 = "float8_e4m3fn"


class EveryLayoutTest(files.FolderTestCase):
    @parameterized.parameters(*LAYOUTS)
    def test_with_and_without_its_config(self, name):
        layout = LAYOUTS[name]
        weight = self.write(name, (3, 200, 512) if layout.fused else (200, 512))
        for _ in range(1 if layout.needs_config else 2):
            loaded = pg.load_weight(self.folder, "m")
            self.assertEqual(loaded.format, layout.format)
            self.assertEqual(loaded.zeros is not None, layout.kind.endswith("+zeros"))
            self.assert_holds(loaded, weight)
            (self.folder / "config.json").unlink(missing_ok=True)

    @parameterized.parameters(*LAYOUTS)
    def test_stacked_joined_and_split(self, name):
        """Each module has scales of its own, and parts of 20 rows cut blocks and words."""
        layout = LAYOUTS[name]
        tensors, weights = files.gated_experts(self.rng, name, 2, (2, 40, 512) if layout.fused else (40, 512))
        files.write_shards(self.folder, tensors)
        files.write_config(self.folder, layout.config)
        parts = pg.load_weight(self.folder, ["e.{}.gate", "e.{}.up"], experts=[1, 0], split=4)
        for part, expected in zip(parts, np.split(weights[::-1], 4, -2), strict=True):
            self.assertEqual(part.format, layout.format.replace("128x128", "1x128"))
            self.assert_holds(part, expected)

    @parameterized.parameters(*(name for name, layout in LAYOUTS.items() if layout.fused), "w4a16-asymmetric")
    def test_experts_of_a_fused_tensor(self, name):
        weight = self.write(name, (4, 256, 256))
        halves = pg.load_weight(self.folder, "m", experts=[3, 0, 3], split=2)
        for half, expected in zip(halves, np.split(weight[[3, 0, 3]], 2, -2), strict=True):
            self.assertEqual(half.format, LAYOUTS[name].format)
            self.assert_holds(half, expected)

    @parameterized.parameters("awq", "gptq-symmetric", "w8a16", "modelopt-llama4", "modelopt-llama4-fp8")
    def test_relaying_takes_little_memory_beside_the_result(self, name):
        weight = self.write(name, (2, 520, 1024) if LAYOUTS[name].fused else (1032, 2048))
        pg.load_weight(self.folder, "m")
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        loaded = pg.load_weight(self.folder, "m")
        peak = tracemalloc.get_traced_memory()[1]
        self.assertBetween(peak / sum(leaf.nbytes for leaf in jax.tree.leaves(loaded)), 0.8, 1.6)
        self.assert_holds(loaded, weight)


class OddShapesTest(files.FolderTestCase):
    @parameterized.parameters(
        ("awq-256", (8, 192), "int4_1x64"),
        ("gptq", (12, 288), "int4_1x32"),
        ("gptq", (8, 128), "int4_1x128"),
        ("gptq", (8, 72), "int4_1xK"),
        ("w4a16-asymmetric", (5, 128), "int4_1x64"),
        ("w4a16-channel", (3, 50), "int4_1xK"),
        ("compressed-block", (130, 130), "fp8_128x128"),
    )
    def test_partial_groups_and_padded_words(self, name, shape, format):
        weight = self.write(name, shape)
        loaded = pg.load_weight(self.folder, "m")
        self.assertEqual(loaded.format, format)
        self.assert_holds(loaded, weight)

    def test_the_size_of_a_group_is_not_guessed(self):
        """Two groups in 192 could be of 96 or of 128, but four in 384 are of 96."""
        for k in (384, 192):
            weight, numbers = layouts.random_weight(self.rng, "int4+zeros", (1, 96), (8, k))
            files.write_file(self.folder, files.prefixed("m", layouts.awq(weight)))
            if k == 384:
                self.assert_holds(pg.load_weight(self.folder, "m"), numbers)
        with self.assertRaisesRegex(ValueError, "expected scales"):
            pg.load_weight(self.folder, "m")
        files.write_config(self.folder, layouts.awq_config(96))
        self.assert_holds(pg.load_weight(self.folder, "m"), numbers)

    @parameterized.parameters("float64", "bfloat16", "float8_e5m2")
    def test_one_scale_of_any_float_type_for_all_experts(self, dtype):
        values = self.rng.normal(size=(2, 3, 5)).astype(FP8)
        files.write_file(self.folder, {"m": values, "m_weight_scale": np.array(0.75, dtype)})
        self.assert_holds(pg.load_weight(self.folder, "m"), 0.75 * files.numbers(values).mT)

    @parameterized.parameters(("kimi", "awq"), ("compressed-tensor", "modelopt-channel"))
    def test_joins_different_layouts_of_one_format(self, *names):
        k = 128 if "awq" in names else 7
        first = LAYOUTS[names[0]]._replace(block=(1, 64)) if "awq" in names else LAYOUTS[names[0]]
        second = LAYOUTS[names[1]]._replace(block=(1, 64)) if "awq" in names else LAYOUTS[names[1]]
        (a, ours), (b, theirs) = (files.module(self.rng, *each, (8, k)) for each in ((first, "a"), (second, "b")))
        self.assert_holds(pg.load_weight(files.write_file(self.folder, a | b), ["a", "b"]), np.vstack([ours, theirs]))


class ConfigsTest(files.FolderTestCase):
    def test_groups_by_name_by_class_and_ignored(self):
        """Without `weight_shape`, only the config tells 4 bits from 8."""
        names = {"l.experts.0.up": "w4a16-channel", "l.attention": "w8a16", "l.mtp": "compressed-block"}
        modules = {prefix: files.module(self.rng, name, prefix, (8, 256)) for prefix, name in names.items()}
        tensors = {name: t for each, _ in modules.values() for name, t in each.items() if "shape" not in name}
        groups = {
            "experts": layouts.group([r"re:.*\.experts\."], num_bits=4, strategy="channel"),
            "others": layouts.group(num_bits=8, type="int", group_size=128),
        }
        config = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["re:.*mtp"]}
        files.write_file(self.folder, tensors)
        files.write_json(self.folder / "config.json", {"text_config": {"quantization_config": config}})
        for prefix, (_, weight) in modules.items():
            self.assert_holds(pg.load_weight(self.folder, prefix), weight)

    @parameterized.parameters(
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": True, "static_groups": True}),
        ("gptq-v2", "quantize_config.json", {"bits": 4, "format": "gptq_v2"}),
        ("gptq", "quantize_config.json", {"bits": 8, "dynamic": {"-:x": {}, "+:m$": {"bits": 4}, "m": {"bits": 2}}}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    )
    def test_settings_in_a_file_of_their_own(self, name, file, settings):
        weight = self.write(name, (8, 256))
        files.write_json(self.folder / "config.json", {"model_type": "llama"})
        files.write_json(self.folder / file, settings)
        self.assert_holds(pg.load_weight(self.folder, "m"), weight)

    @parameterized.parameters("modelopt", "deepseek", "gpt-oss")
    def test_module_that_the_groups_do_not_describe(self, name):
        weight = self.write(name, (8, 256))
        files.write_config(self.folder, layouts.int_config(4, 32))
        self.assert_holds(pg.load_weight(self.folder, "m"), weight)

    @parameterized.parameters("kimi", "awq")
    def test_the_name_that_the_plain_weight_had(self, name):
        weight = self.write(name, (8, 256))
        self.assert_holds(pg.load_weight(self.folder, "m.weight"), weight)

    def test_scale_that_is_a_norms_weight(self):
        tensors = {"norm.scale": np.float32([1, 2]), "p.weight": np.float32([[3, 4]]), "p.scale": np.float32([5, 6])}
        files.write_file(self.folder, tensors)
        files.write_config(self.folder, layouts.fp8_config(128, 128))
        for name, stored in (("norm", "norm.scale"), ("norm.scale",) * 2, ("p", "p.weight"), ("p.scale",) * 2):
            np.testing.assert_array_equal(pg.load_weight(self.folder, name), tensors[stored], strict=True)


class FusedExpertsTest(files.FolderTestCase):
    @parameterized.product(transposed=[False, True], told_by=["the other projection", "the config"])
    def test_fp8_lies_either_way(self, transposed, told_by):
        shapes = {"e.gate_up_proj": (2, 256, 384), "e.down_proj": (2, 384, 128)}
        modules = {name: files.module(self.rng, "transformers-fused", name, shape) for name, shape in shapes.items()}
        stored = {name: t.mT if transposed else t for tensors, _ in modules.values() for name, t in tensors.items()}
        if told_by == "the config":
            files.write_json(self.folder / "config.json", {"text_config": {"hidden_size": 384}})
        for name, (own, weight) in modules.items():
            files.write_file(self.folder, {each: stored[each] for each in (own if told_by == "the config" else stored)})
            self.assert_holds(pg.load_weight(self.folder, name), weight)

    @parameterized.parameters(False, True)
    def test_plain_tensors_stay_as_stored_and_split_along_n(self, transposed):
        shapes = {"e.gate_up_proj": (3, 8, 8), "e.down_proj": (3, 4, 8) if transposed else (3, 8, 4)}
        tensors = {name: self.rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
        tensors["e.gate_up_proj_bias"] = self.rng.normal(size=(3, 8)).astype("f4")
        files.write_file(self.folder, tensors)
        for name, axis in (("e.gate_up_proj", -1 if transposed else -2), ("e.gate_up_proj_bias", -1)):
            halves = pg.load_weight(self.folder, name, experts=[2, 1], split=2)
            np.testing.assert_array_equal(halves, np.split(tensors[name][[2, 1]], 2, axis))
            joined = pg.load_weight(self.folder, [name, name], experts=[2, 1])
            np.testing.assert_array_equal(joined, np.concatenate([tensors[name][[2, 1]]] * 2, axis))

    def test_a_square_tensor_alone_lies_as_its_model_has_it(self):
        tensors, weight = files.module(self.rng, "transformers-fused", "e.down_proj", (2, 256, 256))
        files.write_file(self.folder, {name: tensor.mT for name, tensor in tensors.items()})
        files.write_json(self.folder / "config.json", {"model_type": "gpt_oss", "hidden_size": 256})
        self.assert_holds(pg.load_weight(self.folder, "e.down_proj"), weight)

    def test_halves_of_gpt_oss_are_not_gate_and_up(self):
        files.write_file(self.folder, files.module(self.rng, "gpt-oss", "e.gate_up_proj", (2, 4, 32))[0])
        files.write_json(self.folder / "config.json", {"model_type": "gpt_oss"})
        with self.assertWarnsRegex(UserWarning, "interleaves gate and up"):
            pg.load_weight(self.folder, "e.gate_up_proj", split=2)


class RawTest(files.FolderTestCase):
    @parameterized.parameters("i1", "u1", "i2", "u2", "i4", "u4", "bool", "complex64", FP8, "float8_e8m0fnu")
    def test_any_type_whatever_lies_beside_it(self, dtype):
        tensors = {f"e.{e}.weight": self.rng.uniform(0.5, 9, (3, 4)).astype(dtype) for e in range(2)}
        files.write_file(self.folder, tensors | {"e.0.weight.absmax": np.ones(1)})
        (self.folder / "config.json").write_text("{")
        first, second = tensors.values()
        for name, experts, expected in (
            ("e.0.weight", None, first),
            ("e.0.weight", [2, 0], first[[2, 0]]),
            ("e.{}.weight", [1, 0], np.stack([second, first])),
        ):
            loaded = pg.load_weight(self.folder, name, experts=experts, raw=True)
            self.assertEqual((loaded.dtype, loaded.shape), (expected.dtype, expected.shape))
            self.assertEqual(loaded.tobytes(), expected.tobytes())

    def test_the_name_is_exact(self):
        self.write("deepseek", (4, 4))
        with self.assertRaisesRegex(ValueError, "no tensor for 'm'. The nearest names are 'm.weight'"):
            pg.load_weight(self.folder, "m", raw=True)

    def test_wide_integers_never_wrap(self):
        files.write_file(self.folder, {"small": np.array([7, -1]), "large": np.array(2**40)})
        self.assertEqual(pg.load_weight(self.folder, "small", raw=True).tolist(), [7, -1])
        with self.assertRaisesRegex(ValueError, "int32 cannot hold.*enable_x64"):
            pg.load_weight(self.folder, "large", raw=True)
        with jax.enable_x64(True):
            self.assertEqual(pg.load_weight(self.folder, "large", raw=True).item(), 2**40)

    def test_four_bit_floats_come_as_bytes(self):
        tensors, weight = files.module(self.rng, "deepseek-v4-experts", "m", (1, 32))
        file = files.write_file(self.folder, tensors)
        file.write_bytes(file.read_bytes().replace(b'"I8","shape":[1,16]', b'"F4","shape":[1,32]'))
        self.assertIn(b'"F4"', file.read_bytes())
        np.testing.assert_array_equal(pg.load_weight(file, "m.weight", raw=True), tensors["m.weight"].view("u1"))
        self.assert_holds(pg.load_weight(file, "m"), weight)
