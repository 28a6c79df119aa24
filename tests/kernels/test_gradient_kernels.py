"""The Mosaic kernels for the weight gradient: every kind of tile, and their machine code."""

import dataclasses
import functools
import re
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core import WeightGradient
from pallas_gemm._core.device import SIMULATED_DEVICES, current_device
from pallas_gemm._core.weight_gradient import Gathered
from pallas_gemm._dispatch.gradient import choose
from pallas_gemm.configs import BlackwellConfig, GradientConfig, HopperConfig
from tests import absent_gpu, oracle
from tests.gradient_oracle import assert_sums, rounded, spread
from tests.harness import BF16, F16, F32, ON_BLACKWELL, ON_GPU, ProductTest, also_emulated, shaped

_EXPERTS, _ROWS = 3, 300
# Expert 1 has no rows. The others' last stages have three slices and one, and expert 2 fills the ring twice over.
_ROUTING = {"offsets": [5, 12, 20, 250, 293, 297], "ids": [0, -1, 2, 0, 2]}
_NEEDS_COMPILER = unittest.skipIf(ON_GPU or not absent_gpu.CAN_COMPILE, "needs the `compile` group, and no GPU")


def described(p, q, dtype=BF16, out_dtype=BF16, experts=_EXPERTS, m=_ROWS, **fields):
    types = {"dtype": np.dtype(dtype), "out_dtype": np.dtype(out_dtype)}
    return WeightGradient(m=m, p=p, q=q, experts=experts, groups=experts, precision=None, **types, **fields)


class TileTest(ProductTest):
    def check(self, problem, kernel, splits=1):
        config = GradientConfig(kernel=kernel, splits=splits)
        _, plan = choose(dataclasses.replace(problem, groups=len(_ROUTING["ids"])), current_device(), None, config)
        owner, groups = oracle.row_experts(_ROWS, _EXPERTS, **_ROUTING), pg.Groups.from_offsets(*_ROUTING.values())
        left, right = (spread(self.rng, _ROWS, width, dtype=problem.dtype) for width in (problem.p, problem.q))
        left[owner < 0] = right[owner < 0] = np.nan
        order = self.rng.permutation(_ROWS).astype(np.int32)
        pairs = zip((left, right), problem.gathers, strict=True)
        factors = (Gathered(each[np.argsort(order)], order) if gathers else each for each, gathers in pairs)
        result = np.asarray(jax.jit(plan.run)(*factors, groups))
        self.assertEqual(result.dtype, problem.out_dtype)
        if problem.recipe:
            self.assertIsNotNone(plan.seen.format)
            left, right = (rounded(each, _ROUTING["offsets"]) for each in (left, right))
        assert_sums(result, left, right, owner, _EXPERTS, tolerance=3e-3 if problem.recipe else 1e-5)


class PatternTest(ProductTest):
    """One kernel meets many routings, some of them bad. Rows of no live group are NaN."""

    def check(self, fields, splits):
        problem = dataclasses.replace(described(24, 72, experts=5, m=520, **fields), groups=9)
        _, plan = choose(problem, current_device(), self.backend, GradientConfig(splits=splits))
        run, rng = jax.jit(plan.run), self.rng
        for draw in range(200 if ON_GPU else 6):
            offsets = np.sort(rng.integers(-20, 560, 10)) + rng.integers(-9, 9, 10) * (draw % 2)
            offsets = offsets // 128 * 128 + rng.integers(0, 2, 10) if draw % 3 == 2 else offsets
            routing = {"offsets": offsets, "ids": rng.integers(-1, 6, 9), "active": 9 - draw % 10 * (draw % 5 == 4)}
            owner, order = oracle.row_experts(520, 5, **routing), rng.permutation(520).astype(np.int32)
            left, right = (spread(rng, 520, width) for width in (24, 72))
            left[owner < 0] = right[owner < 0] = np.nan
            first = Gathered(left[np.argsort(order)], order) if problem.gathers[0] else left
            result = np.asarray(run(first, right, pg.Groups(None, *map(np.int32, routing.values()))))
            if problem.recipe:
                left, right = (rounded(each, np.maximum.accumulate(offsets).clip(0, 520)) for each in (left, right))
            assert_sums(result, left, right, owner, 5, tolerance=3e-3 if problem.recipe else 1e-5)


_PATTERN_CASES = [(fields, splits) for fields in ({"recipe": "fp8"}, {"gathers": (True, False)}) for splits in (1, 4)]


@also_emulated
class HopperPatternTest(PatternTest):
    backend = "hopper"

    @parameterized.parameters(_PATTERN_CASES)
    def test_poisoned(self, fields, splits):
        self.check(fields, splits)


@also_emulated
@unittest.skipIf(ON_GPU and not ON_BLACKWELL, "another GPU adds nothing to a run on the CPU")
class BlackwellPatternTest(PatternTest):
    backend = "blackwell"

    @parameterized.parameters(_PATTERN_CASES)
    def test_poisoned(self, fields, splits):
        self.check(fields, splits)


@also_emulated
class HopperTileTest(TileTest):
    backend = "hopper"

    @parameterized.parameters(
        (BF16, {"tile_m": 192, "tile_n": 128, "pingpong": True, "cluster_m": 1, "cluster_n": 1, "stages": 2}),
        (F32, {"tile_m": 192, "tile_n": 128, "pingpong": True, "cluster_m": 1, "cluster_n": 2, "stages": 3}),
        (BF16, {"tile_m": 128, "tile_n": 256, "pingpong": False, "cluster_m": 2, "cluster_n": 1, "stages": 2}),
        (BF16, {"tile_m": 256, "tile_n": 128, "pingpong": False, "cluster_m": 1, "cluster_n": 2, "stages": 3}),
        (F32, {"tile_m": 64, "tile_n": 64, "pingpong": True, "cluster_m": 1, "cluster_n": 1, "stages": 4}),
    )
    def test_tile(self, out_dtype, config):
        self.check(described(296, 136, BF16, out_dtype), HopperConfig(**config))

    @parameterized.parameters(
        (BF16, {"tile_m": 128, "tile_n": 256, "pingpong": False, "cluster_m": 2, "stages": 2}),
        (F32, {"tile_m": 192, "tile_n": 128, "pingpong": False, "cluster_n": 2}),
        (F32, {"tile_m": 64, "tile_n": 128, "pingpong": True, "stages": 3}),
        (BF16, {"tile_m": 128, "tile_n": 64, "pingpong": True, "stages": 2}),
    )
    def test_fp8_tile(self, out_dtype, config):
        self.check(described(201, 136, BF16, out_dtype, recipe="fp8"), HopperConfig(**config))

    @parameterized.parameters(
        ((True, False), {"tile_m": 192, "tile_n": 128, "cluster_m": 2, "stages": 2}),
        ((False, True), {"tile_m": 128, "tile_n": 128, "pingpong": False, "cluster_n": 2, "stages": 3}),
        ((True, False), {"tile_m": 64, "tile_n": 64, "cluster_n": 2}),
    )
    def test_gathered_tile(self, gathers, config):
        self.check(described(200, 136, gathers=gathers), HopperConfig(**config))

    @parameterized.parameters((None,), ("fp8",))
    def test_split_rows(self, recipe):
        self.check(described(24, 72, recipe=recipe), HopperConfig(tile_m=64, tile_n=64), splits=5)


@also_emulated
@unittest.skipIf(ON_GPU and not ON_BLACKWELL, "another GPU adds nothing to a run on the CPU")
class BlackwellTileTest(TileTest):
    backend = "blackwell"

    @parameterized.parameters(
        (BF16, BF16, {"tile_m": 256, "tile_n": 256, "pair": True, "stages": 2}),
        (F16, F32, {"tile_m": 256, "tile_n": 128, "pair": True}),
        (F16, F16, {"tile_m": 128, "tile_n": 256, "pair": False, "stages": 3}),
        (BF16, F32, {"tile_m": 128, "tile_n": 64, "pair": False}),
        (BF16, F32, {"tile_m": 256, "tile_n": 192, "pair": False, "out_width": 16}),
    )
    def test_tile(self, dtype, out_dtype, config):
        self.check(described(296, 200, dtype, out_dtype), BlackwellConfig(swap=False, **config))

    @parameterized.parameters(
        (BF16, {"tile_m": 256, "tile_n": 256, "pair": True, "stages": 2}),
        (F32, {"tile_m": 128, "tile_n": 96, "pair": False, "cluster_n": 2}),
        (F32, {"tile_m": 256, "tile_n": 128, "pair": False, "out_width": 16}),
    )
    def test_fp8_tile(self, out_dtype, config):
        self.check(described(297, 200, BF16, out_dtype, recipe="fp8"), BlackwellConfig(swap=False, **config))

    @parameterized.parameters((True, False), (False, True))
    def test_gathered_pair(self, *gathers):
        self.check(described(296, 200, gathers=gathers), BlackwellConfig(tile_m=256, swap=False, stages=2))

    @parameterized.parameters((None,), ("fp8",))
    def test_split_rows(self, recipe):
        self.check(described(24, 72, recipe=recipe), BlackwellConfig(tile_n=64, pair=False, swap=False), splits=5)


def _compile(capability, experts, m, k, n, has_ids):
    def gradient(x, dy, sizes, ids):
        groups = pg.Groups.from_sizes(sizes, ids if has_ids else None)
        return jax.linear_transpose(lambda w: pg.grouped_matmul(x, w, groups), shaped(experts, k, n))(dy)

    routing = shaped(experts, dtype=jnp.int32)
    return absent_gpu.compile_for(capability, gradient, shaped(m, k), shaped(m, n), routing, routing)


def _compile_named(capability, problem):
    def gradient(left, right, rows, sizes):
        _, plan = choose(problem, current_device(), "hopper" if capability == 90 else "blackwell", None)
        pairs = zip((left, right), problem.gathers, strict=True)
        return plan.run(*(Gathered(each, rows) if its else each for each, its in pairs), pg.Groups.from_sizes(sizes))

    indices = (shaped(size, dtype=jnp.int32) for size in (problem.m, problem.experts))
    factors = (shaped(problem.m, width) for width in (problem.p, problem.q))
    return absent_gpu.compile_for(capability, gradient, *factors, *indices)


def _in_its_process(function, capability, *args):
    if capability == 90:
        return function(capability, *args)
    return absent_gpu.process_for(capability).submit(function, capability, *args).result()


@_NEEDS_COMPILER
class MachineCodeTest(parameterized.TestCase):
    def check(self, capability, *case):
        compiled = _in_its_process(_compile, capability, *case)
        for instruction in (r"HGMMA.*tnspA\.tnspB" if capability == 90 else "UTCHMMA", "UTMALDG", "UTMASTG"):
            self.assertRegex(compiled.sass, instruction)
        self.assertEqual(compiled.spilled_bytes, 0)
        self.assertNotIn("serialized", compiled.report)
        self.assertEqual(compiled.launches.count("custom-call"), 1)
        self.assertLess(compiled.temporary_bytes, 2**16)  # Neither factor is copied.

    @parameterized.parameters(90, 100)
    def test_many_experts(self, capability):
        self.check(capability, 128, 32768, 2048, 1536, False)

    @parameterized.product(
        capability=[90, 100, 103],
        case=[(8, 65536, 4096, 14336, False), (32, 8192, 16, 4096, True), (32, 8192, 4096, 16, True)],
    )
    @pytest.mark.exhaustive
    def test_other_tiles(self, capability, case):
        self.check(capability, *case)

    @parameterized.product(capability=[90, 100], gathers=[(True, False), (False, True)], m=[32768, 131072])
    @pytest.mark.exhaustive
    def test_gathered_rows(self, capability, gathers, m):
        compiled = _in_its_process(_compile_named, capability, described(2048, 1536, experts=128, m=m, gathers=gathers))
        self.assertRegex(compiled.sass, "LDGSTS")
        self.assertEqual((compiled.spilled_bytes, "serialized" in compiled.report), (0, False))
        self.assertLess(compiled.temporary_bytes, 2**16)

    @parameterized.product(capability=[90, 100], sizes=[(7168, 4096, 32, 65536), (2048, 1536, 128, 32768)])
    @pytest.mark.exhaustive
    def test_fp8(self, capability, sizes):
        p, q, experts, m = sizes
        problem = described(p, q, experts=experts, m=m, recipe="fp8", gathers=(True, False))
        compiled = _in_its_process(_compile_named, capability, problem)
        self.assertRegex(compiled.sass, "QGMMA" if capability == 90 else "UTCQMMA")
        self.assertEqual((compiled.spilled_bytes, "serialized" in compiled.report), (0, False))
        self.assertEqual(compiled.launches.count("custom-call"), 3)
        self.assertLess(compiled.temporary_bytes, 1.1 * (m + 128 * experts) * (p + q))  # Only the FP8 factors.


def _with_gradients(x, w, sizes, dy):
    y, pull_back = jax.vjp(functools.partial(pg.grouped_matmul, groups=sizes), x, w)
    return y, pull_back(dy)


@_NEEDS_COMPILER
class WholeStepTest(parameterized.TestCase):
    operands = shaped(4096, 512), shaped(8, 512, 1024), shaped(8, dtype=jnp.int32), shaped(4096, 1024)

    @parameterized.parameters("Auto", "Explicit")
    @pytest.mark.exhaustive
    def test_compiles_for_four_gpus_with_no_gather(self, kind):
        devices = absent_gpu.devices(90, 4)
        mesh = jax.sharding.Mesh(np.reshape(devices, (2, 2)), ("m", "n"), (jax.sharding.AxisType[kind],) * 2)
        specs = jax.P("m"), jax.P(None, None, "n"), jax.P(), jax.P("m", "n")
        args = (
            each.update(sharding=jax.NamedSharding(mesh, spec)) for each, spec in zip(self.operands, specs, strict=True)
        )
        with jax.default_device(devices[0]):
            hlo = jax.jit(_with_gradients).lower(*args).compile().as_text()
        self.assertEqual(hlo.count('custom_call_target="mosaic_gpu'), 3)
        self.assertLen(re.findall(r" all-reduce(?:-start)?\(", hlo), 2)
        self.assertNotRegex(hlo, "all-gather|all-to-all|collective-permute")

    @pytest.mark.exhaustive
    def test_one_export_has_kernels_for_a_gpu_and_runs_on_a_cpu(self):
        with jax.default_device(absent_gpu.devices(90, 1)[0]):
            exported = jax.export.export(jax.jit(_with_gradients), platforms=["cuda", "cpu"])(*self.operands)
        self.assertEqual(exported.mlir_module().count("@mosaic_gpu"), 3)
        x, w, _, dy = (jnp.ones(each.shape, each.dtype) for each in self.operands)
        y, (_, dw) = exported.call(x, w, np.arange(8, dtype=np.int32), dy)
        np.testing.assert_array_equal(y[27:29, 0], [512, 0])
        np.testing.assert_array_equal(dw[:, 0, 0], np.arange(8))


class DefaultsTest(parameterized.TestCase):
    def test_every_default_fits_its_chip(self):
        rng = np.random.default_rng(0)
        for experts, m, p, q in np.exp2(rng.uniform(0, [9, 20, 14, 14], (200, 4))).astype(int).tolist():
            problem = described(p, q, BF16, (BF16, F32)[m % 2], experts, m, recipe=(None, "fp8")[p % 2])
            for backend, arch in (("hopper", "sm_90"), ("blackwell", "sm_100")):
                _, plan = choose(problem, SIMULATED_DEVICES[arch], backend, None)
                split = plan.seen.split(plan.splits)
                configs = plan.backend.gradient_configs(split, plan.device)
                self.assertNotEmpty(configs)
                for config in configs:
                    self.assertIsNone(plan.backend.gradient_fault(split, config, plan.device), problem)
