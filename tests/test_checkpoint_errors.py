"""Damaged checkpoints and bad arguments raise an error that names the file and the cause."""

import pickle
import zipfile

from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import pallas_gemm as pg
from tests import checkpoint_files as files

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4096\n"


class FilesTest(files.FolderTestCase):
    def setUp(self):
        super().setUp()
        self.tensors, _ = files.gated_experts(self.rng, "deepseek", 3, (4, 8))

    def assert_refused(self, message, error=ValueError, path=None, name="e.{}.up"):
        with self.assertRaisesRegex(error, message):
            pg.load_weight(path or self.folder, name)

    @parameterized.parameters(
        (lambda content: b"", "is truncated"),
        (lambda content: content[:40], "is truncated"),
        (lambda content: content[:-1], "is truncated"),
        (lambda content: LFS_POINTER, "is a Git LFS pointer"),
        (lambda content: pickle.dumps({"weight": [1.0]}), "is a pickled checkpoint"),
        (lambda content: b"GGUF" + bytes(40), "is a GGUF file"),
        (lambda content: b"<html>Not found</html>", "is not a safetensors file"),
    )
    def test_damaged_file(self, damage, cause):
        files.write_shards(self.folder, self.tensors)
        shard = self.folder / "model-00002-of-00002.safetensors"
        shard.write_bytes(damage(shard.read_bytes()))
        for path in (self.folder, shard):
            self.assert_refused(f"{shard.name} {cause}", path=path)

    def test_pickled_checkpoint(self):
        with zipfile.ZipFile(self.folder / "pytorch_model.bin", "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps({}))
        for path in (self.folder, self.folder / "pytorch_model.bin"):
            self.assert_refused("pytorch_model.bin is a pickled checkpoint", path=path)

    def test_nothing_there(self):
        self.assert_refused("has no safetensors file", FileNotFoundError)
        self.assert_refused("path: got .*absent", FileNotFoundError, self.folder / "absent")

    @parameterized.product(has_index=[False, True], broken_link=[False, True])
    def test_missing_shard(self, has_index, broken_link):
        index = files.write_shards(self.folder, self.tensors)
        shard = self.folder / "model-00002-of-00002.safetensors"
        shard.unlink()
        if broken_link:
            shard.symlink_to("absent")
        if not has_index:
            index.unlink()
        self.assert_refused(f"{shard.name} is missing", FileNotFoundError)

    def test_index_that_points_outside_its_folder(self):
        outside = files.write_file(self.folder, self.tensors)
        (model := self.folder / "model").mkdir()
        for shard in (str(outside), "../model.safetensors", "sub/../../model.safetensors", "..\\model.safetensors"):
            files.write_json(model / "model.safetensors.index.json", {"weight_map": dict.fromkeys(self.tensors, shard)})
            self.assert_refused("index.json points outside its folder", path=model)

    @parameterized.parameters(
        (b'{"weight_map": {', "index.json is not valid JSON"),
        (b"[]", "index.json holds a JSON list"),
        (b'{"weight_map": {"a": 1}}', "index.json has no 'weight_map'"),
        (LFS_POINTER, "index.json is a Git LFS pointer"),
        (b'{"weight_map": {"a": "model.bin"}}', "'model.bin', which is a pickled checkpoint"),
        (b'{"weight_map": {"a": "model.safetensors"}}', "model.safetensors has no tensor 'a', though .*index.json"),
    )
    def test_bad_index(self, content, message):
        files.write_file(self.folder, self.tensors)
        (self.folder / "model.safetensors.index.json").write_bytes(content)
        self.assert_refused(message, name="a")

    def test_tensor_in_two_files(self):
        for name in ("a.safetensors", "b.safetensors"):
            files.write_file(self.folder, self.tensors, name)
        self.assert_refused("in both .*a.safetensors and .*b.safetensors")

    @parameterized.parameters(("e.1.upp", "e.1.up.weight"), ("experts.{}.gate", "e.0.gate.weight"))
    def test_missing_tensor_lists_the_nearest_names(self, name, nearest):
        path = files.write_file(self.folder, self.tensors)
        self.assert_refused(f"model.safetensors has no tensor .* nearest names are '{nearest}'", path=path, name=name)

    @parameterized.parameters("e.1.", "e.2.up")
    def test_missing_expert_is_not_left_out(self, absent):
        files.write_file(self.folder, {name: t for name, t in self.tensors.items() if not name.startswith(absent)})
        self.assert_refused(f"has no tensor for '{absent}")


class JoiningTest(files.FolderTestCase):
    @parameterized.parameters(
        (("modelopt", (4, 16)), ("modelopt", (4, 32)), ["0", "1"], "cannot join .*differ only in N"),
        (("modelopt", (4, 32)), ("gpt-oss", (4, 32)), ["0", "1"], "cannot join .*formats or dtypes differ"),
        (("plain", (4, 8)), ("deepseek", (4, 8)), "{}", "cannot stack .*formats or dtypes differ"),
        (("plain", (4, 8)), ("plain", (5, 8)), "{}", "cannot stack .*shapes differ"),
    )
    def test_modules_that_do_not_fit_together(self, first, second, name, message):
        tensors = (
            files.module(self.rng, first[0], "0", first[1])[0] | files.module(self.rng, second[0], "1", second[1])[0]
        )
        with self.assertRaisesRegex(ValueError, message):
            pg.load_weight(files.write_file(self.folder, tensors), name)


class ArgumentsTest(files.FolderTestCase):
    @parameterized.parameters(
        ({"path": 3}, TypeError, "path: got int"),
        ({"name": []}, TypeError, r"name: got \[\]"),
        ({"name": "{}.{}"}, ValueError, "name: got .*expected one {}"),
        ({"name": ["{}.a", "b"]}, ValueError, "name: got .*expected one {}"),
        ({"name": "a", "experts": [0]}, ValueError, "experts: .*has no {}, and 'a.weight' .* no axis of experts"),
        ({"name": "fused", "experts": [0, 2]}, ValueError, "experts: got 2, expected one of the 2 in 'fused.weight'"),
        ({"split": 2.0}, TypeError, "split: got 2.0"),
        ({"split": 0}, ValueError, "split: got 0"),
        ({"name": "fused", "split": 2}, ValueError, "split: got 2, expected a divisor of N"),
        ({"experts": 4}, TypeError, "experts: got 4"),
        ({"experts": [True, False]}, TypeError, "experts: got the mask"),
        ({"experts": []}, ValueError, r"experts: got \[\]"),
        ({"experts": [-1]}, ValueError, r"experts: got \[-1\]"),
        ({"sharding": P("x")}, TypeError, "sharding: got .*jax.set_mesh"),
    )
    def test_rejects(self, changes, error, message):
        shapes = {"a": (4, 4), "fused": (2, 3, 4)}
        files.write_file(self.folder, {f"{name}.weight": self.rng.normal(size=shapes[name]) for name in shapes})
        with self.assertRaisesRegex(error, message):
            pg.load_weight(**{"path": self.folder, "name": "e.{}", **changes})
