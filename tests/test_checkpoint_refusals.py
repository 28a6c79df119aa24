"""A layout that we do not know is never read as another. The error has the file, the tensors and the cause."""

import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests import checkpoint_files as files
from tests import checkpoint_layouts as layouts
from tests.checkpoint_layouts import LAYOUTS, awq_config, compressed_config, fp8_config, gptq_config, int_config

FP8 = "float8_e4m3fn"


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def words(*shape):
    return ones(*shape, dtype="i4")


class RefusalsTest(files.FolderTestCase):
    def assert_refused(self, cause, tensors):
        files.write_file(self.folder, tensors)
        with self.assertRaisesRegex(ValueError, f"model.safetensors stores 'm' as .*: .*{cause}.*raw=True") as caught:
            pg.load_weight(self.folder, "m")
        for name in (name for name in tensors if "input" not in name and "bias" not in name):
            self.assertIn(repr(name), str(caught.exception))

    def tensors(self, name, changes=()):
        tensors, _ = files.module(self.rng, name, "m", (2, 256, 512) if LAYOUTS[name].fused else (256, 512))
        files.write_config(self.folder, LAYOUTS[name].config)
        changed = tensors | {f"m{suffix}": tensor for suffix, tensor in dict(changes).items()}
        return {name: tensor for name, tensor in changed.items() if tensor is not None}

    @parameterized.parameters(
        ({".weight": ones(8, 1, dtype="u1"), ".weight.absmax": ones(1)}, "bitsandbytes"),
        ({".weight": ones(4, 4, dtype="i1"), ".SCB": ones(4)}, "bitsandbytes"),
        ({".weight": ones(4, 128, dtype="u1"), ".weight_scale": ones(8, 1)}, "ModelOpt's INT4"),
        ({".weight": words(128, 1), ".weight_scale": ones(1, 8)}, "Quark's INT4"),
        ({".qweight": words(7, 1), ".qzeros": words(1, 1), ".scales": ones(1, 8)}, "K = 7, which is odd"),
        ({".weight": ones(4, 4, dtype="i1"), ".weight_scale_inv": ones(1, 1)}, "block-wise INT8"),
        ({".weight_packed": words(4, 2), ".scale_packed": ones(4, 1)}, "sparse"),
        ({".weight": ones(4, 4, dtype="i1")}, "expected floating-point numbers"),
        ({".weight": ones(4, 4, dtype=FP8)}, "'m.weight_scale_inv' are missing"),
        ({".weight": ones(4, 4), ".weight_mask": ones(4, 4)}, "unknown"),
        ({".weight": words(4, 4), ".scales": ones(4, 1), ".biases": ones(4, 1)}, "unknown"),
        ({".weight": ones(4, 4, dtype="bfloat16"), ".scale": ones(1, 1)}, "expected dtype F8_E4M3"),
        ({".weight": ones(4, 4), ".weight_scale": ones(4, 1)}, "values that are not quantized"),
        ({".weight": ones(4, dtype=FP8), ".weight_scale": ones()}, "at least 2 axes"),
        ({"": ones(4, 4, dtype=FP8), "_weight_scale": ones()}, "at least 3 axes"),
        ({".weight_packed": words(4, 2), ".weight_scale": ones(4, 1)}, "says how many bits"),
        ({".qweight": words(16, 8), ".qzeros": words(1, 1), ".scales": ones(1, 8)}, "zero points in two ways"),
        ({".qweight": words(8, 64), ".qzeros": words(8, 1), ".scales": ones(8, 8)}, "GPTQ, the values have N = 64"),
        ({"_blocks": ones(2, 4, 6, 8, dtype="u1"), "_scales": ones(2, 4, 3, dtype="u1")}, r"K / 32, 16\]"),
    )
    def test_without_a_config(self, tensors, cause):
        self.assert_refused(cause, files.prefixed("m", tensors))

    @parameterized.parameters(
        ("deepseek", {".weight_scale_inv": ones(256, 1)}, r"expected scales of shape \[2, 4\]"),
        ("deepseek", {".weight_scale_inv": ones(4, 2)}, r"expected scales of shape \[2, 4\]"),
        ("deepseek", {".weight_scale_inv": ones()}, "declares a scale for each 128 x 128 block"),
        ("deepseek", {".weight_scale_inv": words(2, 4)}, "expected dtype F32 or .* for 'm.weight_scale_inv'"),
        ("deepseek", {".weight": ones(256, 512, dtype="float8_e5m2")}, "expected dtype F8_E4M3 for 'm.weight'"),
        ("deepseek-v4-experts", {".scale": ones(256, 8, dtype="u1")}, r"expected scales of shape \[256, 16\]"),
        ("gpt-oss", {"_scales": None}, "missing 'm_scales'"),
        ("modelopt", {".weight_scale_2": None}, "missing 'm.weight_scale_2'"),
        ("modelopt", {".weight_scale_2": ones(2)}, "global scale of one element"),
        ("modelopt", {".weight_scale_2": np.nan * ones(1)}, "finite, positive global scale"),
        ("modelopt", {".weight_scale": ones(256, 1, dtype=FP8)}, r"expected scales of shape \[256, 32\]"),
        ("modelopt", {".weight": ones(256, 12, dtype="u1")}, "K = 24, expected a multiple of 16"),
        ("modelopt", {".pre_quant_scale": ones(512)}, "AWQ"),
        ("modelopt-channel", {".weight_scale": ones(512)}, r"expected scales of shape \[256, 1\]"),
        ("modelopt-channel", {".weight_scale": ones(256, 16)}, "F32 scales needs .* a multiple of 128"),
        ("modelopt-llama4-fp8", {"_weight_scale": ones(2, 512)}, "expected scales"),
        ("modelopt-channel", {".smooth_scale": ones(512)}, "smoothed weights"),
        ("quark", {".input_rotation": ones(32, 32)}, "rotated weights"),
        ("compressed-tensors", {".weight_global_scale": 0 * ones(1)}, "finite, positive global scale"),
        ("compressed-tensors", {".weight_zero_point": ones(256, 32)}, "zero points"),
        ("compressed-mxfp4", {".weight_packed": ones(256, 384, dtype="u1")}, "expected scales"),
        ("kimi", {".weight_packed": words(256, 48)}, "a value has 3 bits"),
        ("kimi", {".weight_shape": np.array([512, 256])}, "stated shape .* is not that of the values"),
        ("kimi", {".weight_g_idx": np.arange(512, dtype="i4") % 16}, "act-order"),
        ("w4a16-asymmetric", {".weight_zero_point": None}, "declares asymmetric weights, but there are no zero"),
        ("w4a16-asymmetric", {".weight_zero_point": words(256, 1)}, r"zero points of shape \[32, 8\]"),
        ("w8a16", {".weight_zero_point": words(64, 4)}, "INT8 with zero points"),
        ("w8a8", {".weight_zero_point": ones(256, 1, dtype="i1")}, "zero points on other values than INT4"),
        ("awq", {".qzeros": words(32, 4)}, r"zero points of shape \[4, 32\]"),
        ("awq", {".scales": ones(8, 256)}, r"expected scales of shape \[4, 256\]"),
        ("awq", {".scales": ones(256, 4)}, r"expected scales of shape \[4, 256\]"),
        ("awq", {".qzeros": None}, "missing 'm.qzeros'"),
        ("gptq", {".scales": ones(4, 128)}, r"expected scales of shape \[4, 256\]"),
        ("gptq", {".g_idx": np.arange(512, dtype="i4")[::-1] // 128}, "g_idx is not k // 128: act-order"),
        ("gptq", {".g_idx": words(4)}, r"g_idx of shape \[512\]"),
    )
    def test_tensors_that_do_not_fit(self, name, changes, cause):
        self.assert_refused(cause, self.tensors(name, changes))

    @parameterized.parameters(
        ("deepseek", fp8_config(120, 128), "declares a scale for each 120 x 128 block"),
        ("deepseek", fp8_config(128, 130), "each 128 x 130 block.* a multiple of 128"),
        ("deepseek", fp8_config(128), "expected two positive integers"),
        ("deepseek", awq_config(128), "quant_method 'awq'"),
        ("deepseek", {"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "scales that divide"),
        ("compressed-channel", compressed_config(strategy="tensor"), "declares a scale for the tensor"),
        ("compressed-channel", int_config(8, None), "declares 8-bit int weights"),
        ("compressed-channel", compressed_config(targets=["re:("], num_bits=8), "no regular expression"),
        ("compressed-mxfp4", {"quant_method": "fp_quant"}, "quant_method 'fp_quant'"),
        ("compressed-tensors", {"transform_config": {"config_groups": {}}}, "rotated weights"),
        ("quark", layouts.QUARK | {"algo_config": [{"name": "rotation"}]}, "rotated weights"),
        ("quark", layouts.QUARK | {"layer_quant_config": {"*": {"weight": {"dtype": "int4"}}}}, "int4 weights"),
        ("kimi", int_config(8, 32), "declares 8-bit int weights"),
        ("kimi", int_config(4, 128), "declares a scale for each 1 x 128 block"),
        ("awq", awq_config(128, version="gemv"), "version 'gemv'"),
        ("awq", awq_config(128, bits=8), "declares 8-bit weights"),
        ("awq", gptq_config(128), "4-bit GPTQ of shape"),
        ("gptq", gptq_config(128, bits=8), "declares 8-bit weights"),
        ("gptq", gptq_config(128, checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        ("gptq", gptq_config(128, checkpoint_format="gptq", format="gptq_v2"), "but .* format 'gptq_v2'"),
        ("gptq", gptq_config(128, rotation="hadamard"), "rotated weights"),
        ("gptq", {"quant_method": "auto-round"}, "quant_method 'auto-round'"),
    )
    def test_config_that_contradicts_the_tensors(self, name, config, cause):
        tensors = self.tensors(name)
        files.write_config(self.folder, config)
        self.assert_refused(cause, tensors)

    def test_two_configs_that_differ(self):
        tensors = self.tensors("gptq-v2")
        files.write_json(self.folder / "quantize_config.json", {"checkpoint_format": "gptq"})
        self.assert_refused("'gptq_v2', but quantize_config.json declares checkpoint_format 'gptq'", tensors)

    def test_parts_of_a_model_in_both_versions_of_gptq(self):
        tensors = self.tensors("gptq-v2")
        parts = {"vision_config": gptq_config(128), "text_config": gptq_config(128, checkpoint_format="gptq_v2")}
        files.write_json(self.folder / "config.json", {key: {"quantization_config": parts[key]} for key in parts})
        self.assert_refused(r"parts of config.json declare checkpoint_format \['gptq', 'gptq_v2'\]", tensors)

    def test_act_order_without_its_index(self):
        tensors = self.tensors("gptq", {".g_idx": None})
        files.write_config(self.folder, gptq_config(128, desc_act=True))
        self.assert_refused("declares act-order", tensors)

    def test_groups_smaller_than_any_formats(self):
        tensors, _ = files.module(self.rng, LAYOUTS["kimi"]._replace(block=(1, 16)), "m", (8, 64))
        self.assert_refused("each 1 x 16 block.* a multiple of 32", tensors)

    def test_symmetric_zero_points_in_the_other_version(self):
        files.write_file(self.folder, self.tensors("gptq-symmetric"))
        files.write_config(self.folder, gptq_config(32, sym=True, checkpoint_format="gptq_v2"))
        with self.assertRaisesRegex(ValueError, "symmetric .*'m.qzeros'.*model.safetensors .* 7, not 8.*raw=True"):
            pg.load_weight(self.folder, "m")

    def test_zero_points_in_an_absent_shard(self):
        tensors, _ = files.module(self.rng, "kimi", "m", (8, 64))
        files.write_file(self.folder, tensors, "model-1-of-2.safetensors")
        with self.assertRaisesRegex(FileNotFoundError, "2-of-2.safetensors is missing.*may have zero points"):
            pg.load_weight(self.folder, "m")
        files.write_config(self.folder, LAYOUTS["kimi"].config)
        self.assertIsNone(pg.load_weight(self.folder, "m").zeros)
