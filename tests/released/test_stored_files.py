"""What users stored with the released commit opens, whole."""

import dataclasses
import json
import os
import pathlib
import shutil
import tempfile
import warnings
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import absltest
from flax import nnx

from pallas_gemm import _dispatch
from pallas_gemm._api.explain import launches_in
from pallas_gemm._core.device import Device
from pallas_gemm._dispatch import tuning_cache
from tests import released

FOLDER = pathlib.Path(__file__).resolve().parent
DEVICES = {
    "NVIDIA H200 sm_90 cores=132": Device("cuda", "sm_90", 132, name="NVIDIA H200"),
    "NVIDIA B200 sm_100 cores=148": Device("cuda", "sm_100", 148, name="NVIDIA B200"),
    "AMD Instinct MI300X gfx942 cores=304": Device("rocm", "gfx942", 304, name="AMD Instinct MI300X"),
}


class StoredFilesTest(absltest.TestCase):
    def test_orbax(self):
        def empty():
            layers, arrays = released.state()
            return layers, arrays, released.results(layers, arrays)

        layers, arrays, results = nnx.eval_shape(empty)
        graph, state = nnx.split(layers)
        here = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
        target = {"layers": state, "arrays": arrays, "results": results}
        target = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here), target)
        folder = self.enterContext(tempfile.TemporaryDirectory())
        shutil.unpack_archive(FOLDER / "orbax.zip", folder)
        with ocp.StandardCheckpointer() as checkpointer:
            restored = checkpointer.restore(folder, target)
            stored = checkpointer.metadata(folder).item_metadata.tree

        def kinds(tree):
            return sorted((leaf.shape, np.dtype(leaf.dtype).name) for leaf in jax.tree.leaves(tree))

        self.assertEqual(kinds(restored), kinds(stored))
        with jax.default_device("cpu"):
            now = jax.jit(released.results)(nnx.merge(graph, restored["layers"]), restored["arrays"])
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6), now, restored["results"])

    def test_tuning_cache(self):
        self.enterContext(mock.patch.dict(os.environ, PALLAS_GEMM_TUNING_FILE=str(FOLDER / "tuning.json")))
        self.enterContext(warnings.catch_warnings(action="error", category=UserWarning))
        stored = json.loads((FOLDER / "tuning.json").read_text())["devices"]
        problems = [next(launches_in(jax.make_jaxpr(fn)(*args).jaxpr)).problem for fn, *args in released.PRODUCTS]
        self.assertEqual(list(stored), list(DEVICES))
        for key, device in DEVICES.items():
            for problem, entries in zip(problems, stored[key].values(), strict=True):
                for config, entry in zip(tuning_cache.fastest_first(problem, device), entries, strict=True):
                    self.assertEqual(config.backend, entry["backend"])
                    self.assertEqual(dataclasses.asdict(config), dataclasses.asdict(config) | entry["config"])
                    self.assertIsNone(_dispatch.load_backend(config.backend).config_fault(problem, config, device))
