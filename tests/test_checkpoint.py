"""`load_weight` on sound checkpoints."""

import contextlib
import io
import os
import pathlib
import subprocess
import sys
import unittest
from unittest import mock

import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._checkpoint import load
from tests import checkpoint_files as files
from tests import quantized_oracle as oracle


class LayoutsTest(files.FolderTestCase):
    @parameterized.parameters(
        ("plain", (5, 7)),
        ("plain", (0, 7)),
        ("deepseek", (576, 96)),
        ("deepseek", (448, 300)),
        ("gpt-oss", (3, 6, 2880)),
        ("gpt-oss-original", (3, 6, 96)),
        ("modelopt", (7, 48)),
        ("compressed-tensors", (7, 48)),
    )
    def test_one_module(self, layout, shape):
        tensors, weight = files.module(self.rng, layout, "m.proj", shape)
        neighbours, _ = files.module(self.rng, "modelopt", "m.proj_2", (1, 16))
        loaded = pg.load_weight(files.write_file(self.folder, tensors | neighbours), "m.proj")
        self.assert_holds(loaded, weight)

    @parameterized.parameters("float32", "bfloat16", "float16")
    def test_bytes_stay_as_stored(self, scale_dtype):
        tensors, _ = files.module(self.rng, "deepseek", "m", (130, 130))
        tensors["m.weight_scale_inv"] = tensors["m.weight_scale_inv"].astype(scale_dtype)
        loaded = pg.load_weight(files.write_file(self.folder, tensors), "m")
        np.testing.assert_array_equal(oracle.bits(loaded.values), oracle.bits(tensors["m.weight"]))
        np.testing.assert_array_equal(loaded.scales, tensors["m.weight_scale_inv"], strict=True)

    def test_the_full_name_of_a_quantized_weight_brings_its_scales(self):
        tensors, weight = files.module(self.rng, "deepseek", "m", (4, 8))
        self.assert_holds(pg.load_weight(files.write_file(self.folder, tensors), "m.weight"), weight)

    @parameterized.parameters(
        ("m.bias", (5,), "float32"),
        ("m", (2, 3, 4), "float16"),
        ("m", (), "float32"),
        ("m.weight", (3, 4), "float8_e4m3fn"),
    )
    def test_tensor_by_its_own_name(self, name, shape, dtype):
        tensor = self.rng.normal(size=shape).astype(dtype)
        loaded = pg.load_weight(files.write_file(self.folder, {name: tensor}), name)
        np.testing.assert_array_equal(loaded, tensor, strict=True)

    def test_plain_weight_of_a_model_whose_quantization_is_unsupported(self):
        tensors, weight = files.module(self.rng, "plain", "gate", (4, 8))
        files.write_file(self.folder, tensors | {"gate.e_score_correction_bias": np.ones(4, np.float32)})
        files.write_json(self.folder / "config.json", {"quantization_config": {"quant_method": "gptq"}})
        self.assert_holds(pg.load_weight(self.folder, "gate"), weight)


class StackingTest(files.FolderTestCase):
    @parameterized.parameters("plain", "deepseek", "modelopt")
    def test_experts_in_numeric_order_each_with_its_own_scales(self, layout):
        tensors, weights = files.gated_experts(self.rng, layout, 12, (128, 32))
        files.write_shards(self.folder, tensors, 3)
        self.assert_holds(pg.load_weight(self.folder, ["e.{}.gate", "e.{}.up"]), weights)
        chosen = pg.load_weight(self.folder, "e.{}.up", experts=np.array([10, 2, 2]))
        self.assert_holds(chosen, weights[[10, 2, 2], 128:])
        if layout == "modelopt":
            self.assertEqual(chosen.global_scale.shape, (3, 128, 1))

    @parameterized.parameters(
        ("deepseek", (256, 40), (70, 40)),
        ("deepseek", (200, 40), (70, 40)),
        ("gpt-oss", (2, 3, 64), (2, 5, 64)),
        ("plain", (3,), (4,)),
    )
    def test_joins_unequal_parts(self, layout, *shapes):
        (a, a_weight), (b, b_weight) = (files.module(self.rng, layout, *m) for m in zip("ab", shapes, strict=True))
        loaded = pg.load_weight(files.write_file(self.folder, a | b), ("a", "b"))
        self.assert_holds(loaded, np.concatenate([a_weight, b_weight], max(a_weight.ndim - 2, 0)))


class FoldersTest(files.FolderTestCase):
    def setUp(self):
        super().setUp()
        self.tensors, self.weight = files.module(self.rng, "deepseek", "m", (130, 8))

    def test_cache_snapshot_of_symbolic_links(self):
        blobs, snapshot = self.folder / "blobs", self.folder / "snapshots" / "main"
        blobs.mkdir()
        snapshot.mkdir(parents=True)
        files.write_shards(snapshot, self.tensors)
        config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
        files.write_json(snapshot / "config.json", config)
        for number, file in enumerate(list(snapshot.iterdir())):
            file.rename(blobs / str(number))
            file.symlink_to(f"../../blobs/{number}")
        self.assert_holds(pg.load_weight(snapshot, "m"), self.weight)

    def test_home_spaces_and_brackets(self):
        (self.folder / "my model [v2]").mkdir()
        files.write_file(self.folder / "my model [v2]", self.tensors)
        with mock.patch.dict(os.environ, HOME=str(self.folder)):
            self.assert_holds(pg.load_weight("~/my model [v2]", "m"), self.weight)

    def test_index_with_a_byte_order_mark(self):
        index = files.write_shards(self.folder, self.tensors)
        index.write_text(index.read_text(), encoding="utf-8-sig")
        self.assert_holds(pg.load_weight(self.folder, "m"), self.weight)

    def test_shards_without_an_index_among_other_files(self):
        files.write_shards(self.folder, self.tensors).unlink()
        (self.folder / "._model.safetensors").write_bytes(b"resource fork")
        (self.folder / "training_args.bin").write_bytes(b"\x80\x02")
        self.assert_holds(pg.load_weight(self.folder, "m"), self.weight)

    def test_shards_that_are_not_needed_may_be_absent(self):
        files.write_shards(self.folder, self.tensors | {"other": np.ones(1)}, 3)
        (self.folder / "model-00003-of-00003.safetensors").unlink()
        self.assert_holds(pg.load_weight(self.folder, "m"), self.weight)

    def test_progress_bar_only_on_long_loads(self):
        files.write_file(self.folder, self.tensors)
        for delay, shown in ((600, False), (0, True)):
            with (
                mock.patch.object(load, "_SECONDS_BEFORE_PROGRESS_BAR", delay),
                contextlib.redirect_stderr(io.StringIO()) as stderr,
            ):
                pg.load_weight(self.folder, "m")
            self.assertEqual("%|" in stderr.getvalue(), shown)


@pytest.mark.slow
class OwnProcessTest(files.FolderTestCase):
    def run_check(self, name, devices):
        result = subprocess.run(
            [sys.executable, "-m", "tests.checkpoint_processes", name, self.folder],
            cwd=pathlib.Path(__file__).parents[1],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
            capture_output=True,
            text=True,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def test_sharding(self):
        self.run_check("sharding", devices=4)

    @unittest.skipUnless(sys.platform == "linux", "reads /proc")
    def test_peak_memory_stays_below_twice_the_result(self):
        tensors = {}
        for expert in range(2):
            tensors[f"e.{expert}.weight"] = np.zeros((4096, 8192), "float8_e4m3fn")
            tensors[f"e.{expert}.weight_scale_inv"] = np.ones((32, 64), np.float32)
        files.write_file(self.folder, tensors | {"small": np.ones(4, np.float32)})
        self.assertBetween(float(self.run_check("peak_memory", devices=1)), 0.5, 1.5)
