"""The emulator must refuse what it does not know, and notice a kernel that does not wait."""

import numpy as np
from absl.testing import parameterized

from pallas_gemm.configs import HopperConfig, SkinnyConfig
from tests import oracle
from tests.emulator.test_mutations import text
from tests.harness import ProductTest

_HOPPER = HopperConfig(tile_m=16, tile_n=64, stages=2)
_SKINNY = SkinnyConfig(tile_n=64, tile_k=64, stages=2, split_k=2)
_WRONG = "Not equal to tolerance"


class FaultTest(ProductTest):
    is_emulated = True

    def check(self, config):
        x, w = self.random(16, 512), self.random(512, 256)
        self.assert_close(np.asarray(self.matmul(x, w, config=config)), oracle.dense(x, w))

    @parameterized.named_parameters(
        ("unknown_instruction", _HOPPER, r"fence\.proxy\S*;", "brkpt;", "an unknown instruction: brkpt"),
        ("unknown_modifier", _HOPPER, r"cvt\.rn\.bf16x2", "cvt.rn.relu.bf16x2", r"\.relu in cvt"),
        ("unknown_register", _HOPPER, r"%ctaid\.x", "%smid", "the register %smid"),
        ("sums_read_early", _HOPPER, r"(wgmma\.wait_group\S*) 0", r"\1 1", _WRONG),
        ("stage_released_early", _HOPPER, r"(wgmma\.wait_group\S*) 1", r"\1 2", f"{_WRONG}|a deadlock"),
        ("store_never_waited_for", _HOPPER, r"cp\.async\.bulk\.wait_group[^;]*;", "", "exits before its stores"),
        ("store_not_fenced", _HOPPER, r"fence\.proxy\.async[^;]*;", "", _WRONG),
        ("store_sent_early", _HOPPER, r"(fence\.proxy\.async[^;]*;(?s:.*?))bar(?:rier)?\.sync[^;]*;", r"\1", _WRONG),
        ("bytes_never_expected", _HOPPER, r"arrive\.expect_tx(\S* _, \S*), \S*;", r"arrive\1;", "a deadlock"),
        ("copies_not_waited_for", _SKINNY, r"cp\.async\.mbarrier\.arrive\.noinc(\S*)", r"mbarrier.arrive\1 _,", _WRONG),
        ("sums_sent_to_no_block", _SKINNY, r"(mapa\S* \S* \S*) \S*;", r"\1 2;", "no block has this rank"),
    )
    def test_is_noticed(self, config, pattern, replacement, message):
        self.check(config)
        self.gpu.edit = text(pattern, replacement)
        with self.assertRaisesRegex(Exception, message):
            self.check(config)
