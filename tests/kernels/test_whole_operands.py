"""An epilogue's whole `[M, N]` operands, which TMA loads ahead."""

import re

import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import BlackwellConfig, HopperConfig
from tests import oracle
from tests.extended_products import ExtendedTest, needs_blackwell_or_no_gpu, poisoned
from tests.harness import BF16, F16, F32, also_emulated


class WholeOperandsTest(ExtendedTest):
    def assert_loaded_by_tma(self, *operands):
        """Each has a tensor map, as do `x`, `w` and the result."""
        if self.is_emulated:
            kernel = self.gpu.launched[-1]
            loaded = {each.base for each in kernel.spec.tensor_maps.values()}
            self.assertLen(loaded, 3 + len(operands))
            self.assertFalse(re.search(r"ld\.global\.b16", kernel.ptx))

    def check_groups(self, config, gating=None, dtypes=(BF16, F32), n=200):
        x, w = self.random(self.M, 32), self.random(self.EXPERTS, 32, n * (2 if gating else 1))
        first, second = (poisoned(self.random(self.M, n, dtype=dtype), self.OWNER >= 0) for dtype in dtypes)

        def function(*inputs):
            return inputs[0] * inputs[-1] + inputs[-2] - (inputs[1] if gating else 0)

        groups, epilogue = (
            pg.Groups.from_offsets(self.OFFSETS, self.IDS),
            pg.Epilogue(function, first, second, gated=gating),
        )
        actual = np.asarray(self.grouped_matmul(x, w, groups, epilogue=epilogue, config=config))
        sums = self.sums(x, w, transpose_rhs=False)
        parts = (sums[:, 0::2], sums[:, 1::2]) if gating else (sums,)
        self.assert_filled(actual, function(*parts, oracle.wide(first), oracle.wide(second)), BF16)
        self.assert_loaded_by_tma(first, second)

    def check_batch(self, config, transpose_out=False):
        """One operand is shared by the batch, and a row, which TMA does not load, lies between the two."""
        x, w = self.random(2, 72, 32), self.random(2, 32, 136)
        operands = self.random(2, 72, 136), self.random(136, dtype=F32), self.random(72, 136, dtype=F16)

        def function(sums, own, row, shared):
            return sums + own + row * shared

        epilogue = pg.Epilogue(function, *operands)
        actual = np.asarray(self.matmul(x, w, epilogue=epilogue, config=config, transpose_out=transpose_out))
        expected = function(oracle.dense(x, w), *map(oracle.wide, operands))
        self.assert_close(actual.mT if transpose_out else actual, expected, BF16)
        self.assert_loaded_by_tma(*operands[::2])

    def check_planes(self, config, splits):
        x, w, base = self.random(self.M, 3, 16), self.random(self.EXPERTS, 16, 200, dtype=F32), self.random(self.M, 200)
        options = {"plane_splits": splits, "fill": base, "epilogue": pg.Epilogue(lambda a, b: a + b, base)}
        options |= {"config": config, "out_dtype": BF16}
        actual = self.grouped_matmul(x, w, pg.Groups.from_offsets(self.OFFSETS, self.IDS), **options)
        self.assert_close(actual, oracle.grouped(x, w, self.OWNER, splits) + oracle.wide(base))


@also_emulated
class HopperWholeOperandsTest(WholeOperandsTest):
    backend = "hopper"

    @parameterized.named_parameters(
        ("pingpong", HopperConfig(tile_m=80), {}),
        ("shared", HopperConfig(tile_m=48, tile_n=256, pingpong=False, cluster_m=2), {"dtypes": (F16, BF16)}),
        ("interleaved", HopperConfig(tile_m=48), {"gating": "interleaved"}),
    )
    def test_groups(self, config, options):
        self.check_groups(config, **options)

    @parameterized.parameters(False, True)
    def test_batch(self, transpose_out):
        """A tile is no multiple of its `row_step`, so a transposed box of 32 rows would reach into the next."""
        self.check_batch(HopperConfig(tile_m=48, row_step=32), transpose_out)

    @parameterized.parameters(((72, 136),), ((68, 131),))
    def test_planes(self, splits):
        self.check_planes(HopperConfig(tile_m=32), splits)


@also_emulated
@needs_blackwell_or_no_gpu
class BlackwellWholeOperandsTest(WholeOperandsTest):
    backend = "blackwell"

    @parameterized.named_parameters(
        ("pair", BlackwellConfig(tile_m=64), {}),
        ("unswapped", BlackwellConfig(tile_m=256, tile_n=96, swap=False, out_width=16), {"dtypes": (F16, F32)}),
        ("interleaved", BlackwellConfig(tile_m=64, pair=False), {"gating": "interleaved"}),
    )
    def test_groups(self, config, options):
        self.check_groups(config, **options)

    @parameterized.parameters(False, True)
    def test_batch(self, transpose_out):
        self.check_batch(None, transpose_out)

    @parameterized.parameters(((72, 136),), ((68, 131),))
    def test_planes(self, splits):
        self.check_planes(None, splits)
