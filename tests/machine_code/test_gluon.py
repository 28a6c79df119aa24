"""The Gluon backend without its GPUs: what it is chosen for, what it refuses, and what it compiles to."""

import functools
import importlib.metadata
import re
import unittest
from unittest import mock

import jax
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends import gluon
from pallas_gemm.configs import GluonConfig
from tests.harness import BF16, F16, F32, shaped
from tests.kernels.test_gluon_kernel import CONFIGS
from tests.triton_compiler import CAN_COMPILE, build_of, chosen_for, field, kernel_call, lower_with_package

OPERANDS = shaped(4096, 4096), shaped(4096, 4096)


class MissingExtraTest(parameterized.TestCase):
    @parameterized.product(arch=["gfx1250", "sm_80"], triton=[None, "3.6.0"])
    def test_is_named(self, arch, triton):
        def version(package):
            if triton is None:
                raise importlib.metadata.PackageNotFoundError(package)
            return triton

        with (
            mock.patch.object(gluon, "why_not_installed", gluon.why_not_installed.__wrapped__),
            mock.patch.object(importlib.metadata, "version", version),
            chosen_for(arch),
        ):
            operand = shaped(40 if triton else 48, 64)  # Shapes of its own, because JAX keeps traces.
            with self.assertRaisesRegex(pg.UnsupportedError, rf"extra pallas-gemm\[gluon\].*found {triton or 'none'}"):
                jax.eval_shape(functools.partial(pg.matmul, backend="gluon"), operand, shaped(64, 64))
            [entry] = pg.explain(pg.matmul, operand, shaped(64, 64))
        self.assertEqual(entry.backend, "triton" if arch == "gfx1250" else "xla")


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class ChoiceTest(parameterized.TestCase):
    @parameterized.parameters(
        ("gfx1250", BF16, {}, None),
        ("gfx1250", F32, {}, "two bfloat16 or two float16"),
        ("gfx1250", F16, {"epilogue": jax.nn.relu}, "no epilogue"),
        ("gfx942", BF16, {}, "cannot give its warps separate roles"),
    )
    def test_default(self, arch, dtype, options, reason):
        with chosen_for(arch):
            [entry] = pg.explain(functools.partial(pg.matmul, **options), *[shaped(512, 512, dtype=dtype)] * 2)
        self.assertEqual(entry.backend, "triton" if reason else "gluon")
        self.assertIn(reason or "", entry.rejected.get("gluon", ""))

    @parameterized.parameters(
        ("gfx1250", {"block_m": 96}, "block_m: got 96, expected one of 32, 64"),
        ("gfx1250", {"warp_n": 48}, "warp_n: got 48, .* which divide block_n"),
        ("gfx1250", {"warp_k": 128}, "warp_k: got 128, expected one of 32, 64, which divide block_k"),
        ("gfx1250", {"consumer_warps": 8}, "consumer_warps: got 8, expected 4, one for each warp tile"),
        ("gfx1250", {"b_warps": 0}, "b_warps: got 0"),
        ("gfx1250", {"stages": 2.0}, "stages: got 2.0, expected an integer"),
        ("gfx1250", {"block_k": 128, "stages": 5}, "stages: got 5, expected less: the rings need"),
        ("gfx950", {}, "a_warps: got 2, expected 0, because Triton cannot give warps separate roles"),
    )
    def test_impossible_config(self, arch, fields, message):
        with chosen_for(arch), self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(functools.partial(pg.matmul, config=GluonConfig(**fields)), *OPERANDS)


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class MachineCodeTest(parameterized.TestCase):
    def compiled(self, arch, config, transpose_rhs):
        def product(x, w, bias):
            return pg.matmul(x, w, bias=bias, transpose_rhs=transpose_rhs, backend="gluon", config=config)

        with chosen_for(arch):
            self.config = pg.explain(product, *OPERANDS, shaped(4096))[0].config
        program, [binary] = lower_with_package(arch, product, *OPERANDS, shaped(4096))
        build, launched_warps = build_of(binary), field(kernel_call(program), 1, 1, 2)
        self.assertEqual(build.spills, 0)
        return build, build.ir, launched_warps * (32 if arch == "sm_90" else 64)

    def check_roles(self, arch, config, transpose_rhs):
        build, ir, threads = self.compiled(arch, config, transpose_rhs)
        consumers, *producers = re.split(r"\bpartition\d\(", ir.split("ttg.warp_specialize")[1])
        warps = [int(re.search(r"num_warps\((\d+)\)", producer)[1]) for producer in producers]
        self.assertEqual(warps[:2], [self.config.a_warps, self.config.b_warps])  # Any others fill a warpgroup.
        work = [("tt.dot" in role, "async_copy_global_to_local" in role) for role in (consumers, *producers)]
        self.assertEqual(work, [(True, False), (False, True), (False, True)] + [(False, False)] * len(warps[2:]))
        self.assertEqual(threads, 32 * (self.config.consumer_warps + sum(warps)))
        instructions = {
            "gfx1250": ("v_wmma_f32_16x16x32_bf16", "global_load_async_to_lds_b128", "ds_atomic_async_barrier_arrive"),
            "sm_90": ("HMMA.16816.F32.BF16", "LDGSTS.E.BYPASS.128", "LDGSTSBAR"),
        }
        for instruction in instructions[arch]:
            self.assertIn(instruction, build.assembly)

    @parameterized.parameters(("gfx1250", True), ("gfx1250", False), ("sm_90", True))
    def test_three_roles(self, arch, transpose_rhs):
        self.check_roles(arch, None, transpose_rhs)

    @parameterized.product(name=["small", "more_for_a", "more_for_b"], transpose_rhs=[False, True])
    @pytest.mark.exhaustive(off_device=True)
    def test_other_warp_counts(self, name, transpose_rhs):
        self.check_roles("gfx1250", CONFIGS[name], transpose_rhs)

    @parameterized.parameters("gfx1250", "gfx942", "gfx950", "sm_90")
    @pytest.mark.exhaustive(off_device=True)
    def test_every_candidate_fits(self, arch):
        with chosen_for(arch), mock.patch.object(gluon, "default_config", wraps=gluon.default_config) as default:
            pg.explain(functools.partial(pg.matmul, backend="gluon"), *OPERANDS)
        problem, device = default.call_args.args
        candidates = gluon.candidate_configs(problem, device)
        self.assertGreater(len(candidates), 3)
        for config in candidates[1:]:  # The first is the default, which the other tests compile.
            self.assertLessEqual(self.compiled(arch, config, True)[0].shared_bytes, device.shared_bytes)

    @parameterized.parameters(("gfx942", True, "16x16x16"), ("gfx950", False, "16x16x32"))
    def test_ping_pong(self, arch, transpose_rhs, shape):
        build, _, threads = self.compiled(arch, None, transpose_rhs)
        self.assertEqual(threads, 512)
        self.assertIn(f"v_mfma_f32_{shape}_bf16", build.assembly)
        self.assertRegex(build.assembly, r"(?s)s_setprio 1.*s_barrier.*s_setprio 0")
