"""The Triton backend without its GPUs: what it is chosen for, and what it compiles to."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm import _dispatch
from pallas_gemm._backends import triton
from pallas_gemm._backends.triton import compilers
from pallas_gemm._backends.triton.plan import Plan
from pallas_gemm.configs import TritonConfig
from tests.contract.test_quantized import BLOCKWISE, FP8_FORMATS
from tests.harness import BF16, F32, shaped, stored
from tests.kernels.test_pointwise import FUNCTIONS
from tests.quantized_oracle import KINDS, fitting_k
from tests.triton_compiler import CAN_COMPILE, HAS_PACKAGE, chosen_for, compile_for, compile_with_package, device_named

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1250", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
PAIRINGS = [
    *[("bfloat16", "bfloat16")] * 4,
    *[("bfloat16", format) for format in KINDS],
    *[("float32", kind) for kind in ("float32", "bfloat16", "mxfp4")],
    BLOCKWISE,
    ("fp8_1xK", "fp8_1xK"),
    ("fp8_1x128", "fp8_1xK"),
    ("int8_1xK", "int4_1x64+zeros"),
    ("float8_e4m3fn", "float8_e4m3fn"),
    ("float8_e5m2", "float8_e4m3fn"),
    ("nvfp4", "nvfp4"),
]


def operand(kind, *shape):
    return stored(kind, *shape) if kind in KINDS else shaped(*shape, dtype=kind)


def grouped(kinds, m, n, k, experts=32, transpose_rhs=True, **options):
    """A function and its arguments."""
    w = operand(kinds[1], experts, *((n, k) if transpose_rhs else (k, n)))
    product = functools.partial(pg.grouped_matmul, transpose_rhs=transpose_rhs, **options)
    return product, operand(kinds[0], m, k), w, shaped(experts, dtype="int32")


def random_product(rng, m, n, k):
    kinds = PAIRINGS[rng.integers(len(PAIRINGS))]
    is_quantized = bool({*kinds} & {*KINDS})
    return grouped(
        kinds,
        m,
        n,
        fitting_k(32 * -(-k // 32), *kinds) if is_quantized else k,
        experts=8,
        transpose_rhs=is_quantized or rng.random() < 0.5,
        transpose_out=rng.random() < 0.25,
        epilogue=rng.choice([None, jax.nn.gelu, pg.swiglu(), pg.swiglu("interleaved")]),
        out_dtype=rng.choice(["bfloat16", "bfloat16", "float32"]),
        precision=rng.choice([None, "highest"]),
        backend="triton",
    )


class ChoiceTest(parameterized.TestCase):
    @parameterized.parameters(
        ("gfx942", ("bfloat16", "bfloat16"), 4096, None, "triton"),
        ("gfx908", ("bfloat16", "bfloat16"), 4096, None, "xla"),
        ("sm_75", ("bfloat16", "mxfp4"), 16, None, "xla"),
        ("sm_80", ("bfloat16", "bfloat16"), 4096, None, "xla"),
        ("sm_80", ("bfloat16", "mxfp4"), 1024, None, "triton"),
        ("sm_80", ("bfloat16", "mxfp4"), 4096, None, "xla"),
        ("sm_89", BLOCKWISE, 4096, None, "triton"),
        ("sm_90", ("float32", "mxfp4"), 512, "highest", "triton"),
        ("sm_90", ("float32", "mxfp4"), 1024, "highest", "xla"),
        ("gfx942", ("float32", "float32"), 64, "BF16_BF16_F32_X6", "xla"),
    )
    def test_dense(self, arch, kinds, m, precision, backend):
        product = functools.partial(pg.matmul, transpose_rhs=True, precision=precision)
        with chosen_for(arch):
            [entry] = pg.explain(product, operand(kinds[0], m, 4096), operand(kinds[1], 4096, 4096))
        self.assertEqual(entry.backend, backend)

    @parameterized.parameters("gfx942", "gfx950", "sm_80", "sm_120")
    def test_grouped_products_and_their_gradients(self, arch):
        product, *args = grouped(("bfloat16", "bfloat16"), 8192, 1024, 1024)
        with chosen_for(arch):
            entries = pg.explain(jax.grad(lambda *args: product(*args).astype(F32).sum(), (0, 1)), *args)
        self.assertEqual([entry.backend for entry in entries], ["triton"] * 3)

    def test_a_config_at_the_limit_of_shared_memory(self):
        config = TritonConfig(tile_m=16, tile_n=128, tile_k=256, stages=4)
        with chosen_for("sm_90"):
            [entry] = pg.explain(*grouped(("bfloat16", "fp8_128x128"), 64, 1024, 4096, config=config))
        self.assertEqual(entry.config, config)

    def test_every_shape_gets_a_valid_default_and_valid_candidates(self):
        rng = np.random.default_rng(0)
        for _ in range(30):
            m, n, k = (int(2**power) for power in rng.uniform(0, [17, 14, 14]))
            with chosen_for("gfx942"), mock.patch.object(_dispatch, "choose", wraps=_dispatch.choose) as choose:
                pg.explain(*random_product(rng, m, 2 * n, k))
            for device in map(device_named, ARCHS):
                problem = choose.call_args.args[0]
                candidates = triton.candidate_configs(problem, device)
                self.assertEqual(candidates[0], triton.default_config(problem, device))
                self.assertGreater(len(set(candidates)), 3)


class MachineCodeTest(parameterized.TestCase):
    def compiled(self, arch, function, *args):
        if not (CAN_COMPILE and compilers.has_pallas_lowering()):
            self.skipTest("needs the `compile` dependency group")
        return compile_for(arch, function, *args)

    def check_launches(self, build, count):
        self.assertLen(build.launches, count)

    def check(self, arch, instruction, function, *args):
        build = self.compiled(arch, function, *args)
        self.assertRegex(build.assembly, instruction)
        self.assertEqual(build.spills, 0)
        self.assertLessEqual(build.shared_bytes, device_named(arch).shared_bytes)
        return build

    @parameterized.parameters(
        ("gfx942", r"v_mfma_f32_32x32x8_bf16(?s:.*)global_load_dwordx4"),
        ("gfx950", r"global_load_lds_dwordx4(?s:.*)v_mfma_f32_32x32x16_bf16"),
        ("sm_80", r"LDGSTS.E.BYPASS.128(?s:.*)HMMA.16816.F32.BF16"),
    )
    def test_prefill_with_swiglu(self, arch, instructions):
        build = self.check(arch, instructions, *grouped(("bfloat16",) * 2, 32768, 1536, 2048, epilogue=pg.swiglu()))
        self.check_launches(build, int(arch == "sm_80"))

    @parameterized.parameters(
        ("gfx942", BLOCKWISE, 16384, "v_mfma_f32_32x32x16_fp8_fp8"),
        ("gfx950", BLOCKWISE, 16384, "v_mfma_f32_32x32x64_f8f6f4"),
        ("gfx942", ("bfloat16", "mxfp4"), 64, "v_mfma_f32_16x16x16_bf16"),
        ("gfx950", ("bfloat16", "nvfp4"), 16384, "v_mfma_f32_32x32x16_bf16"),
        ("gfx950", ("bfloat16", "fp8_128x128"), 4096, "v_mfma_f32_32x32x16_bf16"),
        ("gfx1250", ("bfloat16", "fp8_128x128"), 4096, "v_wmma_f32_16x16x32_bf16"),
        ("gfx942", ("bfloat16", "int4_1x32+zeros"), 16384, "v_mfma_f32_32x32x8_bf16"),
        ("sm_80", ("bfloat16", "int8_1xK"), 64, "HMMA.16816.F32.BF16"),
    )
    def test_quantized(self, arch, kinds, m, instruction):
        self.check(arch, instruction, *grouped(kinds, m, 5760, 2880))

    @parameterized.parameters(("sm_80", "bfloat16", r"HFMA2\S*\.BF16"), ("gfx942", "float16", "v_pk_add_f16"))
    @pytest.mark.exhaustive(off_device=True)
    def test_integers_are_decoded_in_pairs(self, arch, dtype, instruction):
        self.check(arch, instruction, *grouped((dtype, "int4_1x128+zeros"), 64, 4096, 4096))

    @parameterized.parameters(("gfx942", "v_mfma_f32_32x32x16_fp8_fp8"), ("gfx950", "x16_f16"), ("sm_89", "HMMA"))
    @pytest.mark.exhaustive(off_device=True)
    def test_fnuz(self, arch, instruction):
        self.check(arch, instruction, *grouped(("float8_e4m3fnuz",) * 2, 8192, 4096, 4096))

    @parameterized.parameters(("gfx942", "v_mfma"), ("gfx950", "v_mfma"), ("gfx1250", "v_wmma"), ("sm_80", "HMMA"))
    @pytest.mark.exhaustive(off_device=True)
    def test_tile_of_several_bands(self, arch, instruction):
        config = TritonConfig(tile_m=96, tile_n=96)
        self.check(arch, instruction, *grouped(("bfloat16",) * 2, 8192, 2880, 2880, config=config))

    @parameterized.parameters(BLOCKWISE, ("bfloat16", "mxfp4"))
    @pytest.mark.exhaustive(off_device=True)
    def test_bands_leave_wgmma_its_registers(self, *kinds):
        build = self.compiled("sm_90", *grouped(kinds, 16384, 5760, 2944, backend="triton"))
        self.assertNotIn("serialized", build.assembly)
        self.assertLess(build.spills, 128)  # Without its fence FP8 spills about 400 bytes.

    @parameterized.product(x=FP8_FORMATS, w=FP8_FORMATS)
    @pytest.mark.exhaustive
    def test_fp8_by_fp8_is_multiplied_as_stored(self, x, w):
        build = self.check("sm_90", r"QGMMA\S*E4M3.E4M3", *grouped((x, w), 8192, 4096, 4096, backend="triton"))
        # Each row of x gets a copy of the scales that it shares.
        self.check_launches(build, 1 + (x == "fp8_128x128"))

    @parameterized.product(arch=ARCHS, dtype=[BF16, F32])
    @pytest.mark.exhaustive(off_device=True)
    def test_weight_gradient(self, arch, dtype):
        def gradient(x, dy, sizes, ids):
            product = functools.partial(pg.grouped_matmul, x, groups=pg.Groups.from_sizes(sizes, ids), backend="triton")
            return jax.linear_transpose(product, shaped(8, 2048, 4096, dtype=dtype))(dy)

        factors = (shaped(16384, width, dtype=dtype) for width in (2048, 4096))
        self.check(arch, "v_mfma|v_wmma|MMA|v_fma|v_dual_fma", gradient, *factors, *[shaped(8, dtype="int32")] * 2)

    def test_every_step_of_an_epilogue_compiles_for_amd(self):
        def epilogue(acc):
            return sum(function(acc).astype(jnp.float32) for function in FUNCTIONS.values())

        self.check("gfx942", "v_mfma", *grouped(("bfloat16",) * 2, 16, 16, 32, epilogue=epilogue))

    @parameterized.product(arch=ARCHS, seed=list(range(8)))
    @pytest.mark.exhaustive(off_device=True)
    def test_random_defaults_fit_the_device(self, arch, seed):
        rng = np.random.default_rng([seed, ARCHS.index(arch)])
        m, n, k = (int(rng.choice(sizes)) for sizes in ([16, 500, 8192, 8192], [4096, 2880, 1002], [4096, 2880, 1001]))
        build = self.compiled(arch, *random_product(rng, m, n, k))
        self.assertLessEqual(build.shared_bytes, device_named(arch).shared_bytes)
        if arch in ("gfx942", "gfx950"):
            self.assertRegex(build.assembly, "v_mfma")
            self.assertEqual(build.spills, 0)


@pytest.mark.exhaustive(off_device=True)
class PackageMachineCodeTest(MachineCodeTest):
    """The same, from printed source."""

    def compiled(self, arch, function, *args):
        if not (HAS_PACKAGE if arch.startswith("gfx") else CAN_COMPILE):
            self.skipTest("needs the `compile` dependency group")
        [build] = compile_with_package(arch, function, *args)
        return build

    def check_launches(self, build, count):
        """XLA's share of the program is that of the other class."""

    @parameterized.product(
        [
            {"arch": "gfx950", "instruction": "v_mfma_scale_f32"},
            {"arch": "gfx1250", "instruction": "v_wmma_scale_f32"},
            {"arch": "sm_120", "instruction": r"[OQ]MMA\.SF"},
        ],
        kinds=[("mxfp4", "mxfp4"), ("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp8")],
        m=[64, 16384],
    )
    def test_mx_by_mx_is_multiplied_as_stored(self, arch, instruction, kinds, m):
        build = self.check(arch, instruction, *grouped(kinds, m, 5760, 2880, epilogue=pg.swiglu("interleaved")))
        self.assertNotRegex(build.assembly, r"(v_mfma|v_wmma)\w*bf16|HMMA")

    @parameterized.product(arch=["gfx950", "gfx1250"], format=["mxfp4", "mxfp8"])
    def test_mx_is_converted_by_an_instruction(self, arch, format):
        self.check(arch, rf"v_cvt_scale\w*_bf16_{format[2:]}", *grouped(("bfloat16", format), 64, 5760, 2880))

    @parameterized.product(arch=["gfx942", "sm_90"], shape=[(8, 1024, 8192), (777, 6144, 4096)])
    def test_splits_of_k_fit_the_device(self, arch, shape):
        (m, n, k), device = shape, device_named(arch)
        operands = shaped(m, k), shaped(k, n)
        with chosen_for(arch), mock.patch.object(_dispatch, "choose", wraps=_dispatch.choose) as choose:
            pg.explain(functools.partial(pg.matmul, backend="triton", out_dtype=BF16), *operands)
        config = next(each for each in triton.candidate_configs(choose.call_args.args[0], device) if each.split_k > 1)
        builds = compile_with_package(arch, functools.partial(pg.matmul, config=config), *operands)
        self.assertEqual([build.spills for build in builds], [0, 0])
        self.assertNotRegex(builds[0].assembly + builds[1].assembly, r"atomic|ATOM|\bRED")

    @parameterized.parameters(
        ("sm_90", ("nvfp4", "nvfp4")), ("sm_90", ("mxfp4", "bfloat16")), ("sm_80", ("bfloat16", "int4_1x32"))
    )
    def test_the_bound_has_room_for_a_decoded_tile(self, arch, kinds):
        config = TritonConfig(tile_m=64, tile_n=64, tile_k=64, stages=2, packed_decode=True, swap_operands=True)
        with mock.patch.object(_dispatch, "choose", wraps=_dispatch.choose) as choose:
            build = self.compiled(arch, *grouped(kinds, 4096, 2048, 2048, config=config))
        plan = Plan(choose.call_args.args[0], config, device_named(arch))
        self.assertLessEqual(build.shared_bytes, plan.pipeline_bytes)

    def test_gated_product_fits_on_sm_100(self):
        """There the package's Triton takes more shared memory than XLA's."""
        options = {"experts": 8, "epilogue": pg.swiglu(), "backend": "triton"}
        self.check("sm_100", "UTCHMMA", *grouped(("bfloat16", "int8_1x128"), 8192, 1002, 2944, **options))

    @parameterized.parameters(*(f"sm_{each}" for each in (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)))
    def test_ptx_version_has_the_gpu_and_its_fp8(self, arch):
        self.check(arch, "MMA", *grouped(BLOCKWISE, 64, 256, 256, backend="triton"))

    @parameterized.product(arch=["sm_89", "sm_120"], dtype=["bfloat16", "float8_e4m3fn"], transpose_rhs=[False, True])
    def test_fits_99_kibibytes(self, arch, dtype, transpose_rhs):
        options = {"transpose_rhs": transpose_rhs, "epilogue": pg.swiglu()}
        build = self.compiled(arch, *grouped((dtype, dtype), 8192, 2880, 2880, **options))
        self.assertBetween(build.shared_bytes, 1, 99 * 1024)
