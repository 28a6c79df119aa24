"""The routing kernels: compiled for an absent GPU, and run against NumPy on a present one or in the emulator."""

import functools
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._moe import routing
from tests.absent_gpu import CAN_COMPILE, compile_for, compile_for_h100, process_for
from tests.harness import BF16, F32, ON_BLACKWELL, ON_HOPPER, ProductTest, also_emulated, shaped


def routed(tokens, ids, experts):
    routes = routing.route(ids, experts, use_kernel=True)
    return routes, routing.spread(tokens, routes, use_kernel=True)


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class MachineCodeTest(parameterized.TestCase):
    @parameterized.parameters((24, 128), (4096, 16))  # Sizes of their own, since a cached kernel has no report.
    def test_two_clean_kernels(self, tokens, experts):
        args = shaped(tokens, 2048), shaped(tokens, 8, dtype=jnp.int32)
        compiled = compile_for_h100(functools.partial(routed, experts=experts), *args)
        self.assertEqual(compiled.launches, ["custom-call"] * 2)
        self.assertEqual(compiled.spilled_bytes, 0)
        self.assertNotRegex(compiled.sass, r"\b(ATOM|RED\.)")

    def test_sm_120(self):
        args = functools.partial(routed, experts=128), shaped(24, 2048), shaped(24, 8, dtype=jnp.int32)
        compiled = process_for(120).submit(compile_for, 120, *args).result()
        self.assertEqual(compiled.ptx.count(".target sm_120a"), 2)
        self.assertEqual((compiled.launches, compiled.spilled_bytes), (["custom-call"] * 2, 0))

    @parameterized.parameters((32, 128), (4096, 128), (40960, 128), (40960, 512))
    @pytest.mark.exhaustive(off_device=True)
    def test_launches_and_memory_of_the_block(self, tokens, experts):
        weights = shaped(experts, 2048, 1536), shaped(experts, 768, 2048)
        choices = shaped(tokens, 8, dtype=jnp.int32), shaped(tokens, 8, dtype=F32)
        compiled = compile_for_h100(pg.moe, shaped(tokens, 2048), *weights, *choices)
        self.assertLessEqual(compiled.temporary_bytes, 1.01 * tokens * 8 * (2048 + 768) * 2)
        if tokens == 32:
            self.assertEqual(compiled.launches, ["custom-call"] * 4 + ["fusion"])


@also_emulated
class ResultTest(ProductTest):
    @parameterized.parameters(
        (1, 1, 1, 8, BF16),
        (33, 3, 5, 40, F32),
        (257, 1, 300, 48, jnp.float8_e4m3fn),
        (19, 2, 4, 32, np.int8),
        (700, 3, 16, 2880, BF16),
        (1100, 8, 3, 8, BF16),
        (9001, 7, 131, 16, np.uint8),
        (16384, 8, 128, 8, BF16),
    )
    def test_is_a_stable_sort(self, count, top_k, experts, width, dtype):
        if not (count < 2000 if self.is_emulated else ON_HOPPER or ON_BLACKWELL):
            self.skipTest("needs a GPU of SM90 or later")
        rng, run = np.random.default_rng(0), jax.jit(functools.partial(routed, experts=experts))
        tokens = rng.integers(0, 16, (count, width)).astype(dtype)
        for choices in (range(-2, experts + 2), [experts - 1], [-(2**31), 2**31 - 1]):
            ids = rng.choice(np.int32(choices), (count, top_k))
            routes, rows = self.by_kernels(2, run, tokens, ids)
            keys = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
            order = np.argsort(keys, kind="stable")[: np.sum(keys < experts)]
            slot_of_row, row_of_slot = np.full((2, ids.size), ids.size)
            slot_of_row[: len(order)], row_of_slot[order] = order, np.arange(len(order))
            np.testing.assert_array_equal(routes.offsets, np.searchsorted(np.sort(keys), np.arange(experts + 1)))
            np.testing.assert_array_equal(routes.slot_of_row, slot_of_row)
            np.testing.assert_array_equal(routes.row_of_slot.ravel(), row_of_slot)
            np.testing.assert_array_equal(rows[: len(order)], tokens[order // top_k])

    @unittest.skipUnless(ON_HOPPER or ON_BLACKWELL, "needs a GPU of SM90 or later")
    def test_run_under_shard_map_and_give_way_under_vmap(self):
        ids = np.random.default_rng(0).integers(-1, 5, (2, 40, 2), np.int32)
        mesh, route = jax.make_mesh((1,), ("a",)), functools.partial(routing.route, experts=4, use_kernel=True)
        with jax.set_mesh(mesh):
            sharded = jax.jit(jax.shard_map(route, out_specs=jax.P("a"))).lower(
                placed := jax.device_put(ids[1], jax.P("a"))
            )
            self.assertIn("@mosaic_gpu", sharded.as_text())
            actual = sharded.compile()(placed)
        for got, wanted in zip(actual, jax.vmap(route)(ids), strict=True):
            np.testing.assert_array_equal(got, wanted[1])
