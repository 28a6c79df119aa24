"""How a weight gradient's way is chosen: by rule, by a `GradientConfig`, and by tuning."""

import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core import WeightGradient
from pallas_gemm._core.device import SIMULATED_DEVICES
from pallas_gemm._core.row_splits import RowSplits
from pallas_gemm._dispatch import gradient
from pallas_gemm.cli import _timing
from pallas_gemm.configs import BlackwellConfig, GradientConfig, HopperConfig, SkinnyConfig, XlaConfig
from tests import oracle
from tests.harness import BF16, shaped
from tests.test_cli import run
from tests.test_tuning import CacheTestCase


def described(experts, m, p, q, groups=None, recipe=None):
    types = {"dtype": np.dtype(BF16), "out_dtype": np.dtype(BF16), "precision": None}
    return WeightGradient(m=m, p=p, q=q, experts=experts, groups=groups or experts, recipe=recipe, **types)


def explained(experts=4, m=64, n=16, k=32, **options):
    """The entries of the product, and of its weights' gradient."""

    def total(w, x, sizes):
        return pg.grouped_matmul(x, w, sizes, **options).astype(jnp.float32).sum()

    jax.clear_caches()
    return pg.explain(jax.grad(total), shaped(experts, k, n), shaped(m, k), shaped(experts, dtype=jnp.int32))


class SplitsTest(parameterized.TestCase):
    @parameterized.parameters((5, False), (3, False), (7, False), (12, True))
    def test_every_row_keeps_its_owner_and_none_is_in_a_long_share(self, count, has_ids):
        rng, rows, experts, splits = np.random.default_rng(0), 3584, 5, 7
        cut = jax.jit(lambda groups: RowSplits.of(described(experts, rows, 1, 1, count), groups, splits))
        total = jax.jit(RowSplits.total, static_argnums=2)
        for draw in range(40):
            offsets = np.sort(rng.integers(0, rows + 1, count + 1) ** (1 + draw % 3) // rows ** (draw % 3))
            offsets = (offsets // 896 * 896 if draw % 4 == 0 else offsets).astype(np.int32)
            ids = rng.integers(-1, experts, count, np.int32) if has_ids else None
            active = np.int32(draw % (count + 1)) if count == 7 else None
            result = jax.device_get(cut(pg.Groups(None, offsets, ids, active)))
            owner, groups = oracle.row_experts(rows, experts, offsets=offsets, ids=ids, active=active), result.groups
            part = oracle.row_experts(rows, experts + splits - 1, offsets=groups.offsets, ids=groups.expert_ids)
            self.assertTrue((np.diff(groups.offsets, prepend=0, append=rows) >= 0).all())
            rows_of_parts = np.equal.outer(np.arange(experts + splits - 1), part)[:, None].astype(np.float32)
            np.testing.assert_array_equal(
                total(result, rows_of_parts, np.float32)[:, 0], np.equal.outer(np.arange(experts), owner)
            )
            self.assertLess(rows_of_parts.sum(axis=-1).max(), (owner >= 0).sum() / splits + 128)

    @parameterized.parameters(
        ("sm_100", (8, 32768, 16, 4096), True),
        ("gfx942", (2, 65536, 1024, 1024), True),
        ("sm_90", (8, 32768, 16, 4096), False),
        ("sm_100", (128, 32768, 2048, 1536), False),
        ("sm_100", (8, 512, 16, 4096), False),
    )
    def test_default_splits_only_many_rows_of_few_tiles_and_never_on_hopper(self, arch, sizes, splits):
        _, plan = gradient.choose(described(*sizes), SIMULATED_DEVICES[arch], None, None)
        self.assertEqual(plan.splits > 1, splits)


class ConfigTest(parameterized.TestCase):
    def test_each_field_reaches_its_own_kernel(self):
        kernel, forward = HopperConfig(tile_m=64), XlaConfig(tile_m=8)
        with pg.testing.simulate("sm_90"):
            product, of_w = explained(config=GradientConfig(kernel=kernel, splits=3, forward=forward))
        self.assertEqual((product.config, of_w.config), (forward, GradientConfig(kernel=kernel, splits=3)))
        self.assertEqual((product.backend, of_w.backend), ("xla", "hopper"))

    def test_gradient_of_a_bias_is_not_held_to_the_kernel(self):
        def total(w, bias, x, sizes):
            config = GradientConfig(kernel=HopperConfig(tile_m=64))
            return pg.grouped_matmul(x, w, sizes, bias=bias, config=config, out_dtype=jnp.float32).sum()

        args = shaped(4, 32, 16), shaped(4, 16, dtype=jnp.float32), shaped(64, 32), shaped(4, dtype=jnp.int32)
        with pg.testing.simulate("sm_90"):
            entries = pg.explain(jax.grad(total, (0, 1)), *args)
        self.assertLen([entry for entry in entries if isinstance(entry.config, GradientConfig)], 1)

    def test_splits_and_recipe_under_strict_modes(self):
        def total(w, x, ids):
            groups = pg.Groups.from_sizes([3, 5], ids)
            return pg.grouped_matmul(x, w, groups, recipe="fp8", config=GradientConfig(splits=3)).sum()

        args = shaped(2, 4, 32, 16), shaped(2, 8, 32), shaped(2, 2, dtype=jnp.int32)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64(True):
            self.assertEqual(jax.jit(jax.vmap(jax.grad(total))).lower(*args).out_info.dtype, BF16)

    @parameterized.parameters(("sm_90", "in fp8"), ("sm_100", "in fp8"), ("gfx942", "in fp8, multiplied as float16"))
    def test_recipe_multiplies_in_fp8_where_there_is_a_kernel(self, arch, way):
        with pg.testing.simulate(arch):
            self.assertEndsWith(explained(recipe="fp8")[-1].product, way)

    @parameterized.parameters(
        ("sm_90", HopperConfig(tile_m=80), "tile_m: got 80, expected a multiple of 64"),
        ("sm_90", HopperConfig(split_k=2), "GradientConfig.splits"),
        ("sm_90", HopperConfig(swap=False), "swap: got False"),
        ("sm_90", SkinnyConfig(), "no kernel for the gradient"),
        ("sm_100", BlackwellConfig(tile_m=256), "swap: got True"),
        ("sm_100", BlackwellConfig(tile_m=256, swap=False, cluster_m=2), "cluster_m: got 2"),
        ("sm_100", XlaConfig(tile_m=0), "tile_m: got 0"),
    )
    def test_kernel_that_cannot_work(self, arch, kernel, message):
        with pg.testing.simulate(arch), self.assertRaisesRegex(ValueError, message):
            explained(config=GradientConfig(kernel=kernel, forward=XlaConfig()))

    @parameterized.parameters({"splits": 0}, {"splits": 2.0}, {"kernel": "hopper"}, {"forward": GradientConfig()})
    def test_bad_field(self, **field):
        with self.assertRaisesRegex((TypeError, ValueError), f"{next(iter(field))}: got"):
            GradientConfig(**field)


class TuningTest(CacheTestCase):
    def store(self, *entries, device="cpu cpu cores=1"):
        key = "gradient=True m=64 p=32 q=16 experts=4 groups=4 factors=bfloat16 out=bfloat16"
        self.file.write_text(json.dumps({"version": 1, "devices": {device: {key: list(entries)}}}))

    def test_winner_serves_this_gradient_alone(self):
        def tallest_is_fastest(calls):
            return {config: 1000 / (config.kernel.tile_m if config.kernel else 1) for config in calls}

        with mock.patch.object(_timing, "microseconds", tallest_is_fastest):
            status, table, errors = run("tune", "4,64,16,32", "--gradient", "--layout", "KN", "--candidates", "1")
        self.assertEqual((status, "left out" in errors), (0, False))
        self.assertContainsInOrder(["weight gradient E=4 M=64 P=32 Q=16", "tile_m=1024"], table)
        product, of_w = explained()
        self.assertEqual(of_w.config, GradientConfig(kernel=XlaConfig(tile_m=1024), splits=1))
        self.assertEqual(product.config, XlaConfig(tile_m=16))
        self.assertIsNone(explained(m=65)[-1].config)

    @parameterized.parameters("3,300,16,32", "300,16,32", "9,4,16,32")
    @pytest.mark.exhaustive
    def test_real_timings_in_fp8(self, shape):
        status, _, errors = run("tune", shape, "--gradient", "--recipe", "fp8", "--candidates", "1")
        self.assertEqual((status, "left out" in errors), (0, False))
        self.assertLen(json.loads(self.file.read_text())["devices"]["cpu cpu cores=1"], 2)

    @parameterized.parameters(("sm_90", "hopper", "fp8"), ("sm_100", "blackwell", None), ("gfx942", "triton", "fp8"))
    def test_first_candidates_differ_in_both_tiles_and_splits(self, arch, backend, recipe):
        problem = described(8, 32768, 128, 4096, recipe=recipe)
        first = gradient.candidate_configs(problem, SIMULATED_DEVICES[arch])[backend][:8]
        self.assertLen({config.splits for config in first}, 4)
        self.assertIn(1, [config.splits for config in first])
        self.assertGreater(len({config.kernel for config in first}), 1)

    def test_entry_splits_rows_on_hopper_unless_another_backend_is_named(self):
        self.store({"backend": "hopper", "config": {"tile_m": 64}, "splits": 3}, device=" sm_90 cores=132")
        with pg.testing.simulate("sm_90"):
            self.assertEqual(explained()[-1].config, GradientConfig(kernel=HopperConfig(tile_m=64), splits=3))
            self.assertIsNone(explained(backend="xla")[-1].config)

    @parameterized.parameters(
        ({"backend": "xla", "config": {"tile_m": -1}, "splits": 1}, "tile_m: got -1"),
        ({"backend": "xla", "config": {}, "splits": 0}, "splits: got 0"),
        ({"backend": "hopper", "config": {}, "splits": 1}, "needs an SM90"),
    )
    def test_bad_entry_gives_way_to_the_next(self, entry, message):
        self.store(entry, {"backend": "xla", "config": {"tile_m": 24}, "splits": 2})
        with self.assertWarnsRegex(UserWarning, message):
            self.assertEqual(explained()[-1].config, GradientConfig(kernel=XlaConfig(tile_m=24), splits=2))

    @parameterized.parameters((["--recipe", "fp8"], "needs --gradient"), (["--gradient", "--gated"], "takes no"))
    def test_bad_arguments(self, arguments, message):
        status, _, errors = run("tune", "8,16,32", *arguments)
        self.assertEqual((status, self.file.exists()), (1, False))
        self.assertIn(message, errors)
