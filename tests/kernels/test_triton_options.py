"""The Triton kernel's split of K, its bands, its packed decoding and its block-scaled instructions."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends import triton
from pallas_gemm._backends.triton import compilers
from pallas_gemm._backends.triton.chips import has_scaled_instructions
from pallas_gemm._compat import triton_launcher
from pallas_gemm._core.device import current_device
from pallas_gemm.configs import TritonConfig
from tests import oracle
from tests.contract.test_quantized import BLOCKWISE, QuantizedTest, numbers
from tests.contract.test_triton import Printed
from tests.harness import BF16, F16, F32, ON_GPU, ON_HOPPER
from tests.machine_code.test_triton import grouped, operand
from tests.triton_compiler import HAS_PACKAGE, chosen_for, printed_for

SMALL = functools.partial(TritonConfig, tile_m=16, tile_n=32, tile_k=32)
MX = ("mxfp4", "mxfp8")


@pytest.mark.exhaustive
class SplitTest(QuantizedTest):
    backend = "triton"

    @parameterized.parameters((2, False), (3, True), (4, False), (100, False))
    def test_batch_with_bias_and_gate(self, split_k, swap_operands):
        """K has 9 steps and ends inside the last. Four shares of three steps would leave one empty."""
        x, w, bias = self.random(2, 20, 264), self.random(2, 264, 80), self.random(80)
        config = SMALL(tile_n=64, split_k=split_k, swap_operands=swap_operands)
        result = self.matmul(x, w, bias=bias, epilogue=pg.swiglu(), config=config)
        self.assert_close(result, oracle.swiglu(*np.split(oracle.dense(x, w) + oracle.wide(bias), 2, axis=-1)))

    @parameterized.parameters(BLOCKWISE, ("bfloat16", "nvfp4"), ("fp8_1xK", "int4_1xK+zeros"))
    def test_groups_with_rows_to_fill(self, *kinds):
        x, w = self.operand(kinds[0], 50, 288), self.operand(kinds[1], 3, 40, 288)
        self.check_grouped(x, w, [19, 0, 26], config=SMALL(split_k=2))

    def test_last_wave(self):
        """There are two more tiles than multiprocessors."""
        x, w = self.random(16 * current_device().cores + 20, 72), self.random(72, 24)
        result = self.matmul(x, w, config=SMALL(split_k=3, split_last_wave=True))
        self.assert_close(result, oracle.dense(x, w))

    def test_shares_are_added_in_the_order_of_k(self):
        x, w = np.ones((1, 128), BF16), np.zeros((128, 1), BF16)
        w[::32, 0] = 2**25, 1, -(2**25), 0.5  # Only from the left is the sum 0.5.
        self.assertEqual(self.matmul(x, w, out_dtype=F32, config=SMALL(split_k=4))[0, 0], 0.5)


@pytest.mark.exhaustive
class BandsTest(QuantizedTest):
    """Tiles that are several of Triton's tensors."""

    backend = "triton"
    on_hopper = staticmethod(functools.partial(pg.testing.simulate, "sm_90"))

    def be_on_hopper(self):
        if ON_GPU and not ON_HOPPER:
            self.skipTest("needs a Hopper GPU")
        self.enterContext(contextlib.nullcontext() if ON_GPU else self.on_hopper())

    @parameterized.product(m=[96, 84, 70], gating=["halves", "interleaved"], split_k=[1, 2])
    def test_epilogue_knows_its_place(self, m, gating, split_k):
        """The last tile is whole, ends in its second band, or ends in its first, both down and across."""
        x, w, bias, base = self.random(2, m, 72), self.random(2, 72, 2 * m), self.random(2 * m), self.random(m, m)

        def function(gate, up, base, row, column):
            return gate - 2 * up + base + (row - 2 * column) / 16

        config = SMALL(tile_m=48, tile_n=96, split_k=split_k, swap_operands=m == 84)
        epilogue = pg.Epilogue(function, base, pg.ROW, pg.COLUMN, gated=gating)
        result = self.matmul(x, w, bias=bias, epilogue=epilogue, transpose_out=m == 70, config=config)
        sums = oracle.dense(x, w) + oracle.wide(bias)
        pair = np.split(sums, 2, axis=-1) if gating == "halves" else (sums[..., 0::2], sums[..., 1::2])
        expected = function(*pair, oracle.wide(base), *np.ogrid[:m, :m])
        self.assert_close(result, expected.mT if m == 70 else expected)

    @parameterized.product(kinds=[BLOCKWISE, ("bfloat16", "int4_1x32"), ("bfloat16",) * 2], split_k=[1, 2])
    def test_groups_end_at_every_edge(self, kinds, split_k):
        """A band of 64 columns lies across two blocks of scales."""
        x, w = self.operand(kinds[0], 230, 160), self.operand(kinds[1], 6, 200, 160)
        self.check_grouped(x, w, [32, 33, 0, 48, 49, 1], config=SMALL(tile_m=48, tile_n=80, split_k=split_k))

    def test_planes(self):
        x, w, splits = self.random(70, 3, 40), self.random(2, 40, 130), (37, 90)
        result = self.grouped_matmul(x, w, [50, 15], plane_splits=splits, config=SMALL(tile_m=48, tile_n=48))
        self.assert_close(result, oracle.grouped(x, w, oracle.row_experts(70, 2, sizes=[50, 15]), splits))

    @parameterized.product(kinds=[BLOCKWISE, ("fp8_1xK",) * 2, ("fp8_1x128",) * 2], split_k=[1, 2])
    def test_fp8_bands_take_turns(self, kinds, split_k):
        self.be_on_hopper()
        x, w = self.operand(kinds[0], 280, 608), self.operand(kinds[1], 3, 136, 608)
        self.check_grouped(x, w, [70, 0, 190], config=TritonConfig(tile_k=128, stages=3, split_k=split_k))

    @parameterized.parameters(128, 136)
    def test_gate_and_up_have_their_own_scales(self, width):
        self.be_on_hopper()
        x, w = self.operand(BLOCKWISE[0], 70, 1152), self.operand(BLOCKWISE[1], 2 * width, 1152)
        epilogue = pg.Epilogue(lambda gate, up: gate - up, gated="halves")
        result = self.matmul(x, w, transpose_rhs=True, epilogue=epilogue, config=TritonConfig(tile_k=128, stages=3))
        gate, up = np.split(numbers(x) @ numbers(w).T, 2, axis=1)
        np.testing.assert_allclose(oracle.wide(result), gate - up, rtol=2.0**-7, atol=0.01 * gate.std())

    @parameterized.parameters(
        ("mxfp4", 192), ("nvfp4", 192), *((kind, 8) for kind in ("mxfp4", "nvfp4", "int4_1x32", "int8_1xK"))
    )
    def test_tallest_and_lowest_tiles_of_decoded_weights(self, kind, tile_m):
        self.be_on_hopper()
        x, w = self.operand("bfloat16", 2 * tile_m + 20, 288), self.operand(kind, 3, 136, 288)
        config = TritonConfig(tile_m=tile_m, tile_k=64, stages=3, packed_decode=True, swap_operands=True)
        self.check_grouped(x, w, [tile_m + 3, 0, tile_m - 1], config=config)


@pytest.mark.exhaustive
class PackedTest(QuantizedTest):
    backend = "triton"
    on_nvidia = staticmethod(functools.partial(pg.testing.simulate, "sm_80"))

    @parameterized.product(
        kind=["int4_1x32", "int4_1x128+zeros", "int4_1xK+zeros", "int8_1x128", "int8_1xK"],
        dtype=[BF16, F16],
        scales=[F32, BF16, F16],
    )
    def test_every_weight_is_decoded_exactly(self, kind, dtype, scales):
        """With 16 rows, a scale for 128 terms may wait for the sums. Under one scale, K ends inside a step."""
        w = self.operand(kind, 40, 72 if "1xK" in kind else 128)
        w = dataclasses.replace(w, scales=w.scales.astype(scales))
        self.check_decoded_exactly(w, dtype, SMALL(tile_k=64, packed_decode=True))

    @parameterized.product(kind=["mxfp4", "nvfp4"], shape=[(16, 64, False, 1), (64, 128, True, 2)])
    def test_every_e2m1_weight_is_decoded_exactly(self, kind, shape):
        """Each step has the scales that the step before fetched, also in a share that starts within K."""
        tile_m, tile_k, swap_operands, split_k = shape
        config = TritonConfig(
            tile_m=tile_m, tile_k=tile_k, packed_decode=True, swap_operands=swap_operands, split_k=split_k
        )
        if ON_GPU and current_device().platform != "cuda":
            self.skipTest("needs NVIDIA's instructions")
        with contextlib.nullcontext() if ON_GPU else self.on_nvidia():
            self.check_decoded_exactly(self.operand(kind, 40, 288), BF16, config)

    @parameterized.parameters(False, True)
    def test_both_operands(self, swap_operands):
        x, w = self.operand("int8_1x128", 30, 256), self.operand("int4_1x128+zeros", 2, 40, 256)
        self.check_grouped(x, w, [7, 20], config=SMALL(tile_k=128, packed_decode=True, swap_operands=swap_operands))


@pytest.mark.exhaustive
class BlockScaledTest(QuantizedTest):
    backend = "triton"
    arch = "sm_120"  # There MXFP4 is widened if it meets MXFP8.
    config = SMALL(tile_k=128, block_scaled=True)

    def setUp(self):
        super().setUp()
        if not ON_GPU:
            self.enterContext(pg.testing.simulate(self.arch))
        elif not (HAS_PACKAGE and (has_scaled_instructions(current_device()) or ON_HOPPER)):
            self.skipTest("needs the Triton package, and a GPU that takes `block_scaled`")

    @parameterized.product(x=["bfloat16", *MX], w=MX, swap_operands=[False, True])
    def test_grouped(self, x, w, swap_operands):
        x, w = self.operand(x, 30, 160), self.operand(w, 2, 40, 160)
        config = dataclasses.replace(self.config, swap_operands=swap_operands)
        result = self.grouped_matmul(x, w, [19, 11], transpose_rhs=True, out_dtype=F32, config=config)
        self.assert_close(result, oracle.grouped(numbers(x), numbers(w).mT, oracle.row_experts(30, 2, sizes=[19, 11])))

    @parameterized.parameters(*MX)
    def test_ends_of_e8m0(self, format):
        self.check_ends_of_e8m0(format)

    def test_scales_past_the_end_of_k_are_not_read(self):
        w = self.operand("mxfp4", 40, 96)
        w.scales.view(np.uint8)[1::2] = 0xFF
        self.check_dense(self.operand("mxfp8", 3, 96), w)


class PrintedSplitTest(Printed, SplitTest):
    pass


class PrintedBandsTest(Printed, BandsTest):
    on_hopper = staticmethod(functools.partial(printed_for, "sm_90"))


class PrintedPackedTest(Printed, PackedTest):
    on_nvidia = staticmethod(functools.partial(printed_for, "sm_80"))


class PrintedBlockScaledTest(Printed, BlockScaledTest):
    arch = "sm_120"


class ChoiceTest(parameterized.TestCase):
    def default_and_candidates(self, arch, function, *args):
        with chosen_for(arch, True), mock.patch.object(triton, "default_config", wraps=triton.default_config) as asked:
            [entry] = pg.explain(function, *args)
        return entry.config, triton.candidate_configs(*asked.call_args.args)

    def dense(self, kinds, m, n, k):
        product = functools.partial(pg.matmul, transpose_rhs=True, backend="triton")
        return product, operand(kinds[0], m, k), operand(kinds[1], n, k)

    @parameterized.parameters(
        ("gfx950", ("mxfp8", "mxfp4"), 4096, "block_scaled", True),
        ("gfx1250", ("bfloat16", "mxfp4"), 8, "block_scaled", True),
        ("sm_120", ("mxfp4", "mxfp4"), 4096, "block_scaled", True),
        ("sm_80", ("bfloat16", "int4_1x32"), 512, "packed_decode", True),
        ("sm_90", ("bfloat16", "nvfp4"), 8, "packed_decode", True),
        ("sm_80", ("bfloat16", "mxfp4"), 8, "tile_m", 8),
        ("sm_90", BLOCKWISE, 4096, "warps", 4),
        ("gfx942", ("bfloat16", "bfloat16"), 8, "split_k", 8),
    )
    def test_default(self, arch, kinds, m, field, value):
        default, _ = self.default_and_candidates(arch, *self.dense(kinds, m, 1024, 8192))
        self.assertEqual(getattr(default, field), value)

    def test_the_last_wave_is_full(self):
        """There are 40 by 10 of the widest tiles. The 4 that are left over on 132 multiprocessors get 8 each."""
        default, _ = self.default_and_candidates("sm_90", *self.dense(("bfloat16",) * 2, 5000, 2560, 9728))
        self.assertEqual((default.tile_n, default.split_k, default.split_last_wave), (256, 8, True))

    def test_two_bands_spare_a_wave(self):
        """Tiles of 128 by 256 would be 144, for 132 multiprocessors."""
        default, _ = self.default_and_candidates("sm_90", *self.dense(("bfloat16",) * 2, 1100, 4096, 4096))
        self.assertEqual((default.tile_m, default.tile_n, default.split_k), (288, 128, 1))

    def test_without_the_package_mx_is_decoded(self):
        product = grouped(("mxfp4", "mxfp4"), 64, 256, 256)
        with chosen_for("gfx950"), mock.patch.object(triton_launcher, "why_not_installed", return_value="it is absent"):
            with mock.patch.object(compilers, "has_pallas_lowering", return_value=True):
                [entry] = pg.explain(*product)
            with self.assertRaisesRegex(ValueError, "block_scaled: got True, expected False, because it is absent"):
                pg.explain(*grouped(("mxfp4", "mxfp4"), 64, 256, 256, config=TritonConfig(block_scaled=True)))
        self.assertEqual((entry.backend, entry.config.block_scaled), ("triton", False))

    @parameterized.parameters(
        ("gfx950", "bfloat16", {"tile_n": 112}, "tile_n: got 112, expected one of 16, 32, 48, 64, 80, 96, 128"),
        ("gfx950", "bfloat16", {"tile_m": 8, "swap_operands": True}, "tile_m: got 8, expected one of 16"),
        ("gfx950", "bfloat16", {"split_k": 0}, "split_k: got 0, expected a positive integer"),
        ("gfx950", "bfloat16", {"split_k": 64}, "split_k: got 64, expected less.*1 GiB"),
        ("gfx950", "bfloat16", {"split_last_wave": True}, "split_last_wave: got True.*groups"),
        ("gfx950", "mxfp4", {"packed_decode": True}, "packed_decode: got True.*on NVIDIA e2m1"),
        ("gfx950", "nvfp4", {"block_scaled": True}, "block_scaled: got True.*must be MXFP4 or MXFP8"),
        ("gfx950", "mxfp4", {"block_scaled": True}, "tile_k: got 32, expected at least 128"),
        ("gfx942", "mxfp4", {"block_scaled": True}, "block_scaled: got True.*the device is gfx942"),
    )
    def test_impossible_config(self, arch, kind, fields, message):
        with pg.testing.simulate(arch), self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(*grouped((kind, kind), 4096, 4096, 4096, config=TritonConfig(**fields)))
