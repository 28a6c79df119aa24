"""Checks of `load_weight` that need a process of their own: `python -m tests.checkpoint_processes NAME FOLDER`."""

import collections
import pathlib
import re
import sys
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_gemm as pg
from pallas_gemm._checkpoint.tensors import Tensor
from tests import checkpoint_files as files
from tests.checkpoint_layouts import LAYOUTS

NAMES = ["e.{}.gate", "e.{}.up"]


def sharding(folder):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    for layout in ("plain", "gpt-oss", "compressed-tensors", "deepseek"):
        tensors, weights = files.gated_experts(np.random.default_rng(0), layout, 2, (256, 256))
        files.write_shards(folder, tensors)
        for spec in (P(), P("a"), P(None, ("a", "b")), P("b", None, "a"), P(None, "a", "b")):
            loaded = pg.load_weight(folder, NAMES, sharding=NamedSharding(mesh, spec))
            np.testing.assert_allclose(files.numbers(loaded), weights, rtol=2.0**-23)
            for leaf in jax.tree.leaves(loaded)[:2]:
                assert leaf.sharding == NamedSharding(mesh, spec), (layout, spec, leaf.sharding)
        if layout != "plain":
            with jax.set_mesh(mesh):
                plain = pg.dequantize(pg.load_weight(folder, NAMES, sharding=spec))
                again = pg.quantize(plain, loaded.format)
            np.testing.assert_allclose(plain, weights, rtol=2.0**-22)
            np.testing.assert_array_equal(
                files.numbers(again), files.numbers(pg.quantize(np.asarray(plain), loaded.format))
            )
    assert loaded.format == "fp8_128x128"
    for spec, message in (
        (P(None, None, ("a", "b")), "sharding: .*boundaries of the 128 x 128 blocks"),
        (P(("a", "b")), r"sharding: .*divides shape \(2, 512, 256\) evenly"),
        (P(None, None, None, "a"), "sharding: .*at most the 3 axes"),
    ):
        with np.testing.assert_raises_regex(ValueError, message):
            pg.load_weight(folder, NAMES, sharding=NamedSharding(mesh, spec))
    halves = pg.load_weight(folder, NAMES, sharding=NamedSharding(mesh, P(None, ("a", "b"))), split=2)
    assert [half.format for half in halves] == ["fp8_1x128"] * 2
    raw = pg.load_weight(folder, "e.{}.up.weight", sharding=NamedSharding(mesh, P("a", "b")), raw=True)
    np.testing.assert_array_equal(raw, np.stack([tensors[f"e.{expert}.up.weight"] for expert in range(2)]))
    _every_layout(folder / "layouts", mesh)


def _every_layout(folder, mesh):
    folder.mkdir()
    for name, layout in LAYOUTS.items():
        leading = (2,) if layout.fused else ()
        tensors, weight = files.module(np.random.default_rng(0), name, "m", (*leading, 48, 512))
        files.write_file(folder, tensors)
        files.write_config(folder, layout.config)
        by_n_and_k = NamedSharding(mesh, P(*[None] * len(leading), "a", "b"))
        # Shards of 12 rows cut the words that run along N.
        halves = pg.load_weight(folder, "m", sharding=by_n_and_k, split=2)
        for half, expected in zip(halves, np.split(weight, 2, -2), strict=True):
            np.testing.assert_allclose(files.numbers(half), expected, rtol=2.0**-23, err_msg=name)
            assert half.values.sharding == by_n_and_k
        by_n = NamedSharding(mesh, P(*[None] * len(leading), "a"))
        each_leaf = pg.load_weight(folder, "m", sharding=pg.QArray(by_n_and_k, by_n, half.format))
        np.testing.assert_allclose(files.numbers(each_leaf), weight, rtol=2.0**-23, err_msg=name)
        values, *sides = (leaf.sharding for leaf in jax.tree.leaves(each_leaf))
        assert (values, set(sides)) == (by_n_and_k, {by_n}), name
        if name in ("awq-channel", "compressed-tensor"):
            np.testing.assert_allclose(pg.dequantize(half), expected, rtol=2.0**-22)
        read = _bytes_read_by_one_of_four(folder, by_n_and_k)
        values = max(tensors, key=lambda name: tensors[name].nbytes)
        assert read[values] == tensors[values].nbytes // 4, (name, read)
        for side in (each for each in read if tensors[each].size >= 48 and "g_idx" not in each):
            assert read[side] <= tensors[side].nbytes // 2, (name, read)


def _bytes_read_by_one_of_four(folder, sharding):
    """Plays a process that has one of the devices."""

    def one_device(self, shape):
        return dict(list(self.devices_indices_map(shape).items())[-1:])

    def no_array(shape, sharding, arrays, dtype):
        return jax.ShapeDtypeStruct(shape, dtype)

    with (
        mock.patch.object(NamedSharding, "addressable_devices_indices_map", one_device),
        mock.patch.object(jax, "make_array_from_single_device_arrays", no_array),
        mock.patch.object(Tensor, "_fill", autospec=True, side_effect=Tensor._fill) as fill,
    ):
        pg.load_weight(folder, "m", sharding=sharding)
    read = collections.Counter()
    for call in fill.call_args_list:
        read[call.args[0].name] += call.args[2].size
    return read


def peak_memory(folder):
    """Prints the growth of peak memory over the size of the result."""

    def memory(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

    pg.load_weight(folder, "small")
    before = memory("VmRSS")
    loaded = jax.block_until_ready(pg.load_weight(folder, "e.{}"))
    print((memory("VmHWM") - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(loaded)))


if __name__ == "__main__":
    {"sharding": sharding, "peak_memory": peak_memory}[sys.argv[1]](pathlib.Path(sys.argv[2]))
