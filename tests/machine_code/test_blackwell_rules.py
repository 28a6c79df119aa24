"""The compiled Blackwell kernels keep the rules that NVIDIA's driver notes and CUTLASS add to the PTX manual."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.sm100 import backend, heuristics
from pallas_gemm._backends.mosaic.sm100.mainloops import mainloop_for
from pallas_gemm._backends.mosaic.sm100.plan import Plan
from pallas_gemm._core.device import SIMULATED_DEVICES
from pallas_gemm._core.problem import Problem
from pallas_gemm.configs import BlackwellConfig
from tests.contract.test_quantized import QuantizedTest
from tests.emulator.machine import GlobalMemory
from tests.harness import BF16, F32, shaped


def product(x, w, sizes):
    return pg.grouped_matmul(x, w, sizes, backend="blackwell")


def gradient(x, dy, sizes):
    return jax.linear_transpose(lambda w: product(x, w, sizes), shaped(len(sizes), x.shape[1], dy.shape[1]))(dy)


def overlaps(tensor_map):
    axes = sorted(each for each in zip(tensor_map.strides, tensor_map.shape, strict=True) if each[1] > 1)
    return any(stride * size > next_stride for (stride, size), (next_stride, _) in itertools.pairwise(axes))


class TensorMapTest(QuantizedTest):
    backend, is_emulated = "blackwell", True

    def tensor_maps(self, function, *shapes):
        self.by_kernels(1, function, *(self.random(*shape) for shape in shapes), np.int32([3, 0, 9, 8]))
        maps = self.gpu.launched[0].spec.tensor_maps.values()
        self.assertEqual({GlobalMemory.offset(each.base) for each in maps}, {0})  # None starts before its array.
        return maps

    def test_a_small_product_has_only_dense_maps(self):
        maps = self.tensor_maps(product, (24, 64), (4, 64, 256))
        self.assertIn(24 * 256, [math.prod(each.shape) for each in maps])
        self.assertEmpty([*filter(overlaps, maps)])

    def test_a_small_gradient_overlaps_only_arrays_of_128_kb(self):
        maps = [*filter(overlaps, self.tensor_maps(gradient, (40, 64), (40, 128)))]
        self.assertLen(maps, 2)
        for each in maps:  # The view has a first axis for each row of its array, and one more.
            self.assertGreaterEqual((each.shape[0] - 1) * each.strides[0], 128 * 1024)


class PairWidthTest(QuantizedTest):
    """The emulator reads each instruction's width from its descriptor, and refuses one that CUTLASS would."""

    backend, is_emulated = "blackwell", True

    @parameterized.parameters(None, BlackwellConfig(tile_m=48, row_step=16, out_width=16))
    def test_short_groups_of_decoded_weights(self, config):
        self.check_grouped(
            self.operand("bfloat16", 56, 64), self.operand("mxfp4", 3, 264, 64), [41, 3, 12], config=config
        )


def decoded(m, x_dtype, w_dtype):
    types = {"x_dtype": np.dtype(x_dtype), "w_dtype": np.dtype(w_dtype), "out_dtype": np.dtype(F32), "precision": None}
    return Problem(batch=1, m=m, n=4096, k=4096, experts=8, groups=8, transpose_rhs=False, transpose_out=False, **types)


def resolved(problem, config):
    return Plan.of(mainloop_for(problem)(problem, config)).mainloop.config


class RoundingTest(parameterized.TestCase):
    fault = staticmethod(functools.partial(backend.config_fault, device=SIMULATED_DEVICES["sm_100"]))

    def assert_legal(self, config):
        pieces = config.tile_m // (config.mma_n or config.tile_m)
        self.assertEqual((config.tile_m % (32 * pieces), config.row_step % (32 * pieces)), (0, 0), config)

    @parameterized.parameters((BF16, jnp.float8_e4m3fn), (F32, F32))
    def test_every_accepted_config_has_a_legal_one_that_fits(self, *dtypes):
        problem, count = decoded(999, *dtypes), 0
        for tile_m, mma_n, tile_k, stages in itertools.product(
            range(16, 257, 16), (None, 16, 32), (None, 128), (2, 5, 9)
        ):
            row_step = 16 * (tile_m // (mma_n or tile_m) or 1)
            fields = {"tile_m": tile_m, "mma_n": mma_n, "tile_k": tile_k, "stages": stages, "row_step": row_step}
            config = BlackwellConfig(**fields, out_width=16, out_stages=1)
            if self.fault(problem, config) is None:
                legal, count = resolved(problem, config), count + 1
                self.assertIsNone(self.fault(problem, legal))
                self.assert_legal(legal)
                self.assertLessEqual(abs(legal.tile_m - tile_m), 16)
        self.assertGreater(count, 80)

    def test_only_the_widths_change_where_there_is_room(self):
        config = BlackwellConfig(tile_m=48, row_step=16, out_width=16, stages=3)
        legal = resolved(decoded(999, F32, F32), config)
        self.assertEqual(legal, dataclasses.replace(config, tile_m=64, row_step=32))

    @parameterized.parameters(8, 100, 300)
    def test_candidates_need_no_rounding(self, m):
        configs = heuristics.candidate_configs(decoded(m, F32, F32), SIMULATED_DEVICES["sm_100"])
        self.assertNotEmpty(pairs := [config for config in configs if config.pair])
        for config in pairs:
            self.assert_legal(config)
