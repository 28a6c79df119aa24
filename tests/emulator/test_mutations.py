"""Spoils compiled kernels, one constant or layout at a time. The contract must pass before, and fail after.

The changes are made to the PTX, so they do not depend on how the package is arranged.
"""

import re

import numpy as np
from absl.testing import parameterized

from pallas_gemm.configs import HopperConfig, SkinnyConfig
from tests import oracle
from tests.contract.test_quantized import BLOCKWISE, E4M3, E5M2, QuantizedTest, replaced
from tests.emulator.program import literal
from tests.harness import BF16, F16
from tests.quantized_oracle import bits

BY_MMA, BY_WGMMA = (HopperConfig(tile_m=rows, tile_n=64) for rows in (16, 64))


def text(pattern, replacement):
    return lambda ptx: re.sub(pattern, replacement, ptx)


def constant(mnemonic, old, new):
    """Changes an instruction's last operand, however that is spelled."""
    old, new = (int(np.float32(each).view(np.uint32)) if isinstance(each, float) else each for each in (old, new))

    def change(match):
        if literal(match[2]) % 2**32 != old:
            return match[0]
        return f"{match[1]}0{'f' if match[2][:2] == '0f' else 'x'}{new:08X};"

    return text(rf"(\b{mnemonic}\.[^;]*, )(-?\d\w*);", change)


def swapped(mnemonic, vector, first, second):
    """Swaps two registers in an instruction's `vector`-th list of them."""

    def change(match):
        names = match[2].split(",")
        names[first], names[second] = names[second], names[first]
        return match[1] + ",".join(names)

    return text(rf"(\b{mnemonic}\.[^;{{]*(?:\{{[^;{{]*){{{vector}}}\{{)([^}}]*)", change)


E4M3_AS_E5M2 = text(r"f16x2\.e4m3x2", "f16x2.e5m2x2")
E8M0_SHIFT = constant("shl", 23, 22)
BFLOAT16_SHIFT = constant("shl", 16, 15)


class MutationTest(QuantizedTest):
    is_emulated = True

    def check_mutations(self, check, mutations):
        check()
        ptx = self.gpu.launched[-1].ptx
        for name, mutate in mutations.items():
            with self.subTest(name):
                self.assertTrue(mutate(ptx) != ptx, "the PTX has no such text")
                self.gpu.edit = mutate
                self.assertRaises(AssertionError, check)


class DecoderTest(MutationTest):
    backend = "hopper"

    def check_decoder(self, w, dtype, config, mutations):
        self.check_mutations(lambda: self.check_decoded_exactly(w, dtype, config), mutations)

    def test_e4m3(self):
        mutations = {"encoding": E4M3_AS_E5M2, "rows of the weights": swapped("wgmma", 1, 0, 1)}
        self.check_decoder(self.operand(E4M3, 64, 128), BF16, BY_WGMMA, mutations)

    def test_e5m2(self):
        mutations = {
            "encoding": text(r"f16x2\.e5m2x2", "f16x2.e4m3x2"),
            "order of K in the weights": swapped("mma", 1, 0, 2),
            "order of K in x": swapped("mma", 2, 0, 1),
        }
        self.check_decoder(self.operand(E5M2, 64, 128), F16, BY_MMA, mutations)

    def test_mxfp8(self):
        mutations = {
            "encoding": E4M3_AS_E5M2,
            "e8m0": E8M0_SHIFT,
            "owner of a scale": text(r"(shfl\.sync\.idx\.b32 [^;]*), 1, (\d+)", r"\1, 2, \2"),
        }
        self.check_decoder(self.operand("mxfp8", 64, 128), BF16, BY_WGMMA, mutations)

    def test_mxfp4(self):
        """Half the warps have scales too large for the quicker decoder."""
        w = self.operand("mxfp4", 64, 128)
        bits(w.scales)[:32] += 3
        mutations = {
            "e8m0": E8M0_SHIFT,
            "choice between the copies": text("0x01DC01DC", "0x01D801D8"),
            "mask of the fraction": constant("and", 0x81C081C0, 0x818081C0),
            "factor of the quicker decoder": constant("mul", 2.0**126, 2.0**125),
            "limit of the quicker decoder": constant("setp", 2.0, 8.0),
            "factor of the other decoder": constant("mov", 2.0**126, 2.0**125),
            "pairs of x": constant("prmt", 0x5410, 0x1054),
        }
        self.check_decoder(w, BF16, BY_MMA, mutations)

    def test_nvfp4(self):
        mutations = {
            "e4m3 scales": E4M3_AS_E5M2,
            "table of the positive values": text("0x70605850", "0x70605050"),
            "table of the negative values": text("0x10202830", "0x20202830"),
            "signs": constant("xor", 0x8888, 0x0888),
            "offset": text("0xBF40BF40", "0xBF41BF40"),
            "factor of the sums": constant("mul", 32.0, 16.0),
            "bfloat16 to float16": BFLOAT16_SHIFT,
        }
        self.check_decoder(self.operand("nvfp4", 64, 128), F16, BY_WGMMA, mutations)

    def test_int4(self):
        w = self.operand("int4_1x32+zeros", 64, 128)
        mutations = {
            "nibble mask": text("0x00f0000f", "0x00f00007"),
            "factor of the sums": constant("mul", 2.0**8, 2.0**7),
            "both halves of a zero point": text(r"\b65537\b", "1"),
            "low part of a float16 scale": text(r"mul\.rn\.bf16x2 low, (\S+), \S+;", r"sub.rn.bf16x2 low, \1, \1;"),
        }
        self.check_decoder(replaced(w, scales=w.scales.astype(F16)), BF16, BY_WGMMA, mutations)

    def test_symmetric_int4(self):
        """Half the warps have scales too large for the quicker decoder."""
        w = self.operand("int4_1x64", 64, 128)
        w.scales[:32] *= -128
        mutations = {
            "mask of the high nibble": text("0x00f000f0", "0x00700070"),
            "limit of the quicker decoder": constant("setp", 4.0, 512.0),
        }
        self.check_decoder(replaced(w, scales=w.scales.astype(BF16)), BF16, BY_MMA, mutations)

    def test_int8(self):
        mutations = {"sign": constant("xor", 0x80808080, 0x80808000), "1024": text("0x64646464", "0x60606060")}
        self.check_decoder(self.operand("int8_1x128", 64, 128), F16, BY_MMA, mutations)

    def test_ends_of_e8m0(self):
        self.check_mutations(lambda: self.check_ends_of_e8m0("mxfp8"), {"byte 0": constant("or", 2**22, 2**21)})

    def test_float32_scales(self):
        mutations = {"encoding": E4M3_AS_E5M2, "width": text(r"ld\.global\.([bu])32", r"ld.global.\g<1>16")}
        self.check_decoder(self.operand("fp8_1x128", 64, 128), F16, BY_MMA, mutations)

    def test_bfloat16_scales(self):
        w = self.operand("fp8_128x128", 64, 128)
        self.check_decoder(replaced(w, scales=w.scales.astype(BF16)), BF16, BY_WGMMA, {"shift": BFLOAT16_SHIFT})

    def test_blockwise_with_float16_scales(self):
        x, w = (self.operand(format, 64, 256) for format in BLOCKWISE)
        w = replaced(w, scales=w.scales.astype(F16))
        mutations = {
            "encoding": text(r"\.e4m3\.e4m3", ".e4m3.e5m2"),
            "type of the scales": text(r"cvt\.f32\.f16", "cvt.f32.bf16"),
            "rows of the sums": swapped("wgmma", 0, 0, 2),
        }
        self.check_mutations(lambda: self.check_dense(x, w, config=BY_WGMMA), mutations)


class LayoutTest(MutationTest):
    @parameterized.named_parameters(
        (
            "hopper",
            HopperConfig(tile_m=16, tile_n=64),
            {
                "columns of the sums": swapped("wgmma", 0, 0, 1),
                "transposed weights": text(r"(wgmma\.mma_async[^;]*), 1, 0;", r"\1, 0, 0;"),
                "matrices of a store": swapped("stmatrix", 0, 0, 1),
                "transposed store": text(r"(stmatrix\S*)\.trans", r"\1"),
            },
        ),
        (
            "skinny",
            SkinnyConfig(tile_n=64, tile_k=64),
            {
                "matrices of a load": swapped("ldmatrix", 0, 1, 2),
                "transposed load": text(r"(ldmatrix\S*)\.trans", r"\1"),
                "order of K": swapped("mma", 2, 0, 1),
            },
        ),
    )
    def test_plain(self, config, mutations):
        x, w = self.random(16, 128), self.random(128, 64)
        self.check_mutations(lambda: self.assert_close(self.matmul(x, w, config=config), oracle.dense(x, w)), mutations)
