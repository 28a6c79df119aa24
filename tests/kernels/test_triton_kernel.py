"""What the contract suite does not reach in the Triton kernel: configs, other chips' types, and its own limits."""

import contextlib
import functools
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.triton import decoders, kernel, memory
from pallas_gemm.configs import TritonConfig
from tests import oracle
from tests.contract.test_quantized import BLOCKWISE, E4M3, E5M2, QuantizedTest, numbers
from tests.harness import BF16, F16, F32, ON_GPU, ProductTest, shaped
from tests.transform_cases import CASES, assert_trees_close, loss
from tests.triton_compiler import chosen_for

CONFIGS = {
    "smallest": TritonConfig(tile_m=16, tile_n=32, tile_k=32, warps=1, stages=1, panel_m=1),
    "tall": TritonConfig(tile_m=256, tile_n=32, tile_k=32, warps=8, stages=3, panel_m=3),
    "swapped": TritonConfig(tile_m=32, tile_n=128, tile_k=64, panel_m=2, swap_operands=True),
    "deep": TritonConfig(tile_m=64, tile_n=64, tile_k=128, warps=16, swap_operands=True),
}


class ConfigTest(QuantizedTest):
    backend = "triton"

    @parameterized.product(
        name=[*CONFIGS], kinds=[("bfloat16",) * 2, BLOCKWISE, ("float16", "nvfp4"), ("fp8_1xK", "int4_1x32+zeros")]
    )
    @pytest.mark.exhaustive
    def test_grouped(self, name, kinds):
        x, w = self.operand(kinds[0], 333, 288), self.operand(kinds[1], 3, 264, 288)
        self.check_grouped(x, w, [201, 3, 126], config=CONFIGS[name])

    @parameterized.parameters(False, True)
    @pytest.mark.exhaustive
    def test_swapped_and_gated(self, transpose_out):
        x, w, bias = self.random(2, 70, 72), self.random(2, 72, 272), self.random(272)
        options = {"epilogue": pg.swiglu("interleaved"), "transpose_out": transpose_out, "config": CONFIGS["swapped"]}
        sums, result = oracle.dense(x, w) + oracle.wide(bias), self.matmul(x, w, bias=bias, **options)
        self.assert_close(result.mT if transpose_out else result, oracle.swiglu(sums[..., ::2], sums[..., 1::2]))

    @parameterized.parameters(
        ({"tile_m": 40}, "tile_m: got 40, expected one of 16, 32"),
        ({"tile_k": 64.0}, "tile_k: got 64.0"),
        ({"warps": 3}, "warps: got 3"),
        ({"stages": 0}, "stages: got 0, expected a positive integer"),
        ({"swap_operands": 1}, "swap_operands: got 1"),
        ({"tile_m": 256, "tile_n": 256, "warps": 2}, "warps: got 2, expected enough"),
        ({"tile_k": 64, "stages": 4}, "stages: got 4, expected less: .* gfx942 has 65536"),
    )
    def test_impossible_config(self, fields, message):
        product = functools.partial(pg.matmul, config=TritonConfig(**fields))
        with pg.testing.simulate("gfx942"), self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(product, shaped(64, 64), shaped(64, 64))


class TypesTest(QuantizedTest):
    backend = "triton"

    @parameterized.product(arch=["gfx942", "gfx950", "sm_80"], kinds=[(E4M3, E4M3), (E5M2, E5M2), ("float16", E4M3)])
    def test_every_float8_code_keeps_its_number(self, arch, kinds):
        """On gfx942 the matrix instruction has another bias, another NaN and no negative zero."""
        x, w = np.eye(1, 32).astype(kinds[0]), np.zeros((256, 32), np.uint8)
        w[:, 0] = np.arange(256)
        w = w.view(kinds[1])
        with contextlib.nullcontext() if ON_GPU else chosen_for(arch, simulated=True):
            result = self.matmul(x, w, transpose_rhs=True, out_dtype=F32)
        np.testing.assert_array_equal(result[0], w[:, 0].astype(F32))

    @parameterized.parameters(np.uint8, np.uint32)
    def test_fnuz_holds_half_of_each_number_beside_any_other(self, unit):
        pairs = np.indices((256, 256), np.uint8).reshape(2, -1).T
        codes = np.tile(pairs, 2)
        halves = np.asarray(decoders.as_fnuz(jnp.asarray(np.ascontiguousarray(codes).view(unit))))
        self.assertEqual(halves.dtype, jnp.float8_e4m3fnuz)
        np.testing.assert_array_equal(2 * halves.astype(F32), codes.view(E4M3).astype(F32))

    @parameterized.parameters(
        (F32, "bfloat16"), (BF16, "float16"), (F32, "mxfp4"), (F32, "fp8_128x128"), (F32, "float32")
    )
    @pytest.mark.exhaustive
    def test_highest_precision_keeps_all_of_float32(self, dtype, kind):
        x, w = self.rng.standard_normal((20, 160)).astype(dtype), self.operand(kind, 72, 160)
        result = self.matmul(x, w, transpose_rhs=True, precision="highest")
        self.assert_close(result, numbers(x) @ numbers(w).T, F32)

    def test_float8_result_overflows_to_nan(self):
        x, w = np.eye(2, 16, dtype=F16), np.zeros((16, 4), F16)
        w[:2] = [[1.3, -448, 500, 0.01], [17, -1000, 464, 0]]
        result = self.matmul(x, w, out_dtype=E4M3)
        np.testing.assert_array_equal(result.astype(F32), w[:2].astype(F32).astype(E4M3).astype(F32))


class ScheduleTest(ProductTest):
    backend = "triton"

    @parameterized.parameters("sizes", "offsets")
    def test_more_groups_than_a_block_reads_at_once(self, form):
        sizes, ids = np.zeros(2100, np.int32), self.rng.integers(-1, 3, 2100)
        sizes[[0, 1021, 1022, 1023, 1024, 1500, 2047, 2099]] = 3, 1, 2, 19, 5, -9, 20, 4
        x, w = self.random(50, 16), self.random(3, 16, 8)

        def product(sizes):
            offsets = jnp.pad(sizes.cumsum(), (1, 0))
            groups = pg.Groups.from_sizes(sizes, ids) if form == "sizes" else pg.Groups.from_offsets(offsets, ids)
            return self.grouped_matmul(x, w, groups)

        self.assert_close(
            jax.jit(product)(sizes), oracle.grouped(x, w, oracle.row_experts(50, 3, sizes=sizes, ids=ids))
        )

    def test_tiles_spread_over_chiplets_cover_the_result(self):
        x, w = self.random(270, 16), self.random(16, 260)
        self.assert_close(self.matmul(x, w, config=TritonConfig(tile_m=16, tile_n=16)), oracle.dense(x, w))

    @parameterized.parameters("shared_weights", "batched_and_transposed", "grouped_operands", "planes")
    @pytest.mark.exhaustive
    def test_gradients_under_vmap(self, name):
        case = CASES[name]
        arrays = jax.tree.map(lambda *each: np.stack(each), case.arrays(0), case.arrays(1))
        with (
            jax.default_matmul_precision("highest"),
            mock.patch.object(pg, "matmul", functools.partial(pg.matmul, backend="triton")),
            mock.patch.object(pg, "grouped_matmul", functools.partial(pg.grouped_matmul, backend="triton")),
        ):
            assert_trees_close(*(jax.jit(jax.vmap(jax.grad(loss(each))))(arrays) for each in (case.ours, case.plain)))


@unittest.skipIf(ON_GPU, "it tests the interpreter")
class AuditTest(ProductTest):
    """The interpreter must notice a broken kernel, or its passing the others would mean little."""

    backend = "triton"

    def assert_noticed(self, message):
        with self.assertRaisesRegex(Exception, message):
            np.asarray(self.matmul(self.random(21, 16), self.random(16, 8), config=self.config))

    def test_missing_mask(self):
        self.config = TritonConfig(tile_m=16, panel_m=11)  # No other test has compiled it.
        with mock.patch.object(kernel._Part, "_rows", property(lambda part: memory.Run(part.tile.row, 16))):
            self.assert_noticed("outside an array")

    def test_two_blocks_with_one_tile(self):
        self.config = TritonConfig(tile_m=16, panel_m=12)
        with mock.patch.object(kernel, "spread_over_chiplets", lambda block, *_: 0 * block):
            self.assert_noticed("race")


@unittest.skipUnless(ON_GPU, "needs a GPU")
class LargeTest(ProductTest):
    backend = "triton"

    @pytest.mark.xdist_group("tens of gigabytes")
    def test_bytes_between_2_and_4_gigabytes(self):
        """There, an offset of 32 bits is negative."""
        x, last = self.random(9, 2048), self.random(2048, 2048, dtype=jnp.dtype(E4M3))
        w = jax.jit(lambda last: jnp.zeros((700, 2048, 2048), last.dtype).at[-1].set(last))(last)
        self.assert_close(self.grouped_matmul(x, w, pg.Groups.from_sizes([9], [699])), oracle.dense(x, last))
